# shellcheck shell=bash disable=SC2119
# What guests can do on an Ethernet, they can do behind the interface.

# shellcheck source=tests/lab-suite/guests.bash
source "${BASH_SOURCE[0]%/*}/guests.bash"

test_a_guest_is_a_gateway_and_takes_nothing_by_its_source_address() {
    ipoibd_up 2
    add_macvlan 2 21
    configure_guest 21
    # The host would forward what is not its own by its default route.
    on 2 sysctl -qw net.ipv4.ip_forward=1
    ip -n host2 -batch - <<END
link add other up type veth peer other-end
link set other-end up
address add 192.0.2.2/24 dev other
route add default via 192.0.2.1
END
    ip -n host21 -batch - <<END
link set lo up
route add local 10.9.0.0/24 dev lo
address add fd09::5/128 dev lo
END
    ip -n host1 -batch - <<END
route add 10.9.0.0/24 via 10.0.0.21
route add fd09::/64 via fd00::21
route add 192.0.2.0/24 via 10.0.0.2
END
    peer_reaches_both 21
    for address in 10.9.0.{5,77} fd09::5; do reaches 1 "$address" -W10; done
    # Nor does the host forward a broadcast for a subnet that only the guest is in.
    ip -n host21 address add 10.0.1.21/24 dev eth0
    on 21 socat -u - UDP-DATAGRAM:10.0.1.255:9,broadcast <<<local
    tcp_is_exact 1 21 10.9.0.9 1
    same "$(on 2 nstat -asz IpForwDatagrams | awk 'NR == 2 { print $2 }')" 0

    wait_reaches 1 192.0.2.2
    on 21 socat -u - UDP-DATAGRAM:10.0.0.1:9,ip-transparent,bind=192.0.2.2 <<<stolen
    ip -n host21 link delete eth0
    reaches 1 192.0.2.2 -W10
}

test_a_replaced_pod_is_found_whether_or_not_it_speaks() {
    local address
    ipoibd_up 2
    add_macvlan 2 21
    configure_guest 21
    silence 21
    on 2 sysctl -qw net.ipv{4,6}.neigh.ipoib0.delay_first_probe_time=3600
    for address in 10.0.0.21 fd00::21; do wait_reaches 1 $address && wait_reaches 2 $address; done

    # This one probes for its IPv6 address, and the peer is told with no traffic.
    ip -n host21 link delete eth0
    add_macvlan 2 21
    configure_guest 21
    wait_for 30 has_new_qpn fd00::21 "$(ip -n host1 neigh show fd00::21 | cut -d' ' -f5)"
    for address in 10.0.0.21 fd00::21; do wait_reaches 1 $address && wait_reaches 2 $address; done

    # This one says nothing, and is on another node.
    ipoibd_up 3
    ip -n host21 link delete eth0
    add_macvlan 3 21
    on 21 sysctl -qw net.ipv6.conf.eth0.{accept_dad,router_solicitations}=0
    configure_guest 21
    peer_reaches_both 21
}

has_new_qpn() { ! peer_knows "$1" "$2"; }

test_a_machine_that_sends_only_reverse_arp_is_found_by_all() {
    local address host
    bridge_up 2
    bridge_up 3
    add_veth 2 21
    silence 21
    for host in 2 3; do on $host sysctl -qw net.ipv{4,6}.neigh.br0.delay_first_probe_time=3600; done
    for host in 1 2 3; do wait_reaches $host 10.0.0.21 && wait_reaches $host fd00::21; done
    guest_groups add 21 $GROUP

    migrate 21 2 3
    for address in 10.0.0.21 fd00::21; do wait_for 30 peer_knows_guest 3 21 $address; done
    for host in 1 2 3; do wait_reaches $host 10.0.0.21 && wait_reaches $host fd00::21; done
    wait_group_answers 1 $GROUP
}

test_a_machine_keeps_a_gateway_that_its_new_host_has_never_met() {
    bridge_up 2
    add_veth 2 21
    behind_gateway 21
    ipoibd_start 3
    wait_up 3
    on 3 sysctl -qw net.ipv6.conf.{all,default}.disable_ipv6=1
    ip -n host3 -batch - <<<$'link add br0 up type bridge\nlink set ipoib0 master br0'
    migrate 21 2 3
    reaches_the_world 21
}

