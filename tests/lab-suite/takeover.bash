# shellcheck shell=bash disable=SC2119,SC2154
# For the tests of takeover and handback. Host 2 moves, and the kernel on vib1 is its peer.

# shellcheck source=tests/lab-suite/tools.bash
source "${BASH_SOURCE[0]%/*}/tools.bash"

# A sender that has not joined is dropped, as on a fabric of several switches.
both_kernels_up() {
    sm_partitions <<<$'Default=0x7fff,ipoib:ALL=full;\nStorage=0x0001,ipoib:ALL=full;'
    echo 1 >"$VIB/strict_mcast"
    fabric_up
    kernel_up 1
    kernel_up 2
    wait_reaches 2 10.0.0.1
    wait_reaches 2 fd00::1
}

# daemon_up [OPTION...]: with no interface, unless $SCRATCH/ipoibd.toml has been written.
daemon_up() {
    [[ -e $SCRATCH/ipoibd.toml ]] || echo 'interface = []' >"$SCRATCH/ipoibd.toml"
    ipoibd_launch 2 --config "$SCRATCH/ipoibd.toml" "$@"
}

children_up() {
    ipoib_child 1 1 10.0.1.1/24 fd01::1/64
    ipoib_child 2 1 10.0.1.2/24 fd01::2/64
    ip -n host2 route add 10.7.0.0/16 via 10.0.1.1 table 7
    wait_reaches 2 10.0.1.1
    wait_reaches 2 fd01::1
}

# Gives ib0 one of each thing that a careless move would lose.
furnish() {
    ip -n host2 -batch - <<END
link set ib0 mtu 1800 group 5
address add 10.0.0.12/24 dev ib0 label ib0:1
address add 10.0.5.2/24 dev ib0 metric 9
route add 10.1.0.0/16 via 10.0.0.1 src 10.0.0.12 mtu 1400 initcwnd 20
route add default via 10.0.0.1 table 100 proto static
route add 10.2.0.0/16 dev ib0 table 70000
route add fd02::/64 via fd00::1 src fd00::2 table 100
route add ::/0 via fe80::1 dev ib0 metric 77
rule add from 10.0.0.12 table 100
END
    on 2 sysctl -qw net.ipv4.conf.ib0.{rp_filter=1,arp_announce=2} net.ipv4.neigh.ib0.base_reachable_time_ms=900000 \
        net.ipv6.conf.ib0.{accept_ra=2,mtu=1700}
}

is_settled() { [[ $(ip -n host2 address show up) != *tentative* ]]; }
kind_of() { ip -n host2 -json link show "$1" | jq -r '.[0].link_type'; }

# All that must be the same under either driver.
state() {
    ip -n host2 -json address show up |
        jq -c 'map(select(.ifname)) | sort_by(.ifname)[] | .ifname, .mtu, .group, .master, (.addr_info[] | del(.protocol))'
    ip -n host2 route show table all | sort
    on 2 sh -c 'cd /proc/sys/net && grep -r --exclude stable_secret . ipv?/conf/ib0* ipv?/neigh/ib0*' |
        grep -Ev 'addr_gen_mode|promote_secondaries' | sort
}

remember_state() { wait_for 30 is_settled && state >"$SCRATCH/state"; }
state_is_the_same() { state | diff "$SCRATCH/state" - >"$SCRATCH/state.log"; }

# is_as_before ether|infiniband: ib0 has that kind and all that it had, and no other link is left over.
is_as_before() {
    same "$(kind_of ib0)" "$1"
    wait_for 20 state_is_the_same
    [[ $1 == ether ]] || same "$(ip -n host2 -o link | grep -E ': (kib0|ib.new.+):')" ''
}

# The peer would not ask again by itself for a quarter of an hour.
peer_trusts_its_cache() {
    on 1 sysctl -qw net.ipv{4,6}.neigh.ib0.base_reachable_time_ms=1800000
    ip -n host1 neighbour flush all
    wait_reaches 1 10.0.0.2
    wait_reaches 1 fd00::2
}

cached() { ip -n host1 -json neighbour show "$1" | jq -r '.[0].lladdr[3:11] | gsub(":"; "")'; }
qpn_of_ib0() {
    if [[ $(kind_of ib0) == ether ]]; then
        printf '%06x' "$(status 2 qpn)"
    else
        ip -n host2 -json link show ib0 | jq -r '.[0].address[3:11] | gsub(":"; "")'
    fi
}

# The peer has been told of ib0's present QPN, with no packet of its own.
peer_has_followed() {
    local qpn
    qpn=$(qpn_of_ib0)
    same "$(cached 10.0.0.2) $(cached fd00::2)" "$qpn $qpn"
    wait_reaches 1 10.0.0.2
    wait_reaches 1 fd00::2
}
