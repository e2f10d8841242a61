# shellcheck shell=bash disable=SC2119,SC2154
# One file on nodes with any number of adapters, and interfaces that are added at run time.

names() { ctl 2 status --json | jq -r '[.interfaces[] | "\(.name)=\(.device)"] | join(" ")'; }
names_are() { [[ $(names) == "$1" ]]; }

# field NAME FIELD
field() { ctl 2 status --json | jq -r ".interfaces[] | select(.name == \"$1\") | .$2"; }

# refused REGEX COMMAND...: it exits with 1, and says why.
refused() {
    local output status=0
    output=$("${@:2}" 2>&1) || status=$?
    same "$status" 1
    contains "${output//$'\n'/ }" "$1"
}

# The daemon sees only the names in $SCRATCH/hosts, and no name server.
use_own_names() {
    echo '127.0.0.1 localhost' >"$SCRATCH/hosts"
    echo 'hosts: files' >"$SCRATCH/nsswitch.conf"
    mount --bind "$SCRATCH/hosts" /etc/hosts
    mount --bind "$SCRATCH/nsswitch.conf" /etc/nsswitch.conf
    echo node7.example.org >/proc/sys/kernel/hostname
}

test_one_file_for_every_node() {
    local file=$SCRATCH/ipoibd.toml index
    use_own_names
    echo '10.0.0.3 node7-ib0' >>"$SCRATCH/hosts"
    cat >"$file" <<'END'
include = ["conf.d/*.toml"]

[[interface]]
device = "vib[23]"
name = "ipoib{n}"
addresses = ["{hostname}-ib{n}/24"]
routes = [{ to = "10.9.{n}.0/24", via = "10.0.{n}.1" }]
optional = true
END
    hca_unplug 2
    hca_unplug 3
    ipoibd_launch 2 --config "$file" --persist
    ctl 2 wait --timeout 0
    same "$(names)" ""

    hca_plug 3
    hca_plug 2
    wait_for 30 report_has 2 status '.interfaces | length == 2'
    fabric_up
    kernel_up 1
    local first second
    first=$(field ipoib0 device) second=$(field ipoib1 device)
    ctl 2 wait --interface ipoib0 --timeout 60
    ctl 2 wait --any --timeout 0
    wait_reaches 1 10.0.0.3
    contains "$(ip -n host2 route)" '10.9.0.0/24 via 10.0.0.1 dev ipoib0'

    # A name that does not resolve shows as the interface's reason, and is tried again.
    wait_for 60 report_has 2 status '.interfaces[1].state == "up"'
    contains "$(field ipoib1 reason)" 'node7-ib1 does not resolve'
    refused 'ipoib1 lacks an address' ctl 2 wait --timeout 0
    refused 'node7-ib1 does not resolve' "$IPOIBD" check-config --this-host "$file"
    refused 'ipoib1: the name node7-ib1 does not resolve' ctl 2 reload
    report_has 2 stats .daemon.reload_failed
    echo '10.0.1.2 node7-ib1' >>"$SCRATCH/hosts"
    wait_up 2
    contains "$("$IPOIBD" check-config --this-host "$file" | tr '\n' ' ')" \
        'On vib2 port 1 .*"ipoib0".*10.0.0.3/24.*On vib3 port 1 .*"ipoib1".*10.0.1.2/24'

    # The numbers and the addresses outlast a crash, though an adapter and a name are gone by then.
    index=$(field ipoib1 ifindex)
    ipoibd_stop 2 KILL
    hca_unplug "${first#vib}"
    echo '127.0.0.1 localhost' >"$SCRATCH/hosts"
    ipoibd_launch 2 --config "$file" --persist
    same "$(names)" "ipoib0=null ipoib1=$second"
    wait_up 2
    same "$(field ipoib1 ifindex)" "$index"
    contains "$(ip -n host2 address show ipoib1)" 10.0.1.2/24
    hca_plug "${first#vib}"
    wait_for 30 names_are "ipoib0=$first ipoib1=$second"
    umount /etc/hosts /etc/nsswitch.conf
}

