# shellcheck shell=bash disable=SC2119,SC2154
# Several interfaces in one daemon, reloading, and what administrators do to an interface.

# row NAME: its line in `status`, with single spaces.
row() { ctl 2 status | awk -v name="$1" '$1 == name { $1 = $1; print }'; }
row_is() { [[ $(row "$1") =~ ^$1\ $2 ]]; }
wait_row() { wait_for 60 row_is "$@"; }
status_says() { [[ $(ctl 2 status) == *"$1"* ]]; }
exists() { ip -n host2 link show "$1" &>/dev/null; }

# fingerprint NAME: prints text that changes if the interface is restarted or loses its carrier.
fingerprint() { row "$1" && on 2 cat "/sys/class/net/$1/"{ifindex,carrier_changes}; }

ipv4_of() { ip -n host2 -4 -o address show dev "$1" | awk '{ print $4 }'; }

# interface NAME DEVICE PKEY ADDRESS [LINE...]
interface() {
    printf '[[interface]]\nname = "%s"\ndevice = "%s"\npkey = "%s"\naddresses = ["%s/24"]\n' "${@:1:4}"
    printf '%s\n' "${@:5}"
}

reloads() { grep -Ec 'reloaded the configuration|not reloaded' "$(log_of 2)" || true; }
reloads_exceed() { (($(reloads) > $1)); }

# reload <FILE
reload() {
    local before
    before=$(reloads)
    cat >"$SCRATCH/ipoibd.toml"
    kill -HUP "${daemons[2]}"
    wait_for 60 reloads_exceed "$before"
}

# The kernel on vib1 has 10.N.0.1 in partition N. Partition 3 has no broadcast group.
partitions_up() {
    sm_partitions <<END
Default=0x7fff,ipoib:ALL=full;
One=0x0001,ipoib:ALL=full;
Two=0x0002,ipoib,mtu=5:ALL=full;
Three=0x0003:ALL=full;
END
    fabric_up
    ipoib_up 1 10.0.0.1/24
    ipoib_child 1 1 10.1.0.1/24
    ipoib_child 1 2 10.2.0.1/24
}

test_ports_partitions_and_reloads() {
    local steady one two barren before others
    partitions_up
    steady=$(interface steady vib2 0xffff 10.0.0.2)
    one=$(interface one "$(port_guid 2)" 0x8001 10.1.0.2)
    two=$(interface two "$(port_gid 3)" 0x2 10.2.0.2)
    barren=$(interface barren vib2 0x8003 10.3.0.2)
    printf '%s\n' "$steady" "$one" "$two" "$barren" >"$SCRATCH/ipoibd.toml"
    ipoibd_launch 2 --config "$SCRATCH/ipoibd.toml"
    wait_row steady "up vib2 1 0xffff 2044 $(port_lid 2) "
    wait_row one "up vib2 1 0x8001 2044 $(port_lid 2) "
    wait_row two "up vib3 1 0x8002 4092 $(port_lid 3) "
    wait_for 30 status_says "partition 0x8003 has no broadcast group"
    for address in 10.{0,1,2}.0.2; do wait_reaches 1 "$address"; done
    # One join engine, and so one umad file that is read, for each port. Locks are only written.
    same "$(find "/proc/${daemons[2]}/fd" -lname '/dev/infiniband/umad*' -perm -u=r | wc -l)" 2

    before=$(fingerprint steady)
    ip netns exec host1 ping -n -i 0.2 10.0.0.2 >"$SCRATCH/ping.log" &

    # A broken file changes nothing, not even what it has right.
    others=$(fingerprint one && fingerprint two)
    reload <<<"$steady"$'\nmtus = 1500'
    wait_event ipoibd2 'not reloaded.*mtus'
    same "$(fingerprint one && fingerprint two)" "$others"

    # One is changed in place, two go, one comes, and one cannot start.
    others=$(ip -n host2 -o link show one | cut -d: -f1)
    reload <<END
$steady
$(interface one "$(port_guid 2)" 0x8001 10.1.0.22 'mtu = 1500')
$(interface absent mlx9 0xffff 10.9.0.2)
$(interface new vib2 0x8002 10.2.0.3)
END
    wait_row one 'up vib2 1 0x8001 1500 '
    wait_row new 'up vib2 1 0x8002 4092 '
    wait_row absent down
    status_says mlx9
    for name in two barren absent; do fails exists $name; done
    same "$(ipv4_of one)" 10.1.0.22/24
    wait_reaches 1 10.1.0.22
    wait_reaches 1 10.2.0.3
    wait_for 30 sa_lacks 3 ff12:401b:8002::ffff:ffff
    same "$(user_qps 3)" ""

    # The interface moves to another port and partition, and keeps its TAP.
    reload <<<"$steady"$'\n'"$(interface one vib3 0x8002 10.2.0.4)"
    wait_row one 'up vib3 1 0x8002 '
    same "$(ip -n host2 -o link show one | cut -d: -f1) $(row absent)" "$others "
    contains "$(ip -n host2 link show one)" 'alias ipoibd \(one\) on vib3 port 1, partition 0x8002$'
    wait_reaches 1 10.2.0.4
    wait_for 30 sa_lacks 2 ff12:401b:8001::ffff:ffff

    same "$(fingerprint steady)" "$before"
    awk -F 'icmp_seq=' 'NF > 1 && $2 + 0 != ++replies { lost = 1 } END { exit lost || !replies }' \
        "$SCRATCH/ping.log"
    ipoibd_stop 2
    for name in steady one; do fails exists $name; done
}

