# shellcheck shell=bash disable=SC2119,SC2154
# A pod on the host's own interface stays in its partition. One subnet has a kernel peer in each:
# 10.1.0.1 in 0x8001, and 10.1.0.3 in 0x8002.

# shellcheck source=tests/lab-suite/cni.bash
source "${BASH_SOURCE[0]%/*}/cni.bash"

FILE=$SCRATCH/node.toml

# first_key P: that tenant's key comes first in every port's table.
first_key() {
    printf '%s\n' 'Default=0x7fff,ipoib:ALL=full;' 'tenant1=0x0001,ipoib:ALL=full;' 'tenant2=0x0002,ipoib:ALL=full;' |
        sed "/^tenant$1/s/ipoib/ipoib,indx0/" | sm_partitions
    sm_sweep
    wait_for 60 grep -q "0x800$1" /sys/class/infiniband/vib2/ports/1/pkeys/0
}

settings() { printf '[[interface]]\ndevice = "vib2"\n%s\n' "$*" >"$FILE"; }
daemon_up() { ipoibd_launch 2 --config "$FILE" --persist; }

set_up() {
    tenants_up 2
    ipoib_child 1 0x8001 10.1.0.1/16
    ipoib_child 3 0x8002 10.1.0.3/16
    make_namespaces 21
}

add_pod() {
    daemon_up
    wait_up 2
    network 1 '"type": "host-local", "subnet": "10.1.0.0/16", "rangeStart": "10.1.0.21"' | cni ADD 21 >/dev/null
    same "$(partitions)" 0x8001
}

pod_is_in_its_partition() {
    wait_reaches 21 10.1.0.1
    fails reaches 21 10.1.0.3
    same "$(partitions)" 0x8001
}

test_the_sm_changes_index_0() {
    first_key 1
    settings
    add_pod
    first_key 2
    wait_for 30 status_is 2 problems 'stays in partition 0x8001'
    pod_is_in_its_partition

    # A macvlan counts as a guest even while it is down.
    ipoibd_stop 2 KILL
    ip -n host21 link set eth0 down
    daemon_up
    wait_for 30 status_is 2 problems 'stays in partition 0x8001'
    ip -n host21 link set eth0 up
    pod_is_in_its_partition

    network 1 | cni DEL 21
    wait_for 30 status_is 2 pkey $((0x8002))
}

test_the_settings_name_another_partition() {
    settings 'pkey = 0x8001'
    add_pod
    settings $'pkey = 0x8002\naddresses = ["10.2.0.2/16"]'
    contains "$(ctl 2 reload 2>&1 && echo succeeded)" 'nothing has changed: ipoib0 has 1 guest'
    pod_is_in_its_partition

    ipoibd_stop 2
    daemon_up
    wait_for 30 status_is 2 problems 'stays in partition 0x8001'
    pod_is_in_its_partition
    same "$(ip -n host2 -4 address show ipoib0)" ''

    ctl 2 reload --force
    wait_reaches 21 10.1.0.3
    contains "$(network 1 '' '"prevResult": {}' | cni CHECK 21 || true)" 'from partition 0x8001 to 0x8002'
}
