# shellcheck shell=bash disable=SC2034,SC2119,SC2154
# A node whose files, groups and names are served over its own link, by the kernel on vib1.
# The service runs on vib2 in the guest's first namespace, from the units as they are shipped.

SUITE=${BASH_SOURCE[0]%/*}
# shellcheck source=tests/lab-suite/tools.bash
source "$SUITE/tools.bash"
# shellcheck source=tests/lab-suite/systemd.bash
source "$SUITE/systemd.bash"

PACKAGING=$SUITE/../../packaging
EXPORT=$SCRATCH/export

set_up() {
    fabric_up
    kernel_up 1
    modprobe -a nfsd nfsv4
    mkdir -p "$EXPORT" /var/lib/nfs
    mount -t tmpfs export "$EXPORT"
    touch /var/lib/nfs/etab
    # shellcheck disable=SC2016
    on 1 sh -ec 'mount -t nfsd nfsd /proc/fs/nfsd
        exportfs -i -o rw,fsid=0,no_root_squash,no_subtree_check "10.0.0.0/24:$1"
        rpc.mountd -N 2 -N 3
        rpc.nfsd -N 3 -G 10 2' sh "$EXPORT" &>"$SCRATCH/nfsd.log"
}

# mount_nfs FOLDER COMMAND...: runs `mount` under that command. The client caches no attributes.
mount_nfs() {
    "${@:2}" mount -i -t nfs4 -o vers=4.2,addr=10.0.0.1,clientaddr=10.0.0.2,actimeo=0,lookupcache=none 10.0.0.1:/ "$1"
}

# service_up [TABLE]
service_up() {
    local units=/run/systemd/system
    install -D -m 644 -t $units "$PACKAGING"/systemd/*.service
    install -D -m 644 -t $units/ipoibd.service.d "$PACKAGING/debian/sandbox.conf"
    install -D -m 644 -t /usr/lib/udev/rules.d "$PACKAGING"/systemd/*.rules
    ln -sf "$IPOIBD" /usr/bin/ipoibd
    systemd-sysusers - <"$PACKAGING/systemd/ipoibd.conf" 2>/dev/null
    apply_udev_rule
    chmod 666 /dev/net/tun
    mkdir -p /etc/ipoibd
    printf '[[interface]]\ndevice = "vib2"\n%s\n' "${1:-addresses = [\"10.0.0.2/24\"]}" >/etc/ipoibd/ipoibd.toml
    ip link delete ipoib0 2>/dev/null || true
    boot_systemd
    # On a real system this is systemd's own first step. A service then sees later mounts.
    booted mount --make-rshared /
    booted systemctl start ipoibd
    wait_reaches 1 10.0.0.2
}

far_user_may_ask() { booted setpriv --reuid=4242 --regid=4242 --clear-groups ipoibd status >/dev/null 2>&1; }
names_its_file() { [[ $(booted ipoibd status) == *'from /home/node.toml'* ]]; }

# comes_back COMMAND...
comes_back() {
    local pid
    pid=$(property ipoibd MainPID)
    "$@"
    wait_for 60 replaced "$pid"
    wait_reaches 1 10.0.0.2
    wait_for 60 far_user_may_ask
    wait_for 60 names_its_file
}

test_a_restart_needs_no_file_group_or_name_from_beyond_the_link() {
    local folder
    service_up
    for folder in /home /srv /opt /usr/local /lib/modules; do mount_nfs $folder booted; done

    on 1 dnsmasq -C /dev/null -R -h -u root --pid-file= --host-record=node-ib,10.0.0.22
    booted sh -c 'rm -f /etc/resolv.conf; echo nameserver 10.0.0.1 >/etc/resolv.conf'
    printf '[[interface]]\ndevice = "vib2"\naddresses = ["10.0.0.2/24", "node-ib/24"]\n' >"$EXPORT/node.toml"
    printf 'socket_group = "far"\nmetrics = "10.0.0.9:9100"\ninclude = ["/home/node.toml"]\n' >/etc/ipoibd/ipoibd.toml
    # The first two keys take effect only at the restart.
    fails booted systemctl reload ipoibd
    wait_reaches 1 10.0.0.22

    gcc -shared -fPIC -o /usr/lib/x86_64-linux-gnu/libnss_directory.so.2 "$SUITE/directory.c"
    sed 's/^group:.*/group: files directory/' /etc/nsswitch.conf >"$SCRATCH/nsswitch.conf"
    booted mount --bind "$SCRATCH/nsswitch.conf" /etc/nsswitch.conf
    booted getent group far >/dev/null

    comes_back booted systemctl restart ipoibd
    comes_back booted kill -KILL "$(property ipoibd MainPID)"
    wait_reaches 1 10.0.0.22
    booted systemctl start ipoibd-wait-online
    same "$(echo /var/tmp/asked-by-*)" /var/tmp/asked-by-0
    booted umount /home /srv /opt /usr/local /lib/modules
}

