# shellcheck shell=bash disable=SC2119,SC2154
# `takeover` and `handback` when all goes well, and a TAP that has the name ib0.

# shellcheck source=tests/lab-suite/takeover.bash
source "${BASH_SOURCE[0]%/*}/takeover.bash"

set_up() { both_kernels_up; }

has_line() { grep -qx "$2" "$SCRATCH/$1"; }
echoes() { echo "$1" >&"$to4" && echo "$1" >&"$to6" && wait_for 30 has_line echo4 "$1" && wait_for 30 has_line echo6 "$1"; }

# Opens a connection over each IP version, from the peer to an echo server.
connect() {
    ip netns exec host2 socat TCP6-LISTEN:7,fork PIPE &
    wait_for 30 listening 2 7
    exec {to4}> >(on 1 socat - TCP:10.0.0.2:7 >"$SCRATCH/echo4") {to6}> >(on 1 socat - 'TCP:[fd00::2]:7' >"$SCRATCH/echo6")
    echoes before
}

test_there_and_back_with_all_that_ib0_had() {
    furnish
    remember_state
    peer_trusts_its_cache
    connect
    # As the package has it, the daemon has an interface of its own on that link.
    printf '[[interface]]\nname = "ipoib0"\ndevice = "vib2"\n' >"$SCRATCH/ipoibd.toml"
    daemon_up --persist
    wait_up 2

    contains "$(ctl 2 takeover ib0)" 'fd00::1 answers'
    peer_has_followed
    is_as_before ether
    same "$(kind_of kib0) $(ip -n host2 -brief address show kib0 | xargs)" 'infiniband kib0 DOWN'
    report_has 2 status '[.interfaces[] | .name, .state, .owner, .problems + .warnings] == ["ib0", "up", "takeover", []]'
    echoes taken
    ctl 2 takeover ib0

    ipoibd_stop 2
    daemon_up --persist
    ctl 2 reload
    wait_up 2
    is_as_before ether
    echoes restarted

    ctl 2 handback ib0
    peer_has_followed
    echoes back
    wait_up 2
    ip -n host2 link set ipoib0 down
    is_as_before infiniband
    sa_member 2 "$BROADCAST"
    contains "$(ctl 2 handback ib0 2>&1 || true)" 'has not taken "ib0"'
}

hears() {
    echo "$2" | on 1 socat -u - "UDP:$1:9000,so-bindtodevice=ib0"
    has_line heard "$2"
}
hears_both() { wait_for 30 hears 239.1.2.3 "four $1" && wait_for 30 hears '[ff05::9]' "six $1"; }

test_listeners_keep_their_groups_until_they_leave() {
    local listener
    ip netns exec host2 socat -u 'UDP6-RECV:9000,ipv6only,ipv6-join-group=[ff05::9]:ib0' - >>"$SCRATCH/heard" &
    ip netns exec host2 socat -u UDP4-RECV:9000,ip-add-membership=239.1.2.3:ib0 - >>"$SCRATCH/heard" &
    listener=$!
    ip netns exec host2 socat -u UDP4-RECV:9001,so-bindtodevice=ib0 - &
    ip netns exec host2 socat -u UDP6-RECV:9003 - &
    hears_both before
    daemon_up
    contains "$(ctl 2 takeover ib0 2>&1 | xargs)" 'UDP 0.0.0.0:9001 are bound.*239.1.2.3, ff05::9 go on.*at \[::\]:9003 lose'
    hears_both taken
    ipoibd_stop 2 KILL
    daemon_up
    hears_both restarted
    ip netns exec host2 socat -u UDP4-RECV:9002,ip-add-membership=239.9.9.9:ib0 - &
    wait_for 30 sa_member 2 ff12:401b:ffff::f09:909
    contains "$(ctl 2 handback ib0 2>&1)" 'programs that joined 239.9.9.9 on the TAP'
    hears_both back
    ctl 2 takeover ib0
    kill $listener
    wait_for 30 sa_lacks 2 ff12:401b:ffff::f01:203
}

kinds() { echo "$(kind_of ib0) $(kind_of ib0.8001)"; }
all_answer() { for address in 10.0.0.2 fd00::2 10.0.1.2 fd01::2; do wait_reaches 1 $address; done; }

