# shellcheck shell=bash disable=SC2119
# Ethernet's failover tools on top of the daemon, as a kernel peer on vib1 sees them.

# shellcheck source=tests/lab-suite/tools.bash
source "${BASH_SOURCE[0]%/*}/tools.bash"

VIRTUAL=(10.0.0.100 fd00::100)

set_up() {
    fabric_up
    kernel_up 1
    # The peer never asks again of its own accord, so only an announcement can move an address.
    on 1 sysctl -qw net.ipv{4,6}.neigh.ib0.{base_reachable_time_ms=3600000,delay_first_probe_time=3600}
}

# peer_points_at ADDRESS I: the peer's neighbour entry has the GUID of vibI.
peer_points_at() { [[ $(ip -n host1 neigh show "$1") == *":b2:c3:00:${2}1 "* ]]; }

active_slave_is() { [[ $(on 2 cat /sys/class/net/bond0/bonding/active_slave) == "$1" ]]; }

bond_answers() {
    wait_reaches 1 10.0.0.2
    wait_reaches 1 fd00::2
    wait_group_answers 1 239.1.2.3
    wait_group_answers 1 ff05::77
}

# Host 2 gets a bond over vib2, which is active, and vib3.
bond_up() {
    modprobe bonding max_bonds=0
    printf '[[interface]]\nname = "ipoib%s"\ndevice = "vib%s"\n' 2 2 3 3 >"$SCRATCH/two.toml"
    ipoibd_launch 2 --config "$SCRATCH/two.toml"
    on 2 sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0
    bond_add mtu 2044 type bond mode active-backup miimon 50
    ip -n host2 -batch - <<END
address add 10.0.0.2/24 dev bond0
address add fd00::2/64 dev bond0
END
    change_groups add 2 bond0 239.1.2.3 ff05::77
    wait_up 2
    # The bond sees a carrier only at its next poll.
    wait_for 30 ip -n host2 link set bond0 type bond active_slave ipoib2
}

test_active_backup_bond_over_two_adapters() {
    bond_up
    bond_answers
    # The spare has joined beforehand, so that a failover waits for no SA.
    wait_for 30 is_attached 3 ff12:401b:ffff::f01:203

    local from to
    for move in '2 3' '3 2'; do
        read -r from to <<<"$move"
        cable_pull "$from"
        wait_for 30 active_slave_is "ipoib$to"
        bond_answers
        peer_points_at 10.0.0.2 "$to"
        peer_points_at fd00::2 "$to"
        cable_plug "$from"
        wait_up 2
    done
    tcp_is_exact 1 2 10.0.0.2 1
}

test_a_guest_moves_with_its_bond() {
    local address
    modprobe macvlan
    bond_up
    host_add 21
    ip -n host2 link add link bond0 name eth0 netns host21 type macvlan mode bridge
    ip -n host21 -batch - <<END
link set eth0 up
address add 10.0.0.21/24 dev eth0
address add fd00::21/64 dev eth0 nodad
END
    change_groups add 21 eth0 239.3.2.1
    for address in 10.0.0.21 fd00::21; do wait_reaches 1 $address; done
    wait_for 30 is_attached 3 ff12:401b:ffff::f03:201

    # The guest sends nothing of its own accord.
    on 21 sysctl -qw net.ipv{4,6}.neigh.eth0.delay_first_probe_time=3600
    cable_pull 2
    for address in 10.0.0.21 fd00::21; do
        wait_for 30 peer_points_at $address 3
        wait_reaches 1 $address
    done
}

host_points_at() { [[ $(ip -n "host$1" neigh show "$2") == *" $3 "* ]]; }

# mac_of I J: the MAC by which host I knows the interface on vibJ.
mac_of() { ctl "$1" neighbours --json | jq -r ".neighbours[] | select(.lid == $(port_lid "$2")) | .mac"; }

test_gratuitous_arp_in_both_forms_and_directions() {
    ipoibd_up 2
    ipoibd_up 3
    on 2 arping -q -f -w 30 -I ipoib0 10.0.0.3
    on 2 arping -q -f -w 30 -I ipoib0 10.0.0.1
    fails on 2 arping -q -D -c 3 -I ipoib0 10.0.0.3

    # Without the address on an interface, arping's is the only announcement.
    for host in 1 2 3; do on $host sysctl -qw net.ipv4.ip_nonlocal_bind=1; done
    on 1 sysctl -qw net.ipv4.conf.ib0.arp_accept=1
    on 2 sysctl -qw net.ipv4.conf.ipoib0.arp_accept=1
    on 2 arping -q -U -c1 -I ipoib0 10.0.0.100
    wait_for 30 peer_points_at 10.0.0.100 2
    on 3 arping -q -A -c1 -I ipoib0 10.0.0.100
    wait_for 30 peer_points_at 10.0.0.100 3
    wait_for 30 host_points_at 2 10.0.0.100 "$(mac_of 2 3)"
    on 1 arping -q -A -c1 -I ib0 10.0.0.100
    wait_for 30 host_points_at 2 10.0.0.100 "$(mac_of 2 1)"
    on 3 arping -q -U -c1 -I ipoib0 10.0.0.100
    wait_for 30 host_points_at 2 10.0.0.100 "$(mac_of 2 3)"
    on 1 arping -q -U -c1 -I ib0 10.0.0.100
    wait_for 30 host_points_at 2 10.0.0.100 "$(mac_of 2 1)"
}

# keepalived_start I PRIORITY [SETTING]
keepalived_start() {
    local files=$SCRATCH/keepalived$1 family
    for family in 0 1; do
        cat <<END
vrrp_instance family$family {
    interface ipoib0
    version 3
    virtual_router_id $((family + 7))
    priority $2
    advert_int 1
    ${3:-}
    virtual_ipaddress {
        ${VIRTUAL[family]}
    }
}
END
    done >"$files.conf"
    ip netns exec "host$1" keepalived --vrrp --dont-fork --log-console --no-syslog --use-file "$files.conf" \
        --pid "$files.pid" --vrrp_pid "$files-vrrp.pid" &>"$files.log" &
}

holds_none() { [[ ! $(ip -n "host$1" -o address) =~ 10.0.0.100|fd00::100 ]]; }

virtual_addresses_are_at() {
    local address
    for address in "${VIRTUAL[@]}"; do
        wait_reaches 1 "$address"
        wait_for 30 peer_points_at "$address" "$1"
        wait_reaches 1 "$address"
    done
}

vrrp_fails_over() {
    ipoibd_up 2
    ipoibd_up 3
    keepalived_start 3 100 "$@"
    virtual_addresses_are_at 3
    # The backup yields only if the other's advertisements reach it.
    keepalived_start 2 200 "$@"
    wait_for 60 holds_none 3
    virtual_addresses_are_at 2
    cable_pull 2
    virtual_addresses_are_at 3
}

test_keepalived() { vrrp_fails_over; }

test_keepalived_with_its_virtual_mac() {
    modprobe macvlan
    vrrp_fails_over use_vmac
}
