# shellcheck shell=bash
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
