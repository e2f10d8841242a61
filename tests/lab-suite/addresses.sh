# shellcheck shell=bash disable=SC2119,SC2154
# Every address of host 2 is found where it is, by a kernel peer on vib1, with default sysctls.

# shellcheck source=tests/lab-suite/tools.bash
source "${BASH_SOURCE[0]%/*}/tools.bash"

set_up() {
    modprobe -a dummy veth
    fabric_up
    kernel_up 1
}

# The QPN of host 2's interface with this number, as it stands in a link-layer address.
qpn_bytes() {
    local qpn
    qpn=$(ctl 2 status --json | jq ".interfaces[${1:-0}].qpn")
    printf '%02x:%02x:%02x:fe:80' $((qpn >> 16)) $((qpn >> 8 & 255)) $((qpn & 255))
}

peer_knows() { [[ $(ip -n host1 neigh show "$1") == *"$2"* ]]; }

# always_resolves ADDRESS PART_OF_LINK_ADDRESS. A wrong entry would last for 15 s or more.
always_resolves() {
    for _ in {1..6}; do
        ip -n host1 neighbour flush all
        reaches 1 "$1" -W 20
        wait_for 4 peer_knows "$1" "$2"
    done
}

# The host has 10.0.0.50 on lo and 10.0.0.51 on a dummy, and is a proxy for 10.0.0.52 and fd00::52.
add_other_addresses() {
    host_add 52
    ip -n host2 -batch - <<END
address add 10.0.0.50/32 dev lo
link add service type dummy
address add 10.0.0.51/32 dev service
link add inner up type veth peer eth0 netns host52
address add fe80::1/64 dev inner nodad
route add 10.0.0.52 dev inner
route add fd00::52 dev inner
neighbour add proxy fd00::52 dev ipoib0
END
    ip -n host52 -batch - <<END
link set eth0 up
address add 10.0.0.52/24 dev eth0
address add fd00::52/128 dev eth0 nodad
route add fd00::/64 via fe80::1 dev eth0
END
    on 2 sysctl -qw net.ipv4.ip_forward=1 net.ipv4.conf.{ipoib0,inner}.proxy_arp=1 \
        net.ipv6.conf.all.forwarding=1 net.ipv6.conf.ipoib0.proxy_ndp=1
}

test_two_rails_in_one_subnet() {
    local address
    printf '[[interface]]\nname = "ipoib%s"\ndevice = "vib%s"\naddresses = ["10.0.0.%s/24"]\n' \
        0 2 2 1 3 3 >"$SCRATCH/rails.toml"
    ipoibd_launch 2 --config "$SCRATCH/rails.toml"
    wait_up 2
    always_resolves 10.0.0.2 "$(qpn_bytes 0)"
    always_resolves 10.0.0.3 "$(qpn_bytes 1)"
    # The host sends an ARP request on the first rail, with the second rail's address as its source.
    ip -n host2 neighbour flush all
    reaches 2 10.0.0.1 -W 20 -I 10.0.0.3
    peer_knows 10.0.0.3 "$(qpn_bytes 1)"

    add_other_addresses
    for address in 10.0.0.{50,51,52}; do wait_reaches 1 "$address"; done
    # A rail that has lost its link leaves its address to the other.
    cable_pull 3
    ip -n host1 neighbour flush all
    wait_reaches 1 10.0.0.3
}

test_ib0_beside_us() {
    ipoibd_up 2
    ipoib_up 2 10.0.0.12/24
    always_resolves 10.0.0.2 "$(qpn_bytes)"
    always_resolves 10.0.0.12 "$(on 2 cut -c4- /sys/class/net/ib0/address)"
    # The host sends an ARP request on ib0, with the address of the daemon's interface as its source.
    ip -n host2 -batch - <<<$'route add 10.0.0.1 dev ib0\nneighbour flush all'
    reaches 2 10.0.0.1 -W 20 -I 10.0.0.2
    wait_for 4 peer_knows 10.0.0.2 "$(qpn_bytes)"
    report_has 2 stats '.interfaces[0].counters.address_conflicts == 0'
}

test_addresses_that_are_not_on_the_interface_are_back_with_the_hosts_own() {
    local address signal addresses=(10.0.0.{50,51,52} fd00::52)
    ipoibd_up 2 --persist
    add_other_addresses
    on 2 sysctl -qw net.ipv4.conf.all.rp_filter=1
    # The peer never asks again of its own accord.
    on 1 sysctl -qw net.ipv{4,6}.neigh.ib0.{base_reachable_time_ms=3600000,delay_first_probe_time=3600}
    for address in "${addresses[@]}"; do wait_reaches 1 "$address"; done
    # An address is recorded a moment after its first answer, and a crash must not come sooner.
    wait_for 30 grep -qs "${addresses[-1]}" "$(socket_of 2).ipoib0.guests"
    for signal in KILL TERM; do
        ipoibd_stop 2 $signal
        ipoibd_up 2 --persist
        for address in "${addresses[@]}"; do wait_for 30 peer_knows "$address" "$(qpn_bytes)"; done
    done
}

has_addresses() { (($(ip -n host2 -4 -oneline address show ipoib0 | wc -l) == $1)); }

networkd_start() {
    ip netns exec host2 sh -c 'mount -o remount,bind,ro /sys && exec /lib/systemd/systemd-networkd' \
        &>>"$SCRATCH/networkd.log" &
    networkd=$!
}

test_networkds_conflict_detection_finds_no_rival_in_us() {
    local last
    mkdir -p /run/systemd
    mount -t tmpfs empty /run/systemd
    mount -t tmpfs empty /etc/systemd
    mkdir /etc/systemd/network
    echo 0123456789abcdef0123456789abcdef >/etc/machine-id
    {
        printf '[Match]\nName=ipoib0\n'
        printf '[Address]\nAddress=10.0.0.%s/24\nDuplicateAddressDetection=ipv4\n' {21..28}
    } >/etc/systemd/network/ipoib0.network
    ipoibd_start 2
    wait_up 2
    networkd_start
    wait_for 60 has_addresses 8
    for last in {21..28}; do
        wait_reaches 1 "10.0.0.$last"
        ip netns exec host1 ping -q -i 0.5 "10.0.0.$last" >/dev/null &
    done
    kill $networkd
    wait $networkd
    ip -n host2 -4 address flush dev ipoib0
    networkd_start
    wait_for 60 has_addresses 8
    fails grep -i conflict "$SCRATCH/networkd.log"
}

test_a_duplicate_ipv6_address_is_a_problem_until_its_rival_goes() {
    ip -n host1 address add fd00::2/64 dev ib0 nodad
    wait_for 30 sa_member 1 ff12:601b:ffff::1:ff00:2
    ipoibd_start 2 --persist --address fd00::2/64
    wait_for 60 status_is 2 problems 'another node has the address fd00::2'
    contains "$(ctl 2 wait --timeout 4 2>&1 || true)" 'lacks an address: another node has'
    contains "$(ctl 2 doctor || echo failed)" '^failed'
    fails ctl 2 reload
    ipoibd_stop 2
    ipoibd_start 2 --persist --address fd00::2/64
    wait_for 60 status_is 2 duplicates fd00::2

    ip -n host1 address delete fd00::2/64 dev ib0
    wait_up 2
    same "$(status 2 problems)" '[]'
    wait_reaches 1 fd00::2
}