# A restarted interface keeps its TAP, but nothing that the file no longer says.
test_a_reload_leaves_nothing_behind() {
    fabric_up
    interface ipoib0 vib2 0xffff 10.0.0.2 'mtu = 1500' >"$SCRATCH/ipoibd.toml"
    ipoibd_launch 2 --config "$SCRATCH/ipoibd.toml"
    wait_row ipoib0 'up vib2 1 0xffff 1500 '
    reload <<<"$(interface ipoib0 vib3 0xffff 10.1.0.2)"
    wait_row ipoib0 'up vib3 '
    same "$(ipv4_of ipoib0)" 10.1.0.2/24
    wait_row ipoib0 'up vib3 1 0xffff 2044 '
    same "$(ip -n host2 -6 -o address show dev ipoib0 | awk '{ print $4 }')" fe80::214:5a1:b2c3:31/64

    reload <<<"$(interface ipoib0 mlx9 0xffff 10.1.0.2)"
    wait_event ipoibd2 'no RDMA device named mlx9.*earlier settings'
    wait_row ipoib0 'up vib3 '
    ipoibd_stop 2
    fails exists ipoib0
}

test_routes_and_other_addresses_outlast_a_refused_address() {
    local table=$'[[interface]]\ndevice = "vib2"\naddresses ='
    fabric_up
    kernel_up 1
    echo "$table [\"10.0.0.2/24\"]" >"$SCRATCH/ipoibd.toml"
    ipoibd_launch 2 --config "$SCRATCH/ipoibd.toml"
    wait_up 2
    ip -n host2 route add 10.99.0.0/16 via 10.0.0.1
    on 2 sysctl -qw net.ipv6.conf.ipoib0.disable_ipv6=1

    reload <<<"$table [\"fd00::2/64\", \"10.0.0.3/24\"]"
    wait_reaches 1 10.0.0.3
    same "$(ipv4_of ipoib0)" 10.0.0.3/24
    contains "$(ip -n host2 route show 10.99.0.0/16)" 'via 10.0.0.1 dev ipoib0'
    wait_for 30 report_has 2 status 'any(.interfaces[0].problems[]; test("fd00::2/64.*disable_ipv6"))'

    on 2 sysctl -qw net.ipv6.conf.ipoib0.disable_ipv6=0
    wait_reaches 1 fd00::2
    wait_for 30 report_has 2 status '.interfaces[0].problems == []'

    on 2 sysctl -qw net.ipv6.conf.ipoib0.disable_ipv6={1,0}
    wait_reaches 1 fd00::2
    contains "$(ip -n host2 -6 address show dev ipoib0)" 'fe80::214:5a1:b2c3:21/64'
}

