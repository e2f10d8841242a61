# shellcheck shell=bash disable=SC2119,SC2034
# Makes containers behind the interface, for a kernel peer on vib1.
# Guest N is the namespace hostN, with 10.0.0.N and fd00::N on eth0.

# shellcheck source=tests/lab-suite/tools.bash
source "${BASH_SOURCE[0]%/*}/tools.bash"

FRAMES=${BASH_SOURCE[0]%/*}/frames.py
GROUP=239.1.2.3
GROUP_MGID=ff12:401b:ffff::f01:203
GROUP6=ff05::77
GROUP6_MGID=ff12:601b:ffff::77

set_up() {
    modprobe -a macvlan ipvlan bridge veth 8021q
    fabric_up
    kernel_up 1
}

configure_guest() {
    ip -n "host$1" -batch - <<END
link set eth0 mtu ${2:-2044} up
address add 10.0.0.$1/24 dev eth0
address add fd00::$1/64 dev eth0
END
}

# add_macvlan I N: guest N on the interface of host I, not yet configured.
add_macvlan() {
    host_add "$2"
    ip -n "host$1" link add link ipoib0 name eth0 netns "host$2" type macvlan mode bridge
}

# bridge_up I: the host's addresses are on a bridge, of which the interface is a port.
bridge_up() {
    ipoibd_start "$1"
    wait_up "$1"
    ip -n "host$1" -batch - <<END
link add br0 type bridge
link set ipoib0 master br0
link set br0 up
address add 10.0.0.$1/24 dev br0
address add fd00::$1/64 dev br0
END
}

# add_veth I N [MTU]: guest N on the bridge of host I.
add_veth() {
    host_add "$2"
    ip -n "host$1" link add "port$2" mtu 2044 master br0 up type veth peer eth0 netns "host$2"
    configure_guest "$2" "${3:-}"
}

peer_reaches_both() { wait_reaches 1 "10.0.0.$1" && wait_reaches 1 "fd00::$1"; }
guest_groups() { change_groups "$1" "$2" eth0 "${@:3}"; }
has_address() { [[ $(ip -n "host$1" -o address show eth0) =~ $2 ]]; }
peer_knows() { [[ $(ip -n host1 neigh show "$1") == *"$2"* ]]; }

# The QPN of guest N on host I.
guest_qpn() {
    ctl "$1" neighbours --json | jq ".neighbours[] | select(.kind == \"guest\" and any(.ips[]; . == \"10.0.0.$2\")).qpn"
}

# A QPN as it stands in a link-layer address.
qpn_bytes() { printf '%02x:%02x:%02x' $(($1 >> 16)) $(($1 >> 8 & 255)) $(($1 & 255)); }

# peer_knows_guest I N ADDRESS
peer_knows_guest() { peer_knows "$3" "$(qpn_bytes "$(guest_qpn "$1" "$2")")"; }

# migrate N FROM TO: moves guest N between two hosts' bridges as a machine, which sends only reverse
# ARP. Its link stays up, so it keeps its neighbours and does not probe again.
migrate() {
    lay_cable "$2" "$3"
    switch_over "$1" "$2"
}

lay_cable() {
    on "$1" sysctl -qw net.ipv6.conf.default.disable_ipv6=1
    ip -n "host$1" -batch - <<END
link add cable mtu 2044 up type veth peer cable mtu 2044 netns host$2
link add patch up type bridge mcast_snooping 0
link set cable master patch
END
    ip -n "host$2" link set cable master br0 up
    wait_for 30 has_carrier "$2" cable
}

switch_over() {
    ip -n "host$2" link set "port$1" master patch
    on "$1" /usr/bin/python3 "$FRAMES" reverse-arp eth0
}

# behind_gateway N: guest N reaches 192.0.2.1 and fd01::1 through the peer, and never resolves it again.
behind_gateway() {
    # A real gateway does not answer ARP for what lies beyond it.
    on 1 sysctl -qw net.ipv4.conf.ib0.arp_ignore=1
    ip -n host1 -batch - <<<$'link set lo up\naddress add 192.0.2.1/32 dev lo\naddress add fd01::1/128 dev lo'
    ip -n "host$1" -batch - <<<$'route add default via 10.0.0.1\nroute add ::/0 via fd00::1'
    silence "$1"
    reaches_the_world "$1"
}

reaches_the_world() { wait_reaches "$1" 192.0.2.1 && wait_reaches "$1" fd01::1; }

# The guests never send unasked, and the peer never doubts an address that it has learnt.
silence() {
    on 1 sysctl -qw net.ipv{4,6}.neigh.ib0.delay_first_probe_time=3600
    on "$1" sysctl -qw net.ipv{4,6}.neigh.eth0.delay_first_probe_time=3600 \
        net.ipv4.icmp_echo_ignore_broadcasts=0
}
