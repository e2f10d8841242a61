# shellcheck shell=bash disable=SC2154
# ipoibd doctor names each fault, from a missing module to a group that the port cannot join.

AS_NOBODY=(setpriv --reuid=65534 --regid=65534 --clear-groups)

set_up() { doctor=("$IPOIBD" doctor --socket "$(socket_of 2)" --device vib2); }

# exits_with STATUS REGEX COMMAND...
exits_with() {
    local status=0 output
    output=$("${@:3}" 2>&1) || status=$?
    contains "$output" "$2"
    same "$status" "$1"
}

odd_partitions() {
    hca_mtu 2 2048
    sm_partitions <<END
Default=0x7fff,ipoib:ALL=full;
Jumbo=0x0001,ipoib,mtu=5:ALL=full;
Plain=0x0002:ALL=full;
Fast=0x0003,ipoib,rate=17:ALL=full;
Others=0x0004,ipoib:$(port_guid 1)=full;
Limited=0x0005,ipoib:ALL=limited;
Controlled=0x0006,ipoib,Q_Key=0x80001234:ALL=full;
END
    fabric_up
}

test_host() {
    exits_with 1 "named mlx9" ctl 2 doctor --device mlx9
    exits_with 1 "vib2 has no port 2" "${doctor[@]}" --port 2
    rmmod ib_umad
    exits_with 1 "modprobe ib_umad" "${doctor[@]}"
    modprobe ib_umad
    chmod 600 /dev/infiniband/*
    exits_with 1 "let this user read and write it" "${AS_NOBODY[@]}" "${doctor[@]}"
    chmod 666 /dev/infiniband/*
    exits_with 1 "ulimit -l" prlimit --memlock=65536 "${AS_NOBODY[@]}" "${doctor[@]}"
    exits_with 1 "FAULT.*TAP" prlimit --memlock=unlimited "${AS_NOBODY[@]}" "${doctor[@]}"
}

test_port() {
    exits_with 1 "no subnet manager has configured it" "${doctor[@]}"
    fabric_up
    exits_with 0 "$BROADCAST has Q_Key 0x00000b1b, MTU 2048" "${doctor[@]}"
    drop_sa 2 tx all
    exits_with 1 "does not answer" "${doctor[@]}"
    drop_sa 2 tx 0
    sm_stop
    exits_with 1 "does not answer" "${doctor[@]}"
    cable_pull 2
    exits_with 1 "check the cable" "${doctor[@]}"
}

test_partitions() {
    odd_partitions
    exits_with 1 "the group's MTU is 4096 and this port's is 2048" "${doctor[@]}" --pkey 0x1
    exits_with 1 "partition 0x8002 has no broadcast group" "${doctor[@]}" --pkey 0x2
    exits_with 1 "the group's rate is 200 Gb/s" "${doctor[@]}" --pkey 0x3
    exits_with 1 "P_Key 0x8004 is not in the port's table" "${doctor[@]}" --pkey 0x4
    exits_with 0 "limited member" "${doctor[@]}" --pkey 0x5
    exits_with 1 "grant CAP_NET_RAW" setpriv --bounding-set=-net_raw "${doctor[@]}" --pkey 0x6
}

test_sends_only_gets() {
    fabric_up
    capture_start
    exits_with 0 "nothing stops IPoIB" "${doctor[@]}"
    capture_stop "$SCRATCH/doctor.pcap"
    same "$(tshark -r "$SCRATCH/doctor.pcap" -Y "infiniband.lrh.slid == $(port_lid 2)" \
        -T fields -e infiniband.mad.method 2>/dev/null | sort -u)" 0x01
}

test_agrees_with_the_daemon() {
    local reason="the group's MTU is 4096 and this port's is 2048"
    odd_partitions
    ipoibd_up 1
    exits_with 0 "ipoib0 is up" ctl 1 doctor
    ipoibd_start 2 --pkey 0x1
    wait_for 30 status_is 2 reason "$reason"
    exits_with 1 "FAULT.*$reason" ctl 2 doctor
    wait_event ipoibd2 "$reason"
}

test_checks_every_port_and_warns() {
    local report
    fabric_up
    cable_pull 3
    exits_with 1 "vib3 port 1: the port is down" ctl 2 doctor

    printf '[[interface]]\nname = "rail%s"\ndevice = "vib%s"\naddresses = ["10.0.0.%s/24"]\n' \
        1 1 1 2 2 2 >"$SCRATCH/rails.toml"
    ipoibd_launch 2 --config "$SCRATCH/rails.toml"
    wait_up 2
    report=$(ctl 2 doctor)
    fails grep WARN <<<"$report"
    contains "$report" 'vib3 port 1 has no interface; the port is down'

    # ib0 is raised, as NetworkManager would.
    ipoib_up 2
    wait_event ipoibd2 'DHCP identifier'
    exits_with 0 'WARN .*ib0 is up .* DHCP identifier' ctl 2 doctor
    exits_with 0 'unmanaged-devices=type:infiniband' on 2 "$IPOIBD" doctor --socket /none --device vib2
}

# table LINE...: writes the file that `examine` and `check` read.
table() { printf '%s\n' '[[interface]]' 'device = "vib2"' "$@" >"$SCRATCH/next.toml"; }
examine() { on 2 "$IPOIBD" doctor --socket "$(socket_of 2)" --config "$SCRATCH/next.toml" "$@"; }
check() { on 2 "$IPOIBD" check-config --this-host "$SCRATCH/next.toml"; }

# faults_are STEPS: the JSON and the exit status both say so.
faults_are() {
    local report status=0
    report=$(examine --json 2>/dev/null) || status=$?
    same "$(jq -r '"\(.ok) \([.steps[] | select(.outcome == "fault").step] | join(","))"' <<<"$report") $status" \
        "$([[ $1 ]] && echo "false $1 1" || echo "true  0")"
}

test_a_file_s_partition_name_and_mtu() {
    local address='addresses = ["10.0.0.2/24"]'
    sm_partitions <<<$'Default=0x7fff,ipoib:ALL=full;\nStorage=0x0001,ipoib:ALL=full;\nPlain=0x0002:ALL=full;'
    host_add 2
    table 'pkey = 4'
    exits_with 0 'P_Key 0x8004 cannot be checked: .*no subnet manager' check
    fabric_up
    kernel_up 1
    kernel_up 2
    capture_start

    exits_with 1 'P_Key 0x8004 is not in the port' check
    faults_are P_Key
    table 'pkey = 2'
    exits_with 0 'doctor --config FILE` asks' check
    faults_are 'broadcast group'
    table 'pkey = 1' "$address"
    exits_with 1 'ib0 has 10.0.0.2 in partition 0xffff, and the file has it in 0x8001' check
    faults_are P_Key
    table 'pkey = 1' 'name = "ib0"'
    faults_are name
    exits_with 1 'has the name, on another port or partition' check
    table 'mtu = 2045'
    exits_with 0 'WARN +MTU .*allows 2044' examine

    ip -n host2 link set ib0 mtu 1500
    ip -n host2 route add default via 10.0.0.1 table 7
    table 'name = "ib0"' "$address"
    exits_with 0 'lower MTU 1500.*ipoibd takeover ib0.*has fd00::2/64 now.*via 10.0.0.1 table 7 now' \
        tr '\n' ' ' <<<"$(examine)"
    faults_are ''

    capture_stop "$SCRATCH/doctor.pcap"
    same "$(tshark -r "$SCRATCH/doctor.pcap" -T fields -e infiniband.mad.method \
        -Y "infiniband.lrh.slid == $(port_lid 2) && infiniband.mad.method == 0x15" 2>/dev/null)" ''
    wait_reaches 1 10.0.0.2
}

has_route() { [[ $(ip -n host2 route show table all) == *"$1"* ]]; }

# The daemon then runs the same file, and the kernel must refuse just the routes that doctor has.
test_a_file_s_routes() {
    local predicted route
    fabric_up
    host_add 2
    ip -n host2 address add 192.168.0.2/32 dev lo
    table 'addresses = ["10.0.0.2/24", "fd00::2/64"]' 'routes = [
        { to = "10.0.1.1", table = 7 }, { to = "fd01::/64", table = 7 }, { to = "10.0.2.0/24" },
        { to = "10.1.0.0/16", via = "10.0.0.1", table = 8 }, { to = "10.2.0.0/16", via = "10.0.1.1", table = 7 },
        { to = "10.3.0.0/16", via = "10.0.2.1", table = 8 }, { to = "10.4.0.0/16", src = "192.168.0.2" },
        { to = "fd11::/64", via = "fe80::1" }, { to = "fd12::/64", via = "fd01::1", table = 7 },
        { to = "10.91.0.0/16", via = "10.0.1.1" }, { to = "10.92.0.0/16", via = "10.0.1.1", table = 8 },
        { to = "10.93.0.0/16", via = "10.0.0.255" }, { to = "10.94.0.0/16", src = "10.0.0.9" },
        { to = "10.95.0.0/16", via = "169.254.0.1" }, { to = "fd91::/64", via = "fd01::1" },
        { to = "fd92::/64", via = "fd00::2" }, { to = "fd93::/64", src = "fd00::9" }]'
    exits_with 0 'warning: ipoib0: the gateway 10.0.1.1 .* is not on the link' check
    predicted=$(examine --json 2>/dev/null || true)
    same "$(jq -r '[.steps[] | select(.outcome == "fault").text | capture("route to (?<to>[^/]*)").to] | join(" ")' \
        <<<"$predicted")" '10.91.0.0 10.92.0.0 10.93.0.0 10.94.0.0 10.95.0.0 fd91:: fd92:: fd93::'

    ipoibd_launch 2 --config "$SCRATCH/next.toml"
    wait_up 2
    for route in 10.{1,2,3,4}.0.0/16 fd1{1,2}::/64; do wait_for 30 has_route "$route"; done
    wait_for 30 report_has 2 status '.interfaces[0].problems | length == 8'
    fails grep -E '^(10\.9|fd9)' <<<"$(ip -n host2 route show table all)"

    # Beside the daemon that runs it, a sound file passes.
    table 'addresses = ["10.0.0.2/24"]'
    faults_are ''
    kill -STOP "${daemons[2]}"
    faults_are daemon
    kill -CONT "${daemons[2]}"
}
