# shellcheck shell=bash disable=SC2034,SC2119,SC2154
# Bonds as they were written for ib0, over vib2 and vib3 of host 2. The peer is the kernel on vib1.

set_up() {
    modprobe bonding max_bonds=0
    fabric_up
    kernel_up 1
    printf '[[interface]]\nname = "ipoib%s"\ndevice = "vib%s"\n' 2 2 3 3 >"$SCRATCH/two.toml"
}

daemon_start() { ipoibd_launch 2 --config "$SCRATCH/two.toml" "$@"; }

# bond_up OPTION...
bond_up() {
    bond_add "$@"
    ip -n host2 address add 10.0.0.2/24 dev bond0
}

bond_has() { [[ $(on 2 cat "/sys/class/net/bond0/$1") == "$2" ]]; }

test_the_mtu_of_connected_mode() {
    daemon_start
    bond_up mtu 65520 type bond mode active-backup miimon 50
    wait_for 30 bond_has mtu 2044
    wait_reaches 2 10.0.0.1 -M dont -s 60000
    wait_reaches 1 10.0.0.2 -M dont -s 60000
    tcp_is_exact 2 1 10.0.0.1 1
    # A route can still have the host send more than the link carries.
    ip -n host2 route add 10.0.0.1 dev bond0 mtu 9000
    reaches 2 10.0.0.1 -W 20 -M dont -s 8000
    report_has 2 status 'all(.interfaces[]; .problems == [] and .mtu == 2044)'
}

test_balance_rr_has_one_active_port() {
    local pings
    daemon_start
    wait_up 2
    bond_up mtu 2044 type bond mode balance-rr
    on 2 sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0
    change_groups add 2 bond0 239.1.2.3
    wait_for 30 is_attached 3 ff12:401b:ffff::f01:203
    contains "$(ctl 2 status)" 'ipoib[23]: the interface is kept as a spare .* active-backup'
    for lost in 2 3; do
        wait_group_answers 1 239.1.2.3
        pings=$(on 1 ping -L -I ib0 -c 10 -i 0.2 -W 20 239.1.2.3)
        contains "$pings" '^10 packets transmitted, 10 received, 0%'
        cable_pull $lost
        wait_for 30 report_has 2 status ".interfaces[$((lost - 2))].state == \"down\""
        wait_reaches 1 10.0.0.2
        cable_plug $lost
        wait_up 2
    done
}

test_it_fails_over_where_the_kernel_cannot_turn_a_carrier_off() {
    gcc -shared -fPIC -nostdlib -o "$SCRATCH/old-kernel.so" "${BASH_SOURCE[0]%/*}/as-linux-4.18.c"
    host_add 2
    ip netns exec host2 env LD_PRELOAD="$SCRATCH/old-kernel.so" \
        "$IPOIBD" run --config "$SCRATCH/two.toml" --socket "$(socket_of 2)" &>"$(log_of 2)" &
    daemons[2]=$!
    wait_up 2
    bond_up mtu 2044 type bond mode active-backup miimon 50 primary ipoib2
    wait_for 30 bond_has bonding/active_slave ipoib2
    cable_pull 2
    wait_for 30 bond_has bonding/active_slave ipoib3
    wait_reaches 1 10.0.0.2
    cable_plug 2
    wait_for 60 bond_has bonding/active_slave ipoib2
    wait_reaches 1 10.0.0.2
}

test_it_has_the_same_mac_when_it_is_made_before_its_adapter_appears() {
    local mac policy
    daemon_start
    mac=$(status 2 mac)
    for policy in none active; do
        ipoibd_stop 2
        ip netns delete host2
        hca_unplug 2
        hca_unplug 3
        daemon_start --wait-for-device
        bond_up mtu 2044 type bond mode active-backup miimon 50 fail_over_mac $policy
        hca_plug 2
        wait_for 60 bond_has address "$mac"
        wait_reaches 1 10.0.0.2
    done
}
