# shellcheck shell=bash disable=SC2119,SC2154
# The join engine's clients: the host's groups, senders, other programs and the kernel's ib0.

IPV4=ff12:401b:ffff
IPV6=ff12:601b:ffff

has_left() { is_detached "$@" && sa_lacks "$@"; }
sa_record() { saquery -t 5000 --smkey 1 MCMR --mgid "$2" --gid "$(port_gid "$1")"; }
dad_has_failed() { [[ $(ip -n "host$1" -6 address show dadfailed) ]]; }

hears_source() {
    echo hello | on 1 socat -u - UDP4-SENDTO:232.1.2.3:5000,ip-multicast-if=10.0.0.1
    grep -q hello "$SCRATCH/heard"
}

# Solicited-node groups share an MLID here.
test_host_groups() {
    fabric_up 0 --consolidate_ipv6_snm_req
    kernel_up 1
    ipoibd_up 2

    # The first two groups share a MAC, and the last two an MGID.
    listen 2 239.1.2.3 239.129.2.3 ff05::1:3 ff08::1:3
    local group
    for group in 239.1.2.3 239.129.2.3 ff05::1:3 ff08::1:3 ff02::1; do wait_group_answers 1 $group; done
    stop_listening 2 ff05::1:3 239.1.2.3
    wait_for 30 is_detached 2 $IPV4::f01:203
    wait_for 30 sa_lacks 2 $IPV4::f01:203
    wait_group_answers 1 239.129.2.3
    wait_group_answers 1 ff08::1:3
    stop_listening 2 ff08::1:3
    wait_for 30 has_left 2 $IPV6::1:3

    # IP_ADD_SOURCE_MEMBERSHIP: the group 232.1.2.3, on 10.0.0.2, from 10.0.0.1.
    on 2 socat -u UDP4-RECV:5000,setsockopt-listen=0:39:xe80102030a0000020a000001 - >"$SCRATCH/heard" &
    wait_for 30 hears_source

    ip -n host2 address add fd00::22/64 dev ipoib0
    wait_reaches 1 fd00::22
    same "$(user_qps 2 | awk '/::1:ff00:22? / { print $4 }' | uniq -c | awk '{ print $1 }')" 2
    ip -n host2 address delete fd00::22/64 dev ipoib0
    wait_for 30 is_detached 2 $IPV6::1:ff00:22
    ip -n host1 neighbour flush all
    wait_reaches 1 fd00::2

    ip -n host1 address add fd00::99/64 dev ib0 nodad
    wait_reaches 2 fd00::99
    on 2 sysctl -qw net.ipv6.conf.ipoib0.dad_transmits=10
    ip -n host2 address add fd00::99/64 dev ipoib0
    wait_for 30 dad_has_failed 2
}

# A group that was sent to is left after an idle minute, and the other checks run meanwhile.
test_senders_and_programs() {
    fabric_up
    kernel_up 1
    ipoibd_up 2

    fails group_answers 2 239.1.2.3
    wait_for 30 sa_member 2 $IPV4::f01:203
    contains "$(sa_record 2 $IPV4::f01:203)" 'JoinState\.+0x8$'
    listen 1 239.1.2.3
    wait_group_answers 2 239.1.2.3
    is_detached 2 $IPV4::f01:203

    programs_share_a_membership_with_the_host
    programs_create_groups
    only_root_may_connect
    a_garbled_client_holds_up_nobody
    wait_for 120 sa_lacks 2 $IPV4::f01:203
}

programs_share_a_membership_with_the_host() {
    local first second mgid=$IPV4::f07:707
    hold 2 first 239.7.7.7 --create --no-attach
    first=$!
    wait_event first "^joined $mgid mlid 0xc... qkey 0x00000b1b"
    sa_member 2 $mgid
    is_detached 2 $mgid
    hold 2 second $mgid
    second=$!
    wait_for 30 is_attached 2 $mgid

    # A mismatch fails only the one who asked.
    hold 2 mismatch $mgid --qkey 0x9999
    fails wait $!
    contains "$(<"$SCRATCH/mismatch.log")" 'Q_?Key'

    kill -KILL $second
    wait_for 30 is_detached 2 $mgid
    sa_member 2 $mgid
    listen 2 239.7.7.7
    wait_for 30 is_attached 2 $mgid
    kill $first
    wait_for 30 group_is 2 $mgid '[.holders[].why] == ["host"]'
    wait_group_answers 1 239.7.7.7
    stop_listening 2 239.7.7.7
    wait_for 30 has_left 2 $mgid
}

