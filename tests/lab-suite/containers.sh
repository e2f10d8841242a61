# shellcheck shell=bash disable=SC2119,SC2154
# The CNI plugin with the reference plugins and podman, as a kernel peer on vib1 sees the pods.

# shellcheck source=tests/lab-suite/cni.bash
source "${BASH_SOURCE[0]%/*}/cni.bash"

DUAL_STACK='"type": "host-local", "ranges": [[{"subnet": "10.1.0.0/16"}], [{"subnet": "fd01::/64"}]]'

set_up() {
    tenants_up 3
    ipoib_child 1 0x8001 10.1.0.1/16 fd01::1/64
    ipoibd_up 2
}

leases() { find "$SCRATCH/leases" -name '10.*' -o -name 'fd*' | wc -l; }
has_no_link() { fails ip -n "host$1" link show eth0; }
nothing_is_left() {
    same "$(partitions)" 0xffff
    same "$(ip -n host2 -brief link | cut -d' ' -f1 | xargs)" "lo ipoib0"
    same "$(leases)" 0
}

# refused CODE REGEX COMMAND N <CONFIGURATION
refused() {
    local answer
    answer=$(cni "${@:3}") && fail "$3 succeeded: $answer"
    contains "$(jq -r '"\(.cniVersion) \(.code) \(.msg): \(.details)"' <<<"$answer")" "^1.1.0 $1 .*$2"
}

# answers_at_once FROM ADDRESS [PING_OPTION...]: the long limit is for a busy host; no ping is repeated.
answers_at_once() { reaches "$1" "$2" -W 20 "${@:3}" || fail "host $1 does not reach $2"; }

# How many pings host 2's own stack has been handed.
pings_to_host() { on 2 nstat -asz IcmpInEchos Icmp6InEchos | awk '!/^#/ { n += $2 } END { print n }'; }

test_pods_reach_their_own_partition_and_nothing_else() {
    make_namespaces 21 22 23
    local result before
    result=$(network 1 "$DUAL_STACK" | cni ADD 21)
    answers_at_once 21 10.1.0.1
    answers_at_once 21 fd01::1
    same "$(jq -c '[.cniVersion, .interfaces[0].name, .ips[].address]' <<<"$result")" \
        '["1.1.0","eth0","10.1.0.2/16","fd01::2/64"]'
    network 1 "$DUAL_STACK" '"mtu": 1500' | cni ADD 22 >/dev/null
    answers_at_once 1 10.1.0.3
    answers_at_once 1 fd01::3
    answers_at_once 21 10.1.0.3
    answers_at_once 22 fd01::2
    contains "$(ip -n host21 link show eth0)" 'mtu 2044'
    contains "$(ip -n host22 link show eth0)" 'mtu 1500'
    network 1 "$DUAL_STACK" "\"prevResult\": $result" | cni CHECK 21
    network 1 | cni STATUS 21

    on 21 sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0
    change_groups add 21 eth0 239.1.2.3 ff05::77
    for group in 239.1.2.3 ff05::77; do
        wait_reaches 1 $group -L -I ib0.8001
        wait_reaches 22 $group -L -I eth0
    done

    # A pod of another partition, in the same IP subnet.
    network 2 '"type": "host-local", "subnet": "10.1.0.0/16", "rangeStart": "10.1.0.23"' | cni ADD 23 >/dev/null
    same "$(partitions)" "0x8001 0x8002 0xffff"
    for address in 10.1.0.1 10.1.0.2; do fails reaches 23 $address; done
    fails reaches 23 239.1.2.3 -L -I eth0

    # The peer knows the daemon's link-layer address from a pod, and aims at the host's addresses.
    same "$(ip -n host2 -oneline address show ibcni0.8001)" ""
    on 2 sysctl -qw net.ipv4.icmp_echo_ignore_broadcasts=0
    ip -n host2 route add default dev ipoib0
    ip -n host1 route add 10.0.0.2 via 10.1.0.2
    ip -n host1 route add fd00::2 via fd01::2
    ip -n host22 route add 10.0.0.2 dev eth0
    before=$(pings_to_host)
    for address in 10.0.0.2 fd00::2; do fails reaches 1 $address; done
    fails reaches 22 10.0.0.2
    fails on 1 arping -q -c1 -w1 -I ib0.8001 10.0.0.2
    for address in 224.0.0.1 255.255.255.255 ff02::1; do reaches 1 $address -b -L -I ib0.8001 || true; done
    same "$(pings_to_host)" "$before"

    # The pods and their interfaces outlast a crash.
    ipoibd_stop 2 KILL
    network 1 | refused 51 'no daemon is running.*systemctl start' STATUS 21
    ipoibd_up 2
    wait_reaches 1 10.1.0.2
    same "$(partitions)" "0x8001 0x8002 0xffff"

    network 1 "$DUAL_STACK" | cni DEL 21
    network 1 "$DUAL_STACK" | cni DEL 21
    has_no_link 21
    wait_reaches 22 10.1.0.1
    ip netns delete host22
    network 1 "$DUAL_STACK" | cni DEL 22
    same "$(partitions)" "0x8002 0xffff"
    ip netns delete host23
    network 2 '"type": "host-local", "subnet": "10.1.0.0/16"' '"cni.dev/valid-attachments": []' | cni GC 23
    nothing_is_left
}