test_a_child_moves_alone_or_with_its_parent() {
    local step
    children_up
    ip -n host2 link add link ib0 name idle type ipoib pkey 0x8002
    remember_state
    daemon_up
    for step in 'takeover ib0:ether ether' 'handback ib0:infiniband infiniband' 'takeover ib0.8001:infiniband ether' \
        'takeover ib0:ether ether' 'handback ib0:infiniband ether' 'handback ib0.8001:infiniband infiniband'; do
        # shellcheck disable=SC2086
        ctl 2 ${step%:*}
        same "$(kinds)" "${step#*:}"
        wait_for 20 state_is_the_same
        all_answer
    done
}

test_a_vrf_and_a_static_neighbour_move_along() {
    modprobe vrf
    ip -n host2 -batch - <<END
link add blue type vrf table 10
link set blue up
link set ib0 master blue
address add fd00::2/64 dev ib0 nodad
route add 10.1.0.0/16 via 10.0.0.1 vrf blue
neighbour replace 10.0.0.1 lladdr $(ip -n host1 -json link show ib0 | jq -r '.[0].address') dev ib0
END
    wait_reaches 1 10.0.0.2
    remember_state
    daemon_up
    contains "$(ctl 2 takeover ib0 2>&1 | xargs)" 'static neighbours 10.0.0.1 .*10.0.0.1 answers'
    is_as_before ether
    ctl 2 handback ib0
    is_as_before infiniband
    contains "$(ip -n host2 neighbour show 10.0.0.1)" PERMANENT
}

write_file() {
    printf '[[interface]]\nname = "ib0"\ndevice = "vib2"\naddresses = ["10.0.0.2/24", "fd00::2/64"]\n%s\n' "$*" >"$SCRATCH/ipoibd.toml"
}
routes() { ip -n host2 route show "$@" | wc -l; }

test_a_file_makes_the_move_last() {
    ip -n host2 route add 10.1.0.0/16 via 10.0.0.1
    daemon_up
    ctl 2 takeover ib0
    # An added interface that is deleted comes back whole at a reload.
    ip -n host2 link delete ib0
    ctl 2 reload
    same "$(routes 10.1.0.0/16)" 1
    wait_reaches 1 fd00::2

    write_file 'pkey = "0x8001"'
    contains "$(ctl 2 reload 2>&1 || true)" 'two interfaces are named ib0'
    reaches 1 10.0.0.2
    on 2 "$IPOIBD" import >"$SCRATCH/ipoibd.toml"
    ctl 2 reload
    same "$(status 2 source) $(routes 10.1.0.0/16)" "$SCRATCH/ipoibd.toml 1"
    write_file
    ctl 2 reload
    same "$(routes 10.1.0.0/16)" 0

    contains "$(ctl 2 handback ib0 2>&1)" 'still asks for ib0'
    same "$(kind_of ib0)" infiniband
    wait_reaches 1 10.0.0.2
    status_is 2 reason 'ipoibd takeover ib0'
}

test_the_name_is_borrowed_only_from_an_interface_that_is_down_on_the_same_link() {
    local run=(on 2 "$IPOIBD" run --socket "$SCRATCH/other.sock" --name ib0)
    contains "$("${run[@]}" --device vib2 2>&1 || true)" 'ipoibd takeover ib0'
    # A service waits, so that the takeover has a daemon.
    write_file
    daemon_up --wait-for-device
    ctl 2 takeover ib0
    same "$(status 2 source) $(kind_of ib0)" "$SCRATCH/ipoibd.toml ether"
    ipoibd_stop 2
    same "$(kind_of ib0)" infiniband

    contains "$("${run[@]}" --device vib3 2>&1 || true)" 'interface on port .* has that name'
    contains "$("${run[@]}" --device vib2 --pkey 0x8001 2>&1 || true)" 'partition 0xffff has that name'
    # As after a boot.
    daemon_up
    wait_up 2
    same "$(kind_of ib0) $(kind_of kib0)" 'ether infiniband'
    wait_reaches 1 10.0.0.2
    sed -i s/ib0/ipoib0/ "$SCRATCH/ipoibd.toml"
    ctl 2 reload
    same "$(kind_of ib0)" infiniband
    write_file
    ctl 2 reload
    wait_up 2
    ctl 2 handback ib0
    same "$(kind_of ib0)" infiniband
    wait_reaches 1 fd00::2
}