test_the_service_takes_over_the_link_of_a_mount_and_hands_it_back() {
    local kernel=(/sys/class/infiniband/vib2/device/net/*) command
    local name=${kernel[0]##*/}
    ip -batch - <<<"link set $name up"$'\n'"address add 10.0.0.2/24 dev $name"
    sysctl -qw "net.ipv4.conf.$name.arp_announce=2" "net.ipv4.neigh.$name.ucast_solicit=9"
    service_up 'name = "ipoib0"'
    mount_nfs /home booted
    for command in takeover handback; do
        same "$(booted ipoibd $command "$name" 2>&1 | grep -v 'is not made while' | head -1 | cut -d ' ' -f 1)" "$name"
        booted sh -c "echo $command >/home/said"
        same "$(<"$EXPORT/said") $(sysctl -n "net.ipv4.conf.$name.arp_announce" "net.ipv4.neigh.$name.ucast_solicit" | xargs)" "$command 2 9"
    done
    booted umount /home
}

tx_dropped() { cat /sys/class/net/ipoib0/statistics/tx_dropped; }
has_dropped() { (($(tx_dropped) >= $1)); }

test_the_sandbox_lets_it_count_an_outgoing_loss() {
    local before
    service_up
    before=$(tx_dropped)
    /usr/bin/python3 "$SUITE/frames.py" lldp ipoib0 200
    wait_for 60 has_dropped $((before + 200))
}

test_a_container_that_has_the_interface_keeps_its_link_through_a_restart() {
    local pid command
    service_up
    host_add 21
    ip link set ipoib0 netns host21
    ip -n host21 -batch - <<<$'link set ipoib0 up\naddress add 10.0.0.21/24 dev ipoib0'
    wait_reaches 1 10.0.0.21
    for command in 'restart ipoibd' 'kill --kill-who=main -s KILL ipoibd'; do
        pid=$(property ipoibd MainPID)
        # shellcheck disable=SC2086
        booted systemctl $command
        wait_for 60 replaced "$pid"
        wait_reaches 1 10.0.0.21
    done
    contains "$(grep -E '^(Uid|CapPrm)' "/proc/$(pgrep -o -x ipoibd-holder)/status" | xargs)" \
        "^Uid:( $(id -u ipoibd)){4} CapPrm: 0+$"
    ip netns delete host21
    wait_for 90 reaches 1 10.0.0.2 || { show_log; booted ipoibd status >&2; false; }
}

test_a_shutdown_writes_the_data_of_a_job_that_outlives_its_unit() {
    local nfs_data_is_held='import os, signal
file = open("/home/result", "wb", buffering=0)
file.write(os.urandom(20 << 20))
open("/run/test/written", "w").close()
signal.pause()'
    service_up
    mount_nfs /home booted
    echo "$nfs_data_is_held" >"$SCRATCH/job.py"
    printf '[Service]\nKillMode=process\nExecStart=/bin/sh -c "/usr/bin/python3 %s & exec sleep 600"\n' \
        "$SCRATCH/job.py" >/run/systemd/system/job.service
    booted systemctl start job
    wait_for 120 test -e "$SCRATCH/written"
    (($(stat -c %s "$EXPORT/result") < 20 << 20))
    # In a container systemd unmounts nothing at the end, so the test does that in its place.
    mount_nfs /srv
    booted systemctl --no-block start poweroff.target
    wait_for 80 process_is_gone "$systemd"
    same "$(stat -c %s "$EXPORT/result")" $((20 << 20))
    "$IPOIBD" run --device vib2 --address 10.0.0.2/24 --socket "$(socket_of 2)" &>"$(log_of 2)" &
    umount /srv
}

test_the_program_is_on_nfs_over_its_own_link_and_memory_runs_out() {
    local group=/sys/fs/cgroup/squeezed
    strip -o "$EXPORT/ipoibd" "$IPOIBD"
    # The node boots over the kernel's interface on another adapter, and then hands its address over.
    ipoib_add 3
    host_add 2
    ip -n host3 link set ib0 netns host2
    ipoib_configure 2 ib0 10.0.0.2/24
    mount_nfs /srv nsenter --net=/run/netns/host2
    mount -t cgroup2 cgroup2 /sys/fs/cgroup
    echo +memory >/sys/fs/cgroup/cgroup.subtree_control
    mkdir -p $group
    (
        echo 0 >$group/cgroup.procs
        exec nsenter --net=/run/netns/host2 /srv/ipoibd run --device vib2 --socket "$(socket_of 2)"
    ) &>"$(log_of 2)" &
    daemons[2]=$!
    wait_up 2
    ip -n host2 -batch - <<<$'link set ib0 down\naddress flush dev ib0\naddress add 10.0.0.2/24 dev ipoib0'
    wait_reaches 1 10.0.0.2

    cable_pull 2
    # The write fails, since the kernel cannot reclaim that much.
    echo 1G 2>/dev/null >$group/memory.reclaim || true
    cable_plug 2
    wait_up 2
    wait_reaches 1 10.0.0.2
    timeout 60 ls /srv/ipoibd >/dev/null
    # The mount can end only while something carries it.
    ip -n host2 address flush dev ipoib0
    ipoib_configure 2 ib0 10.0.0.2/24
    on 2 arping -q -U -c1 -I ib0 10.0.0.2
    ipoibd_stop 2
    umount /srv
}
