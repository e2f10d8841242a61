# shellcheck shell=bash disable=SC2119
# `capture`, `neighbours` and the metrics tell what the kernel peer and the adapter know to be true.

# shellcheck source=tests/lab-suite/tools.bash
source "${BASH_SOURCE[0]%/*}/tools.bash"

PEER_GID=fe80::14:5a1:b2c3:11
OUR_GID=fe80::14:5a1:b2c3:21

set_up() {
    fabric_up
    kernel_up 1
}

# start_capture [OPTION...]: in the background, as $capture.
start_capture() {
    "$IPOIBD" capture --socket "$(socket_of 2)" "$@" 2>"$SCRATCH/capture.log" &
    capture=$!
    wait_event capture capturing
}

stop_capture() { kill "$capture" && wait "$capture"; }

peer_qpn() {
    local address
    address=$(on 1 cat /sys/class/net/ib0/address)
    address=${address//:/}
    echo "0x${address:2:6}"
}

test_capture_and_neighbours() {
    local capture packets mac
    ipoibd_up 2
    same "$(on 2 ss -Hltn)" ""
    ip -n host2 link set ipoib0 down
    wait_for 30 sa_lacks 2 "$BROADCAST"
    start_capture -w - >"$SCRATCH/ipoib.pcapng"
    ip -n host2 link set ipoib0 up
    wait_reaches 2 10.0.0.1
    wait_reaches 2 fd00::1
    stop_capture
    wait_event capture ' 0 missed'

    packets=$(tshark -n -r "$SCRATCH/ipoib.pcapng" -T fields -E separator=/s -e _ws.col.Protocol \
        -e _ws.col.Info -e ipoib.grh.sgid -e ipoib.dgid -e arp.src.hw -e infiniband.mcmemberrecord.mgid \
        -e infiniband.pathrecord.dgid -e infiniband.pathrecord.dlid -e _ws.malformed 2>"$SCRATCH/tshark.log")
    fails grep -i malformed <<<"$packets"
    contains "$packets" "SubnAdmSet\(MCMemberRecord\).* $BROADCAST "
    contains "$packets" "SubnAdmGetResp\(MCMemberRecord\).* $BROADCAST "
    contains "$packets" "SubnAdmGetResp\(PathRecord\).* $PEER_GID $(printf 0x%04x "$(port_lid 1)")"
    contains "$packets" "^ARP Who has 10.0.0.1.* $BROADCAST [0-9a-f]{8}fe80000000000000001405a1b2c30021 "
    contains "$packets" "^ICMP Echo \(ping\) request.* $PEER_GID "
    contains "$packets" "^ICMP Echo \(ping\) reply.* $OUR_GID "
    contains "$packets" "^ICMPv6 Neighbor Advertisement fd00::1 "

    read -r _ _ mac _ <<<"$(ip -n host2 neighbour show 10.0.0.1 dev ipoib0)"
    contains "$(ctl 2 neighbours)" \
        "^ipoib0 +10.0.0.1,.*fd00::1.* $mac +$(peer_qpn) +$PEER_GID +$(port_lid 1) +peer +reachable"

    # More datagrams than the capture's queue and socket hold pass a reader that has stopped.
    start_capture -w "$SCRATCH/slow.pcapng"
    kill -STOP "$capture"
    tcp_is_exact 1 2 10.0.0.2 12
    kill -CONT "$capture"
    stop_capture
    wait_event capture '[1-9][0-9]* packets captured, [1-9][0-9]* missed'
}

# kernel_drops: the interface's received and sent drops, as /proc/net/dev has them.
kernel_drops() { on 2 cat /proc/net/dev | awk '$1 == "ipoib0:" { print $5, $13 }'; }
kernel_drops_are() { [[ $(kernel_drops) == "$1" ]]; }

test_the_kernels_counters_show_each_loss() {
    local offload early log tcpdump
    # Neither host then sends to a group that does not exist, which ib0 too counts as a drop.
    host_add 2
    on 2 sysctl -qw net.ipv6.conf.default.disable_ipv6=1
    on 1 sysctl -qw net.ipv6.conf.ib0.disable_ipv6=1
    for offload in on off; do
        ipoibd_start 2 --address 10.0.0.2/24 --offload $offload
        wait_up 2
        wait_reaches 1 10.0.0.2
        # A recent kernel counts what the host sent before there was carrier.
        read -r _ early <<<"$(kernel_drops)"
        on 2 ping -q -b -c 5 -i 0.01 -W 0.1 10.0.0.255 &>/dev/null || true
        report_has 2 stats '.interfaces[0].drops.rx_own_multicast >= 5'
        same "$(kernel_drops)" "0 $early"

        log=$(dmesg)
        # The daemon has its own reasons for ARP, IGMP and MLD.
        ip netns exec host2 tcpdump -Z root -lni ipoib0 'not (arp or igmp or ip6 or ether proto 0x88cc)' \
            >"$SCRATCH/seen" 2>"$SCRATCH/tcpdump-$offload.log" &
        tcpdump=$!
        wait_event tcpdump-$offload listening
        on 2 /usr/bin/python3 tests/lab-suite/frames.py lldp ipoib0 500
        wait_for 60 kernel_drops_are "0 $((early + 500))"
        # These are cut off inside their IPv4 header.
        on 1 /usr/bin/python3 tests/lab-suite/frames.py cut-off ib0 300
        wait_for 60 kernel_drops_are "300 $((early + 500))"
        kill $tcpdump
        wait $tcpdump
        same "$(<"$SCRATCH/seen")" ""
        report_has 2 stats '.interfaces[0].drops | .tx_unsupported == 500 and .rx_malformed == 300 and .tx_reflected == 0'
        same "$(dmesg | grep -v promiscuous)" "$(grep -v promiscuous <<<"$log")"
        ipoibd_stop 2
    done
}

scrape() { on 2 curl -fsS --noproxy '*' -o "$SCRATCH/metrics" http://127.0.0.1:9750/metrics; }

# metric NAME [PART_OF_ITS_LABELS]: from the last scrape.
metric() {
    awk -v name="ipoibd_$1{" -v label="${2:-=}" \
        'index($0, name) == 1 && index($0, label) { print $NF }' "$SCRATCH/metrics"
}

at_least() { [[ $(metric "${@:2}") -ge $1 ]] || fail "${*:2} is \"$(metric "${@:2}")\", below $1"; }
up_is() { scrape && [[ $(metric interface_up) == "$1" ]]; }

test_metrics() {
    ipoibd_up 2 --metrics 127.0.0.1:9750
    wait_reaches 1 10.0.0.2
    on 1 ping -q -c 50 -i 0.01 -w 60 -s 1000 10.0.0.2 >/dev/null
    up_is 1
    same "$(metric interface_mtu_bytes)" 2044
    same "$(metric interface_info "device=\"vib2\",port=\"1\",guid=\"$(port_guid 2)\",pkey=\"0xffff\"")" 1
    for direction in rx tx; do
        at_least 50 ${direction}_packets_total
        at_least 50000 ${direction}_bytes_total
    done
    at_least 1 drops_total rx_own_multicast
    at_least 2 joins_total joined
    at_least 1 paths_total found
    at_least 3 sa_latency_seconds_count
    same "$(metric sm_reachable) $(metric port_lid)" "1 $(port_lid 2)"
    at_least 2 port_groups
    at_least 1000000000 port_rate_bytes_per_second
    same "$(metric port_events_total port_error) $(metric joins_total lost)" "0 0"
    contains "$(<"$SCRATCH/metrics")" "^process_start_time_seconds ${EPOCHSECONDS:0:5}"
    promtool check metrics <"$SCRATCH/metrics"
    promtool test rules packaging/monitoring/tests/alerts.yml
    /usr/bin/python3 tests/lab-suite/check_queries.py "$SCRATCH/metrics" packaging/monitoring

    cable_pull 2
    wait_for 30 up_is 0
    same "$(metric port_events_total port_error)" 1
    at_least 1 joins_total lost
    cable_plug 2
    wait_for 60 up_is 1
}
