# shellcheck shell=bash
# Debian's systemd as process 1 of a namespace in the guest, with no udev and no other service.

booted() { nsenter -t "$systemd" -p -m "$@"; }
property() { booted systemctl show --value -p "$2" "$1"; }
unit_is() { [[ $(property "$1" ActiveState) == "$2" ]]; }
show_log() { booted journalctl --no-pager -n 60 -u 'ipoibd*' >&2; }

# replaced PID: the service runs, and is no longer that process.
replaced() { [[ $(property ipoibd MainPID) != @(0|"$1") ]] && unit_is ipoibd active; }

udev_rule() { sed -n "s/.* $1=\"\([^\"]*\)\".*/\1/p" /usr/lib/udev/rules.d/70-ipoibd.rules; }

apply_udev_rule() {
    chown "$(udev_rule OWNER):$(udev_rule GROUP)" /dev/infiniband/umad*
    chmod "$(udev_rule MODE)" /dev/infiniband/umad*
}

boot_systemd() {
    local target units=/etc/systemd/system
    mount -t tmpfs units $units
    printf '[Unit]\nWants=systemd-journald.service\n' >$units/lab.target
    for target in sysinit basic sockets timers; do
        printf '[Unit]\nDefaultDependencies=no\n' >$units/$target.target
        mkdir -p /lib/systemd/system/$target.target.wants
        mount -t tmpfs wants /lib/systemd/system/$target.target.wants
    done
    # The host's generators would run at every daemon-reload, and take most of the test's time.
    mount -t tmpfs generators /lib/systemd/system-generators
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    container=lab unshare -pf --mount-proc /lib/systemd/systemd --unit=lab.target &>/dev/null &
    systemd=$(wait_for 30 pgrep -P $!)
    wait_for 90 unit_is systemd-journald.service active 2>/dev/null || fail "systemd did not boot"
}
