# shellcheck shell=bash
# ipoibd import describes the kernel's interfaces, and its file gives the host the same settings.

AS_NOBODY=(setpriv --reuid=65534 --regid=65534 --clear-groups)

set_up() {
    file=$SCRATCH/imported.toml
    sm_partitions <<END
Default=0x7fff,ipoib:ALL=full;
Jumbo=0x0001,ipoib,mtu=5:ALL=limited,$(port_guid 1)=full;
END
    fabric_up
    kernel_up 2
}

# import [NAME...]: writes $file, which must pass, and puts the warnings in $losses.
import() {
    losses=$(on 2 "$IPOIBD" import "$@" 2>&1 >"$file")
    "$IPOIBD" check-config "$file" >/dev/null
}

values_of() { sed -n "s/^$1 = //p" "$file" | xargs; }

# The addresses, routes and MTUs of ib0 and its child, less what says who has set them.
settings() {
    local name
    for name in ib0 ib0.8001; do
        ip -n host2 -json address show dev $name | jq -c '.[0] | [.mtu, [.addr_info[] | [.local, .prefixlen]]]'
        ip -n host2 -json route show table all dev $name | jq -c '[.[] | del(.protocol, .flags)] | sort | .[]'
    done
}

settings_are() { [[ $(settings) == "$1" ]]; }
has_no_tentative_address() { [[ -z $(ip -n host2 address show tentative) ]]; }

give_settings() {
    ipoib_child 2 1 10.1.0.2/24
    ip -n host2 -batch - <<END
link set ib0 mtu 1500
link set ib0.8001 mtu 2044
address add 10.0.0.22/24 brd + dev ib0
address add fd00::22/64 dev ib0 nodad
route add default via 10.0.0.1 metric 50
route add 10.0.5.1 dev ib0 table 700
route add 10.2.0.0/16 via 10.0.5.1 dev ib0 src 10.0.0.22 mtu 1400 table 700
route add 224.0.0.0/4 dev ib0.8001
route add ::/0 via fe80::1 dev ib0 metric 9
route add fd02::/64 via fd00::1 src fd00::2 table 9
END
    wait_for 30 has_no_tentative_address
}

test_the_file_gives_the_same_settings() {
    local before report
    kernel_up 1
    ipoib_child 1 1 10.1.0.1/24
    give_settings
    before=$(settings)
    import
    same "$losses" ''
    same "$(values_of name); $(values_of pkey); $(values_of mtu)" 'ib0 ib0.8001; 0x8001; 1500 2044'
    same "$(values_of device)" "$(port_guid 2) $(port_guid 2)"
    report=$(on 2 "$IPOIBD" doctor --socket /none --config "$file")
    contains "$report" 'note .*ipoibd takeover ib0'
    fails grep WARN <<<"$report"
    same "$(on 2 "$IPOIBD" check-config --this-host "$file" 2>&1 >/dev/null)" ''

    # Only the SA can tell that 2044 is less than the child's link carries.
    on 2 "${AS_NOBODY[@]}" "$IPOIBD" import >"$SCRATCH/unprivileged.toml" 2>"$SCRATCH/losses.log"
    same "$(<"$SCRATCH/unprivileged.toml")" "$(grep -v '^mtu = 2044' "$file")"
    contains "$(<"$SCRATCH/losses.log")" 'ib0.8001: the MTU 2044 is left out'

    # This is how a boot that leaves the kernel's interfaces down ends.
    cp "$file" "$SCRATCH/first.toml"
    ip -n host2 -batch - <<END
link set ib0.8001 down
link set ib0 down
address flush dev ib0
address flush dev ib0.8001
END
    ipoibd_launch 2 --config "$SCRATCH/first.toml"
    wait_up 2
    wait_for 30 settings_are "$before" || diff <(settings) - <<<"$before"
    wait_reaches 1 10.0.0.22
    wait_reaches 1 10.1.0.2

    # The TAPs now stand for the kernel's interfaces, even with no daemon.
    import
    same "$losses" ''
    diff "$SCRATCH/first.toml" "$file"
    ipoibd_stop 2
    import ib0
    same "$(values_of name) $(values_of mtu)" 'ib0 1500'
    contains "$losses" 'its child ib0.8001 is not in the file'

    # Nothing makes the kernel's child at the next boot.
    ip -n host2 link delete kib0.8001
    ipoibd_launch 2 --config "$SCRATCH/first.toml"
    import
    contains "$losses" 'ib0.8001 is left out: it is ipoibd.s own'
    contains "$(on 2 "$IPOIBD" doctor --socket "$(socket_of 2)" --config "$file")" 'WARN +file .*ib0.8001 runs now'
}

