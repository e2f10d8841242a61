# shellcheck shell=bash disable=SC2119,SC2154
# The samples and recipes of docs/host-networking.md, on a host with the adapters vib2 and vib3.

# shellcheck source=tests/lab-suite/tools.bash
source "${BASH_SOURCE[0]%/*}/tools.bash"

REPOSITORY=${BASH_SOURCE[0]%/*/*/*}
SAMPLES=$REPOSITORY/packaging/examples
RESERVED=ff:00:00:00:00:00:02:00:00:02:c9:00:00:14:05:a1:b2:c3:00:21

# recipe REGEX: the page's block of code that has such a line.
recipe() {
    awk -v RS='```[a-z]*\n' -v wanted="$1" 'NR % 2 == 0 && $0 ~ wanted' \
        "$REPOSITORY/docs/host-networking.md" | grep .
}

# two_rails_up [SED_SCRIPT]
two_rails_up() {
    recipe mlx5_1 | sed "s/mlx5_0/vib2/; s/mlx5_1/vib3/; ${1:-}" >"$SCRATCH/ipoibd.toml"
    ipoibd_launch 2 --config "$SCRATCH/ipoibd.toml"
    wait_up 2
}

# A peer that reserves 10.0.0.42 for vib2's GUID, and an empty system for a network manager.
managed_host_up() {
    local folder
    fabric_up
    kernel_up 1
    on 1 dnsmasq -C /dev/null -p0 -i ib0 -u root --no-ping --pid-file= --log-facility="$SCRATCH/dnsmasq.log" \
        --dhcp-leasefile="$SCRATCH/leases" --dhcp-range=10.0.0.200,10.0.0.249 \
        --dhcp-host=id:$RESERVED,10.0.0.42
    modprobe bonding max_bonds=0
    for folder in /{etc,run}/systemd /{etc,run,var/lib}/NetworkManager /run/dbus; do
        mkdir -p "$folder"
        mount -t tmpfs empty "$folder"
    done
    echo 0123456789abcdef0123456789abcdef >/etc/machine-id
    cat >"$SCRATCH/bus.conf" <<END
<busconfig><listen>unix:path=/run/dbus/system_bus_socket</listen><policy context="default">
<allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/></policy></busconfig>
END
    dbus-daemon --fork --config-file="$SCRATCH/bus.conf"
    two_rails_up
}

# manager_start COMMAND...: a /sys that cannot be written tells the manager not to wait for udev.
manager_start() {
    ip netns exec host2 sh -c 'mount --bind /sys/devices /sys/devices && mount -o remount,bind,ro /sys && exec "$@"' \
        sh "$@" &>>"$SCRATCH/manager.log" &
    manager=$!
}

