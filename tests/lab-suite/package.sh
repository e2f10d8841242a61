#!/bin/bash
# The Debian package and then the RPM under real systemd, from installing each to removing it.
# The service runs on vib2 in the guest's first namespace, and its peer is the kernel on vib1.
# The packages are those that "make lab" has built.
set -euo pipefail
# shellcheck source=tests/lab/guest/lib.sh
source "$IBLAB_LIB"
# shellcheck source=tests/lab-suite/systemd.bash
source "${BASH_SOURCE[0]%/*}/systemd.bash"

CONFIG=/etc/ipoibd/ipoibd.toml
PEER=10.0.0.1
SELF=10.0.0.2
POD=10.0.0.3
TOOLS=${IBLAB_CACHE:-$HOME/.cache/iblab}/tools
# CAP_NET_ADMIN, CAP_NET_RAW and CAP_IPC_LOCK.
ALLOWED_CAPABILITIES=$((1 << 12 | 1 << 13 | 1 << 14))

fail() { echo "FAILED: $*" >&2; exit 1; }
has_link() { [[ -e /sys/class/net/$1 ]]; }
reaches_us() { on 1 ping -q -c1 -W1 "$1" >/dev/null; }
quiet_dpkg() { booted dpkg --force-depends "$@" &>/tmp/dpkg.log || fail "dpkg $*: $(</tmp/dpkg.log)"; }
# The host's libraries are in no database of rpm's.
quiet_rpm() { booted rpm --dbpath /tmp/rpm --nodeps "$@" &>/tmp/rpm.log || fail "rpm $*: $(</tmp/rpm.log)"; }

# Makes the guest like a real system, where the two differ.
prepare_guest() {
    # On RHEL, only root can write to this folder.
    chmod 755 /run/lock
    chmod 666 /dev/net/tun
    sysctl -q fs.protected_regular=2
    rm -f /usr/sbin/policy-rc.d
    # An empty database saves most of a minute of emulation.
    mount -t tmpfs database /var/lib/dpkg
}

# is_installed_and_idle CNI_DIRECTORY
is_installed_and_idle() {
    [[ ! -L $1/ipoibd ]] || fail "the plugin is a link, which Multus cannot follow"
    [[ $(CNI_COMMAND=VERSION "$1/ipoibd" <<<'{}') == *supportedVersions* ]] || fail "no plugin in $1"
    ls /usr/share/ipoibd/monitoring/{alerts.yml,dashboard.json} /usr/share/man/{man5/ipoibd.toml.5,man8/ipoibd.8}.gz >/dev/null
    unit_is ipoibd inactive || fail "the service is running"
    [[ $(property ipoibd UnitFileState) == disabled ]] || fail "the service is enabled"
    apply_udev_rule
}

installing_starts_nothing() {
    quiet_dpkg --install "$package"
    is_installed_and_idle /usr/lib/cni
}

ready_comes_before_the_link_and_online_after() {
    printf '[[interface]]\ndevice = "vib2"\naddresses = ["%s/24"]\n' $SELF >$CONFIG
    cable_pull 2
    booted systemctl --quiet enable --now ipoibd
    has_link ipoib0 || fail "ready, but there is no interface"
    booted systemctl start --no-block network-online.target
    wait_for 60 unit_is ipoibd-wait-online activating
    unit_is network-online.target inactive || fail "online with the cable out"
    cable_plug 2
    wait_for 120 unit_is network-online.target active
    unit_is ipoibd-wait-online active || fail "the wait unit failed"
    wait_for 30 reaches_us $SELF
}

runs_with_few_privileges() {
    local status capabilities
    status=$(booted cat "/proc/$(property ipoibd MainPID)/status")
    [[ $status =~ Uid:.$(id -u ipoibd)[[:space:]] ]] || fail "not its own user: $status"
    [[ $status =~ NoNewPrivs:.1 && $status =~ Seccomp:.2 ]] || fail "no sandbox: $status"
    capabilities=0x$(awk '$1 == "CapPrm:" { print $2 }' <<<"$status")
    ((!(capabilities & ~ALLOWED_CAPABILITIES))) || fail "it has the capabilities $capabilities"
    [[ $(booted cat "/proc/$(property ipoibd MainPID)/oom_score_adj") == -1000 ]] ||
        fail "the OOM killer may choose it"
    [[ $(ip -details link show ipoib0) == *'multi_queue numqueues 21 '* ]] ||
        fail "the sandbox has kept it from loading its steering program"
}

