# shellcheck shell=bash disable=SC2119,SC2154
# How flows share a worker, and how a worker shares its core.

SUITE=${BASH_SOURCE[0]%/*}

# Fields 19 and 41 of a thread's stat are its nice value and its policy: 0 is normal, and 3 batch.
worker_priority_is() {
    [[ $(awk '$2 == "(packets)" { print $19, $41 }' "/proc/${daemons[$1]}/task/"*/stat) == "$2" ]]
}

test_a_full_queue_holds_up_no_other_sender() {
    local ahead was_slowed=0
    fabric_up
    kernel_up 1
    ipoibd_up 2 --workers 1
    wait_reaches 2 10.0.0.1
    ahead=$(on 2 /usr/bin/python3 "$SUITE/flows.py" overtake 10.0.0.1 "$VIB/vib2/tx_hold")
    # A packet waits for the send queue and one round of the TAP's queues, but not for the whole flood.
    # About one UDP flow in six shares the flood's queue.
    (($(jq '[.icmp, .tcp, (.udp | sort | .[28])] | max' <<<"$ahead") < 900)) || fail "$ahead"
    [[ ${IBLAB_KERNEL:-} != newest ]] || was_slowed=1
    same "$(jq .was_slowed <<<"$ahead")" $was_slowed
}

# The kernel checks a program more strictly for a process that has only this capability.
test_cap_bpf_is_enough_to_steer() {
    fabric_up
    host_add 2
    ip netns exec host2 setpriv --bounding-set=-all,+net_admin,+ipc_lock,+bpf \
        "$IPOIBD" run --device vib2 --workers 2 --socket "$(socket_of 2)" &>>"$(log_of 2)" &
    daemons[2]=$!
    wait_up 2
    same "$(status 2 tap_queues)" 2
}

test_a_worker_gives_way_under_load_and_only_then() {
    local ordinary client
    fabric_up
    ipoibd_up 1 --workers 1
    ipoibd_up 2 --workers 1
    wait_reaches 1 10.0.0.2
    ordinary=$(awk '{ print $19 }' "/proc/${daemons[1]}/stat")
    ip netns exec host2 /usr/bin/python3 "$SUITE/datagrams.py" echo &
    for load in "50 -20 3" "1 $ordinary 0"; do
        ip netns exec host1 /usr/bin/python3 "$SUITE/flows.py" request 10.0.0.2 "${load%% *}" &
        client=$!
        wait_for 120 worker_priority_is 1 "${load#* }"
        kill $client
        wait_for 30 worker_priority_is 1 "-20 0"
    done
}
