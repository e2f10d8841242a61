# shellcheck shell=bash disable=SC2119,SC2154
# Subnet managers, adapters and kernels that are less friendly than the lab's own.

# shellcheck source=tests/lab-suite/recovery.bash
source "${BASH_SOURCE[0]%/*}/recovery.bash"

set_up() {
    sysctl -qw net.core.optmem_max=1048576
    fabric_up
}

# holds I PREFIX COUNT: the daemon's QP is attached to that many groups whose MGID starts so.
holds() { (($(user_qps "$1" | grep -c "mgid $2") == $3)); }
holds_any() { ! holds "$1" "$2" 0; }

# The query goes from vib0, whose view of the SA is the plain one.
is_no_member() { local groups; groups=$(memberships "$1") && [[ $groups != *"$2 "* ]]; }
nothing_is_leaving() { report_has "$1" groups 'all(.groups[]; .state != "leaving")'; }

# Host 1 has an SA that ignores tables. Hosts 2 and 3 are behind mlx4's proxy: one holds 20 groups,
# and the other has left its own. They share one minute, because most of it is spent waiting.
test_quiet_without_tables_and_behind_the_mlx4_proxy() {
    local i changes report requests=() senders=() answered_twice=()
    sa_no_member_tables 1
    mlx4_proxy 2
    mlx4_proxy 3
    for i in 1 2 3; do ipoibd_up $i; done
    listen 2 239.2.0.{1..20}
    listen 3 239.3.0.{1..20}
    wait_for 60 holds 2 ff12:401b:ffff::f02: 20
    wait_for 60 holds 3 ff12:401b:ffff::f03: 20
    stop_listening 3 239.3.0.{1..20}
    wait_for 60 holds 3 ff12:401b:ffff::f03: 0
    wait_for 60 nothing_is_leaving 3
    wait_for 30 is_no_member 3 ff12:401b:ffff::f03:14
    wait_group_answers 1 239.2.0.20
    for i in 1 2 3; do wait_for 90 status_is $i audit rejoin; done

    changes=$(link_file 2 carrier_changes)
    # Groups that were sent to at the start are left after a minute, on any fabric.
    for i in 1 2 3; do senders[i]=$(stat_of $i '.interfaces[0].gauges.groups_sent_to'); done
    # On a busy machine the lab's SA is slow, so that some requests are repeated and both answered.
    for i in 1 2 3; do answered_twice[i]=$(stat_of $i '.ports[0].sa.duplicate_replies'); done
    for i in 1 2 3; do counters_reset $i; done
    contains "$(on 1 ping -q -c 120 -i 0.5 -W 5 -L -I ipoib0 239.2.0.20)" ' 0% packet loss'
    for i in 1 2 3; do requests[i]=$(counter $i tx_sa_requests); done
    for i in 1 2 3; do
        answered_twice[i]=$(($(stat_of $i '.ports[0].sa.duplicate_replies') - answered_twice[i]))
        echo "vib$i sent ${requests[i]} SA requests in a minute, which began with ${senders[i]} send-only groups"
        ((requests[i] - senders[i] - answered_twice[i] <= 8)) || fail "$(ctl $i stats)"
    done
    same "$(link_file 2 carrier_changes)" "$changes"
    for i in 1 2; do
        same "$(status $i audit) $(status $i sm_reachable)" "rejoin true"
        report=$(ctl $i doctor)
        contains "$report" 'audit .*repeats'
    done
}

test_an_eviction_is_repaired_without_tables() {
    sa_no_member_tables 1
    mlx4_proxy 2
    local i
    for i in 1 2; do ipoibd_up $i --audit-interval 1; done
    for i in 1 2; do
        wait_for 60 status_is $i audit rejoin
        # The daemon is stopped, so that the damage can be seen before it is repaired.
        kill -STOP "${daemons[$i]}"
        delete_memberships $i
        wait_for 30 is_no_member $i "$BROADCAST"
        kill -CONT "${daemons[$i]}"
    done
    for i in 1 2; do wait_for 60 sa_agrees $i 5; done
    wait_for 30 resolves 1
}

test_omni_path_mtus_and_a_deaf_sa() {
    local start first
    # A longer pause between polls would stretch the bound and the figures below.
    local -x IBLAB_POLL=0.1
    opa_mtu 2
    kernel_up 1
    ipoibd_up 2
    contains "$(on 2 ping -q -c 20 -i 0.1 -W 5 10.0.0.1)" ' 0% packet loss'

    drop_sa 2 tx all
    listen 2 239.1.0.{1..100}
    wait_for 30 stat_exceeds 2 '.ports[0].sa.timeouts' 0
    # This sleep is the length of the fault, and does not wait for a condition.
    sleep 4
    drop_sa 2 tx 0
    start=$(now_ms)
    # Requests that filled the kernel's 16 places would hold back all others for 40 s.
    wait_for 15 holds_any 2 ff12:401b:ffff::f01:
    first=$(($(now_ms) - start))
    wait_for 120 holds 2 ff12:401b:ffff::f01: 100
    echo "after the SA's return, the first join took $first ms, and all 100 took $(($(now_ms) - start)) ms"
}
