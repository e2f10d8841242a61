# shellcheck shell=sh
# What both packages do to a running system. A failure here does not stop the package manager.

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

# ipoibd marks its TAPs by their alias.
list_interfaces() {
    ip -oneline link show type tun | awk '/\\ +alias ipoibd/ { sub(/:$/, "", $2); print $2 }'
}

# The host may be reached only through a TAP that has replaced ib0, so this alone can stop a removal.
hand_back_interfaces() {
    /usr/bin/ipoibd status >/dev/null 2>&1 || return 0
    list_interfaces | while read -r name; do
        said=$(/usr/bin/ipoibd handback "$name" 2>&1) && status=0 || status=$?
        case $said in *'has not taken'* | *'has no interface on the port'*) continue ;; esac
        echo "$said" >&2
        [ "$status" = 0 ] || exit 1
    done
}

# Unlike "ip link delete", this spares a TAP that is in use.
delete_interfaces() {
    list_interfaces |
        while read -r name; do
            # The kernel refuses a request that names the wrong kind of TAP, or a single queue that
            # is open. It lets anyone attach to several queues, so we name that kind only if it is idle.
            case $(ip -details -oneline link show dev "$name") in
            *' multi_queue numqueues 0 numdisabled 0 '*) set -- multi_queue ;;
            *) set -- ;;
            esac
            ip tuntap delete dev "$name" mode tap "$@" || echo "ipoibd: $name is in use, so it stays" >&2
        done
}

# The records would make a later installation bring back the interfaces that were added. A daemon
# that was started by hand still needs its socket and its records.
delete_runtime_directory() {
    for socket in /run/ipoibd/*; do
        if [ -S "$socket" ] && /usr/bin/ipoibd status --socket "$socket" >/dev/null 2>&1; then
            echo "ipoibd: a daemon answers at $socket, so /run/ipoibd stays" >&2
            return
        fi
    done
    rm -rf /run/ipoibd || true
}
