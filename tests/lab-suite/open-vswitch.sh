# shellcheck shell=bash disable=SC2119,SC2154
# Host 2's interface is a port of Open vSwitch, whose bridge br0 has the host's addresses. The
# container host21 is on that bridge too, host22 is behind the host, and the kernel on vib1 is the peer.

# shellcheck source=tests/lab-suite/tools.bash
source "${BASH_SOURCE[0]%/*}/tools.bash"

export OVS_RUNDIR=$SCRATCH OVS_DBDIR=$SCRATCH OVS_LOGDIR=$SCRATCH OVS_SYSCONFDIR=$SCRATCH

set_up() {
    modprobe -a openvswitch veth
    fabric_up
    kernel_up 1
    # The peer never asks again of its own accord, so only an announcement can move an address.
    on 1 sysctl -qw net.ipv{4,6}.neigh.ib0.{base_reachable_time_ms=3600000,delay_first_probe_time=3600}
    ipoibd_start 2
    wait_up 2
    ovsdb-tool create "$SCRATCH/conf.db" "$TOOLS/usr/share/openvswitch/vswitch.ovsschema"
    ovsdb-server --detach --no-chdir --remote="punix:$SCRATCH/db.sock" "$SCRATCH/conf.db" 2>/dev/null
    ovs-vsctl --no-wait init
    ip netns exec host2 "$TOOLS/usr/lib/openvswitch-switch/ovs-vswitchd" -vconsole:warn &>"$SCRATCH/vswitchd.log" &
}

# switch_up [SETTING...]: these are the bridge's.
switch_up() {
    host_add 21
    host_add 22
    on 2 sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0 net.ipv4.ip_forward=1
    ip -n host2 -batch - <<END
link add guest mtu 2044 up type veth peer eth0 netns host21 mtu 2044
link add lan up type veth peer eth0 netns host22
address add 10.9.0.2/24 dev lan
END
    ovs-vsctl add-br br0 -- set bridge br0 stp_enable=false "$@" -- add-port br0 ipoib0 -- add-port br0 guest
    ip -n host2 -batch - <<<$'link set br0 up\naddress add 10.0.0.2/24 dev br0\naddress add fd00::2/64 dev br0'
    ip -n host21 -batch - <<<$'link set eth0 up\naddress add 10.0.0.21/24 dev eth0\naddress add fd00::21/64 dev eth0'
    ip -n host22 -batch - <<<$'link set eth0 up\naddress add 10.9.0.22/24 dev eth0\nroute add default via 10.9.0.2'
    ip -n host1 route add 10.9.0.0/24 via 10.0.0.2
    change_groups add 2 br0 239.1.2.3 ff05::77
}

all_answer() {
    local address
    for address in 10.0.0.2 fd00::2 10.9.0.22 10.0.0.21 fd00::21; do wait_reaches 1 $address; done
    wait_group_answers 1 239.1.2.3
    wait_group_answers 1 ff05::77
}

# serves_through_a_restart: the interface stays for the switch's sake, though it has no `persist`.
serves_through_a_restart() {
    all_answer
    tcp_is_exact 1 2 fd00::2 1
    tcp_is_exact 2 1 10.0.0.1 1
    on 1 dnsmasq -C /dev/null -p0 -i ib0 -u root --no-ping --pid-file= --dhcp-leasefile="$SCRATCH/leases" \
        --dhcp-range=10.0.0.42,10.0.0.42
    on 2 busybox udhcpc -f -q -n -t 30 -T 1 -i br0 -s /bin/true &>"$SCRATCH/udhcpc.log"
    ipoibd_stop 2
    ip -n host2 link show ipoib0 >/dev/null
    ipoibd_start 2
    all_answer
}

test_the_host_has_a_mac_of_its_own() {
    switch_up
    serves_through_a_restart
}

test_the_host_has_the_interfaces_mac() {
    switch_up "other-config:hwaddr=$(status 2 mac)"
    serves_through_a_restart
    contains "$(<"$SCRATCH/leases")" ':b2:c3:00:21$'
}

test_the_datapath_is_in_userspace() {
    switch_up datapath_type=netdev
    serves_through_a_restart
}