programs_create_groups() {
    local mgid
    hold 2 chosen :: --create --no-attach --qkey 0x4321 --ib-mtu 1024
    wait_event chosen '^joined ff1.:a01b:.* qkey 0x00004321 .* mtu 1024'
    read -r _ mgid _ <"$SCRATCH/chosen.log"
    sa_member 2 "$mgid"
    kill $!
    wait_for 30 sa_lacks 2 "$mgid"
}

only_root_may_connect() {
    local output
    output=$(setpriv --reuid=65534 --regid=65534 --clear-groups \
        "$IPOIBD" status --socket "$(socket_of 2)" 2>&1) && fail "any user may connect"
    contains "$output" 'permission|root'
}

a_garbled_client_holds_up_nobody() {
    sleep 600 | socat - "UNIX:$(socket_of 2)" >/dev/null &
    contains "$(echo nonsense | socat -t 30 - "UNIX:$(socket_of 2)")" error
    answers 2
}

has_heard() { (($(wc -l <"$SCRATCH/heard") == $1)); }

# As on a fabric of several switches, nothing passes until the SM has programmed the sender's port.
test_a_first_burst_reaches_a_groups_listener() {
    local last
    echo 1 >"$VIB/strict_mcast"
    fabric_up
    kernel_up 1
    ipoibd_up 2
    listen 1 239.1.2.{1..3}
    : >"$SCRATCH/heard"
    on 1 socat -u UDP4-RECV:5000,rcvbuf=1000000 - >>"$SCRATCH/heard" &
    ip -n host2 route add 239.0.0.0/8 dev ipoib0
    for last in 1 2 3; do
        wait_for 30 sa_member 1 $IPV4::f01:20$last
        on 2 bash -c "for _ in {1..50}; do echo x; done >/dev/udp/239.1.2.$last/5000"
        wait_for 30 has_heard $((last * 50))
    done
}

test_a_program_creates_the_broadcast_group() {
    sm_partitions <<<'Default=0x7fff:ALL=full;'
    fabric_up
    ipoibd_start 2 --address 10.0.0.2/24
    ipoibd_start 3 --address 10.0.0.3/24
    wait_for 30 status_is 3 reason 'no broadcast group'
    hold 2 creator "$BROADCAST" --create --no-attach --qkey 0x5678 --ib-mtu 1024
    wait_event creator ^joined
    wait_up 2
    wait_up 3
    kernel_up 1
    same "$(status 3 mtu)" 1020
    wait_reaches 2 10.0.0.3
    wait_reaches 1 10.0.0.2
    same "$(user_qps 2 | grep -c 'qp .* qkey 0x00005678') $(user_qps 2 | grep -c ^qp)" "1 1"
}

# Resolving an address needs the broadcast group.
resolves() { ip -n host1 neighbour flush all && reaches 1 "$1"; }
ib0_has_joined() { [[ $(qps 2 | awk '$1 == "qp" { theirs = $3 == "kernel" } theirs') == *"$1 "* ]]; }

test_kernel_on_the_same_port() {
    fabric_up
    ipoib_up 1 10.0.0.1/24 10.9.0.1/24
    ipoibd_up 2
    on 2 sysctl -qw net.ipv4.conf.all.arp_ignore=1
    ipoib_up 2 10.9.0.2/24
    wait_for 30 status_is 2 shared true
    wait_for 30 resolves 10.0.0.2

    # A leave on ib0 cuts the daemon off, and the daemon joins again.
    ipoib_down 2
    wait_for 30 status_is 2 shared false
    wait_for 30 sa_member 2 "$BROADCAST"
    wait_for 30 resolves 10.0.0.2

    # The daemon never cuts ib0 off, either by leaving a group or by stopping.
    ipoib_up 2
    ip -n host2 address add 239.1.2.3 dev ib0 autojoin
    listen 2 239.1.2.3
    wait_for 30 ib0_has_joined $IPV4::f01:203
    wait_for 30 is_attached 2 $IPV4::f01:203
    stop_listening 2 239.1.2.3
    wait_for 30 is_detached 2 $IPV4::f01:203
    ipoibd_stop 2
    contains "$(sa_record 2 $IPV4::f01:203)" 'JoinState\.+0x[19]$'
    sa_member 2 "$BROADCAST"
    wait_for 30 resolves 10.9.0.2
}