test_names_what_a_file_cannot_hold() {
    local loss
    ip netns exec host2 sh -c 'echo connected >/sys/class/net/ib0/mode'
    ip -n host2 -batch - <<END
link set ib0 mtu 65520
address add 10.8.0.2/24 dev ib0 valid_lft 900 preferred_lft 900
address add 10.0.0.3/24 dev ib0 label ib0:1
address add 10.7.0.2 peer 10.7.1.0/24 dev ib0
address add 239.1.1.1/32 dev ib0 autojoin
route add 10.11.0.0/16 via 10.0.0.1 initcwnd 20
route add 10.12.0.0/16 nexthop via 10.0.0.1 nexthop via 10.0.0.8
route add 10.13.0.0/16 via 10.9.9.9 dev ib0 onlink table 9
route add 10.14.0.0/16 via 10.8.0.1 proto dhcp
route add 10.15.0.0/16 via 10.0.0.1 mtu 9000
route add 10.16.0.0/16 via 10.0.0.1 tos 0x10
route add 10.17.0.0/16 dev ib0 src 10.0.0.2
route append 10.17.0.0/16 dev ib0 src 10.0.0.3
route add 10.18.0.0/16 via 10.0.0.1 proto bird
rule add fwmark 5 table 9 priority 100
rule add from 10.0.0.2 table 55 priority 101
rule add from 192.168.0.0/24 table 56 priority 102
neighbour add proxy 10.0.0.77 dev ib0
neighbour add 10.0.0.7 lladdr 00:00:00:48:fe:80:00:00:00:00:00:00:00:02:c9:03:00:00:00:07 dev ib0
END
    on 2 sysctl -qw net.ipv4.conf.ib0.arp_ignore=2 net.ipv6.neigh.ib0.ucast_solicit=9
    import
    for loss in 'connected mode with MTU 65520' '10.8.0.2/24 is left out' '10.0.0.3/24 .*label' '10.7.0.2/24 .*peer' \
        'group 239.1.1.1' '10.11.* written without' '10.12.* several next hops' '10.13.*onlink' '10.14.* left out' \
        '10.15.* without its MTU' '10.16.* left out' '10.17.*10.0.0.3 is left out' '10.18.* left out' \
        '100: from all fwmark 0x5 lookup 9' '101: from 10.0.0.2/32' 'proxy neighbour 10.0.0.77' \
        'static neighbour 10.0.0.7' 'net.ipv4.conf.ib0.arp_ignore = 2' 'net.ipv6.neigh.ib0.ucast_solicit = 9'; do
        contains "$losses" "warning: ib0: .*$loss"
    done
    same "$(wc -l <<<"$losses")" 20
    fails grep -E 'mtu|10\.(8|12|14|16|18)\.' "$file"
    contains "$(xargs <<<"$(grep -v '^#' "$file")")" '10.7.0.2/32.*to = 10.7.1.0/24.*to = 10.9.9.9/32, table = 9'
    on 2 "$IPOIBD" doctor --socket /none --config "$file" >"$SCRATCH/doctor.log"
}

test_idle_ports_odd_names_and_masters() {
    local idle=(/sys/class/infiniband/vib3/device/net/*) odd=$'a"b\\#'
    ip link set dev "${idle[0]##*/}" netns host2 name ib1
    ip -n host2 link add link ib0 name twin type ipoib pkey 0xffff
    ip -n host2 link add link ib0 name "$odd" type ipoib pkey 0x8001
    ip -n host2 address add 10.0.9.2/24 dev twin
    ip -n host2 address add 10.1.0.2/24 dev "$odd"
    import
    same "$(grep '^name' "$file")" $'name = "ib0"\nname = "a\\"b\\\\#"'
    contains "$losses" 'ib1 is left out: it has no address and no link'
    contains "$losses" 'twin is left out: .* that is ib0'
    contains "$losses" '#: it is down'
    fails grep ^mtu "$file"
    import ib1
    same "$(values_of name) $(values_of device)" "ib1 $(port_guid 3)"
    ip -n host2 link set "$odd" name 'ib{n}'
    import 'ib{n}'
    contains "$losses" 'cannot hold this name'
    fails import lo
    contains "$losses" '"lo" is not an IPoIB interface'
    same "$(<"$file")" ''

    ip -n host2 -batch - <<END
link add bond0 type bond mode active-backup
link set ib1 master bond0
link add storage up type vrf table 1000
link set ib0 master storage
route add 10.2.0.0/16 via 10.0.0.1 vrf storage
route add 10.3.0.0/16 dev ib0
END
    import ib0 ib1
    contains "$losses" 'ib0: .*the VRF storage'
    contains "$losses" 'ib1: .*the bond bond0'
    same "$(grep -F '{ to' "$file" | xargs)" \
        '{ to = 10.3.0.0/16, table = 254 }, { to = 10.2.0.0/16, via = 10.0.0.1, table = 1000 },'
}
