# shellcheck shell=bash disable=SC2119,SC2154
# The subnet manager restarts, moves, falls silent or forgets us.
# The peer is another daemon, because the kernel loses pings of its own accord in these events.

# shellcheck source=tests/lab-suite/recovery.bash
source "${BASH_SOURCE[0]%/*}/recovery.bash"

pair_under_pings() {
    fabric_up 0
    ipoibd_up 1 "$@"
    subject_up "$@"
    remember 1
    pings_start 1 10.0.0.2 0.1
}

# A flush of the neighbours would lose pings by itself, so they are counted before it.
nothing_was_noticed() {
    wait_for 60 sa_agrees 2
    wait_for 60 sa_agrees 1 $((GROUP_COUNT - 1))
    no_ping_was_lost 1
    recovered
    carrier_never_changed
}

events() { stat_of 2 ".ports[0].events$1"; }
wait_reregister() { wait_for 60 stat_exceeds 2 '.ports[0].events.client_reregister' "$1"; }
follows_the_standby() { status_is 2 sm_lid "^$(port_lid 3)$"; }

test_restart_with_new_mlids() {
    pair_under_pings
    local before paths
    before=$(attachments 2)
    paths=$(stat_of 2 '.ports[0].paths.found')
    sm_stop 0
    wait_replies 1 5
    same "$(attachments 2)" "$before"

    # The new groups take the MLIDs that ours had.
    sm_partitions <<END
Default=0x7fff,ipoib:
$(printf 'mgid=ff12:401b::f00:%s\n' 1 2 3 4 5 6 7 8)
ALL=full;
END
    sm_start 0
    wait_reregister 0
    wait_for 60 stat_exceeds 2 '.ports[0].paths.found' "$paths"
    nothing_was_noticed
    [[ $(attachments 2) != "$before" ]] || fail "no MLID has changed"
}

fail_over() {
    standby_up 3
    sm_stop 0 KILL
    wait_for 60 follows_the_standby
    nothing_was_noticed
}

test_failover() {
    pair_under_pings
    fail_over
    same "$(events .sm_change)" 1
}

test_failover_with_no_sm_change_event() {
    pair_under_pings
    echo 1 | tee "$VIB"/vib{1,2}/no_sm_change >/dev/null
    fail_over
    same "$(events .sm_change)" 0
}

test_failover_with_no_event_at_all() {
    pair_under_pings --audit-interval 2
    echo 1 | tee "$VIB"/vib{1,2}/no_sm_change >/dev/null
    sm_option 3 'no_clients_rereg TRUE'
    fail_over
    same "$(events ' | add')" 0
    stat_exceeds 2 '.ports[0].sa.timeouts' 0
}

is_in_no_group() { local groups; groups=$(memberships 2) && [[ ! $groups ]]; }

test_silent_sa_after_reregister() {
    pair_under_pings
    local before
    before=$(attachments 2)
    drop_sa 1 tx all
    drop_sa 2 tx all
    sm_restart 0
    wait_reregister 0
    # These replies take ten seconds.
    wait_replies 1 100
    wait_for 30 is_in_no_group
    same "$(attachments 2)" "$before"
    drop_sa 1 tx 0
    drop_sa 2 tx 0
    nothing_was_noticed
}

test_membership_deleted_in_silence() {
    pair_under_pings --audit-interval 1
    # The daemon is stopped, so that the damage can be seen before it is repaired.
    kill -STOP "${daemons[2]}"
    delete_memberships 2
    wait_for 30 sa_lacks 2 "$BROADCAST"
    kill -CONT "${daemons[2]}"
    wait_for 30 stat_exceeds 2 '.ports[0].sa.audit_repairs' 0
    nothing_was_noticed
    same "$(events ' | add')" 0
}

test_an_audit_costs_one_request() {
    fabric_up 0
    subject_up --audit-interval 1
    wait_for 30 sa_agrees 2
    local before
    before=$(ctl 2 stats --json | jq -c '.ports[0].sa')
    wait_for 30 stat_exceeds 2 '.ports[0].sa.audits' "$(jq '.audits + 2' <<<"$before")"
    # One request may still await its answer at either reading.
    report_has 2 stats "def others: .requests - .join_requests - .timeouts - .audits;
        .ports[0].sa | others - ($before | others) <= 1 and .audit_repairs == 0"
}

test_loss_and_return_are_logged_once() {
    fabric_up 0
    ipoibd_up 2 --audit-interval 1 --log-level debug
    sm_stop 0 KILL
    wait_for 60 status_is 2 sm_reachable false
    contains "$(ctl 2 status)" 'subnet manager does not answer'
    # Several more requests go unanswered.
    wait_for 60 stat_exceeds 2 '.ports[0].sa.timeouts' $(($(stat_of 2 '.ports[0].sa.timeouts') + 1))
    sm_start 0
    wait_for 60 status_is 2 sm_reachable true
    wait_event ipoibd2 'the subnet manager is back'
    same "$(grep -c 'lost the subnet manager' "$(log_of 2)")" 1
    same "$(grep -c 'the subnet manager is back' "$(log_of 2)")" 1
    wait_event ipoibd2 "SA exchange.*Set.*MCMemberRecord.*$BROADCAST"
    wait_event ipoibd2 "group changed state.*$BROADCAST.*joined"
}