test_a_tap_that_came_before_the_driver_can_be_imported_and_handed_back() {
    ip -n host2 -batch - <<<$'link set ib0 down\naddress flush dev ib0\nlink set ib0 name ib1'
    write_file
    daemon_up
    wait_up 2
    contains "$(on 2 "$IPOIBD" import | xargs)" 'name = ib0 .*10.0.0.2/24'
    ctl 2 handback ib0
    same "$(kind_of ib0)" infiniband
    wait_reaches 1 10.0.0.2
}

test_a_removal_hands_back_and_a_takeover_that_was_undone_by_hand_can_be_repeated() {
    remember_state
    daemon_up
    ctl 2 takeover ib0
    ctl 2 remove ib0
    is_as_before infiniband
    ctl 2 takeover ib0
    ip -n host2 -batch - <<<$'link delete ib0\nlink set kib0 name ib0'
    kernel_up 2
    remember_state
    ctl 2 takeover ib0
    is_as_before ether
    wait_reaches 1 10.0.0.2
}

test_connected_mode_loses_its_mtu_and_gets_it_back() {
    on 2 sh -c 'echo connected >/sys/class/net/ib0/mode'
    ip -n host2 link set ib0 mtu 65520
    remember_state
    daemon_up
    contains "$(ctl 2 takeover ib0 2>&1)" 'MTU of ib0 drops from 65520 to 2044'
    tcp_is_exact 2 1 10.0.0.1
    ctl 2 handback ib0
    is_as_before infiniband
}

# The service user gets the adapter's files a moment after the adapter has come.
test_the_name_is_borrowed_at_a_boot_where_the_port_opens_late() {
    local device
    ipoib_down 2
    mkdir "$SCRATCH/away"
    for device in vib2 "$(port_guid 2)"; do
        write_file
        sed -i "s/vib2/$device/" "$SCRATCH/ipoibd.toml"
        mv /dev/infiniband/umad* "$SCRATCH/away"
        daemon_up --wait-for-device
        mv "$SCRATCH"/away/* /dev/infiniband
        wait_up 2
        ipoibd_stop 2
    done
}

test_peers_follow_an_address_on_lo_and_a_proxied_one_but_not_a_hidden_one() {
    local command address
    on 2 sysctl -qw net.ipv4.ip_forward=1 net.ipv4.neigh.ib0.proxy_delay=0
    ip -n host2 -batch - <<END
address add 10.0.0.50/32 dev lo
link add inner type veth peer name outer
link set inner up
route add 10.0.0.51 dev inner
neighbour add proxy 10.0.0.51 dev ib0
END
    peer_trusts_its_cache
    wait_reaches 1 10.0.0.50
    reaches 1 10.0.0.51 || true
    daemon_up
    for command in takeover handback; do
        ctl 2 $command ib0
        same "$(cached 10.0.0.50) $(cached 10.0.0.51)" "$(qpn_of_ib0) $(qpn_of_ib0)"
    done
    # As on a load balancer's back end.
    on 2 sysctl -qw net.ipv4.conf.ib0.arp_ignore=1
    address=02:00:00:01:$(ip -n host1 -json link show ib0 | jq -r '.[0].address[12:]')
    ip -n host1 neighbour replace 10.0.0.50 lladdr "$address" nud stale dev ib0
    for command in takeover handback; do
        ctl 2 $command ib0
        same "$(cached 10.0.0.50)" 000001
    done
}

has_slaac() { [[ $(ip -n host2 -6 address show ib0 dynamic) == *fd09:* ]] && has_router 1024; }
has_router() { [[ $(ip -n host2 -6 route show default metric "$1") ]]; }
slaac() { ip -n host2 -json -6 address show ib0 dynamic | jq -c '[.[0].addr_info[].local | values]'; }

test_slaac_goes_on() {
    local before
    on 1 sysctl -qw net.ipv6.conf.all.forwarding=1
    echo 'interface ib0 { AdvSendAdvert on; MinRtrAdvInterval 3; MaxRtrAdvInterval 4; AdvDefaultLifetime 900; prefix fd09::/64 {}; };' >"$SCRATCH/radvd.conf"
    ip netns exec host1 radvd -n -C "$SCRATCH/radvd.conf" -p "$SCRATCH/radvd.pid" -m stderr &>"$SCRATCH/radvd.log" &
    wait_for 60 has_slaac
    wait_for 30 is_settled
    before=$(slaac)
    daemon_up
    ctl 2 takeover ib0
    has_router 1025
    wait_for 60 has_router 1024
    same "$(slaac)" "$before"
}
