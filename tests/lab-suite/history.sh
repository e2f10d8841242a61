# shellcheck shell=bash disable=SC2119,SC2154
# Edits, reloads, restarts and crashes. tests/e2e tries random histories on the software fabric.
# Here the kernel cannot rename a link that is up, and the locks and the pods are real.

# shellcheck source=tests/lab-suite/cni.bash
source "${BASH_SOURCE[0]%/*}/cni.bash"

FILE=$SCRATCH/node.toml

settings() { printf '%s\n' "$@" >"$FILE"; }
daemon_up() { ipoibd_launch 2 --config "$FILE" && wait_up 2; }
links() { ip -n host2 -brief link show type tun | cut -d' ' -f1 | xargs; }
links_are() { [[ $(links) == "$1" ]]; }

# refused REGEX COMMAND...
refused() {
    local output
    ! output=$("${@:2}" 2>&1) || fail "this should have failed: ${*:2}"
    contains "${output//$'\n'/ }" "$1"
}

set_up() {
    tenants_up 2
    ipoib_child 1 0x8001 10.1.0.1/16
    make_namespaces 21
}

add_pod() {
    result=$(network 1 '"type": "host-local", "subnet": "10.1.0.0/16", "rangeStart": "10.1.0.21"' | cni ADD 21)
    wait_reaches 1 10.1.0.21
}

test_a_table_is_renamed_and_dropped_under_a_pod() {
    local link=('device = "vib2"' 'pkey = 0x8001' 'addresses = ["10.1.0.2/16", "fd01::2/64"]') index
    settings '[[interface]]' 'name = "first"' "${link[@]}" 'mtu = 1500'
    daemon_up
    add_pod
    index=$(status 2 ifindex)

    settings '[[interface]]' 'name = "second"' "${link[@]}" 'mtu = 1500'
    ctl 2 reload
    same "$(links) $(status 2 ifindex)" "second $index"
    contains "$(ip -n host2 address show second)" 'fd01::2/64'
    wait_reaches 1 10.1.0.21
    network 1 '' "\"prevResult\": $result" | cni CHECK 21

    # A plain stop leaves the pod its link.
    ipoibd_stop 2
    settings '[[interface]]' 'name = "third"' "${link[@]}"
    daemon_up
    same "$(links) $(status 2 ifindex) $(status 2 mtu)" "third $index 2044"
    wait_reaches 1 10.1.0.21
    wait_reaches 1 10.1.0.2

    settings '[[interface]]' 'device = "vib2"'
    refused 'third has 1 guest and would be removed' ctl 2 reload
    ipoibd_stop 2 KILL
    daemon_up
    wait_reaches 1 10.1.0.21
    same "$(ip -n host2 route show 10.1.0.0/16)" ''
    network 1 | cni DEL 21
    wait_for 30 links_are ipoib0
}

test_a_pod_outlasts_a_damaged_record() {
    settings 'interface = []'
    daemon_up
    add_pod
    ipoibd_stop 2 KILL
    echo damaged >"$(socket_of 2).interfaces"
    daemon_up
    wait_reaches 1 10.1.0.21
    network 1 | cni DEL 21
    same "$(links)" ''
}

test_remove_is_all_or_nothing_and_spares_an_ipvlan() {
    local holder
    modprobe ipvlan
    mkdir "$SCRATCH/run"
    mount -t tmpfs -o size=64k run "$SCRATCH/run"
    socket_of() { echo "$SCRATCH/run/sock"; }
    ctl() { "$IPOIBD" "$2" --socket "$(socket_of)" "${@:3}"; }
    settings 'interface = []'
    daemon_up
    ctl 2 add --name one --device vib2 --pkey 0x8001 --nice -5
    ctl 2 add --name two --device vib2 --pkey 0x8002
    same "$(status 2 nice)" -5

    # The host has no name or number for this namespace.
    unshare --net sleep 600 &
    holder=$!
    wait_for 30 grep -qx sleep "/proc/$holder/comm"
    ip -n host2 link add eth0 link one netns $holder type ipvlan mode l2
    nsenter -t $holder -n ip link set eth0 up
    refused 'one has 1 guest' ctl 2 remove one
    nsenter -t $holder -n ip link delete eth0
    ip -n host2 link add own link one type ipvlan mode l2
    refused 'one has 1 guest' ctl 2 remove one
    ip -n host2 link delete own

    fails dd if=/dev/zero of="$SCRATCH/run/filler"
    refused 'nothing has changed.*No space' ctl 2 remove one
    same "$(links)" 'one two'
    rm "$SCRATCH/run/filler"
    ctl 2 remove one
    ipoibd_stop 2
    daemon_up
    same "$(links) $(status 2 name)" 'two two'
    ipoibd_stop 2
    umount "$SCRATCH/run"
}

test_the_host_keeps_its_port_and_partition_while_its_adapter_is_away() {
    local first
    settings '[[interface]]' 'persist = true'
    daemon_up
    first=$(status 2 device)
    # The subnet manager runs on that adapter too.
    sm_stop 0 KILL
    hca_unplug "${first#vib}"
    wait_for 30 status_is 2 reason 'is gone'
    refused 'ipoib0 already runs' ctl 2 add --name twin --device "$first" --pkey 0xffff --wait-for-device
    ipoibd_stop 2
    ipoibd_launch 2 --config "$FILE"
    status_is 2 reason 'is absent'
    ctl 2 add --name twin --device "$first" --pkey 0xffff --wait-for-device
    hca_plug "${first#vib}"
    sm_start
    ctl 2 wait --interface ipoib0 --timeout 60
    same "$(status 2 device)" "$first"
    report_has 2 status '.interfaces[1].reason | test("ipoib0 already runs")'
}