test_an_ipvlan_in_another_namespace_has_ipv6_multicast_and_its_own_lease() {
    on 1 dnsmasq -k -C /dev/null -p0 -i ib0 -u root --no-ping --log-facility="$SCRATCH/dnsmasq.log" \
        --pid-file= --dhcp-leasefile="$SCRATCH/leases" --dhcp-range=10.0.0.100,10.0.0.199 \
        --dhcp-host=id:pod,10.0.0.21 --dhcp-host=id:node,10.0.0.50 &
    ipoibd_up 2 --persist
    host_add 21
    ip -n host2 link add link ipoib0 name eth0 netns host21 type ipvlan mode l2
    ip -n host21 link set eth0 up
    lease() { on "$1" busybox udhcpc -q -n -t 30 -T 1 -s /bin/true -i "$2" -C -x "0x3d:$3" "${@:4}" 2>&1; }
    contains "$(lease 21 eth0 00706f64 -B)" 'lease of 10.0.0.21 '
    contains "$(lease 2 ipoib0 006e6f6465)" 'lease of 10.0.0.50 '

    configure_guest 21
    silence 21
    wait_reaches 2 10.0.0.21
    guest_groups add 21 $GROUP $GROUP6
    for _ in first again; do
        peer_reaches_both 21
        wait_group_answers 1 $GROUP
        wait_group_answers 1 $GROUP6
        ipoibd_stop 2
        ipoibd_up 2 --persist
    done
    same "$(user_qps 2 | grep -c ^qp)" 1
    wait_reaches 21 10.0.0.2
    wait_reaches 2 fd00::21
}

test_a_macvtap_and_a_routed_ipvlan() {
    modprobe macvtap
    ipoibd_up 2
    host_add 21
    ip -n host2 link add link ipoib0 name eth0 netns host21 type macvtap mode vepa
    configure_guest 21
    peer_reaches_both 21
    peer_knows_guest 2 21 fd00::21
    ip -n host21 link delete eth0

    # Peers reach this kind through its host, as their gateway.
    host_add 22
    ip -n host2 link add link ipoib0 name eth0 netns host22 type ipvlan mode l3
    ip -n host22 -batch - <<END
link set eth0 up
address add 10.9.0.22/32 dev eth0
address add fd09::22/128 dev eth0
route add default dev eth0
route add ::/0 dev eth0
END
    ip -n host1 -batch - <<<$'route add 10.9.0.0/24 via 10.0.0.2\nroute add fd09::/64 via fd00::2'
    wait_reaches 1 fd09::22
    tcp_is_exact 1 22 10.9.0.22 1
}

test_a_pod_and_its_host_reach_each_other() {
    ipoibd_up 2
    # The host finds even a pod that has never spoken.
    add_macvlan 2 22
    on 22 sysctl -qw net.ipv6.conf.eth0.disable_ipv6=1
    ip -n host22 -batch - <<<$'link set eth0 up\naddress add 10.0.0.22/24 dev eth0'
    reaches 2 10.0.0.22 -W10

    add_macvlan 2 21
    configure_guest 21
    wait_reaches 21 fd00::2
    tcp_is_exact 21 2 10.0.0.2 1
    tcp_is_exact 2 21 fd00::21 1
    silence 21
    guest_groups add 21 $GROUP6
    listen 2 $GROUP
    wait_reaches 21 10.0.0.255 -b -L
    wait_group_answers 2 $GROUP6
    wait_reaches 21 $GROUP -L -I eth0
    # Nobody hears anything twice.
    fails contains "$(on 2 ping -c3 -i0.2 -L -I ipoib0 $GROUP6; on 21 ping -c3 -i0.2 -L -I eth0 $GROUP)" DUP
    ip -n host21 address add fd00::2/64 dev eth0
    wait_for 30 has_address 21 'fd00::2/64 scope global dadfailed'
}

spray_is_refused() {
    on 22 /usr/bin/python3 "$FRAMES" spray eth0 4500
    report_has 2 stats '.interfaces[0].counters.guests_refused > 0'
}

test_a_spray_of_macs_cuts_nobody_off() {
    bridge_up 2
    add_veth 2 21
    add_veth 2 22
    peer_reaches_both 21
    wait_for 200 spray_is_refused
    report_has 2 stats '.interfaces[0].gauges.guests | . >= 4096 and . < 4110'
    add_veth 2 23
    for address in 2 21 23; do peer_reaches_both $address; done
    # Only those that have answered are kept for the next run.
    same "$(jq -c '[.guests[].ip | select(startswith("10.9."))]' "$(socket_of 2).ipoib0.guests")" '[]'
}
