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
