# shellcheck shell=bash disable=SC2119,SC2154
# A takeover that is refused, fails or is cut short leaves ib0 as it was.

# shellcheck source=tests/lab-suite/takeover.bash
source "${BASH_SOURCE[0]%/*}/takeover.bash"

set_up() {
    both_kernels_up
    daemon_up
}

# refused REGEX COMMAND...
refused() {
    local said
    ! said=$(ctl 2 "${@:2}" 2>&1) || fail "this should have failed: ${*:2}"
    contains "$(xargs -0 <<<"$said" | tr '\n' ' ')" "$1"
}

is_taken() { [[ $(kind_of ib0 2>/dev/null) == ether ]]; }
is_back() { [[ ! -e $(socket_of 2).takeovers ]]; }

all_is_back() {
    wait_for 60 is_back
    is_as_before infiniband
    peer_has_followed
    report_has 2 status '.interfaces == []'
    sa_member 2 "$BROADCAST"
}

test_all_is_put_back_if_the_link_or_the_neighbours_do_not_come() {
    furnish
    children_up
    remember_state
    peer_trusts_its_cache

    drop_sa 2 tx all
    refused 'link of ib0 did not come in 2 s.*the kernel keeps ib0' takeover ib0 --timeout 2
    drop_sa 2 tx 0
    all_is_back

    # The peer answers ARP, but sends its packets to the old QPN.
    ip -n host1 neighbour change 10.0.0.2 dev ib0 nud permanent
    refused '10.0.0.1 answered before, and not through ipoibd' takeover ib0 --timeout 4
    all_is_back
    wait_reaches 1 10.0.1.2

    # The session dies as its link goes.
    "$IPOIBD" takeover ib0 --timeout 6 --socket "$(socket_of 2)" &
    wait_for 30 is_taken
    kill -KILL $!
    all_is_back
}

test_a_neighbour_that_ignores_pings_counts_and_so_does_none() {
    on 1 sysctl -qw net.ipv4.icmp_echo_ignore_all=1 net.ipv6.icmp.echo_ignore_all=1
    tx_hold 2
    refused 'answered before' takeover ib0 --timeout 3
    tx_release 2
    wait_reaches 1 10.0.0.2
    contains "$(ctl 2 takeover ib0)" answers
    ctl 2 handback ib0
    # A neighbour that has died fails one try at most.
    ipoib_down 1
    ctl 2 takeover ib0 --timeout 2 || true
    ctl 2 takeover ib0 --timeout 2
    ctl 2 handback ib0
    ip -n host2 neighbour flush all
    same "$(ctl 2 takeover ib0)" 'ib0 runs on ipoibd'
}

test_an_idle_interface_makes_way_only_if_the_sa_answers_and_no_program_uses_it() {
    printf '[[interface]]\ndevice = "%s"\n' "$(port_guid 2)" >"$SCRATCH/ipoibd.toml"
    ctl 2 reload
    wait_up 2
    hold 2 client 239.1.2.3
    wait_event client joined
    refused 'ipoib0 is in use' takeover ib0
    kill $!
    wait $!
    drop_sa 2 tx all
    refused 'subnet administrator does not answer; the kernel keeps ib0' takeover ib0
    reaches 1 10.0.0.2
}

# kill_at EVENT COMMAND...: kills the daemon at such an event of the host, and starts it again.
kill_at() {
    local watcher
    ip netns exec host2 /usr/bin/python3 "${BASH_SOURCE[0]%/*}/kill_at_event.py" "$1" "${daemons[2]}" >"$SCRATCH/watching" &
    watcher=$!
    wait_for 30 test -s "$SCRATCH/watching"
    fails ctl 2 "${@:2}"
    wait $watcher
    rm "$SCRATCH/watching"
    wait "${daemons[2]}" || true
    daemon_up
}

test_a_daemon_that_is_killed_at_any_step_puts_all_back_as_it_starts() {
    local event
    furnish
    # These make the move long enough to be caught in.
    for event in {0..255}; do echo "route add 10.9.$event.0/24 via 10.0.0.1"; done | ip -n host2 -batch -
    remember_state
    peer_trusts_its_cache
    for event in link:ib.new down:ib0 link:kib0 address route; do
        kill_at $event takeover ib0
        all_is_back
    done
    for event in down:ib0 address route; do
        ctl 2 takeover ib0
        kill_at $event handback ib0
        all_is_back
    done

    tx_hold 2
    "$IPOIBD" takeover ib0 --socket "$(socket_of 2)" &
    wait_for 30 is_taken
    ipoibd_stop 2
    tx_release 2
    is_as_before infiniband
}

# cm_user ADDRESS: binds an id of rdma_cm, and listens on it. It is $!.
cm_user() {
    ip netns exec host2 /usr/bin/python3 "${BASH_SOURCE[0]%/*}/cm_listener.py" "$1" >"$SCRATCH/cm-$1" &
    wait_for 30 test -s "$SCRATCH/cm-$1"
}

has_connection() { [[ $(on 2 ss -Htn state established) ]]; }
undo() { ip -n host2 link delete "$1"; }

test_it_refuses_what_would_be_cut_off() {
    local address rule
    modprobe -a rdma_ucm bonding vxlan nf_tables
    refused 'no IPoIB interface named "lo"' takeover lo
    for address in 10.0.0.2 0.0.0.0; do
        cm_user $address
        refused "rdma_cm is in use on vib2.* by process $! .*--force" takeover ib0
        kill $!
        wait $! || true
    done

    for rule in 'input priority 0; iif ib0 drop' 'output priority 0; oif { lo, ib0 } accept'; do
        on 2 nft "table inet wall { chain door { type filter hook $rule; }; }"
        refused 'nftables knows ib0 by its index.* wall door' takeover ib0
        on 2 nft flush ruleset
    done
    on 2 nft 'table inet wall { chain door { type filter hook input priority 0; policy drop; iif lo accept; iifname ib0 accept; }; }'

    ip -n host2 link add tunnel type vxlan id 7 dev ib0 dstport 4789
    refused 'tunnel would go on sending' takeover ib0
    undo tunnel

    ip netns exec host2 socat TCP6-LISTEN:7 PIPE &
    wait_for 30 listening 2 7
    address=$(ip -n host2 -json -6 address show ib0 scope link | jq -r '.[0].addr_info[].local | values')
    ip netns exec host1 socat -u "TCP:[$address%ib0]:7" /dev/null &
    wait_for 30 has_connection
    refused 'connections to \[fe80:.* would hang' takeover ib0

    ip -n host2 link add link ib0 name net1 type ipoib pkey 0x8001
    host_add 9
    ip -n host2 link set net1 netns host9
    ip -n host9 link set net1 up
    refused 'children in other namespaces: net1' takeover ib0
    same "$(kind_of ib0)" infiniband
    contains "$(ctl 2 takeover ib0 --force 2>&1)" 'warning: .*net1'
    wait_reaches 1 10.0.0.2

    ip -n host2 link add link ib0 name guest type macvlan
    refused 'ib0 has 1 guest' handback ib0
    undo guest
    drop_sa 2 tx all
    refused 'subnet administrator does not answer' handback ib0
    drop_sa 2 tx 0
    ctl 2 handback ib0

    ctl 2 add --name beside --device vib2 --address 10.0.0.22/24
    refused 'beside is in use' takeover ib0 --force
    ctl 2 remove beside
    ip -n host2 -batch - <<<$'link add bond0 type bond mode active-backup\nlink set ib0 down\nlink set ib0 master bond0'
    refused 'a port of the bond bond0' takeover ib0 --force
}
