# shellcheck shell=bash disable=SC2119
# Containers behind the interface, as a kernel peer on vib1 sees them.

# shellcheck source=tests/lab-suite/guests.bash
source "${BASH_SOURCE[0]%/*}/guests.bash"

test_macvlan_guests_beside_the_host() {
    ipoibd_up 2
    for guest in 21 22; do
        add_macvlan 2 $guest
        configure_guest $guest
        on $guest sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0
    done
    for address in 2 21 22; do peer_reaches_both $address; done
    tcp_is_exact 1 21 10.0.0.21 1
    tcp_is_exact 22 1 fd00::1 1
    same "$(user_qps 2 | grep -c ^qp)" 3
    for guest in 21 22; do peer_knows_guest 2 $guest fd00::$guest; done

    # The group stays until its last listener has gone, whichever protocol version each speaks.
    on 22 sysctl -qw net.ipv4.conf.eth0.force_igmp_version=2 net.ipv6.conf.eth0.force_mld_version=1
    for guest in 21 22; do guest_groups add $guest $GROUP $GROUP6; done
    wait_group_answers 1 $GROUP
    wait_group_answers 1 $GROUP6
    guest_groups delete 21 $GROUP $GROUP6
    on 1 ping -q -L -I ib0 -c 30 -i 0.1 -w 60 $GROUP >"$SCRATCH/ping.log"
    is_attached 2 $GROUP_MGID
    is_attached 2 $GROUP6_MGID
    guest_groups delete 22 $GROUP $GROUP6
    wait_for 30 is_detached 2 $GROUP_MGID
    wait_for 30 is_detached 2 $GROUP6_MGID

    on 21 sysctl -qw net.ipv6.conf.eth0.dad_transmits=10
    ip -n host21 address add fd00::1/64 dev eth0
    wait_for 30 has_address 21 'fd00::1/64 scope global dadfailed'

    ip -n host22 -batch - <<END
link add link eth0 name tagged up type vlan id 5
address add 10.5.0.22/24 dev tagged
END
    fails reaches 22 10.5.0.1
    report_has 2 stats '.interfaces[0].drops.tx_unsupported > 0'
}

test_bridged_guest_outlives_the_queue_pair() {
    bridge_up 2
    add_veth 2 21 1500
    peer_reaches_both 2
    peer_reaches_both 21
    tcp_is_exact 1 21 10.0.0.21 1
    tcp_is_exact 21 1 fd00::1 1

    # The bridge snoops, and must still pass a guest's multicast to listeners on the fabric.
    listen 1 $GROUP
    wait_for 30 reaches 21 $GROUP -L -I eth0

    hca_unplug 2
    wait_for 30 status_is 2 state down
    hca_plug 2
    wait_up 2
    wait_for 30 peer_knows 10.0.0.2 "$(qpn_bytes "$(status 2 qpn)")"
    for address in 10.0.0.21 fd00::21; do wait_for 30 peer_knows_guest 2 21 $address; done
}

# outlasts_restart I N SIGNAL: guest N is reachable and has its groups when the daemon is back.
outlasts_restart() {
    ipoibd_stop "$1" "$3"
    ipoibd_start "$1" --persist
    wait_up "$1"
    # This comes first, since the peer shows itself when it asks for the host.
    [[ ! $(ip -n "host$2" route show default) ]] || reaches_the_world "$2"
    peer_reaches_both "$1"
    peer_reaches_both "$2"
    wait_group_answers 1 "239.1.2.$2"
    wait_group_answers 1 "ff05::$2"
}

# Guest 21 is on a macvlan of host 2, and guest 31 on the bridge of host 3.
add_silent_guests() {
    local guest
    ipoibd_start 2 --persist
    wait_up 2
    ip -n host2 -batch - <<<$'address add 10.0.0.2/24 dev ipoib0\naddress add fd00::2/64 dev ipoib0'
    add_macvlan 2 21
    configure_guest 21
    bridge_up 3
    add_veth 3 31
    for guest in 21 31; do
        silence $guest
        peer_reaches_both $guest
        guest_groups add $guest 239.1.2.$guest ff05::$guest
        wait_group_answers 1 239.1.2.$guest
    done
    wait_reaches 1 10.0.0.2
    wait_reaches 1 10.0.0.3
}

test_silent_guests_outlast_the_daemon() {
    add_silent_guests
    outlasts_restart 2 21 TERM
    # The rows of a peer's earlier QPNs go as soon as the new ones are announced.
    wait_reaches 2 10.0.0.3
    behind_gateway 31
    wait_for 30 grep -q qpn "$(socket_of 3).ipoib0.guests"
    outlasts_restart 3 31 KILL
    report_has 2 neighbours "[.neighbours[] | select(.lid == $(port_lid 3)) | .qpn] |
        sort == ([$(status 3 qpn), $(guest_qpn 3 31)] | sort)"
}

has_two_sockets() { [[ $(on "$1" ss -Hlun 'sport = 7000' | wc -l) == 2 ]]; }

