# shellcheck shell=bash disable=SC2119,SC2154
# The cable, the queue pair, the adapter or the daemon itself fails.

# shellcheck source=tests/lab-suite/recovery.bash
source "${BASH_SOURCE[0]%/*}/recovery.bash"

pair_up() {
    fabric_up 0
    ipoibd_up 1
    subject_up
    remember 1
}

test_cable() {
    pair_up
    cable_pull 2
    wait_for 30 carrier_is 2 0
    status_is 2 reason cable
    wait_for 30 sa_lacks 2 "$BROADCAST"
    cable_plug 2
    recovered
}

# --- The queue pair ---

# A burst overfills the send queue, but fits the TAP's queue and the peer's receive queue.
BURST=700

# Withholds completions until the daemon stops reading the TAP. Sets $depth to the slots then in use.
fill_send_queue() {
    local stalls
    stalls=$(stat_of 2 '.interfaces[0].counters.tx_stalls')
    tx_hold 2
    # shellcheck disable=SC2016
    on 2 bash -c 'for ((i = 1; i <= $0; i++)); do echo $i; done >/dev/udp/10.0.0.1/7002' $BURST
    wait_for 30 stat_exceeds 2 '.interfaces[0].counters.tx_stalls' "$stalls"
    depth=$(user_qp 2 | cut -d' ' -f10)
}

udp_is_bound() { [[ $(on 1 ss -Hlun 'sport = 7002') ]]; }
burst_has_arrived() { [[ $(tail -n $BURST "$SCRATCH/burst") == "$(seq $BURST)" ]]; }

receive_bursts() {
    sysctl -qw net.core.rmem_max=8000000
    ip netns exec host1 socat -u UDP-RECV:7002,rcvbuf=8000000 - >>"$SCRATCH/burst" &
    wait_for 30 udp_is_bound
}

# The adapter reads the buffers only on release, so one that was reused too soon would show.
a_held_burst_arrives_whole() {
    : >"$SCRATCH/burst"
    fill_send_queue
    tx_release 2
    wait_for 30 burst_has_arrived
}

repairs() { stat_of 2 '.interfaces[0].counters.qp_repairs'; }

# repaired_after COMMAND...
repaired_after() {
    local before
    before=$(repairs)
    "$@"
    wait_for 30 stat_exceeds 2 '.interfaces[0].counters.qp_repairs' "$before"
    wait_for 30 qp_matches 2 'RTS .* rq 1024/1024'
}

send_above_the_ports_mtu() {
    set_port_mtu 2 3
    fails reaches 2 10.0.0.1 -s 1500
    set_port_mtu 2 5
    same "$(counter 2 tx_over_mtu)" 1
}

