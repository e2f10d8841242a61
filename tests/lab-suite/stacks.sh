# shellcheck shell=bash disable=SC2119
# The devices that people stack above two interfaces, each through a failover. Host 2 has vib2 and
# vib3, and the kernel on vib1 is its peer.

# shellcheck source=tests/lab-suite/tools.bash
source "${BASH_SOURCE[0]%/*}/tools.bash"

set_up() {
    fabric_up
    kernel_up 1
    # The peer never asks again of its own accord, so only an announcement can move an address.
    on 1 sysctl -qw net.ipv{4,6}.neigh.ib0.{base_reachable_time_ms=3600000,delay_first_probe_time=3600}
    printf '[[interface]]\nname = "ipoib%s"\ndevice = "vib%s"\n' 2 2 3 3 >"$SCRATCH/two.toml"
    ipoibd_launch 2 --config "$SCRATCH/two.toml"
    on 2 sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0
    ip -n host2 -batch - <<<$'link set ipoib2 down\nlink set ipoib3 down'
}

# bond_up [OPTION...]: ipoib2 is the active port.
bond_up() {
    modprobe bonding max_bonds=0
    ip -n host2 -batch - <<END
link add bond0 mtu 2044 type bond mode active-backup miimon 50 $*
link set ipoib2 master bond0
link set ipoib3 master bond0
link set bond0 up
END
    wait_up 2
    wait_for 30 ip -n host2 link set bond0 type bond active_slave ipoib2
}

# give_addresses DEVICE: 10.0.0.2, fd00::2, and a group of each family.
give_addresses() {
    ip -n host2 -batch - <<END
link set $1 up
address add 10.0.0.2/24 dev $1
address add fd00::2/64 dev $1
END
    change_groups add 2 "$1" 239.1.2.3 ff05::77
}

peer_points_at() { [[ $(ip -n host1 neigh show "$1") == *":b2:c3:00:${2}1 "* ]]; }

# answers_through I ADDRESS...: the peer reaches each address at vibI, and both groups.
answers_through() {
    local address
    for address in "${@:2}"; do
        wait_reaches 1 "$address"
        wait_for 30 peer_points_at "$address" "$1"
    done
    wait_group_answers 1 239.1.2.3
    wait_group_answers 1 ff05::77
}

# fails_over ADDRESS...: from vib2 to vib3.
fails_over() {
    answers_through 2 "$@"
    # The spare has joined beforehand, so that a failover waits for no SA.
    wait_for 30 is_attached 3 ff12:401b:ffff::f01:203
    cable_pull 2
    answers_through 3 "$@"
    # An address is also resolved afresh, which needs its solicited-node group.
    ip -n host1 neighbour flush dev ib0
    answers_through 3 "$@"
}

mtu_is() { [[ $(on 2 cat /sys/class/net/ipoib3/mtu) == "$1" ]]; }

test_a_team_whose_mac_follows_its_active_port() {
    modprobe -a team team_mode_activebackup
    mkdir -p /run/teamd
    ip -n host2 link add team0 mtu 2044 type team
    ip netns exec host2 teamd --take-over --team-dev team0 --no-quit-destroy --config '{
        "runner": {"name": "activebackup", "hwaddr_policy": "by_active"},
        "link_watch": {"name": "ethtool"},
        "ports": {"ipoib2": {"prio": 10}, "ipoib3": {}}}' &>"$SCRATCH/teamd.log" &
    wait_up 2
    give_addresses team0
    fails_over 10.0.0.2 fd00::2
    tcp_is_exact 1 2 fd00::2 1

    # The kernel lets nobody but the team change the MTU of a team's port.
    sm_partitions <<<'Default=0x7fff,ipoib,mtu=5:ALL=full;'
    sm_restart
    wait_for 60 report_has 2 status '.interfaces[1] |
        .state == "up" and .mtu == 2044 and any(.problems[]; test("ip link set team0 mtu 4092"))'
    mtu_is 2044
    ip -n host2 link set ipoib3 nomaster
    ip -n host2 link set ipoib3 up
    wait_for 30 report_has 2 status '.interfaces[1] | .mtu == 4092 and .problems == []'
    mtu_is 4092
}

test_a_bond_whose_mac_follows_its_active_port_keeps_its_lease() {
    local mac udhcpc
    bond_up fail_over_mac active
    give_addresses bond0
    on 1 dnsmasq -C /dev/null -p0 -i ib0 -u root --no-ping --pid-file= \
        --log-facility="$SCRATCH/dnsmasq.log" --dhcp-leasefile="$SCRATCH/leases" \
        --dhcp-range=10.0.0.200,10.0.0.249 --dhcp-host=id:ff:00:00:00:01:00:04:0a:0b,10.0.0.42
    cat >"$SCRATCH/hook" <<END
#!/bin/sh
[ "\$1" != bound ] || ip address replace "\$ip/24" dev bond0
echo "\$1 \$ip" >>$SCRATCH/events.log
END
    chmod +x "$SCRATCH/hook"
    ip netns exec host2 busybox udhcpc -f -t 30 -T 2 -i bond0 -s "$SCRATCH/hook" \
        -C -x 0x3d:ff0000000100040a0b &>"$SCRATCH/udhcpc.log" &
    udhcpc=$!
    wait_event events 'bound 10.0.0.42'

    mac=$(on 2 cat /sys/class/net/bond0/address)
    fails_over 10.0.0.42 fd00::2
    [[ $(on 2 cat /sys/class/net/bond0/address) != "$mac" ]]
    kill -USR1 $udhcpc
    wait_for 60 grep -q '^renew ' "$SCRATCH/events.log"
    same "$(grep -v deconfig "$SCRATCH/events.log" | cut -d' ' -f2 | sort -u)" 10.0.0.42
    same "$(cut -d' ' -f3,5 "$SCRATCH/leases")" '10.0.0.42 ff:00:00:00:01:00:04:0a:0b'
    fails grep -q NAK "$SCRATCH/dnsmasq.log"
}

test_a_bridge_with_a_guest_on_a_bond() {
    modprobe -a bridge veth
    bond_up
    host_add 21
    ip -n host2 -batch - <<END
link add br0 type bridge
link set bond0 master br0
link add guest mtu 2044 up master br0 type veth peer eth0 netns host21 mtu 2044
END
    ip -n host21 -batch - <<END
link set eth0 up
address add 10.0.0.21/24 dev eth0
address add fd00::21/64 dev eth0 nodad
END
    give_addresses br0
    fails_over 10.0.0.2 fd00::2 10.0.0.21 fd00::21
}

test_the_hosts_own_macvlan_and_ipvlan_on_a_bond() {
    modprobe -a macvlan ipvlan
    bond_up
    ip -n host2 link add link bond0 name macvlan0 type macvlan mode bridge
    give_addresses macvlan0
    fails_over 10.0.0.2 fd00::2

    # The kernel does not allow a macvlan and an ipvlan on one device together.
    change_groups delete 2 macvlan0 239.1.2.3 ff05::77
    ip -n host2 link delete macvlan0
    ip -n host2 link add link bond0 name ipvlan0 type ipvlan mode l2
    give_addresses ipvlan0
    answers_through 3 10.0.0.2 fd00::2
    cable_plug 2
    wait_up 2
    cable_pull 3
    answers_through 2 10.0.0.2 fd00::2
}