test_the_host_is_unreachable_with_guests_only() {
    local address own socket
    ipoibd_start 2 --guests-only
    wait_up 2
    add_macvlan 2 21
    configure_guest 21
    peer_reaches_both 21
    same "$(ip -n host2 -o address show ipoib0)" ''

    # The host has addresses elsewhere, and sockets that take whatever reaches them.
    ip -n host2 -batch - <<END
link add other up type veth peer other-end
link set other-end up
address add 10.0.0.99/24 dev other
address add fd00::99/64 dev other nodad
END
    on 2 sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0
    for address in 2 21; do
        # An IPv6 socket would get no IPv4 multicast without a join.
        for socket in UDP4-RECV:7000 UDP6-RECV:7000,ipv6only; do
            ip netns exec host$address socat -u $socket - >>"$SCRATCH/heard$address.log" &
        done
        wait_for 30 has_two_sockets $address
    done
    fails reaches 1 10.0.0.99
    fails reaches 1 fd00::99
    # A node on the partition can guess the link-layer address of the interface itself.
    own=$(ip -n host1 -json neigh show 10.0.0.21 | jq -r '.[0].lladdr')
    for address in 10.0.0.99 fd00::99; do
        ip -n host1 neigh replace $address dev ib0 lladdr "00:$(qpn_bytes "$(status 2 qpn)"):${own:12}"
    done
    on 1 /usr/bin/python3 "$FRAMES" without-source ib0 7000 255.255.255.255 224.0.0.1
    wait_event heard21 '^from nobody to 255.255.255.255$'
    wait_event heard21 '^from nobody to 224.0.0.1$'
    for address in 10.0.0.99 '[fd00::99]' 10.0.0.255 255.255.255.255 224.0.0.1 '[ff02::1]' 10.0.0.21; do
        on 1 socat -u - "UDP-DATAGRAM:$address:7000,broadcast,so-bindtodevice=ib0" <<<"$address"
    done
    wait_event heard21 '^10.0.0.21$'
    wait_event heard21 '^255.255.255.255$'
    same "$(<"$SCRATCH/heard2.log")" ''
    report_has 2 stats '.interfaces[0].drops.rx_guests_only >= 2'
}

test_each_guest_gets_its_own_lease_and_slaac_address() {
    on 1 sysctl -qw net.ipv6.conf.all.forwarding=1
    on 1 dnsmasq -k -C /dev/null -p0 -i ib0 -u root --no-ping --log-facility="$SCRATCH/dnsmasq.log" \
        --pid-file= --dhcp-leasefile="$SCRATCH/leases" --dhcp-range=10.0.0.100,10.0.0.199 \
        --enable-ra --dhcp-range=fd00::,ra-only &
    ipoibd_up 2
    local guest leases=()
    for guest in 21 22; do
        add_macvlan 2 $guest
        ip -n host$guest link set eth0 up
        on $guest busybox udhcpc -q -n -t 30 -T 1 -i eth0 -s /bin/true &>"$SCRATCH/udhcpc$guest.log"
        leases+=("$(sed -n 's/.*lease of \([0-9.]*\) obtained.*/\1/p' "$SCRATCH/udhcpc$guest.log")")
        ip -n host$guest address add "${leases[-1]}/24" dev eth0
        wait_reaches 1 "${leases[-1]}"
    done
    [[ ${leases[0]} != "${leases[1]}" ]]
    same "$(cut -d' ' -f5 "$SCRATCH/leases" | sort -u | grep -c '^ff:')" 2
    wait_for 60 has_address 21 'inet6 fd00::[0-9a-f:]*/64 scope global dynamic mngtmpaddr'
    wait_reaches 21 fd00::1
}

test_container_of_the_cni_macvlan_plugin() {
    ipoibd_up 2
    host_add 21
    on 2 env CNI_COMMAND=ADD CNI_CONTAINERID=test CNI_NETNS=/run/netns/host21 CNI_IFNAME=eth0 \
        CNI_PATH="$TOOLS/usr/lib/cni" "$TOOLS/usr/lib/cni/macvlan" >"$SCRATCH/cni.log" <<END
{"cniVersion": "1.0.0", "name": "ipoib", "type": "macvlan", "master": "ipoib0",
 "ipam": {"type": "static", "addresses": [{"address": "10.0.0.21/24"}, {"address": "fd00::21/64"}]}}
END
    peer_reaches_both 21
    tcp_is_exact 21 1 10.0.0.1 1
}

test_guest_moves_to_another_host_and_keeps_its_connection() {
    bridge_up 2
    bridge_up 3
    add_veth 2 21
    peer_reaches_both 21
    on 21 socat TCP-LISTEN:7000 PIPE &
    wait_for 30 listening 21 7000
    coproc connection { on 1 socat - TCP:10.0.0.21:7000; }
    echoes() {
        local line
        echo "$1" >&"${connection[1]}"
        read -rt 60 line <&"${connection[0]}"
        same "$line" "$1"
    }
    echoes before

    ip -n host2 link set port21 netns host3
    ip -n host3 link set port21 master br0 up
    # A migrated machine announces itself, as this does.
    on 21 arping -q -U -c1 -I eth0 10.0.0.21
    wait_for 30 peer_knows_guest 3 21 10.0.0.21
    echoes after
    report_has 2 neighbours 'all(.neighbours[]; .kind != "guest" or all(.ips[]; . != "10.0.0.21"))'
    wait_reaches 21 fd00::1
}
