# shellcheck shell=bash disable=SC2119
# Translation changes only what it must, and the daemon speaks only for what the host answers for.
# The daemon is on vib2, and the kernel's ib0 on vib1 and vib3.

# shellcheck source=tests/lab-suite/tools.bash
source "${BASH_SOURCE[0]%/*}/tools.bash"

set_up() {
    fabric_up
    kernel_up 1
    ipoibd_up 2
}

# start_dnsmasq I NAME OPTION...: returns once it listens.
start_dnsmasq() {
    on "$1" dnsmasq -C /dev/null -p0 -u root --no-ping --pid-file= \
        --log-facility="$SCRATCH/$2.log" --dhcp-leasefile="$SCRATCH/$2.leases" "${@:3}"
}

link_address_of() { ip -n host1 neigh show "$1" | cut -d' ' -f5; }
counter_is() { report_has 2 stats ".interfaces[0].counters.$1"; }

test_arping_and_a_reservation_by_guid() {
    wait_reaches 1 10.0.0.2
    on 1 arping -c3 -w 30 -I ib0 10.0.0.2 >"$SCRATCH/arping.log"
    # The reply finds its way to a program that asks with another interface's address.
    ip -n host2 address add 10.0.0.77/32 dev lo
    on 2 arping -c1 -w 30 -I ipoib0 -s 10.0.0.77 10.0.0.1 >>"$SCRATCH/arping.log"

    ipoib_up 3
    start_dnsmasq 2 server -i ipoib0 --dhcp-range=10.0.0.200,10.0.0.249 \
        --dhcp-host=20-00:14:05:a1:b2:c3:00:31,10.0.0.42
    same "$(on 3 /usr/bin/python3 -S "${BASH_SOURCE[0]%/*}/rfc4390_client.py" '' 10.0.0.2 001405a1b2c30031)" \
        "$(printf '%s 10.0.0.42 32 8 True\n' offer ack ack)"
}

test_a_renewal_that_the_host_only_routes_keeps_its_lease() {
    modprobe veth
    host_add 21
    ip -n host2 link add lan up type veth peer eth0 netns host21
    ip -n host2 address add 192.168.1.1/24 dev lan
    ip -n host21 link set eth0 up
    on 2 sysctl -qw net.ipv4.ip_forward=1
    ip -n host1 route add 192.168.1.0/24 via 10.0.0.2
    start_dnsmasq 1 server -i ib0 --dhcp-range=192.168.1.100,192.168.1.199,255.255.255.0 --dhcp-authoritative
    start_dnsmasq 2 relay --dhcp-relay=192.168.1.1,10.0.0.1
    cat >"$SCRATCH/hook" <<END
#!/bin/sh
[ "\$1" != bound ] || { ip address add "\$ip/24" dev eth0; ip route add default via 192.168.1.1; }
echo "\$1" >>$SCRATCH/events.log
END
    chmod +x "$SCRATCH/hook"
    # Without an identifier, the server knows the client by its hardware address alone.
    ip netns exec host21 busybox udhcpc -f -C -t 30 -T 1 -i eth0 -s "$SCRATCH/hook" &>"$SCRATCH/udhcpc.log" &
    local client=$!
    wait_event events '^bound$'
    kill -USR1 $client
    wait_event events '^(renew|nak)$'
    same "$(<"$SCRATCH/events.log")" $'deconfig\nbound\nrenew'
    fails grep NAK "$SCRATCH/server.log"
}

test_hidden_addresses_stay_unspoken_and_a_stolen_one_is_reported() {
    local address balancer announced
    ipoib_up 3 10.0.0.50/24 10.0.0.51/24 fd00::50/64
    for address in 10.0.0.50 10.0.0.51 fd00::50; do wait_reaches 1 $address; done
    balancer=$(link_address_of 10.0.0.50)
    modprobe nf_tables
    on 2 nft -f - <<END
table arp hide { chain input { type filter hook input priority 0; arp daddr ip 10.0.0.50 drop; }; }
table ip6 hide { chain input { type filter hook input priority 0; icmpv6 type 135 @th,64,128 0xfd000000000000000000000000000050 drop; }; }
END
    announced=$(ctl 2 stats --json | jq '.interfaces[0].counters.announcements')
    # 10.0.0.51 is not hidden, so it shows when the others would have been announced.
    ip -n host2 -batch - <<END
address add 10.0.0.50/32 dev ipoib0
address add fd00::50/128 dev ipoib0 nodad
address add 10.0.0.51/32 dev ipoib0
END
    wait_for 30 counter_is "announcements >= $announced + 3"
    [[ $(link_address_of 10.0.0.51) != "$balancer" ]]
    same "$(link_address_of 10.0.0.50) $(link_address_of fd00::50)" "$balancer $balancer"

    # The balancer's claim to the hidden address is no conflict, and its claim to the other is.
    on 3 arping -q -U -c1 -I ib0 10.0.0.50
    on 3 arping -q -U -c1 -I ib0 10.0.0.51
    wait_for 30 counter_is 'address_conflicts > 0'
    wait_event ipoibd2 '10\.0\.0\.51.*001405a1b2c30031'
    fails grep -F 10.0.0.50 "$(log_of 2)"
}
