# shellcheck shell=bash disable=SC2119,SC2154
# Host 2's interface is moved into the container host21. The kernel on vib1 is its peer.

# shellcheck source=tests/lab-suite/tools.bash
source "${BASH_SOURCE[0]%/*}/tools.bash"

set_up() {
    fabric_up
    kernel_up 1
    # The peer never asks again of its own accord, so only an announcement can move an address.
    on 1 sysctl -qw net.ipv{4,6}.neigh.ib0.{base_reachable_time_ms=3600000,delay_first_probe_time=3600}
    ipoibd_up 2
    host_add 21
    on 21 sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0
}

# host_device ADD|DEL
host_device() {
    CNI_COMMAND=$1 CNI_CONTAINERID=pod CNI_NETNS=/run/netns/host21 CNI_IFNAME=net1 CNI_PATH=$TOOLS/usr/lib/cni \
        on 2 "$TOOLS/usr/lib/cni/host-device" >/dev/null \
        <<<'{"cniVersion": "1.0.0", "name": "fabric", "type": "host-device", "device": "ipoib0"}'
}

has_address() { [[ $(ip -n host21 address show dev net1 "${@:2}") == *" $1"* ]]; }

container_answers() {
    wait_reaches 1 10.0.0.42
    wait_reaches 1 fd00::21
    wait_group_answers 1 239.1.2.3
    wait_group_answers 1 ff05::77
}

host_answers() {
    wait_for 30 status_is 2 moved null
    wait_reaches 1 10.0.0.2
    wait_reaches 1 fd00::2
}

has_no_holder() { (($(pgrep -c -x -r S,R ipoibd-holder) == 0)); }

test_the_host_device_plugin_takes_it_and_gives_it_back() {
    local qpn
    qpn=$(status 2 qpn)
    ip -n host1 address add fd01::1/64 dev ib0 nodad
    on 1 dnsmasq -C /dev/null -p0 -i ib0 -u root --no-ping --pid-file= --dhcp-leasefile="$SCRATCH/leases" \
        --dhcp-range=10.0.0.42,10.0.0.42 --enable-ra --dhcp-range=fd01::,ra-only
    host_device ADD
    wait_for 30 has_carrier 21 net1
    contains "$(ctl 2 status)" 'moved to the network namespace host21, where it is net1'

    # shellcheck disable=SC2016
    printf '#!/bin/sh\n[ "$1" != bound ] || ip address add "$ip/24" dev net1\n' >"$SCRATCH/hook"
    chmod +x "$SCRATCH/hook"
    on 21 busybox udhcpc -f -q -n -t 30 -T 1 -i net1 -s "$SCRATCH/hook" &>"$SCRATCH/udhcpc.log"
    on 21 sysctl -qw net.ipv6.conf.net1.dad_transmits=10
    ip -n host21 -batch - <<<$'address add fd00::21/64 dev net1\naddress add fd00::1/128 dev net1'
    wait_for 30 has_address fd00::1/128 dadfailed
    contains "$(ctl 2 status)" 'ipoib0: addresses 10.0.0.42/24 on net1, .*fd00::1/128 on net1 \(duplicate\)'
    ip -n host21 address delete fd00::1/128 dev net1
    on 21 sysctl -qw net.ipv6.conf.net1.dad_transmits=1
    wait_for 30 has_address fd01:: -tentative
    change_groups add 21 net1 239.1.2.3 ff05::77
    container_answers
    tcp_is_exact 1 21 fd00::21 1
    same "$(status 2 qpn)" "$qpn"

    sm_restart
    hca_unplug 2
    wait_for 30 status_is 2 state down
    hca_plug 2
    container_answers
    for signal in KILL TERM; do
        ipoibd_stop 2 $signal
        ipoibd_up 2
        container_answers
    done

    host_device DEL
    host_answers
    wait_for 30 is_detached 2 ff12:401b:ffff::f01:203
    ipoibd_stop 2
    wait_for 30 has_no_holder
}

test_it_comes_back_when_its_container_ends() {
    host_device ADD
    wait_for 30 status_is 2 moved.netns host21
    ipoibd_stop 2 KILL
    ipoibd_up 2
    same "$(status 2 moved.netns)" host21
    ip netns delete host21
    host_answers
    ipoibd_stop 2
    wait_for 30 has_no_holder
}
