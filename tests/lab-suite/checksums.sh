# shellcheck shell=bash disable=SC2119,SC2154
# Adapters with checksum offload, honest or not. The peer's kernel checks every sum in software.

PROBES=8

datagrams() { on "$1" /usr/bin/python3 "${BASH_SOURCE[0]%/*}/datagrams.py" "${@:2}"; }
udp_is_bound() { [[ $(on "$1" ss -Hlun 'sport = 7003') ]]; }
offloaded() { status 2 'checksum_offload | join(" ")'; }
checksum_errors() { on "$1" nstat -asz '*InCsumErrors' | awk '{ sum += $2 } END { print sum }'; }

# pair_up MODEL
pair_up() {
    checksums_as_on 2 "$1"
    fabric_up
    kernel_up 1
    datagrams 1 echo &
    ipoibd_up 2
    wait_for 30 udp_is_bound 1
}

# filled_by COMMAND...: prints how many datagrams the adapter has summed meanwhile.
filled_by() {
    local before
    before=$(counter 2 tx_csum_filled)
    "$@" >&2 || return
    echo $(($(counter 2 tx_csum_filled) - before))
}

# echoes_with FILLED ADDRESS HOW SIZE
echoes_with() { same "$(filled_by datagrams 2 ask "${@:2}")" "$1"; }

tcp_is_exact_every_way() {
    tcp_is_exact 2 1 10.0.0.1 1
    tcp_is_exact 2 1 fd00::1 1
    tcp_is_exact 1 2 10.0.0.2 1
    tcp_is_exact 1 2 fd00::2 1
    same "$(checksum_errors 1) $(checksum_errors 2)" "0 0"
}

# The daemon is stopped meanwhile, so that it finds the datagrams in one batch and may merge them.
a_corrupt_datagram_is_dropped() {
    local listener
    datagrams 2 list 8 >"$SCRATCH/numbers" &
    listener=$!
    wait_for 30 udp_is_bound 2
    wait_reaches 1 10.0.0.2
    kill -STOP "${daemons[2]}"
    datagrams 1 spoil 10.0.0.1 10.0.0.2
    kill -CONT "${daemons[2]}"
    wait $listener
    same "$(<"$SCRATCH/numbers"), $(checksum_errors 2)" "0 1 2 3 5 6 7 8, 1"
}

test_an_honest_adapter_is_given_plain_tcp_and_udp() {
    pair_up mlx4
    same "$(offloaded)" "tcp4 udp4 tcp6 udp6"
    contains "$(ctl 2 status)" 'adapter fills in the checksums of tcp4, udp4, tcp6, udp6'
    same "$(counter 2 tx_csum_filled) $(user_qps 2 | grep -c ^qp)" "$PROBES 1"
    report_has 2 stats ".interfaces[0].counters.rx_bytes < $PROBES * 300"

    # The first datagram also has to wait for its path.
    echoes_with 1 10.0.0.1 plain 1001
    echoes_with 1 fd00::1 plain 1001
    echoes_with 5 10.0.0.1 segments 1001
    echoes_with 5 fd00::1 segments 1001
    echoes_with 0 10.0.0.1 plain 20
    echoes_with 0 10.0.0.1 plain 5000
    echoes_with 0 10.0.0.1 unsummed 1001
    echoes_with 0 10.0.0.1 options 1001
    echoes_with 0 fd00::1 options 1001
    (($(filled_by tcp_is_exact_every_way) > 1000))
    (($(counter 2 rx_csum_ok) > 500))
    a_corrupt_datagram_is_dropped
    same "$(counter 2 tx_csum_ignored)" 0
}

test_inner_packets_and_captures_are_summed_in_software() {
    local i capture
    pair_up mlx4
    for i in 1 2; do
        ip -n "host$i" -batch - <<END
link add tunnel type vxlan id 1 remote 10.0.0.$((3 - i)) dstport 4789 udpcsum
address add 10.1.0.$i/24 dev tunnel
link set tunnel up
END
    done
    echoes_with 0 10.1.0.1 plain 1001
    # Where the kernel cuts a super-packet, it finishes the inner sums and leaves the outer ones.
    tcp_is_exact 2 1 10.1.0.1 1
    same "$(checksum_errors 1)" 0

    "$IPOIBD" capture --socket "$(socket_of 2)" -w "$SCRATCH/seen.pcap" 2>"$SCRATCH/capture.log" &
    capture=$!
    wait_event capture capturing
    echoes_with 0 10.0.0.1 plain 1001
    echoes_with 0 10.0.0.1 segments 1001
    kill $capture
}

test_an_adapter_that_ignores_the_request_is_not_asked_again() {
    pair_up mlx5
    same "$(offloaded)" ""
    datagrams 2 ask 10.0.0.1 plain 1001
    tcp_is_exact_every_way
    a_corrupt_datagram_is_dropped
    same "$(counter 2 tx_csum_ignored) $(counter 2 tx_csum_filled) $(counter 2 rx_csum_ok)" "$PROBES 0 0"
    fails grep -i checksum "$(log_of 2)"
}

test_each_ip_version_and_each_new_adapter_is_proven_by_itself() {
    pair_up ipv4
    same "$(offloaded)" "tcp4 udp4"
    echoes_with 1 10.0.0.1 plain 1001
    echoes_with 0 fd00::1 plain 1001
    same "$(counter 2 tx_csum_ignored)" $((PROBES / 2))

    local qpn
    qpn=$(status 2 qpn)
    checksums_as_on 2 mlx5
    wait_for 60 report_has 2 status ".interfaces[0] | .state == \"up\" and .qpn != $qpn"
    same "$(offloaded)" ""
    wait_reaches 2 10.0.0.1
    echoes_with 0 10.0.0.1 plain 1001
}

test_without_a_proof_software_goes_on() {
    checksums_as_on 2 mlx4
    sm_partitions <<END
Default=0x7fff,ipoib:ALL=full;
Limited=0x0001,ipoib:ALL=limited;
END
    fabric_up
    kernel_up 1
    ipoibd_up 2 --pkey 0x8001
    same "$(offloaded)" ""
    ipoibd_stop 2
    ipoibd_up 2 --offload off
    same "$(offloaded)" ""
    ipoibd_stop 2
    same "$(counter 2 tx_csum_filled)" 0

    drop_data 2 rx all
    ipoibd_up 2
    drop_data 2 rx 0
    same "$(offloaded), $(counter 2 tx_csum_filled)" ", $PROBES"
    same "$(filled_by tcp_is_exact 2 1 10.0.0.1 1)" 0
}

test_the_kernels_ipoib_uses_either_adapter() {
    checksums_as_on 1 mlx5
    checksums_as_on 2 mlx4
    fabric_up
    kernel_up 1
    kernel_up 2
    ipoibd_up 3
    tcp_is_exact 1 3 10.0.0.3 1
    tcp_is_exact 2 3 10.0.0.3 1
    tcp_is_exact 3 1 10.0.0.1 1
    same "$(checksum_errors 3)" 0
    (($(counter 1 tx_csum_filled) > 500 && $(counter 2 tx_csum_filled) > 500))
    (($(counter 1 rx_csum_ok) > 500))
}