reload_adds_an_interface_and_refuses_a_broken_file() {
    local pid
    pid=$(property ipoibd MainPID)
    echo 'pkye = 1' >>$CONFIG
    ! booted systemctl reload ipoibd 2>/dev/null || fail "a broken file was accepted"
    sed -i '$d' $CONFIG
    printf '[[interface]]\nname = "ipoib1"\ndevice = "vib3"\n' >>$CONFIG
    ip tuntap add ipoib1 mode tun
    ! booted systemctl reload ipoibd 2>/dev/null || fail "the reload hid that a name was taken"
    ip link delete ipoib1
    booted systemctl reload ipoibd
    has_link ipoib1 || fail "the reload returned too soon"
    booted ipoibd wait --timeout 60
    [[ $(property ipoibd MainPID) == "$pid" ]] || fail "the reload restarted the daemon"
}

# The manual's step, here over the symbolic link that an earlier manual advised.
install_plugin_for_multus() {
    booted sh -ec 'mount -t tmpfs plugins /opt && mkdir -p /opt/cni/bin && ln -s /usr/bin/ipoibd /opt/cni/bin/
        install -D /usr/lib/cni/ipoibd /opt/cni/bin/ipoibd'
}

# Multus's thick plugin looks for a regular file in its own container, which has the host's
# /opt/cni/bin and no /usr/bin/ipoibd. It then runs that file under chroot, in the host's root.
as_multus() {
    booted unshare --mount sh -ec 'mkdir -p /run/hostroot && mount --rbind / /run/hostroot
        mount --make-rprivate / && mount -t tmpfs container /usr/bin
        test -f /opt/cni/bin/ipoibd
        exec /usr/sbin/chroot /run/hostroot /opt/cni/bin/ipoibd'
}

# pod COMMAND: the pod is the namespace host3, and the daemon has no interface on its port yet.
pod() {
    CNI_COMMAND=$1 CNI_CONTAINERID=pod CNI_NETNS=/run/netns/host3 CNI_IFNAME=eth0 \
        CNI_PATH=$TOOLS/usr/lib/cni as_multus <<END
{"cniVersion": "1.0.0", "name": "pods", "type": "ipoibd", "device": "vib0",
 "ipam": {"type": "static", "addresses": [{"address": "$POD/24"}]}}
END
}

the_sandbox_lets_a_pod_in_and_keeps_it_over_a_stop() {
    install_plugin_for_multus
    pod ADD >/tmp/pod.log || fail "ADD: $(</tmp/pod.log)"
    [[ $(</proc/sys/net/ipv6/conf/ibcni0.ffff/disable_ipv6) == 1 ]] || fail "the host has IPv6 there"
    booted systemctl stop ipoibd
    booted systemctl start ipoibd
    wait_for 60 reaches_us $POD
}

the_pod_and_the_plugin_outlast_the_upgrade() {
    wait_for 60 reaches_us $POD
    pod DEL
    ! has_link ibcni0.ffff || fail "the pod's interface is left"
}

# echoes WORD: through the TCP connection in $connection.
echoes() {
    local reply
    echo "$1" >&"$connection" && read -r -t 60 -u "$connection" reply && [[ $reply == "$1" ]]
}
peer_listens() { [[ $(on 1 ss -Hltn) == *:7000* ]]; }
replied_after() { awk -F '[][]' -v time="$1" '/bytes from/ && $2 > time { n++ } END { exit n < 5 }' /tmp/pings; }

