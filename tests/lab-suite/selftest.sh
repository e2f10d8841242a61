# shellcheck shell=bash disable=SC2119,SC2154
# ipoibd selftest names each fault and each lack, disturbs nobody, and leaves nothing behind.

# shellcheck source=tests/lab-suite/recovery.bash
source "${BASH_SOURCE[0]%/*}/recovery.bash"

AS_NOBODY=(setpriv --reuid=65534 --regid=65534 --clear-groups)
# A scratch group's MGID has a high bit in its fourth word, and the lab's IP groups have none.
SCRATCH_MGID='ff12:[0-9a-f]*:[0-9a-f]*:[89a-f][0-9a-f]{3}:'

set_up() { launcher=(); }

# selftest [OPTION...]: on $device, or vib2. Keeps its steps in $steps, as lines of "outcome step: text; cure".
selftest() {
    local status=0
    "${launcher[@]}" "$IPOIBD" selftest --json --device "${device:-vib2}" "$@" >"$SCRATCH/report.log" 2>/dev/null || status=$?
    read_report "$SCRATCH/report.log" $status
}

# read_report FILE STATUS: checks what must hold for every report.
read_report() {
    steps=$(jq -r --argjson status "$2" '
        if .ok != ($status == 0) or $status > 1 or .ok != all(.steps[]; .outcome != "fault")
        then error("the status is \($status)")
        elif any(.steps[]; keys != ["cure", "outcome", "step", "text"] or (.outcome == "fault" and .cure == null))
        then error("a step lacks a field, or a fault its cure")
        elif .system.ipoibd == null or .system.kernel == null or .system.rdma_core == null
        then error("the system is not described")
        elif tojson | test("([0-9]+[.]){3}[0-9]|::|(:[0-9a-f]{1,4}){3}|host[0-9]|'"$HOSTNAME"'")
        then error("the report names an address or a host")
        else .steps[] | "\(.outcome) \(.step): \(.text); \(.cure)" end' "$1")
}

# says REGEX...: each matches a step.
says() { local regex; for regex; do contains "$steps" "^$regex"; done; }

# passes [REGEX...]
passes() { [[ $'\n'$steps != *$'\n'fault* ]] || fail "$steps"; says 'ok clean-up' "$@"; }

# stops_at REGEX: the first fault.
stops_at() { contains "$(grep -m1 ^fault <<<"$steps" || echo "$steps")" "^fault $1"; }

# groups_of I: each of the port's groups and its join state, as the SA has them.
groups_of() {
    saquery -C vib0 -t 5000 --smkey 1 MCMR --gid "$(port_gid "$1")" |
        awk -F '[.]+' '$1 ~ /MGID/ { mgid = $2 } $1 ~ /JoinState/ { print mgid, $2 }' | sort
}

no_scratch_group() { local all; all=$(saquery -C vib0 -t 5000 -g) && [[ ! $all =~ $SCRATCH_MGID ]]; }
nothing_is_left() { [[ -z $(user_qps 2)$(groups_of 2) ]] && no_scratch_group; }
assert_nothing_is_left() { nothing_is_left || fail "left behind: $(user_qps 2; groups_of 2)"; }

# start_until_multicast: runs it in the background, as $running, up to its slow first attachment.
start_until_multicast() {
    attach_ms 2 "${1:-2000}"
    : >"$SCRATCH/text.log"
    "$IPOIBD" selftest --device vib2 &>"$SCRATCH/text.log" &
    running=$!
    IBLAB_POLL=0.1 wait_for 30 grep -q 'QP repair' "$SCRATCH/text.log"
}

# ends_with REGEX...: it exits with 1, and has printed each.
ends_with() {
    local regex status=0
    wait "$running" || status=$?
    same $status 1
    for regex; do contains "$(<"$SCRATCH/text.log")" "$regex"; done
}

test_two_at_once_beside_a_daemon_and_ib0() {
    local before qps neighbours first
    fabric_up
    kernel_up 1
    ipoibd_up 3
    ipoib_up 2 10.0.0.2/24
    ipoibd_launch 4 --device vib2 --address 10.0.0.4/24
    wait_up 4
    pings_start 1 10.0.0.2 0.2
    pings_start 3 10.0.0.4 0.2
    before=$(groups_of 2 | grep -E 'ff12:401b:ffff::(1|ffff:ffff) ')
    qps=$(user_qps 2 | grep -c ^qp)
    neighbours=$(ip -n host1 neighbour show 10.0.0.2 | cut -d' ' -f5)

    "$IPOIBD" selftest --json --device vib2 --peer 10.0.0.1 >"$SCRATCH/first.log" &
    first=$!
    selftest --peer fd00::3
    passes 'ok peer: it answers pings of up to 2044 bytes' 'ok full MTU: .* 2048 bytes' 'ok member table'
    wait $first
    read_report "$SCRATCH/first.log" 0
    passes 'ok peer: it answers pings of up to 2044 bytes'
    jq -e '.system | all(.[]; type == "string") and (.adapter | test("^vib2 port 1"))' "$SCRATCH/first.log" >/dev/null

    same "$(groups_of 2 | grep -E 'ff12:401b:ffff::(1|ffff:ffff) ')" "$before"
    same "$(user_qps 2 | grep -c ^qp)" "$qps"
    no_scratch_group
    same "$(ip -n host1 neighbour show 10.0.0.2 | cut -d' ' -f5)" "$neighbours"
    no_ping_was_lost 1
    no_ping_was_lost 3
}

test_host_and_port() {
    selftest --port 2
    stops_at 'adapter: vib2 has no port 2'
    selftest
    stops_at 'port: .*no subnet manager has configured it.*opensm'
    fabric_up
    chmod 600 /dev/infiniband/*
    launcher=("${AS_NOBODY[@]}")
    selftest
    stops_at 'device files: .*let this user read and write it'
    chmod 666 /dev/infiniband/*
    launcher=(prlimit --memlock=65536 "${AS_NOBODY[@]}")
    selftest
    stops_at 'locked memory: .*ulimit -l'
    launcher=(prlimit --memlock=$((3 << 20)) "${AS_NOBODY[@]}")
    selftest
    passes 'note locked memory: .*shrinks.*ulimit -l' 'note queues: .*256 sends and 512 receives' 'note guests'
    launcher=()
    sm_stop
    selftest
    stops_at 'subnet manager: .*does not answer.*sminfo'
    cable_pull 2
    selftest
    stops_at 'port: .*check the cable'
    hca_unplug 2
    selftest
    stops_at 'adapter: .*no RDMA device named vib2'
}

test_faults_of_the_adapter_and_lost_requests() {
    local direction
    fabric_up
    tx_hold 2
    selftest
    stops_at 'unicast: .*did not complete.*stalled'
    tx_release 2
    for direction in tx rx; do
        drop_data 2 $direction all
        selftest
        stops_at 'unicast: .*0 arrived.*drops'
        drop_data 2 $direction 0
    done
    max_qps 2 1
    selftest
    stops_at 'SRQ: .*no QPs .* left'
    max_qps 2 2
    drop_sa 2 tx 2
    drop_sa 2 rx 2
    selftest
    passes
    assert_nothing_is_left

    start_until_multicast
    qp_fatal 2
    attach_ms 2 0
    ends_with 'FAULT multicast' 'ok +clean-up'
    start_until_multicast
    cable_pull 2
    attach_ms 2 0
    ends_with 'FAULT multicast +the port is down'
    cable_plug 2
    wait_active 2
    start_until_multicast
    echo 600 >"$VIB/vib2/max_wr"
    hca_unplug 2
    attach_ms 2 0
    ends_with 'FAULT multicast +the adapter is gone'
    hca_plug 2
    wait_active 2
    selftest
    passes 'ok locked memory' 'note queues: .*512 sends and 600 receives'
}

test_other_adapters_and_subnet_managers() {
    fabric_up
    kernel_up 1
    queues_as_on 2 mlx4
    checksums_as_on 2 mlx4
    mlx4_proxy 2
    attach_ms 2 25
    qp_command_us 2 5000
    wait_active 2
    selftest --peer fd00::1
    passes 'ok checksums: .*tcp4, udp4, tcp6, udp6' 'note member table: it lacks' 'note SA queries' 'ok broadcast group'

    queues_as_on 2 mlx5
    checksums_as_on 2 mlx5
    mlx4_proxy 2 0
    sa_no_member_tables 2
    wait_active 2
    selftest
    passes 'note checksums: .* none' 'note member table: .*does not answer' 'ok broadcast group'

    queues_as_on 2 hfi1
    checksums_as_on 2 ipv4
    opa_mtu 2
    mlx4_proxy 2
    wait_active 2
    selftest --peer 10.0.0.1
    passes 'note checksums: .*tcp4, udp4, and' 'note path: .*Omni-Path' 'note broadcast group' 'ok peer: .*pings' \
        'note send-only join: .*could not be left'
    assert_nothing_is_left
}

test_partitions() {
    hca_mtu 2 2048
    sm_partitions <<END
Default=0x7fff,ipoib:$(port_guid 2)=limited,$(port_guid 0)=full,$(port_guid 1)=full,$(port_guid 3)=limited;
Jumbo=0x0001,ipoib,mtu=5:$(port_guid 2)=full;
Plain=0x0002:$(port_guid 2)=full;
Controlled=0x0006,ipoib,Q_Key=0x80001234:$(port_guid 2)=full;
END
    fabric_up
    kernel_up 1
    selftest --pkey 0x1
    stops_at "broadcast group: the group's MTU is 4096.*mtu=4"
    selftest --pkey 0x2
    stops_at 'broadcast group: .*no broadcast group.*ipoib'
    selftest --pkey 0x4
    stops_at 'P_Key: .*not in the port'
    launcher=(setpriv --bounding-set=-net_raw)
    selftest --pkey 0x6
    stops_at 'Q_Key: .*grant CAP_NET_RAW'
    launcher=()
    selftest --peer 10.0.0.1
    passes 'note loopback: .*through partition' 'ok multicast' 'note peer: .*unicast ARP request of 2044 bytes'
    # This port is a limited member of its only partition.
    device=vib3 selftest --peer 10.0.0.1/24
    passes 'note loopback: .*only send.*--peer' 'note unicast: .*not tried' 'ok QP repair' 'ok peer: .*pings'
    same "$(counter 2 rx_bad_pkey) $(counter 3 rx_bad_pkey)" "0 0"
    assert_nothing_is_left
}

# leaves FILE: the MGID and the join state of each of vib2's leaves, but for those of scratch groups.
leaves() {
    tshark -r "$1" -Y "infiniband.lrh.slid == $(port_lid 2) && infiniband.mad.method == 0x15" -T fields \
        -e infiniband.mcmemberrecord.mgid -e infiniband.mcmemberrecord.joinstate 2>/dev/null |
        sed -E "/^$SCRATCH_MGID/d; s/\t/ /" | sort -u
}

test_peers() {
    local before
    fabric_up
    kernel_up 1
    ipoibd_up 3
    # The switch now forwards only for members, so the port must join in order to send.
    echo 1 >"$VIB/strict_mcast"
    capture_start
    selftest --peer 10.0.0.3
    passes 'ok peer: .*pings'
    ip -n host1 link set ib0 mtu 1500
    selftest --peer fd00::1
    passes 'ok peer: .*pings'
    capture_stop "$SCRATCH/selftest.pcap"
    same "$(leaves "$SCRATCH/selftest.pcap" | xargs)" "$BROADCAST 0x04 ff12:601b:ffff::1:ff00:1 0x04"
    assert_nothing_is_left

    selftest --peer fd00::99
    stops_at 'peer: .*solicited-node group does not exist.*check the address'
    on 1 sysctl -qw net.ipv4.icmp_echo_ignore_all=1
    selftest --peer 10.0.0.1
    stops_at 'peer: .*answers no ping.*firewall'
    ip -n host3 address add 10.0.0.0/16 dev ipoib0
    selftest --peer 10.0.0.1
    passes 'note peer: .*may be in use'
    # An address of this host's is never borrowed.
    ip address add 10.0.0.0/8 dev lo
    ip -n host3 address delete 10.0.0.0/16 dev ipoib0
    selftest --peer 10.0.0.1
    ip address delete 10.0.0.0/8 dev lo
    passes 'note peer: .*may be in use'

    # The proxy hides that ib0 holds the broadcast group, and ib0 keeps it all the same.
    ipoib_up 2 10.0.0.2/24
    mlx4_proxy 2
    before=$(groups_of 2 | grep "^$BROADCAST ")
    selftest --peer 10.0.0.99
    stops_at 'peer: ARP gets no answer'
    same "$(groups_of 2 | grep "^$BROADCAST ")" "$before"
}

test_nothing_is_left_however_it_ends() {
    local signal
    fabric_up
    for signal in INT TERM HUP; do
        start_until_multicast
        kill -s $signal "$running"
        attach_ms 2 0
        ends_with 'FAULT multicast +a signal' 'ok +clean-up'
        assert_nothing_is_left
    done

    start_until_multicast
    kill -ABRT "$(pgrep -P "$running")"
    attach_ms 2 0
    ends_with 'FAULT multicast .*has died .*SIGABRT' 'ok +clean-up'
    assert_nothing_is_left

    start_until_multicast
    kill -KILL "$running"
    attach_ms 2 0
    wait "$running" 2>/dev/null || true
    wait_for 30 nothing_is_left

    "$IPOIBD" selftest --device vib2 | true
    assert_nothing_is_left

    start_until_multicast
    drop_sa 2 rx all
    attach_ms 2 0
    ends_with 'FAULT leave .*does not answer' 'FAULT clean-up .*may be left behind'
    drop_sa 2 rx 0
    assert_nothing_is_left

    # It gives its report and leaves its group while the driver still has the attachment.
    start_until_multicast 32000
    ends_with 'FAULT multicast +time ran out' 'FAULT clean-up .*stuck in the adapter'
    attach_ms 2 0
    wait_for 30 nothing_is_left
}
