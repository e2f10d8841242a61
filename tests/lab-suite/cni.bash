# shellcheck shell=bash disable=SC2119,SC2154
# For tests and benchmarks of the CNI plugin. The daemon is host 2's, and pod N is the namespace
# hostN. The network tenantP is the partition 0x8000 + P, with the subnet 10.P.0.0/16.

# shellcheck source=tests/lab-suite/tools.bash
source "${BASH_SOURCE[0]%/*}/tools.bash"

PLUGINS=$SCRATCH/plugins

# tenants_up COUNT: a fabric with that many partitions, and the plugins' folder.
tenants_up() {
    local p
    modprobe macvlan
    {
        echo 'Default=0x7fff,ipoib:ALL=full;'
        for ((p = 1; p <= $1; p++)); do printf 'tenant%d=0x%04x,ipoib:ALL=full;\n' $p $p; done
    } | sm_partitions
    fabric_up
    mkdir -p "$PLUGINS"
    # A copy in memory starts much faster than the host's file.
    cp "$TOOLS"/usr/lib/cni/{macvlan,host-local,dhcp} "$PLUGINS"
    ln -s "$IPOIBD" "$PLUGINS/ipoibd"
}

# network P [IPAM [FIELDS]]: prints the configuration. By default the pods get IPv4 addresses.
network() {
    local ipam="\"type\": \"host-local\", \"ranges\": [[{\"subnet\": \"10.$1.0.0/16\"}]]"
    printf '{"cniVersion": "1.1.0", "name": "tenant%d", "type": "ipoibd", "device": "vib2", ' "$1"
    printf '"pkey": "0x%04x", "socket": "%s", %s"ipam": {"dataDir": "%s", %s}}\n' \
        $((0x8000 + $1)) "$SCRATCH/ipoibd2.sock" "${3:+$3, }" "$SCRATCH/leases" "${2:-$ipam}"
}

# cni COMMAND N <CONFIGURATION. POD_NETNS may name another namespace for the pod.
cni() {
    CNI_COMMAND=$1 CNI_CONTAINERID=pod$2 CNI_NETNS=${POD_NETNS:-/run/netns/host$2} CNI_IFNAME=eth0 \
        CNI_PATH=$PLUGINS nsenter --net=/run/netns/host2 "$PLUGINS/ipoibd"
}

# make_namespaces N...
make_namespaces() { printf 'netns add host%d\n' "$@" | ip -batch -; }

# The partitions of the daemon's interfaces, in order, on one line.
partitions() { ctl 2 status --json | jq '[.interfaces[].pkey] | sort[]' | xargs printf '0x%04x\n' | xargs; }