# under_traffic LABEL COMMAND...: the peer must get through again, to a new process.
under_traffic() {
    local pid pinger connection
    pid=$(property ipoibd MainPID)
    on 1 busybox nc -l -p 7000 -e cat &
    wait_for 30 peer_listens
    exec {connection}<>/dev/tcp/$PEER/7000
    echoes before || fail "TCP does not work"
    ip netns exec host1 ping -D -i 0.02 $SELF >/tmp/pings &
    pinger=$!
    wait_for 30 replied_after 0

    "${@:2}"
    # Asking systemd again and again would take the guest's one processor from the new daemon.
    wait_for 60 replied_after "$EPOCHREALTIME"
    wait_for 60 replaced "$pid"
    wait_for 60 replied_after "$EPOCHREALTIME"
    kill $pinger
    echoes after || fail "the TCP connection did not survive"
    exec {connection}>&-
    awk -F '[][]' -v label="$1" '
        /bytes from/ { if (last && $2 - last > gap) gap = $2 - last; last = $2 }
        END { printf "outage of %s, on the emulated fabric: %.2f s\n", label, gap }' /tmp/pings
}

restart_keeps_connections() { under_traffic "a restart" booted systemctl restart ipoibd; }

crash_keeps_connections() {
    under_traffic "a crash" booted kill -KILL "$(property ipoibd MainPID)"
}

upgrade_keeps_connections_and_settings() {
    under_traffic "an upgrade" quiet_dpkg --install "$package"
    grep -q vib3 $CONFIG || fail "the settings were replaced"
}

fed_after() { (($(property ipoibd WatchdogTimestampMonotonic) > $1)); }

watchdog_is_fed() {
    local restarts
    restarts=$(property ipoibd NRestarts)
    wait_for 60 fed_after "$(property ipoibd WatchdogTimestampMonotonic)"
    [[ $(property ipoibd NRestarts) == "$restarts" ]] || fail "the watchdog restarted the daemon"
}

# Runs a second daemon as root, in a network namespace of its own.
rival() { exec ip netns exec host2 ipoibd run --device vib2 --address $SELF/24 --socket /tmp/root.sock; }
service_names_the_rival() { [[ $(booted journalctl -u ipoibd -n 20; booted ipoibd status) == *"already runs on vib2"* ]]; }

root_and_the_service_keep_each_other_out() {
    local output daemon
    output=$(rival 2>&1) && fail "root's daemon ran beside the service"
    [[ $output == *"already runs on vib2"* ]] || fail "root's daemon said: $output"

    booted systemctl stop ipoibd
    has_link ipoib0 || fail "stopping the service removed the interface"
    rival &>/tmp/root.log &
    daemon=$!
    wait_for 60 reaches_us $SELF || fail "as root: $(</tmp/root.log)"
    booted systemctl start --no-block ipoibd
    wait_for 60 service_names_the_rival 2>/dev/null || fail "the service ran beside root's daemon"
    kill $daemon
    wait $daemon
    booted systemctl restart ipoibd
    wait_for 60 reaches_us $SELF
}

taps() { ip -brief link show type tun | cut -d ' ' -f 1 | sort | xargs; }

make_every_kind_of_tap() {
    printf '[[interface]]\ndevice = "vib2"\nworkers = 2\n[[interface]]\nname = "ipoib1"\ndevice = "vib3"\n' >$CONFIG
    booted systemctl reload ipoibd
    [[ $(ip -details link show ipoib0) == *'multi_queue numqueues 42 '* ]] || fail "two workers lack their queues"
    booted ipoibd add --name added --device vib0
    ip link set ipoib1 down
    ip link set ipoib1 name renamed
    # Release 0.1.0 gave one worker a TAP of one queue.
    ip tuntap add one-queue mode tap vnet_hdr
    ip link set one-queue alias 'ipoibd (one-queue) on vib0 port 1, partition 0x8001'
    has_link foreign || ip tuntap add foreign mode tap
}

# is_removed: nothing of the package is left but its settings, and another program's TAP stays.
is_removed() {
    unit_is ipoibd inactive || fail "the service is still there"
    [[ $(taps) == foreign ]] || fail "the TAPs that are left are: $(taps)"
    booted test ! -e /run/ipoibd || fail "the records are left: $(booted ls /run/ipoibd)"
    [[ -z $(find /dev/infiniband /etc/systemd/system -user ipoibd -o -name 'ipoibd*') ]] ||
        fail "a device or a unit's link is left"
}

removal_takes_only_its_own_interfaces() {
    make_every_kind_of_tap
    quiet_dpkg --remove ipoibd
    is_removed
    [[ -e $CONFIG ]] || fail "removal deleted the settings"
    quiet_dpkg --purge ipoibd
    [[ ! -e $CONFIG ]] || fail "purging kept the settings"
}

