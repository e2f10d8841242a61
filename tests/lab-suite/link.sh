# shellcheck shell=bash disable=SC2119,SC2154
# The link: traffic with the kernel's IPoIB and between daemons, and the attributes it runs with.

# pings_work FROM TO MTU: IPv4 and IPv6, at the full MTU and fragmented.
pings_work() {
    wait_reaches "$1" "10.0.0.$2" -M 'do' -s $(($3 - 28))
    wait_reaches "$1" "fd00::$2" -M 'do' -s $(($3 - 48))
    wait_reaches "$1" "10.0.0.$2" -s 20000
    wait_reaches "$1" "fd00::$2" -s 20000
}

# The emulated adapter counts what hardware would drop or refuse.
adapter_has_no_complaint() {
    local complaints='bad_|wrong_|over_mtu|malformed|short_buffer|q_full|overrun'
    same "$(counters "$1" | grep -E $complaints || true)" ""
}

fields() { ctl "$1" status --json | jq -r ".interfaces[0] | [$2] | map(tostring) | join(\" \")"; }
qpns() { user_qps "$1" | awk '$1 == "qp" { print $2 }'; }
reason_is_logged() { grep -q "$2" "$(log_of "$1")"; }

test_kernel_peer() {
    fabric_up
    kernel_up 1
    ipoibd_up 2
    same "$(fields 2 '.state, .device, .port, .gid, .lid, .qpn, .pkey, .qkey, .mtu, .sl')" \
        "up vib2 1 fe80::14:5a1:b2c3:21 $(port_lid 2) $(($(qpns 2))) 65535 $((0xb1b)) 2044 0"
    pings_work 1 2 2044
    pings_work 2 1 2044
    tcp_is_exact 1 2 10.0.0.2
    tcp_is_exact 2 1 fd00::1
    on 1 sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0
    wait_reaches 2 10.0.0.255 -b
    adapter_has_no_complaint 1
    adapter_has_no_complaint 2

    # The kernel has learnt our QPN and GID, and we its.
    local qpn
    qpn=$(qpns 2)
    contains "$(ip -n host1 neighbour show 10.0.0.2)" \
        "lladdr ..:${qpn:2:2}:${qpn:4:2}:${qpn:6:2}:fe:80:.*:b2:c3:00:21 "
    report_has 2 neighbours "any(.neighbours[]; .gid == \"fe80::14:5a1:b2c3:11\"
        and .lid == $(port_lid 1) and .state == \"reachable\")"
    report_has 2 stats '.interfaces[0].counters | .rx_bytes > 4194304 and .tx_bytes > 4194304'
    contains "$(ctl 2 groups)" "$BROADCAST"

    ip -n host2 link set ipoib0 down
    wait_for 30 sa_lacks 2 "$BROADCAST"
    ip -n host2 link set ipoib0 up
    wait_reaches 1 10.0.0.2
    same "$(qpns 2)" "$qpn"

    ipoibd_stop 2 TERM
    fails ip -n host2 link show ipoib0
    same "$(user_qps 2)" ""
    sa_lacks 2 "$BROADCAST"
    sa_lacks 2 ff12:401b:ffff::1
    [[ ! -e $(socket_of 2) ]]
}

# One has offloads and the other the plain TAP, on a link with none of OpenSM's defaults.
test_two_daemons() {
    sm_partitions <<<'Default=0x7fff,ipoib,mtu=5,rate=6,sl=3,Q_Key=0x1234,TClass=8,FlowLabel=77:ALL=full;'
    fabric_up 0 --qos
    ipoibd_up 2
    ipoibd_up 3 --offload off
    same "$(fields 2 '.mtu, .sl, .qkey, .rate_mbps')" "4092 3 $((0x1234)) 20000"
    contains "$(on 2 ethtool -k ipoib0)" '^tcp-segmentation-offload: on'
    contains "$(on 3 ethtool -k ipoib0)" '^tcp-segmentation-offload: off'
    pings_work 2 3 4092
    pings_work 3 2 4092
    tcp_is_exact 2 3 10.0.0.3
    tcp_is_exact 3 2 fd00::2

    # A group that we create has the link's attributes, so the kernel can join it.
    listen 2 239.1.2.3
    wait_for 30 sa_member 2 ff12:401b:ffff::f01:203
    local attribute record
    record=$(saquery -t 5000 MCMR --mgid ff12:401b:ffff::f01:203)
    for attribute in 'qkey\.+0x1234' 'mtu\.+0x85' 'rate\.+0x86' 'SL\.+0x3' 'TClass\.+0x8' 'FlowLabel\.+0x4d'; do
        contains "$record" "$attribute\$"
    done
    kernel_up 1
    wait_group_answers 1 239.1.2.3
    tcp_is_exact 3 1 10.0.0.1 1
    adapter_has_no_complaint 2
    adapter_has_no_complaint 3
    ipoibd_stop 3 INT
    fails ip -n host3 link show ipoib0
}

test_limited_members_and_a_controlled_qkey() {
    sm_partitions <<END
Default=0x7fff: ALL=limited, SELF=full;
Storage=0x0001,ipoib,Q_Key=0x80001234: $(port_guid 1)=full, $(port_guid 2)=limited, $(port_guid 3)=limited;
END
    fabric_up
    ipoib_add 1
    ip -n host1 link set ib0 up
    ipoib_child 1 1 10.0.0.1/24 fd00::1/64
    ipoibd_up 2 --pkey 0x8001
    ipoibd_up 3 --pkey 0x0001
    contains "$(user_qps 2)" 'RTS pkey 0x0001 qkey 0x80001234'
    is_attached 3 ff12:401b:8001::ffff:ffff
    wait_reaches 2 10.0.0.1
    wait_reaches 1 fd00::3
    # Two limited members cannot hear each other.
    fails reaches 2 10.0.0.3
    (($(counter 3 rx_bad_pkey) > 0))
}

# Each obstacle is named once, and the QP that was made before them all carries the traffic.
test_waits_for_the_fabric() {
    local qpn mac reason
    cable_pull 2
    ipoibd_start 2 --address 10.0.0.2/24
    local reasons=('port is down' 'no subnet manager' 'no broadcast group')
    wait_for 30 reason_is_logged 2 "${reasons[0]}"
    qpn=$(qpns 2)
    [[ $qpn =~ ^0x[0-9a-f]{6}$ ]]
    mac=$(status 2 mac)

    cable_plug 2
    wait_for 30 reason_is_logged 2 "${reasons[1]}"
    sm_partitions <<<'Default=0x7fff:ALL=full;'
    fabric_up
    wait_for 30 reason_is_logged 2 "${reasons[2]}"
    contains "$(fields 2 '.state, .reason')" "^down .*${reasons[2]}"
    fails has_carrier 2 ipoib0
    same "$(saquery -t 5000 MCMR --mgid "$BROADCAST")" ""

    sm_partitions <<<'Default=0x7fff,ipoib:ALL=full;'
    sm_sweep
    wait_up 2
    kernel_up 1
    wait_reaches 1 10.0.0.2
    same "$(qpns 2) $(status 2 mac)" "$qpn $mac"
    for reason in "${reasons[@]}"; do same "$(grep -c "$reason" "$(log_of 2)")" 1; done
}