test_full_send_queue_and_qp_errors() {
    pair_up
    receive_bursts
    a_held_burst_arrives_whole
    local first_depth=$depth

    repaired_after send_above_the_ports_mtu
    host_is_intact
    repaired_after qp_fatal 2
    host_is_intact
    guest_is_intact
    fill_send_queue
    repaired_after qp_fatal 2
    tx_release 2
    host_is_intact

    # A leaked slot would stop the daemon sooner.
    a_held_burst_arrives_whole
    # Each other worker may hold up to 31 slots with sends that asked for no completion.
    local change=$((${depth%/*} - ${first_depth%/*}))
    ((${change#-} <= 31 * (${IBLAB_WORKERS:-1} - 1))) || fail "$first_depth slots, and then $depth"
    same "$(counter 2 sq_full) $(counter 2 cq_overrun)" "0 0"
    recovered
    carrier_never_changed
}

# --- A new QPN ---

# The kernel's table shows link addresses whole, so it shows which announcements arrived.
kernel_peer_up() {
    kernel_up 3
    subject_up
    remember 3
    kernel_peer_learns
}

guest_is_recorded() { grep -qsF "${GUEST_ADDRESSES[1]}" "$SCRATCH"/*.guests; }

kernel_peer_learns() {
    local address
    for address in "${QUIET_ADDRESSES[@]}" "${GUEST_ADDRESSES[@]}"; do
        wait_reaches 3 "$address"
    done
    # A daemon that is killed leaves only what it has recorded.
    wait_for 30 guest_is_recorded
}

kernel_knows_qpn() {
    [[ $(ip -n host3 neigh show "$1") == *"lladdr "??":${2:2:2}:${2:4:2}:${2:6:2}:"* ]]
}

kernel_knows_guests_qpn() { local qpn; qpn=$(guest_qpn) && kernel_knows_qpn "$1" "$qpn"; }

new_qpn_is_announced() {
    local address qpn
    wait_up 2
    qpn=$(qpn_of 2)
    [[ $qpn != "$old_qpn" ]] || fail "the QPN is still $qpn"
    for address in "${QUIET_ADDRESSES[@]}" 10.0.0.2; do
        wait_for 30 kernel_knows_qpn "$address" "$qpn"
    done
    for address in "${GUEST_ADDRESSES[@]}"; do
        wait_for 30 kernel_knows_guests_qpn "$address"
    done
    old_qpn=$qpn old_guest_qpn=$(guest_qpn)
}

test_adapter_vanishes_and_returns() {
    fabric_up 0
    kernel_peer_up
    hca_unplug 2
    wait_for 30 carrier_is 2 0
    wait_for 30 status_is 2 reason 'is gone'
    same "$(identity 2)" "$old_identity"
    hca_plug 2
    new_qpn_is_announced
    recovered
}

UNWANTED=ff12:401b:ffff::f01:203

# restart_after SIGNAL [OPTION...]: while the daemon is away, the host gives up a group.
restart_after() {
    ip -n host2 address add 239.1.2.3/32 dev ipoib0 autojoin
    wait_for 30 sa_member 2 $UNWANTED
    ipoibd_stop 2 "$1"
    carrier_is 2 0
    ip -n host2 -batch - <<END
address del 239.1.2.3/32 dev ipoib0
neigh replace 10.0.0.99 lladdr 02:00:00:00:00:99 dev ipoib0 nud stale
END
    [[ $1 != KILL ]] || sa_member 2 $UNWANTED
    ipoibd_up 2 "${@:2}"
    new_qpn_is_announced
    same "$(ip -n host2 neigh show 10.0.0.99)" ""
}

test_a_renamed_adapter() {
    pair_up
    rdma dev set vib2 name ibp1s0
    cable_pull 2
    wait_for 30 carrier_is 2 0
    cable_plug 2
    wait_up 2
    wait_for 30 status_is 2 device ibp1s0
    host_is_intact
    wait_for 60 resolves 1
    peer_reaches_guest
    # The settings still have the old name.
    ipoibd_stop 2 KILL
    ipoibd_up 2
    wait_for 60 resolves 1
}

test_killed_or_stopped_with_persist() {
    fabric_up 0
    kernel_peer_up
    restart_after KILL --persist
    wait_for 30 sa_lacks 2 $UNWANTED
    recovered
    kernel_peer_learns
    restart_after TERM
    wait_for 30 sa_lacks 2 $UNWANTED
    recovered
}

test_killed_beside_another_partition() {
    partitions 'Blue=0x0001,ipoib:ALL=full;'
    fabric_up 0
    kernel_peer_up
    ipoib_child 2 0x8001
    restart_after KILL
    wait_for 30 sa_lacks 2 $UNWANTED
    sa_member 2 ff12:401b:8001::ffff:ffff
    host_is_intact
}

test_killed_beside_the_kernel() {
    fabric_up 0
    ipoib_up 2
    # Otherwise ib0 would answer ARP for the daemon's addresses.
    on 2 sysctl -qw net.ipv4.conf.ib0.arp_ignore=1 net.ipv6.conf.ib0.disable_ipv6=1
    # The daemon also listens for the kernel's IGMP and MLD.
    GROUP_COUNT=$((GROUP_COUNT + 4))
    kernel_peer_up
    restart_after KILL --audit-interval 1
    wait_for 30 stat_exceeds 2 '.ports[0].sa.audits' 1
    same "$(stat_of 2 '.ports[0].sa.leave_requests')" 0
    sa_member 2 $UNWANTED
    host_is_intact
}

# Stops one thread, and reaps it when its process ends.
freeze_thread() {
    /usr/bin/python3 "${BASH_SOURCE[0]%/*}/freeze_thread.py" "$1"
}

test_stuck_packet_thread_ends_the_process() {
    fabric_up 0
    kernel_peer_up
    # A peer that gave the address up during the outage would ignore its announcement.
    on 3 sysctl -qw net.ipv6.neigh.ib0.ucast_solicit=100
    local name status=0
    name=$(grep -lx packets "/proc/${daemons[2]}/task/"*/comm)
    name=${name%/comm}
    freeze_thread "${name##*/}" &
    # A thread that sleeps counts as stuck only once it has work.
    ip netns exec host3 ping -q 10.0.0.2 &>/dev/null &
    wait "${daemons[2]}" || status=$?
    same $status 1
    contains "$(<"$(log_of 2)")" 'packet thread is stuck'
    carrier_is 2 0
    ipoibd_up 2
    new_qpn_is_announced
    recovered
}

# --- The MTU ---

echoes_sent() {
    on 2 nstat -asz IcmpOutEchos Icmp6OutEchos | awk '{ sum += $2 } END { print sum }'
}
has_sent_echoes() { (($(echoes_sent) >= $1)); }

test_over_mtu_never_reaches_the_adapter() {
    hca_mtu 2 2048
    pair_up
    wait_reaches 2 fd00::1
    local before
    before=$(echoes_sent)
    # A daemon that ran would lower the MTU again at once. Each packet is one byte too long.
    kill -STOP "${daemons[2]}"
    ip -n host2 link set ipoib0 mtu 4092
    on 2 ping -c1 -W60 -M "do" -s 2017 10.0.0.1 &>"$SCRATCH/ipv4.log" &
    on 2 ping -c1 -W60 -M "do" -s 1997 fd00::1 &>"$SCRATCH/ipv6.log" &
    on 2 ping -c1 -W60 -M dont -s 2017 10.0.0.1 &>"$SCRATCH/fragmented.log" &
    wait_for 30 has_sent_echoes $((before + 3))
    kill -CONT "${daemons[2]}"

    wait_for 30 grep -q 'Frag needed.*mtu = 2044' "$SCRATCH/ipv4.log"
    wait_for 30 grep -q 'Packet too big: mtu=2044' "$SCRATCH/ipv6.log"
    wait_for 30 grep -q '2025 bytes from' "$SCRATCH/fragmented.log"
    same "$(stat_of 2 '.interfaces[0].drops.tx_over_mtu')" 2
    wait_for 30 status_is 2 mtu ^2044$
    same "$(counter 2 tx_over_mtu) $(repairs)" "0 0"
    wait_reaches 2 10.0.0.1 -M "do" -s 2016
    recovered
}
