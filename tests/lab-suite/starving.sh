# shellcheck shell=bash disable=SC2119,SC2154
# The daemon is short of a reader for its log, or of a resource.

test_a_log_that_nobody_reads() {
    local pipe i
    fabric_up
    kernel_up 1
    host_add 2
    mkfifo "$SCRATCH/pipe"
    exec {pipe}<>"$SCRATCH/pipe"
    dd if=/dev/zero of="$SCRATCH/pipe" oflag=nonblock bs=4096 2>/dev/null || true
    printf '%s\n' '[[interface]]' 'device = "vib2"' 'addresses = "10.0.0.2/24"' >"$SCRATCH/ipoibd.toml"
    ip netns exec host2 "$IPOIBD" run --socket "$(socket_of 2)" --config "$SCRATCH/ipoibd.toml" 2>&"$pipe" &
    daemons[2]=$!
    wait_up 2
    wait_reaches 1 10.0.0.2
    cable_pull 2
    wait_for 30 status_is 2 state down
    cable_plug 2
    wait_up 2

    # Each of these tables fills a line of the log with the reason why it has no port.
    for ((i = 0; i < 1000; i++)); do
        echo "[[interface]]"$'\n'"device = 'absent$i*'"
    done >"$SCRATCH/absent"
    for ((i = 0; i < 20; i++)); do
        sed "s/absent/$i-&/" "$SCRATCH/absent" >"$SCRATCH/ipoibd.toml"
        ctl 2 reload 2>/dev/null
        ! report_has 2 stats '.daemon.log_lines_lost > 0' || break
    done
    report_has 2 stats '.daemon.log_lines_lost > 0'
    ipoibd_stop 2
}

# Each limit stops the start at another call, until one is high enough.
test_a_refused_resource_is_named() {
    local limit output
    local run=("$IPOIBD" run --socket "$SCRATCH/socket" --device vib2 --metrics 127.0.0.1:9750)
    ip link set lo up
    for ((limit = 5; ; limit++)); do
        starts prlimit --nofile=$limit "${run[@]}" && break
        contains "$output" "limit of $limit open files"
    done
    ((limit > 10))

    install -d -o 65534 "$SCRATCH/own"
    chmod a+rx "$SCRATCH"
    chmod a+rw /dev/infiniband/* /dev/net/tun
    run[3]=$SCRATCH/own/socket
    local capabilities=+net_admin,+net_raw,+ipc_lock
    local user=(setpriv --reuid 65534 --inh-caps "$capabilities" --ambient-caps "$capabilities")
    for ((limit = 1; ; limit++)); do
        starts "${user[@]}" prlimit --nproc=$limit "${run[@]}" && break
        contains "$output" 'limit on threads'
    done
    ((limit > 1))
}

has_started() { process_is_gone "$1" || grep -q ' WARN .*\(down\|accept\)' "$SCRATCH/start.log"; }

# starts COMMAND...: leaves what the daemon said in $output, and stops it if it did start.
starts() {
    local pid status=0
    : >"$SCRATCH/start.log"
    "$@" &>>"$SCRATCH/start.log" &
    pid=$!
    wait_for 60 has_started "$pid"
    kill "$pid" 2>/dev/null || true
    wait "$pid" || status=$?
    output=$(<"$SCRATCH/start.log")
    return $status
}

# load JQ_CONDITION ARGUMENT...: prints the figures of many_clients.py, and checks them.
load() {
    local figures
    figures=$(on 2 /usr/bin/python3 tests/lab-suite/many_clients.py "$(socket_of 2)" "${daemons[2]}" "${@:2}")
    echo "$2: $figures"
    jq -e ".peak_mib < 128 and $1" <<<"$figures" >/dev/null
}

test_many_clients() {
    fabric_up
    ipoibd_start 2
    wait_up 2
    load '.held == 16384 and .refused > 1024' memberships
    ip -n host2 -batch - <<'END'
link add br0 up type bridge
link set ipoib0 master br0
link add port0 master br0 up type veth peer name guests
link set guests up
END
    # These guests never answer, so the packet thread keeps asking them while the clients wait.
    load '.answered == 250' listings guests
}
