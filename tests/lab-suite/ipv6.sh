# shellcheck shell=bash disable=SC2119,SC2154
# IPv6 addresses: those that ib0 had, and others while ib0 has them. Host 1 is the router.

# shellcheck source=tests/lab-suite/tools.bash
source "${BASH_SOURCE[0]%/*}/tools.bash"

ROUTER=fe80::214:5a1:b2c3:11
# The interface identifier that Linux gives ib0 on vib2.
IB0=214:5a1:b2c3:21

set_up() {
    fabric_up
    host_add 1
    on 1 sysctl -qw net.ipv6.conf.all.forwarding=1
}

# addresses_are I INTERFACE ADDRESS...: exactly these, in any order, have passed duplicate detection.
addresses_are() {
    local address found
    read -ra found <<<"$(ip -n "host$1" -6 -brief address show dev "$2" -tentative)"
    echo "${found[*]}" >"$SCRATCH/addresses.log"
    ((${#found[@]} == $#)) || return
    for address in "${@:3}"; do [[ " ${found[*]}" == *" $address/"* ]] || return; done
}

wait_addresses() { wait_for 60 addresses_are "$@"; }

start_radvd() {
    cat >"$SCRATCH/radvd.conf" <<END
interface $(interface_of 1) {
    AdvSendAdvert on; MinRtrAdvInterval 3; MaxRtrAdvInterval 4; AdvDefaultLifetime 600;
    prefix fd02::/64 {};
};
END
    on 1 radvd -n -m stderr -C "$SCRATCH/radvd.conf" -p "$SCRATCH/radvd.pid" &>"$SCRATCH/radvd.log" &
}

test_the_addresses_of_ib0() {
    local addresses=("fe80::$IB0" "fd01::$IB0") dnsmasq
    ipoib_up 1 fd01::1/64 fd02::1/64 fd03::1/64
    ip -n host1 address add fd99::1/128 dev lo
    ipoib_up 2
    wait_addresses 1 ib0 $ROUTER fd0{1,2,3}::1
    ip netns exec host1 dnsmasq -k -C /dev/null -p0 -i ib0 -u root --pid-file= --enable-ra \
        --log-facility="$SCRATCH/dnsmasq.log" --dhcp-leasefile="$SCRATCH/leases" \
        --dhcp-range=fd01::,ra-only --dhcp-range=fd03::100,fd03::100 &
    dnsmasq=$!
    wait_addresses 2 ib0 "${addresses[@]}"
    ipoib_down 2

    # dnsmasq misplaces the padding of its link-layer address, yet must serve as the default router.
    ipoibd_start 2
    wait_addresses 2 ipoib0 "${addresses[@]}"
    contains "$(ip -n host2 -6 route show default)" "via $ROUTER dev ipoib0"
    wait_reaches 2 fd99::1
    wait_reaches 1 "fe80::$IB0%ib0"

    ip -n host2 -batch - <<<$'link set ipoib0 down\nlink set ipoib0 up'
    wait_addresses 2 ipoib0 "${addresses[@]}"
    wait_reaches 1 "fd01::$IB0"

    on 2 timeout 60 dhclient -6 -1 -v -cf /dev/null -sf /bin/true -lf "$SCRATCH/dhclient.leases" \
        -pf "$SCRATCH/dhclient.pid" ipoib0 &>"$SCRATCH/dhclient.log"
    wait_for 30 grep -q 'iaaddr fd03::100 ' "$SCRATCH/dhclient.leases"
    wait_event dnsmasq 'DHCPREPLY\(ib0\) fd03::100 '

    # Switching IPv6 off drops every address too, with no change of the link's state.
    kill $dnsmasq
    wait $dnsmasq
    on 2 sysctl -qw net.ipv6.conf.ipoib0.disable_ipv6={1,0}
    start_radvd
    wait_addresses 2 ipoib0 "fe80::$IB0" "fd02::$IB0"
    wait_reaches 2 fd99::1
}

# The interface identifier that Ethernet makes of host I's MAC (RFC 4291, appendix A).
identifier_from_mac() {
    local mac
    mac=$(on "$1" cat /sys/class/net/ipoib0/address)
    mac=$((0x${mac//:/} ^ 2 << 40))
    printf '%x:%x:%x:%x\n' $((mac >> 32)) $((mac >> 16 & 0xff00 | 0xff)) \
        $((mac >> 16 & 0xff | 0xfe00)) $((mac & 0xffff))
}

# both_have_their_own I IB0_IDENTIFIER
both_have_their_own() {
    local ours
    ours=$(identifier_from_mac "$1")
    wait_addresses "$1" ipoib0 "fe80::$ours" "fd02::$ours"
    wait_addresses "$1" ib0 "fe80::$2" "fd02::$2"
    wait_reaches 1 "fd02::$ours"
    wait_reaches 1 "fd02::$2"
}

# The kernel comes first on host 2, and last on host 3. The router is behind a daemon this time.
test_beside_a_live_ib0() {
    local ib0_on_vib3=214:5a1:b2c3:31
    ipoibd_start 1 --address fd02::1/64
    ipoib_up 2
    ipoibd_start 2
    ipoibd_start 3
    wait_addresses 1 ipoib0 $ROUTER fd02::1
    start_radvd
    wait_addresses 3 ipoib0 {fe80,fd02}::$ib0_on_vib3
    ipoib_up 3
    both_have_their_own 2 $IB0
    both_have_their_own 3 $ib0_on_vib3
}

# The daemon's QP is attached to the all-nodes group already, so the second attachment is ib0's.
ib0_hears_all_nodes() { (($(grep -c 'mgid ff12:601b:ffff::1 ' "$VIB/vib2/qps") == 2)); }

ib0_found_a_duplicate() { [[ $(ip -n "host$1" -6 address show dev ib0 dadfailed) ]]; }

# claim_as_ib0_starts I: vib2's ib0 comes up in hostI, and host 2 advertises the same link-local
# address before the daemon can know. ib0's address then stays tentative unless it finds a rival.
claim_as_ib0_starts() {
    ipoibd_start 2
    wait_addresses 2 ipoib0 "fe80::$IB0"
    ipoib_add 2
    host_add "$1"
    ip -n host2 link set ib0 netns "host$1"
    on "$1" sysctl -qw net.ipv6.neigh.ib0.retrans_time_ms=600000
    on 2 sysctl -qw net.ipv6.conf.ipoib0.ndisc_notify=1
    kill -STOP "${daemons[2]}"
    ipoib_configure "$1" ib0
    wait_for 30 ib0_hears_all_nodes
    ip -n host2 link set ipoib0 address "$(on 2 cat /sys/class/net/ipoib0/address)"
    kill -CONT "${daemons[2]}"
}

test_no_claim_reaches_the_ib0_that_takes_the_address_over() {
    claim_as_ib0_starts 2
    wait_addresses 2 ipoib0 "fe80::$(identifier_from_mac 2)"
    fails ib0_found_a_duplicate 2
}

test_a_claim_reaches_an_ib0_that_is_out_of_sight() {
    claim_as_ib0_starts 4
    wait_for 30 ib0_found_a_duplicate 4
}
