# shellcheck shell=bash disable=SC2119
# DHCP by RFC 4390, between programs that know only Ethernet and peers that know only IPoIB.

# shellcheck source=tests/lab-suite/tools.bash
source "${BASH_SOURCE[0]%/*}/tools.bash"

SERVER=10.0.0.254
DEFAULT_ID=ff:00:00:00:00:00:02:00:00:02:c9:00

set_up() { fabric_up; }

guid_bytes() { echo "00:14:05:a1:b2:c3:00:${1}1"; }

# serve I [DNSMASQ_OPTION...]: returns once it listens. Only reservations are below 10.0.0.200.
serve() {
    on "$1" dnsmasq -C /dev/null -p0 -i "$(interface_of "$1")" -u root --no-ping --pid-file= \
        --log-facility="$SCRATCH/dnsmasq.log" --dhcp-leasefile="$SCRATCH/leases" \
        --dhcp-range=10.0.0.200,10.0.0.249 "${@:2}"
}

# leases_are "ADDRESS CLIENT_ID"...
leases_are() { [[ $(cut -d' ' -f3,5 "$SCRATCH/leases" | sort) == "$(printf '%s\n' "$@")" ]]; }

# client_host I [OPTION...]: a daemon, and a hook for any of the clients, which reports to eventsI.log.
client_host() {
    ipoibd_start "$@"
    cat >"$SCRATCH/hook$1" <<END
#!/bin/sh
event=\${reason:-\$1} address=\${new_ip_address:-\$ip}
case \$event in BOUND | bound) ip address replace "\$address/24" dev ipoib0 ;; esac
echo "\$event \$address" >>$SCRATCH/events$1.log
END
    chmod +x "$SCRATCH/hook$1"
    wait_up "$1"
}

# lease_once I [UDHCPC_OPTION...]
lease_once() {
    on "$1" busybox udhcpc -f -q -n -t 30 -T 2 -i ipoib0 -s "$SCRATCH/hook$1" "${@:2}" \
        &>>"$SCRATCH/udhcpc$1.log"
}

# The clients run together, so that each also hears the others' replies. They have Debian's settings.
test_three_clients_get_renew_and_release() {
    local i udhcpc reservations=() leases=()
    local dhclient=(dhclient -cf "$TOOLS/etc/dhcp/dhclient.conf" -sf "$SCRATCH/hook1"
        -lf "$SCRATCH/dhclient.leases" -pf "$SCRATCH/dhclient.pid")
    local dhcpcd=(dhcpcd -4 -f "$TOOLS/etc/dhcpcd.conf" -c "$SCRATCH/hook2")
    ipoib_up 0 $SERVER/24
    ip netns exec host0 tcpdump -Z root --immediate-mode -lntv -i ib0 udp dst port 67 >"$SCRATCH/requests" \
        2>"$SCRATCH/tcpdump.log" &
    for i in 1 2 3; do
        client_host $i
        reservations+=("--dhcp-host=id:$DEFAULT_ID:$(guid_bytes $i),10.0.0.$i")
        leases+=("10.0.0.$i $DEFAULT_ID:$(guid_bytes $i)")
    done
    serve 0 "${reservations[@]}" --dhcp-option=option:T1,8
    wait_event tcpdump 'listening on'

    on 1 "${dhclient[@]}" -d ipoib0 &>"$SCRATCH/dhclient.log" &
    on 2 "${dhcpcd[@]}" -B ipoib0 &>"$SCRATCH/dhcpcd.log" &
    ip netns exec host3 busybox udhcpc -f -i ipoib0 -s "$SCRATCH/hook3" &>"$SCRATCH/udhcpc.log" &
    udhcpc=$!
    for i in 1 2 3; do
        wait_for 90 grep -qis "^bound 10.0.0.$i$" "$SCRATCH/events$i.log"
        wait_reaches 0 10.0.0.$i
    done
    wait_for 30 leases_are "${leases[@]}"

    kill -USR1 $udhcpc
    for i in 1 2 3; do wait_for 60 grep -qi "^renew 10.0.0.$i$" "$SCRATCH/events$i.log"; done

    kill -USR2 $udhcpc
    on 1 "${dhclient[@]}" -r ipoib0 &>>"$SCRATCH/dhclient.log"
    on 2 "${dhcpcd[@]}" -k ipoib0 &>>"$SCRATCH/dhcpcd.log"
    for i in 1 2 3; do wait_event dnsmasq "DHCPRELEASE\(ib0\) 10.0.0.$i "; done
    wait_for 30 leases_are

    # On the fabric a request has no hardware address, and has the broadcast flag only before a lease.
    local forms='s/^ *([0-9.]+)\.68 > ([0-9.]+)\.67: .*(htype [0-9]+, hlen [0-9]+).*(Flags \[.*\]).*/\1 \2 \3 \4/p'
    # udhcpc renews from a short-lived socket that can swallow a quick answer, and then broadcasts.
    local rebinding='10.0.0.3 255.255.255.255 htype 32, hlen 0 Flags [none]'
    same "$(sed -En "$forms" "$SCRATCH/requests" | sort -u | grep -Fxv "$rebinding")" \
        "0.0.0.0 255.255.255.255 htype 32, hlen 0 Flags [Broadcast]
$(printf "10.0.0.%d $SERVER htype 32, hlen 0 Flags [none]\n" 1 2 3)"
    same "$(grep 'BOOTP/DHCP' "$SCRATCH/requests" | grep -v 'htype 32, hlen 0')" ""
}

