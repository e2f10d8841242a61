# shellcheck shell=bash disable=SC2119,SC2154
# The queue pair's rings, its slow calls, and several workers on it.

# shellcheck source=tests/lab-suite/recovery.bash
source "${BASH_SOURCE[0]%/*}/recovery.bash"

has_groups() { (($(user_qps 2 | grep -c 'mgid ff12:401b:ffff::f01:') == $1)); }

# The longest time between two replies, in milliseconds.
longest_gap() {
    awk -F '[][]' '/ time=/ { if (last && $2 - last > gap) gap = $2 - last; last = $2 }
        END { printf "%d\n", gap * 1000 }' "$SCRATCH/pings$1"
}

test_slow_attachments_hold_up_no_packet() {
    local delay
    sysctl -qw net.core.optmem_max=1048576
    fabric_up
    kernel_up 1
    ipoibd_up 2
    wait_reaches 1 10.0.0.2
    pings_start 1 10.0.0.2 0.05
    for delay in 5 25; do
        attach_ms 2 $delay
        listen 2 239.1.{0..1}.{1..250}
        wait_for 120 has_groups 500
        stop_listening 2 239.1.{0..1}.{1..250}
        wait_for 120 has_groups 0
    done
    no_ping_was_lost 1
    echo "the longest gap was $(longest_gap 1) ms"
    (($(longest_gap 1) < 1000))
}

RING_EMPTY='.interfaces[0].counters.rx_ring_empty'

test_an_overrun_ring_is_counted_and_default_rings_fit_the_locked_memory() {
    fabric_up
    kernel_up 1
    ipoibd_up 2 --rx-buffers 128 --tx-buffers 300
    qp_matches 2 'sq [0-9]+/[0-9]+ rq [0-9]+/128'
    same "$(status 2 rx_buffers) $(status 2 tx_buffers) $(status 2 nice)" "128 300 -20"
    wait_reaches 1 10.0.0.2
    same "$(counter 2 rx_no_buffer) $(stat_of 2 "$RING_EMPTY")" "0 0"
    kill -STOP "${daemons[2]}"
    on 1 bash -c 'for _ in {1..200}; do echo x; done >/dev/udp/10.0.0.2/7002'
    kill -CONT "${daemons[2]}"
    (($(counter 2 rx_no_buffer) > 0))
    wait_for 30 stat_exceeds 2 "$RING_EMPTY" 0

    host_add 3
    on 3 prlimit --memlock=$((3 << 20)) setpriv --inh-caps=-all --bounding-set -ipc_lock \
        "$IPOIBD" run --socket "$(socket_of 3)" --device vib3 --address 10.0.0.3/24 &>"$(log_of 3)" &
    wait_reaches 1 10.0.0.3
    same "$(status 3 rx_buffers) $(status 3 tx_buffers)" "512 256"
}

test_the_largest_rings_are_fitted_to_each_adapter() {
    local row adapter workers sizes
    fabric_up
    kernel_up 1
    for row in 'mlx4 1 16351/16351' 'hfi1 4 16383/4095' 'mlx5 4 16384/4096'; do
        read -r adapter workers sizes <<<"$row"
        queues_as_on 2 "$adapter"
        ipoibd_up 2 --workers "$workers" --rx-buffers 16384 --tx-buffers 16384
        same "$(status 2 rx_buffers)/$(status 2 tx_buffers)" "$sizes"
        contains "$(status 2 warnings)" "adapter's queues"
        wait_reaches 1 10.0.0.2
        ipoibd_stop 2
    done
}

merged() { stat_of 2 '.interfaces[0].counters.rx_super_packets'; }

test_gro_off_ends_the_merging() {
    local before
    fabric_up
    kernel_up 1
    ipoibd_up 2
    on 2 ethtool -K ipoib0 gro off
    # The daemon has read the kernel's news by the time that it answers.
    before=$(merged)
    tcp_is_exact 1 2 10.0.0.2 2
    same "$(merged)" "$before"
    on 2 ethtool -K ipoib0 gro on
    tcp_is_exact 1 2 10.0.0.2 2
    (($(merged) > before))
}

test_four_workers_share_one_qp_through_its_faults() {
    # A reset then leaves the QP's completions in the CQ, among those of the guest.
    queues_as_on 2 hfi1
    fabric_up 0
    kernel_up 3
    subject_up --workers 4
    remember 3
    same "$(user_qp 2 | wc -l) $(status 2 tap_queues)" "1 4"
    tcp_is_exact 2 3 10.0.0.3
    tcp_is_exact 3 2 fd00::2
    qp_fatal 2
    wait_for 30 stat_exceeds 2 '.interfaces[0].counters.qp_repairs' 0
    recovered
    hca_unplug 2
    wait_for 30 carrier_is 2 0
    hca_plug 2
    recovered_with_any_qpn
}

test_the_benchmark_runs_between_two_hosts() {
    fabric_up
    ipoibd_up 1
    ipoibd_up 2
    on 1 "$CARGO_TARGET_DIR/debug/ipoibd-bench" pair --peer-shell 'ip netns exec host2' \
        --ipoibd 10.0.0.1,10.0.0.2,fd00::1,fd00::2 -t tcp-ipv6,multicast,rtt -r 1 -s 1 \
        --out "$SCRATCH" &>"$SCRATCH/bench.log"
    jq -e '[.series[] | select(.median > 0)] | length == 4' "$SCRATCH/pair.json" >/dev/null
}
