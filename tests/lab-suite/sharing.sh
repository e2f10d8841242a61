# shellcheck shell=bash disable=SC2119,SC2154
# The kernel's IPoIB on the daemon's own port and partition, in any namespace. The peer is on vib1.

GROUP=239.1.2.3
MGID=ff12:401b:ffff::f01:203

# Audits are off, since one would hide a missing repair.
set_up() {
    fabric_up
    kernel_up 1
    ipoib_add 2
    daemon_up
}

daemon_up() { ipoibd_up 2 --persist --audit-interval 0; }

resolves() { ip -n host1 neighbour flush all && reaches 1 "$1"; }
kernel_has_joined() { [[ $(qps 2 | awk '$1 == "qp" { theirs = $3 == "kernel" } theirs') == *"$1 "* ]]; }
in_pod() { nsenter --net="/proc/$pod/ns/net" "$@"; }
has_own_namespace() { [[ $(readlink "/proc/$1/ns/net") != "$(readlink /proc/self/ns/net)" ]]; }

# pod_up moved|hidden: a child interface is moved into the pod, as by ipoib-cni, or is made there,
# where the daemon has no namespace ID to list it by.
pod_up() {
    unshare --net sleep 600 &
    pod=$!
    wait_for 30 has_own_namespace $pod
    if [[ $1 == moved ]]; then
        ip -n host2 -batch - <<<$'link add link ib0 name net1 type ipoib pkey 0xffff\nlink set net1 netns '$pod
    else
        ip -n host2 link add link ib0 name net1 netns $pod type ipoib pkey 0xffff
    fi
    in_pod sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0
    in_pod ip -batch - <<END
link set net1 up
address add 10.0.0.21/24 dev net1
address add fd00::21/64 dev net1 nodad
address add $GROUP/32 dev net1 autojoin
END
    wait_for 30 kernel_has_joined $MGID
}

pod_has_lost_nothing() {
    local group
    for group in $MGID "$BROADCAST" ff12:601b:ffff::1; do sa_member 2 "$group" || fail "the pod has lost $group"; done
    wait_for 30 resolves 10.0.0.21
    wait_for 30 resolves fd00::21
    wait_group_answers 1 $GROUP
}

# measure_outage LABEL PING... FUNCTION: after the function, the ping must be answered again for good.
measure_outage() {
    local start pinger
    ip netns exec host1 "${@:2:$#-2}" >"$SCRATCH/replies" 2>/dev/null &
    pinger=$!
    wait_for 30 grep -q 'from' "$SCRATCH/replies"
    "${@: -1}"
    start=$EPOCHREALTIME
    # The kernel's leaves are on their way for a while.
    wait_for 30 replied_since $((${start%.*} + 5))
    kill $pinger
    awk -F '[][]' -v label="$1" '/from/ { if (last && $2 - last > gap) gap = $2 - last; last = $2 }
        END { printf "deaf to %s, on the emulated fabric: %.2f s\n", label, gap }' "$SCRATCH/replies"
}
replied_since() { awk -F '[][]' -v time="$1" '/from/ && $2 > time { n++ } END { exit !n }' "$SCRATCH/replies"; }

delete_pod() { kill "$pod"; }

lives_beside_a_pod() {
    listen 2 $GROUP
    wait_for 30 is_attached 2 $MGID
    pod_up "$1"
    stop_listening 2 $GROUP
    wait_for 30 is_detached 2 $MGID
    pod_has_lost_nothing
    ipoibd_stop 2 KILL
    daemon_up
    contains "$(ip -n host2 address show ipoib0)" fe80::214:5a1:b2c3:21
    ipoibd_stop 2
    pod_has_lost_nothing

    daemon_up
    in_pod sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=1
    measure_outage "broadcasts after a $1 pod's end" ping -nD -i 0.1 -L -b -I ib0 10.0.0.255 delete_pod
    wait_for 30 status_is 2 shared false
    wait_for 30 resolves fd00::2
}

test_a_pods_child_loses_nothing_and_takes_nothing() { lives_beside_a_pod moved; }
test_nor_does_one_that_cannot_be_listed() { lives_beside_a_pod hidden; }

leave_on_ib0() { change_groups delete 2 ib0 $GROUP; }

test_a_group_outlasts_a_leave_on_ib0_and_our_identity_returns() {
    local version
    listen 2 $GROUP
    ipoib_up 2
    wait_for 30 status_is 2 warnings 'DHCP identifier'
    for version in 3 2; do
        on 2 sysctl -qw net.ipv4.conf.ib0.force_igmp_version=$version
        change_groups add 2 ib0 $GROUP
        wait_for 30 kernel_has_joined $MGID
        measure_outage "a group that ib0 leaves with IGMPv$version" \
            ping -nD -i 0.1 -L -I ib0 $GROUP leave_on_ib0
    done
    ipoib_down 2
    wait_reaches 1 fe80::214:5a1:b2c3:21%ib0
    same "$(status 2 warnings) $(ip -n host2 -6 -oneline address show ipoib0 scope link | wc -l)" '[] 1'
}