test_client_identifiers() {
    local ids=("20:$(guid_bytes 1)" 00:72:61:63:6b:37 ff:00:00:00:07:00:03:00:01:02:03:04:05:06:07)
    ipoib_up 0 $SERVER/24
    serve 0 "--dhcp-host=id:${ids[0]},10.0.0.1" "--dhcp-host=id:${ids[1]},10.0.0.2" \
        "--dhcp-host=id:${ids[2]},10.0.0.3"
    client_host 1 --dhcp-client-id guid
    client_host 2 --dhcp-client-id "${ids[1]}"
    client_host 3 --dhcp-client-id client
    lease_once 1
    lease_once 2
    lease_once 3 -x "0x3d:${ids[2]//:/}"
    wait_for 30 leases_are "10.0.0.1 ${ids[0]}" "10.0.0.2 ${ids[1]}" "10.0.0.3 ${ids[2]}"
}

# rfc4390_client I CLIENT_ID: on ib0, where none of Debian's clients runs. It gets and renews a
# lease, and prints each reply's type, address, htype, hlen and whether chaddr is set.
rfc4390_client() {
    on "$1" /usr/bin/python3 -S "${BASH_SOURCE[0]%/*}/rfc4390_client.py" "${2//:/}" $SERVER
}

has_leases() { [[ $(grep -c '' "$SCRATCH/leases") == "$1" ]]; }

test_server_on_our_interface() {
    local kernel_id daemon_id
    kernel_id=ff:00:00:00:01:00:03:00:20:$(guid_bytes 1)
    daemon_id=$DEFAULT_ID:$(guid_bytes 3)
    ipoibd_start 2 --address $SERVER/24
    ipoib_up 1
    client_host 3
    wait_up 2
    serve 2 "--dhcp-host=id:$kernel_id,10.0.0.1" "--dhcp-host=id:$daemon_id,10.0.0.3"
    same "$(rfc4390_client 1 "$kernel_id")" "$(printf '%s 10.0.0.1 32 0 False\n' offer ack ack)"
    lease_once 3
    wait_for 30 leases_are "10.0.0.1 $kernel_id" "10.0.0.3 $daemon_id"
    wait_reaches 3 10.0.0.1
    wait_reaches 2 10.0.0.3

    # Beside a live ib0, the GUID's reservation is left to the kernel.
    ipoib_up 3
    wait_for 30 status_is 3 shared true
    lease_once 3
    wait_event events3 '^bound 10.0.0.2[0-4][0-9]$'
    wait_for 30 has_leases 3
}