test_its_own_changes_are_heard_among_those_of_other_links() {
    local pair
    fabric_up
    ipoibd_up 2
    modprobe veth
    for pair in {1..200}; do echo "link add a$pair type veth peer b$pair"; done | ip -n host2 -batch -
    yes $'link add other type veth\nlink delete other' | ip -n host2 -batch - &
    ip -n host2 link set ipoib0 address 02:00:00:00:00:42
    wait_row ipoib0 'up .* 02:00:00:00:00:42 '
    kill $!
    ip -n host2 link set ipoib0 address 02:00:00:00:00:43
    wait_row ipoib0 'up .* 02:00:00:00:00:43 '
}

# Host 2 routes between the fabric and host 20, on an Ethernet with a smaller MTU.
routes_both_ways() {
    modprobe veth
    host_add 20
    on 2 sysctl -qw net.ipv4.ip_forward=1 net.ipv6.conf.all.forwarding=1
    ip -n host2 -batch - <<END
link add eth0 up type veth peer eth0 netns host20
address add 10.20.0.2/24 dev eth0
address add fd20::2/64 dev eth0 nodad
END
    ip -n host20 -batch - <<END
link set eth0 up
address add 10.20.0.20/24 dev eth0
address add fd20::20/64 dev eth0 nodad
route add default via 10.20.0.2
route add ::/0 via fd20::2
END
    ip -n host1 -batch - <<<$'route add 10.20.0.0/24 via 10.0.0.2\nroute add fd20::/64 via fd00::2'
    for address in 10.20.0.20 fd20::20; do
        wait_reaches 1 $address
        # The ping is answered only once the router's "too big" has made the sender fragment.
        wait_reaches 1 $address -s 1900
        contains "$(ip -n host1 route get $address)" 'mtu 1500'
        tcp_is_exact 1 20 $address 1
    done
    for address in 10.0.0.1 fd00::1; do tcp_is_exact 20 1 $address 1; done
}

carries_traffic() {
    ip -n host1 neighbour flush dev ib0
    wait_reaches 1 10.0.0.2
    wait_reaches 1 fd00::2
}

# wait_reason REASON: waits until both `status` and the log give that reason.
wait_reason() { wait_for 30 status_says "$1" && wait_event ipoibd2 "$1"; }

test_an_interface_like_any_other() {
    fabric_up
    kernel_up 1
    ipoibd_up 2
    # The speed is the port's rate, and not the broadcast group's 10 Gb/s.
    contains "$(port_attr 2 rate)" '^40 Gb'
    contains "$(on 2 ethtool ipoib0)" 'Speed: 40000Mb/s'
    contains "$(ip -n host2 link show ipoib0)" 'alias ipoibd \(ipoib0\) on vib2 port 1, partition 0xffff$'
    # Started as root, each thread keeps CAP_NET_ADMIN, CAP_NET_RAW and CAP_IPC_LOCK alone.
    same "$(awk '/^(Cap|NoNewPrivs)/ && $2 !~ /^0+$/ { print $1 $2 }' "/proc/${daemons[2]}/task/"*/status |
        sort -u)" "$(printf 'Cap%s:0000000000007000\n' Bnd Eff Prm)"$'\nNoNewPrivs:1'
    routes_both_ways

    ip -n host2 -batch - <<<$'link set ipoib0 down\nlink set ipoib0 name fabric0\nlink set fabric0 up'
    wait_row fabric0 up
    carries_traffic

    ip -n host2 link set fabric0 address 02:00:00:00:00:42
    wait_row fabric0 'up .* 02:00:00:00:00:42 '
    carries_traffic
    tcp_is_exact 1 2 10.0.0.2 1

    # A new start finds the interface under its new name, and leaves it its new MAC.
    ipoibd_stop 2 KILL
    ipoibd_up 2
    wait_row fabric0 'up .* 02:00:00:00:00:42 '
    fails ip -n host2 link show ipoib0
    carries_traffic

    ip -n host2 link set fabric0 netns host20
    wait_for 30 status_is 2 moved.netns host20
    ip -n host20 link set fabric0 netns host2
    ip -n host2 link set fabric0 up
    carries_traffic

    ip -n host2 link delete fabric0
    wait_reason 'has been deleted'
    wait_for 30 sa_lacks 2 "$BROADCAST"
    kill -HUP "${daemons[2]}"
    wait_row ipoib0 up
    carries_traffic
    ipoibd_stop 2
}