removal_spares_a_daemon_that_was_started_by_hand() {
    local daemon
    quiet_dpkg --install "$package"
    ipoibd run --name by-hand --device vib2 --address $SELF/24 --workers 2 --socket /run/ipoibd/by-hand.sock &>/tmp/root.log &
    daemon=$!
    wait_for 60 reaches_us $SELF || fail "as root: $(</tmp/root.log)"
    quiet_dpkg --purge ipoibd
    [[ $(</tmp/dpkg.log) == *'by-hand is in use, so it stays'* ]] || fail "dpkg said: $(</tmp/dpkg.log)"
    [[ -S /run/ipoibd/by-hand.sock ]] || fail "its socket was deleted"
    wait_for 30 reaches_us $SELF
    kill $daemon
    wait $daemon
}

removal_hands_back_what_was_taken_over() {
    local kernel=(/sys/class/infiniband/vib2/device/net/*)
    local name=${kernel[0]##*/}
    ip -batch - <<<"link set $name up"$'\n'"address add $SELF/24 dev $name"
    quiet_dpkg --install "$package"
    apply_udev_rule
    echo 'interface = []' >$CONFIG
    booted systemctl start ipoibd
    booted ipoibd takeover "$name" >/dev/null
    drop_sa 2 tx all
    ! booted dpkg --purge ipoibd &>/tmp/dpkg.log || fail "it was removed with no way back"
    drop_sa 2 tx 0
    unit_is ipoibd active || fail "the service was stopped"
    quiet_dpkg --purge ipoibd
    is_removed
    wait_for 30 reaches_us $SELF
    ip -batch - <<<"address flush dev $name"$'\n'"link set $name down"
}

rpm_installs_and_runs() {
    userdel ipoibd
    quiet_rpm --install "$target"/rpm/*.rpm
    is_installed_and_idle /usr/libexec/cni
    printf '[[interface]]\ndevice = "vib2"\naddresses = ["%s/24"]\n' $SELF >$CONFIG
    booted systemctl --quiet enable --now ipoibd
    wait_for 60 reaches_us $SELF
}

rpm_upgrade_keeps_connections_and_settings() {
    under_traffic "an upgrade of the RPM" quiet_rpm --upgrade "$target"/el8/upgrade/*.rpm
    grep -q vib2 $CONFIG || fail "the settings were replaced"
    [[ $(property ipoibd UnitFileState) == enabled ]] || fail "the upgrade disabled the service"
}

rpm_removal_saves_the_settings() {
    make_every_kind_of_tap
    quiet_rpm --erase ipoibd
    is_removed
    grep -q vib2 $CONFIG.rpmsave || fail "the settings were lost"
    [[ ! -e /usr/bin/ipoibd && ! -e /usr/libexec/cni/ipoibd ]] || fail "the program is left"
}

target=$(readlink -f "${CARGO_TARGET_DIR:-target}")
package=$(readlink -e "$target"/debian/*.deb) || fail "there is no package; run make lab"
fabric_up
ipoib_up 1 $PEER/24
host_add 2
host_add 3
modprobe macvlan
prepare_guest
boot_systemd
trap '(($? == 0)) || show_log' EXIT
for step in \
    installing_starts_nothing \
    ready_comes_before_the_link_and_online_after \
    runs_with_few_privileges \
    reload_adds_an_interface_and_refuses_a_broken_file \
    the_sandbox_lets_a_pod_in_and_keeps_it_over_a_stop \
    restart_keeps_connections \
    crash_keeps_connections \
    upgrade_keeps_connections_and_settings \
    the_pod_and_the_plugin_outlast_the_upgrade \
    watchdog_is_fed \
    root_and_the_service_keep_each_other_out \
    removal_takes_only_its_own_interfaces \
    removal_spares_a_daemon_that_was_started_by_hand \
    removal_hands_back_what_was_taken_over \
    rpm_installs_and_runs \
    rpm_upgrade_keeps_connections_and_settings \
    rpm_removal_saves_the_settings; do
    $step
    echo "ok $step"
done
