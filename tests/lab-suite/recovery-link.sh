# shellcheck shell=bash
# The subnet manager changes the link's attributes, its addresses or its partition.

# shellcheck source=tests/lab-suite/recovery.bash
source "${BASH_SOURCE[0]%/*}/recovery.bash"

beside_the_kernel() {
    fabric_up 0
    kernel_up 3
    subject_up "$@"
    # Linux trusts a neighbour for up to 45 s. These make that about a second.
    on 2 sysctl -qw net.ipv{4,6}.neigh.ipoib0.{base_reachable_time_ms=500,delay_first_probe_time=1}
    remember 3
}

# --- The broadcast group ---

groups_have() { [[ $(memberships 2 | cut -d' ' -f3- | sort -u) == "$1" ]]; }

# broadcast_returns_with Q_KEY MTU_CODE SL
broadcast_returns_with() {
    local mtu=$(((128 << $2) - 4))
    sm_partitions <<<"Default=0x7fff,ipoib,Q_Key=$1,mtu=$2,sl=$3:ALL=full;"
    # Without QoS, OpenSM ignores the SL.
    sm_restart 0 --qos
    # 0x80 in the record's MTU means "exactly".
    wait_for 60 groups_have "$1 0x8$2 0x$3"
    wait_for 30 qp_matches 2 "qkey $(printf 0x%08x "$1")"
    wait_for 30 status_is 2 mtu "^$mtu$"
    same "$(link_file 2 mtu) $(status 2 sl)" "$mtu $3"
    recovered
    wait_reaches 2 10.0.0.1 -M "do" -s $((mtu - 28))
}

test_broadcast_group_changes() {
    fabric_up 0
    ipoibd_up 1
    subject_up
    remember 1
    broadcast_returns_with 0x1234 4 0
    broadcast_returns_with 0x1234 5 0
    broadcast_returns_with 0x1234 5 3
    broadcast_returns_with 0xb1b 4 0
}

# --- Addresses ---

has_lid() { [[ $(port_lid "$1") == "$2" ]]; }

move_lid() {
    restart_with_lid "$@"
    wait_for 60 has_lid "$@"
}

test_our_lid_changes_then_a_peers() {
    beside_the_kernel
    move_lid 2 42
    recovered
    same "$(status 2 lid)" 42
    move_lid 3 43
    recovered
    report_has 2 neighbours 'any(.neighbours[]; .lid == 43)'
}

# With no reregister and no audit, only the host's unanswered probes cast doubt on the path.
test_a_peers_lid_changes_in_silence() {
    beside_the_kernel --audit-interval 0
    sm_option 0 'no_clients_rereg TRUE'
    move_lid 3 43
    host_is_intact
    same "$(qpn_of 2) $(stat_of 2 '.ports[0].events | add')" "$old_qpn 0"
    # The SA has forgotten our groups, so no solicitation could find the guest.
    same "$(guest_qpn)" "$old_guest_qpn"
}

kernel_address() { on 3 cat /sys/class/net/ib0/address; }

test_a_peers_qpn_changes() {
    beside_the_kernel
    local before
    before=$(kernel_address)
    hca_unplug 3
    hca_plug 3
    wait_active 3
    kernel_up 3
    [[ $(kernel_address) != "$before" ]] || fail "the peer has kept its QPN"
    recovered
}

kernel_knows_new_gid() { [[ $(ip -n host3 neigh show "$1") == *:fe:c0:00:00:00:00:00:07:* ]]; }

test_subnet_prefix_changes() {
    beside_the_kernel
    ipoibd_up 1
    wait_reaches 1 10.0.0.2
    # The kernel empties its table when its own address changes, so let announcements fill it.
    on 3 sysctl -qw net.ipv4.conf.ib0.arp_accept=1
    sm_option 0 'subnet_prefix 0xfec0000000000007'
    sm_restart 0
    wait_for 60 status_is 2 gid ^fec0::7:
    wait_for 30 kernel_knows_new_gid "${QUIET_ADDRESSES[0]}"
    wait_reaches 1 10.0.0.2
    recovered
}

# --- Partitions ---

# second_partition FLAGS I...: partition 0x8001 has these ports, and vib0, or the SA
# would hide its groups there.
second_partition() {
    local i members=
    for i in 0 "${@:2}"; do members+="${members:+,}$(port_guid "$i")=full"; done
    partitions "Blue=0x0001,ipoib$1:$members;"
}

has_pkey() { [[ $(port_attr "$1" "pkeys/$2") == "$3" ]]; }
kernel_received() { on 3 cat /sys/class/net/ib0/statistics/rx_packets; }

is_in_partition() {
    qp_matches 2 "pkey 0x$1" &&
        [[ $(attachments 2 | grep -c "^ff12:[46]01b:$1:") == "$GROUP_COUNT" ]]
}

# The kernel stays in the default partition, in the same IP subnet.
nothing_reaches_the_kernel() {
    on 2 ping -qb -c2 -i0.1 -W0.1 255.255.255.255 -I ipoib0 &>/dev/null || true
    fails reaches 2 10.0.0.3
    same "$(kernel_received) packets" "$1 packets"
}

is_down_for_lack_of_the_pkey() {
    wait_for 30 status_is 2 reason "0x8001 is not in the port's table"
    carrier_is 2 0
    nothing_reaches_the_kernel 0
}

test_pkey_absent_added_withdrawn_and_moved() {
    second_partition '' 1
    fabric_up 0
    kernel_up 3
    ipoibd_up 1 --pkey 0x8001
    ipoibd_start 2 --pkey 0x8001 --address 10.0.0.2/24 --address fd00::2/64
    add_quiet_addresses
    is_down_for_lack_of_the_pkey

    second_partition '' 1 2
    sm_sweep 0
    wait_up 2
    remember 1

    second_partition '' 1
    sm_sweep 0
    is_down_for_lack_of_the_pkey

    second_partition '' 1 2
    sm_sweep 0
    recovered

    # Its old index now holds the default partition's key.
    has_pkey 2 1 0x8001
    second_partition ,indx0 1 2
    sm_sweep 0
    wait_for 30 has_pkey 2 0 0x8001
    wait_for 30 is_in_partition 8001
    recovered
    nothing_reaches_the_kernel "$(kernel_received)"
}

test_index_0_changes() {
    fabric_up 0
    kernel_up 3
    ipoibd_up 1
    subject_up
    # A guest would keep the interface in its partition.
    remember_host 1
    wait_reaches 2 10.0.0.3

    second_partition ,indx0 1 2
    sm_sweep 0
    wait_for 60 is_in_partition 8001
    recovered
    same "$(status 2 pkey)" $((0x8001))
    nothing_reaches_the_kernel "$(kernel_received)"

    partitions
    sm_sweep 0
    wait_for 60 is_in_partition ffff
    recovered
    wait_reaches 2 10.0.0.3
}
