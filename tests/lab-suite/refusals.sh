# shellcheck shell=bash disable=SC2119,SC2154
# Bad input: a start that cannot work, and packets that make no sense.

# refused REGEX COMMAND...: it exits by itself, says why, and leaves nothing behind.
refused() {
    local output status=0
    output=$(timeout 30 "${@:2}" 2>&1) || status=$?
    ((status == 1 || status == 2)) || fail "status $status from ${*:2}: $output"
    contains "${output//$'\n'/ }" "$1"
    [[ ! -e /sys/class/net/ipoib0 && ! -e $SCRATCH/open/refused.sock ]] || fail "${*:2} left something"
    same "$(user_qps 2)" ""
}

test_a_start_that_cannot_work() {
    install -d -m 777 "$SCRATCH/open"
    local run=("$IPOIBD" run --socket "$SCRATCH/open/refused.sock")
    refused 'mlx9_9.*vib0' "${run[@]}" --device mlx9_9
    run+=(--device vib2)
    refused 'no port 2' "${run[@]}" --port 2
    refused 'port' "${run[@]}" --port 0
    refused '0x8000' "${run[@]}" --pkey 0x8000
    refused '0x12345' "${run[@]}" --pkey 0x12345
    refused '10\.0\.0\.256' "${run[@]}" --address 10.0.0.256/24
    refused '/33' "${run[@]}" --address 10.0.0.2/33
    refused 'lo\b.*--name' "${run[@]}" --name lo

    local without=(setpriv --inh-caps=-all --bounding-set)
    refused CAP_NET_ADMIN "${without[@]}" -net_admin "${run[@]}"
    refused 'ulimit -l' prlimit --memlock=65536 "${without[@]}" -ipc_lock "${run[@]}"
    refused 'ulimit -l' prlimit --memlock=0 "${without[@]}" -ipc_lock "${run[@]}"

    chmod 000 /dev/infiniband/umad*
    refused 'umad[0-9].*denied' "${without[@]}" -dac_override "${run[@]}"
    rmmod ib_umad
    refused 'modprobe ib_umad' "${run[@]}"
    rm /dev/infiniband/uverbs*
    refused 'uverbs[0-9].*udev' "${run[@]}"
    # The emulated adapter needs the module, so it can only be hidden.
    mount -t tmpfs hidden /sys/class/infiniband_verbs
    refused 'modprobe ib_uverbs' "${run[@]}"
}

test_a_roce_port() {
    modprobe -a dummy rdma_rxe
    ip link add ethernet0 up type dummy
    rdma link add rxe0 type rxe netdev ethernet0
    refused 'RoCE.*InfiniBand' "$IPOIBD" run --socket "$SCRATCH/refused.sock" --device rxe0
    rdma link delete rxe0
    ip link delete ethernet0
}

drops() { ctl 2 stats --json | jq '[.interfaces[0].drops | del(.[keys[] | select(test("loop|own"))])[]] | add'; }
drops_reach() { (($(drops) >= $1)); }

# send_raw ETHERTYPE BYTES: from the kernel's ib0 to the broadcast group. Both are in hexadecimal.
send_raw() {
    # What follows the family in a sockaddr_ll: protocol, index, types, and a 20-byte address.
    local index address
    printf -v index '%02x000000' "$(on 1 cat /sys/class/net/ib0/ifindex)"
    address=$1${index}00000014$(on 1 cat /sys/class/net/ib0/broadcast)
    basenc --base16 -d <<<"${2^^}" | on 1 socat -u - "SOCKET-SENDTO:17:2:0:x${address//:/}"
}

test_a_second_daemon_and_malformed_packets() {
    fabric_up
    kernel_up 1
    ipoibd_up 2
    local output before
    # A second daemon is refused even in another namespace.
    output=$(timeout 30 "$IPOIBD" run --device vib2 --socket "$SCRATCH/second.sock" 2>&1) &&
        fail "a second daemon ran"
    contains "$output" 'already runs on vib2'
    [[ ! -e /sys/class/net/ipoib0 ]]

    before=$(drops)
    send_raw 0806 0020080014040001 # ARP without its addresses
    send_raw 0806 000108000604000102000000000a0a0000010000000000000a000002 # Ethernet's ARP
    send_raw 0800 4500 # IPv4, cut off
    send_raw 86dd 60000000 # IPv6, cut off
    send_raw 8035 00112233 # RARP, which the kernel sends and we do not carry
    wait_for 30 drops_reach $((before + 5))
    wait_reaches 1 10.0.0.2
}