# The emulated adapters are on no PCI bus, so a copy of their entries in sysfs puts them on one.
test_pci_addresses() {
    local copy=$SCRATCH/infiniband i
    for i in 1 2 3; do
        mkdir -p "$copy/vib$i"
        ln -s "$(readlink -f "/sys/class/infiniband/vib$i")"/{node_guid,ports} "$copy/vib$i"
        ln -s "../../../0000:$((9 - i))b:00.0" "$copy/vib$i/device"
    done
    printf '[[interface]]\n%s\n' 'device = "vib*"' $'device = "7B:00.0"\nname = "{device}"\npkey = 1' \
        >"$SCRATCH/ipoibd.toml"
    mount --bind "$copy" /sys/class/infiniband
    "$IPOIBD" check-config --this-host "$SCRATCH/ipoibd.toml" >"$SCRATCH/shown.log"
    umount /sys/class/infiniband
    same "$(awk '/^# On/ { on = $3 } /^name/ { printf "%s=%s ", $3, on }' "$SCRATCH/shown.log")" \
        '"ipoib0"=vib3 "ipoib1"=vib2 "ipoib2"=vib1 "vib2"=vib2 '
}

as_group_member() { setpriv --reuid 65534 --regid 4242 --clear-groups "$IPOIBD" "$1" --socket "$(socket_of 2)" "${@:2}"; }

test_interfaces_at_run_time() {
    local file=$SCRATCH/ipoibd.toml qpn index
    local tenant=(--name tenant --device vib2 --pkey 0x8001 --address 10.1.0.2/24)
    sm_partitions <<<$'Default=0x7fff, ipoib : ALL=full;\nTenant=0x0001, ipoib : ALL=limited, '"$(port_guid 1)=full;"
    fabric_up
    kernel_up 1
    ipoib_child 1 0x8001 10.1.0.1/24
    printf '%s\n' 'include = "*.d"' 'interface = []' >"$file"
    ipoibd_launch 2 --config "$file" --socket-group 4242
    ctl 2 wait --timeout 0

    printf '%s\n' '[[interface]]' 'device = "vib2"' 'addresses = "10.0.0.2/24"' >"$SCRATCH/main.d"
    ctl 2 reload
    qpn=$(field ipoib0 qpn)
    ctl 2 add "${tenant[@]}"
    index=$(on 2 cat /sys/class/net/tenant/ifindex)
    ctl 2 add "${tenant[@]}"
    refused 'other settings' ctl 2 add "${tenant[@]}" --mtu 1500
    refused 'already runs on vib2' ctl 2 add --name twin --device vib2 --pkey 0x8001
    refused 'comes from .*main.d' ctl 2 remove ipoib0
    wait_reaches 1 10.1.0.2
    contains "$(ctl 2 status | tr '\n' ' ')" "tenant +up .* 0x0001 .*limited member.*added with .*: tenant from .*main.d: ipoib0"
    same "$(field ipoib0 qpn)" "$qpn"

    chmod a+rx "$SCRATCH"
    as_group_member status >/dev/null
    refused 'only root' as_group_member reload
    refused 'only root' as_group_member add --name other
    refused 'only root' as_group_member remove tenant

    # A client is told the truth when the daemon stops, and the added interface stays.
    hold 2 member 239.1.2.3 --interface tenant
    wait_event member joined
    ipoibd_stop 2
    wait_event member 'daemon is stopping|closed the connection'
    fails grep removed "$SCRATCH/member.log"
    ipoibd_launch 2 --config "$file"
    same "$(field tenant ifindex)" "$index"
    wait_reaches 1 10.1.0.2

    ip -n host2 -batch - <<'END'
link add pod1 link tenant up type macvlan
link add pod2 link ipoib0 up type macvlan
link add pod3 link ipoib0 up type macvlan
END
    rm "$SCRATCH/main.d"
    refused 'ipoib0 has 2 guests and would be removed' ctl 2 reload
    contains "$(ctl 2 reload --force 2>&1)" '^warning: removing ipoib0 cuts off 2 guests$'
    wait_event ipoibd2 'WARN.*cuts off 2 guests'
    refused 'tenant has 1 guest' ctl 2 remove tenant
    ctl 2 remove tenant --force
    same "$(ip -n host2 -brief link | cut -d' ' -f1)" lo
    fails test -e "$(socket_of 2).interfaces"
}