test_dhcp_failures_and_podman() {
    make_namespaces 21
    mkdir "$SCRATCH/leases"
    local dhcp="\"type\": \"dhcp\", \"daemonSocketPath\": \"$SCRATCH/dhcp.sock\"" address
    network 9 | refused 7 "0x8009 is not in the port's table.*partitions.conf" ADD 21
    network 9 | refused 50 0x8009 STATUS 21
    network 1 '' '"mtu": 4000' | refused 7 'at most 2044' ADD 21
    network 1 "$dhcp" | refused 999 'DHCP daemon' ADD 21
    has_no_link 21
    nothing_is_left

    on 1 dnsmasq -k -C /dev/null -p0 -i ib0.8001 -u root --no-ping --log-facility="$SCRATCH/dnsmasq.log" \
        --pid-file= --dhcp-leasefile="$SCRATCH/dhcp-leases" --dhcp-range=10.1.9.1,10.1.9.9 &
    "$PLUGINS/dhcp" daemon -socketpath "$SCRATCH/dhcp.sock" &>"$SCRATCH/dhcp.log" &
    wait_for 60 test -S "$SCRATCH/dhcp.sock"
    address=$(network 1 "$dhcp" | cni ADD 21 | jq -r '.ips[0].address')
    contains "$address" '^10\.1\.9\.[1-9]/16$'
    answers_at_once 1 "${address%/*}"

    podman_up
    contains "$(container "ping -c1 -W20 10.1.0.1 && ping -c1 -W20 fd01::1 && ping -c1 -W20 ${address%/*} &&
        ip -o address show eth0")" 'inet 10\.1\.0\.2/16'
    same "$(leases)" 0
    same "$(partitions)" "0x8001 0xffff"
    network 1 "$dhcp" | cni DEL 21
    nothing_is_left
}

# definition MASTER [FIELDS]: one for macvlan or ipoib-cni, with our type. It has no cniVersion.
definition() {
    printf '{"name": "mynet", "type": "ipoibd", "master": "%s", "socket": "%s", %s' "$1" "$(socket_of 2)" "${2:+$2, }"
    printf '"ipam": {"type": "host-local", "dataDir": "%s", "ranges": [[{"subnet": "10.%d.0.0/16",
        "rangeStart": "10.%d.0.21"}], [{"subnet": "fd0%d::/64", "rangeStart": "fd0%d::21"}]]}}' \
        "$SCRATCH/leases" "$subnet" "$subnet" "$subnet" "$subnet"
}

# works MASTER [FIELDS]: pod 21 reaches the peer in the partition $subnet. Its result is in $result.
works() {
    result=$(definition "$@" | cni ADD 21) || fail "$result"
    answers_at_once 21 "10.$subnet.0.1"
    answers_at_once 21 "fd0$subnet::1"
    link=$(ip -n host21 -details link show eth0)
    definition "$@" | cni DEL 21
    has_no_link 21
}

# fails_cleanly CODE REGEX MASTER [FIELDS]
fails_cleanly() {
    definition "$3" "\"cniVersion\": \"1.1.0\"${4:+, $4}" >"$SCRATCH/definition"
    refused "$1" "$2" ADD 21 <"$SCRATCH/definition"
    cni DEL 21 <"$SCRATCH/definition"
}

test_definitions_for_ipoib_cni_and_macvlan() {
    local subnet=1 result link
    make_namespaces 21
    kernel_up 1
    ipoib_add 2
    ip -n host2 link add link ib0 name ib0.8001 type ipoib pkey 0x8001

    # The kernel's interfaces are down.
    works ib0.8001 '"mtu": 1496'
    same "$(jq -c '[.cniVersion, .ip4.ip, .ip6.ip]' <<<"$result")" '["0.1.0","10.1.0.21/16","fd01::21/64"]'
    contains "$link" 'mtu 1496'
    fails_cleanly 7 'ib0.8001 is in partition 0x8001' ib0.8001 '"pkey": 2'
    fails_cleanly 7 'use the mode bridge' ib0.8001 '"mode": "passthru"'
    CNI_ARGS=COLOUR=red fails_cleanly 999 'unknown args' ib0.8001

    # The pod and its host reach each other, though the host is on the kernel's interface.
    ipoib_configure 2 ib0.8001 10.1.0.2/16
    definition ib0.8001 '"cniVersion": "0.2.0", "device": "vib2", "pkey": 1' | cni ADD 21 >/dev/null
    answers_at_once 21 10.1.0.2
    definition ib0.8001 '"cniVersion": "0.2.0"' | cni DEL 21

    subnet=0
    works ib0 '"cniVersion": "0.3.0", "Mode": "vepa", "mac": "02:00:00:00:00:21", "bcqueuelen": 2000'
    same "$(jq -c '[.cniVersion, .ips[].version]' <<<"$result")" '["0.3.0","4","6"]'
    contains "${link//$'\n'/ }" '02:00:00:00:00:21.*mode vepa.* bcqueuelen 2000'
    ip -n host2 link set ib0 name kib0
    CNI_ARGS='MAC=02:00:00:00:00:22;IP=10.0.0.99' works kib0 '"cniVersion": "0.4.0", "mode": "private"'
    contains "$result" '10.0.0.99'
    contains "$link" 02:00:00:00:00:22
    fails_cleanly 7 'the host already has' ipoib0 "\"runtimeConfig\": {\"mac\": \"$(status 2 mac)\"}"

    modprobe bonding
    ip -n host2 -batch - <<END
link add bond0 mtu 2044 type bond mode active-backup miimon 50
link set ipoib0 down
link set ipoib0 master bond0
link set bond0 up
END
    fails_cleanly 7 'set .master. to bond0' kib0
    works bond0 '"cniVersion": "1.0.0"'
    same "$(partitions) $(leases)" '0xffff 0'
}

test_del_with_a_damaged_record_a_full_folder_or_a_frozen_daemon() {
    local run=$SCRATCH/run holder config pod deletions=()
    ipoibd_stop 2
    mkdir "$run"
    mount -t tmpfs -o size=256k run "$run"
    ln -s "$run/control.sock" "$(socket_of 2)"
    # shellcheck disable=SC2317
    socket_of() { echo "$run/control.sock"; }
    ipoibd_up 2
    config=$(network 1 '' "\"socket\": \"$run/control.sock\"")
    make_namespaces 21 22 23 24 25
    for pod in 21 22 23 24 25; do cni ADD $pod <<<"$config" >/dev/null; done

    # The kernel hides a link that is down in a namespace with no name, unless it is told otherwise.
    unshare --net sleep infinity &
    holder=$!
    wait_for 30 grep -q sleep /proc/$holder/comm
    POD_NETNS=/proc/$holder/ns/net cni ADD 26 <<<"$config" >/dev/null
    nsenter -t $holder -n ip link set eth0 down

    fails cp /dev/zero "$run/filler"
    cni DEL 21 <<<"$config"
    has_no_link 21
    cni ADD 21 <<<"$config" >/dev/null
    answers_at_once 21 10.1.0.1
    rm "$run/filler"

    kill -STOP "${daemons[2]}"
    for pod in 21 22 23; do
        cni DEL $pod <<<"$config" &
        deletions+=($!)
    done
    wait_for 60 clients_wait 3
    # All three are waiting at once.
    for pod in "${deletions[@]}"; do kill -0 "$pod"; done
    for pod in "${deletions[@]}"; do wait "$pod"; done
    kill -CONT "${daemons[2]}"

    echo garbled >"$run/control.sock.cni"
    cni DEL 24 <<<"$config"
    has_no_link 24
    cni ADD 24 <<<"$config" >/dev/null
    cni DEL 24 <<<"$config"
    wait_reaches 25 10.1.0.1
    rm "$run"/control.sock.cni*
    cni DEL 25 <<<"$config"
    same "$(partitions)" "0x8001 0xffff"
    POD_NETNS=/proc/$holder/ns/net cni DEL 26 <<<"$config"
    nothing_is_left
}

# clients_wait COUNT: so many connections wait for the daemon to accept them.
clients_wait() { [[ $(on 2 ss -Hxl src "$(socket_of 2)" | awk '{ print $3 }') == "$1" ]]; }

podman_up() {
    mkdir -p "$SCRATCH"/{networks,image/bin}
    cp /bin/busybox "$SCRATCH/image/bin"
    # This podman is older than CNI 1.1.0.
    network 1 "$DUAL_STACK" | jq '{cniVersion: "1.0.0", name, plugins: [del(.cniVersion, .name)]}' \
        >"$SCRATCH/networks/tenant1.conflist"
    # podman empties its runtime's environment.
    printf '#!/bin/sh\nLD_LIBRARY_PATH=%s exec %s "$@"\n' "$LD_LIBRARY_PATH" "$(command -v crun)" >"$SCRATCH/crun"
    chmod +x "$SCRATCH/crun"
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    cat >"$SCRATCH/containers.conf" <<END
[network]
network_backend = "cni"
cni_plugin_dirs = ["$PLUGINS"]
network_config_dir = "$SCRATCH/networks"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "none"
lock_type = "file"
conmon_path = ["$(command -v conmon)"]
conmon_env_vars = ["LD_LIBRARY_PATH=$LD_LIBRARY_PATH"]
runtime = "$SCRATCH/crun"
END
}

# container SCRIPT
container() {
    CONTAINERS_CONF=$SCRATCH/containers.conf nsenter --net=/run/netns/host2 podman \
        --root "$SCRATCH/storage" --runroot "$SCRATCH/runroot" --tmpdir "$SCRATCH/libpod" --storage-driver vfs \
        run --rm --network tenant1 --cgroups disabled --log-driver none --cap-add NET_RAW \
        --security-opt seccomp=unconfined --rootfs "$SCRATCH/image" /bin/busybox sh -c "$1"
}

# at_once COMMAND:N:P...: all of these operations together. Each must succeed.
at_once() {
    local operation command pod tenant pid pids=()
    for operation; do
        IFS=: read -r command pod tenant <<<"$operation"
        cni "$command" "$pod" <<<"$(network "$tenant")" &>"$SCRATCH/$command$pod" &
        pids+=("$!:$command$pod")
    done
    for pid in "${pids[@]}"; do wait "${pid%:*}" || fail "${pid#*:}: $(<"$SCRATCH/${pid#*:}")"; done
}

test_fifty_operations_at_once_over_three_partitions() {
    make_namespaces {101..150}
    ipoib_child 1 0x8002 10.2.0.1/16
    at_once ADD:{101..110}:1 ADD:{111..125}:3
    same "$(partitions)" "0x8001 0x8003 0xffff"

    # One partition loses all its pods and gains others, one is new, and one is given up.
    local pod operations=()
    for pod in {101..125}; do
        operations+=("DEL:$pod:$((pod <= 110 ? 1 : 3))" "ADD:$((pod + 25)):$((1 + pod % 2))")
    done
    at_once "${operations[@]}"
    same "$(partitions)" "0x8001 0x8002 0xffff"
    same "$(leases)" 25
    for address in $(cat "$SCRATCH"/ADD{126..150} | jq -r '.ips[0].address'); do
        answers_at_once 1 "${address%/*}"
    done

    at_once DEL:{126..150..2}:2 DEL:{127..149..2}:1
    nothing_is_left
}
