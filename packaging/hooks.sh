# shellcheck shell=sh
# What both packages do to a running system. No failure here may stop the package manager.

systemd_is_running() { [ -d /run/systemd/system ]; }

reload_units_and_rules() {
    if systemd_is_running; then systemctl daemon-reload || true; fi
    if [ -S /run/udev/control ]; then udevadm control --reload || true; fi
}

# The rule names the new user, and has to reach the ports that are already there.
grant_umad() {
    if [ -S /run/udev/control ]; then
        udevadm trigger --settle --subsystem-match=infiniband_mad || true
    fi
}

revoke_umad() {
    if [ -d /dev/infiniband ]; then
        find /dev/infiniband -name 'umad*' -user ipoibd -exec chown root {} + || true
    fi
}

# ipoibd marks its TAPs by their alias. Unlike "ip link delete", this spares one that is in use.
delete_interfaces() {
    ip -oneline link show type tun | awk '/\\ +alias ipoibd/ { sub(/:$/, "", $2); print $2 }' |
        while read -r name; do
            # The kernel lets anyone attach to a TAP of several queues, so its readers are counted.
            case $(ip -details -oneline link show dev "$name") in
            *' multi_queue numqueues 0 numdisabled 0 '*) set -- multi_queue ;;
            *) set -- ;;
            esac
            ip tuntap delete dev "$name" mode tap "$@" || echo "ipoibd: $name is in use, so it stays" >&2
        done
    # Without its record, a later installation does not bring back the interfaces that were added.
    find /run/ipoibd -mindepth 1 ! -type s -delete 2>/dev/null || true
}