# reboot_host COMMAND...: starts host 2 again, with nothing left of it but its files.
reboot_host() {
    kill "$manager"
    wait "$manager"
    ipoibd_stop 2
    ip netns delete host2
    rm -rf /run/systemd/netif/*/* /run/NetworkManager/*
    two_rails_up
    manager_start "$@"
}

has_only() { [[ $(ip -n host2 -4 -brief address show "$1") =~ UP\ +$2/24\ *(metric\ [0-9]+\ *)?$ ]]; }
has_both_ports() { [[ $(ip -n host2 -brief link show master bond0 2>/dev/null) == *ipoib0*ipoib1* ]]; }

bond_fails_over() {
    local active
    wait_for 60 has_both_ports
    wait_for 60 has_only bond0 10.0.0.2
    wait_reaches 1 10.0.0.2
    contains "$(ip -n host2 link show bond0)" 'mtu 2044'
    active=$(on 2 cat /sys/class/net/bond0/bonding/active_slave)
    cable_pull $((${active#ipoib} + 2))
    wait_reaches 1 10.0.0.2
}

test_networkd_gives_an_address_then_a_lease_then_a_bond() {
    local files=/etc/systemd/network
    managed_host_up
    install -D -m 644 -t $files "$SAMPLES/50-ipoib0.network"
    manager_start /lib/systemd/systemd-networkd
    wait_for 60 has_only ipoib0 10.0.0.2

    sed -i '/^Address=/d; s/^#DHCP/DHCP/' $files/*
    on 2 networkctl reload
    wait_for 60 has_only ipoib0 10.0.0.42
    contains "$(ip -n host2 -6 address show ipoib0)" fe80::214:5a1:b2c3:21

    rm $files/*
    install -m 644 -t $files "$SAMPLES"/40-bond0*
    reboot_host /lib/systemd/systemd-networkd
    bond_fails_over
}

test_network_manager_leaves_ib0_down_and_keeps_a_bond() {
    local files=/etc/NetworkManager
    managed_host_up
    ipoib_add 2
    install -D -t $files/conf.d "$SAMPLES/ipoibd-managed.conf"
    printf '[main]\nplugins=keyfile\nauth-polkit=root-only\nrc-manager=unmanaged\n' >$files/NetworkManager.conf
    install -D -m 600 -t $files/system-connections "$SAMPLES/ipoib0.nmconnection"
    sed -i '/^address1=/d; s/^method=manual/method=auto/' $files/system-connections/*
    manager_start NetworkManager --debug
    wait_for 90 has_only ipoib0 10.0.0.42
    contains "$(ip -n host2 link show ib0)" '<BROADCAST,MULTICAST>'

    sed -i '/^multi-queue=/d' $files/system-connections/*
    reboot_host NetworkManager --debug
    wait_for 90 has_only ipoib0 10.0.0.42

    nmcli connection delete ipoib0 >/dev/null
    recipe nmcli | bash -e >/dev/null
    reboot_host NetworkManager --debug
    bond_fails_over
}

# takeover_says REGEX [ADDRESS]: once the kernel's interface has its address.
takeover_says() {
    wait_for 90 has_only ib0 "${2:-10.0.0.2}"
    contains "$(ctl 2 takeover ib0 2>&1 | xargs)" "$1"
}

test_a_takeover_names_the_manager_or_client_that_has_configured_ib0() {
    managed_host_up
    ipoib_add 2
    install -D -m 644 /dev/stdin /etc/systemd/network/ib0.network <<<$'[Match]\nName=ib0\n[Network]\nAddress=10.0.0.2/24'
    manager_start /lib/systemd/systemd-networkd
    takeover_says 'systemd-networkd has configured ib0'
    kill $manager
    wait $manager
    rm -r /run/systemd/netif
    ip netns exec host2 dhclient -d -sf /bin/true -lf "$SCRATCH/lease" --no-pid ib0 &>"$SCRATCH/dhclient.log" &
    wait_for 60 grep -q bound "$SCRATCH/dhclient.log"
    contains "$(ctl 2 handback ib0 2>&1)" 'DHCP client is bound to the old index of ib0'
    kill $!

    printf '[main]\nplugins=keyfile\nauth-polkit=root-only\nrc-manager=unmanaged\n' >/etc/NetworkManager/NetworkManager.conf
    ip -n host2 address flush ib0 scope global
    manager_start NetworkManager --debug
    wait_for 90 nmcli connection add type infiniband ifname ib0 ipv4.dhcp-client-id $RESERVED &>/dev/null
    takeover_says 'NetworkManager has configured ib0.*a DHCP client.*10.0.0.42/24 will expire' 10.0.0.42
    wait_reaches 1 10.0.0.42
}

port_of() { ctl 1 neighbours --json | jq -r ".neighbours[] | select(any(.ips[]; . == \"$1\")) | .gid"; }

test_rails_in_one_subnet_keep_their_addresses_and_may_have_the_kernels_names() {
    fabric_up
    rmmod ib_ipoib
    ipoibd_start 1 --address 10.0.0.1/16
    two_rails_up 's|"ipoib\(.\)"|"ib\1"\naddresses = ["10.0.\1.2/16"]|'
    wait_up 1
    on 2 sysctl -qw net.ipv4.conf.all.rp_filter=2
    recipe 'ip rule' | sed s/ipoib/ib/ | on 2 sh -e
    wait_reaches 1 10.0.0.2
    wait_reaches 1 10.0.1.2
    same "$(port_of 10.0.0.2) $(port_of 10.0.1.2)" 'fe80::14:5a1:b2c3:21 fe80::14:5a1:b2c3:31'
    contains "$(ip -n host2 route get 10.0.0.1 from 10.0.1.2)" 'dev ib1'
}

# routes_are [TABLE DESTINATION]...: those of ipoibd on host 2, IPv4 first.
routes_are() {
    local family found
    found=$(for family in -4 -6; do
        ip -n host2 -json -details "$family" route show table all proto 32 | jq -r 'sort_by(.dst)[] | .table, .dst'
    done | xargs)
    [[ $found == "$*" ]]
}

test_routes_follow_an_interface_into_a_vrf_and_out() {
    fabric_up
    kernel_up 1
    ip -n host1 link set lo up
    ip -n host1 address add 10.1.0.1/32 dev lo
    ip -n host1 address add fd01::1/128 dev lo
    cat >"$SCRATCH/ipoibd.toml" <<END
[[interface]]
device = "vib2"
persist = true
addresses = ["10.0.0.2/24", "fd00::2/64"]
routes = [
    { to = "10.1.0.0/16", via = "10.0.0.1" },
    { to = "10.2.0.0/16", table = "main" },
    { to = "fd01::/64", via = "fd00::1", src = "fd00::2", mtu = 1500 },
]
END
    ipoibd_launch 2 --config "$SCRATCH/ipoibd.toml"
    wait_up 2
    wait_for 30 routes_are main 10.1.0.0/16 main 10.2.0.0/16 main fd01::/64

    recipe 'type vrf' | on 2 sh -e
    wait_for 30 routes_are 1000 10.1.0.0/16 main 10.2.0.0/16 1000 fd01::/64
    wait_reaches 2 10.1.0.1 -I storage
    wait_reaches 2 fd01::1 -I storage
    contains "$(ip -n host2 -6 route show vrf storage fd01::/64)" 'src fd00::2 .*mtu 1500'

    # A new run finds the routes of the last in the VRF's table.
    ipoibd_stop 2
    sed -i 's|10.1.0.0/16|10.1.0.0/24|' "$SCRATCH/ipoibd.toml"
    ipoibd_launch 2 --config "$SCRATCH/ipoibd.toml"
    wait_for 30 routes_are 1000 10.1.0.0/24 main 10.2.0.0/16 1000 fd01::/64

    ip -n host2 link set ipoib0 nomaster
    wait_for 30 routes_are main 10.1.0.0/24 main 10.2.0.0/16 main fd01::/64
    wait_reaches 2 10.1.0.1
    wait_reaches 2 fd01::1
}
