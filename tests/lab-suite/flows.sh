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

# crowd FLOOD...: guest 21 fills its queues, and then the host and guests 22 and 23 must get through.
crowd() {
    local ahead guest
    for guest in 2 21 22 23; do wait_reaches "$guest" 10.0.0.1; done
    ahead=$(/usr/bin/python3 "$SUITE/floods.py" "$VIB/vib2" "$@")
    echo "$ahead"
    # The flood's queue holds 1,000 frames, which would all go ahead of a packet that shared it.
    jq -e 'all(.[][]; . != null and . < 500)' <<<"$ahead" >/dev/null
}

configure_guest() {
    on "$1" sysctl -qw net.ipv6.conf.eth0.disable_ipv6=1
    ip -n "host$1" -batch - <<<"address add 10.0.0.$1/24 dev eth0"$'\n''link set eth0 mtu 2044 up'
}

test_a_flooding_guest_fills_only_its_own_queues() {
    local guest
    modprobe -a macvlan bridge veth
    fabric_up
    kernel_up 1
    ipoibd_up 2 --workers 1 --tx-buffers 256
    # The guests' MACs are of the kind that the interface's own is.
    for guest in 21 22 23; do
        host_add $guest
        ip -n host2 link add link ipoib0 name eth0 netns host$guest address b2:0:0:0:0:$guest type macvlan
        configure_guest $guest
    done
    # ARP comes last. Its frames wait for their senders' QPs, and would be counted in the next flood.
    crowd one_flow many_flows icmp tcp fragments runts arp

    # The host's MAC is now an administrator's, and the bridge's ports tell the guests apart.
    for guest in 21 22 23; do ip -n host$guest link delete eth0; done
    ipoibd_stop 2
    ipoibd_start 2 --workers 1 --tx-buffers 256
    wait_up 2
    ip -n host2 -batch - <<'END'
link add br0 address 02:00:00:00:00:02 up type bridge
link set ipoib0 master br0
address add 10.0.0.2/24 dev br0
END
    for guest in 21 22 23; do
        ip -n host2 link add port$guest mtu 2044 master br0 up type veth peer eth0 netns host$guest
        configure_guest $guest
    done
    crowd many_macs arp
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
