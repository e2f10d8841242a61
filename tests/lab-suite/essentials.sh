# shellcheck shell=bash disable=SC2119
# Neither a user's traffic nor a silent SA cuts the daemon on vib2 off from its peers.

set_up() {
    fabric_up
    kernel_up 1
    kernel_up 3
    ipoibd_up 2
}

solicited=0
a_new_solicitation_uses_the_reserve() {
    fails on 2 ping -c1 -W0.1 "fd00::1:$((++solicited))" &&
        report_has 2 stats '.interfaces[0].gauges.groups_sent_to > 4096'
}

test_arp_and_neighbour_discovery_outlast_4200_groups() {
    local address
    ip -n host2 route add 239.0.0.0/8 dev ipoib0
    # The kernel keeps a neighbour entry for each group, and by default 1024 entries in all.
    sysctl -qw net.ipv4.neigh.default.gc_thresh{2,3}=16384
    ip -n host2 link set ipoib0 txqueuelen 5000
    # The repeats keep the groups from going idle, however slow the guest is.
    ip netns exec host2 setpriv --reuid 65534 /usr/bin/python3 -S - <<END &
import socket, time
sender = socket.socket(type=socket.SOCK_DGRAM)
while True:
    again = time.monotonic() + 45
    for number in range(4200):
        sender.sendto(b"!", (f"239.1.{number >> 8}.{number & 255}", 9))
    time.sleep(max(0, again - time.monotonic()))
END
    wait_for 90 report_has 2 stats '.interfaces[0].gauges.groups_sent_to >= 4096'
    # The host's first groups go idle after a minute, and solicitations take their places
    # before they use the reserve.
    wait_for 60 a_new_solicitation_uses_the_reserve
    # These peers have not been asked for before.
    for address in 10.0.0.1 fd00::1 10.0.0.3 fd00::3; do wait_reaches 2 $address; done
    wait_for 60 a_new_solicitation_uses_the_reserve
}

test_a_second_qp_on_a_peers_port_while_the_sa_is_silent() {
    wait_reaches 2 10.0.0.3
    ipoibd_launch 0 --device vib3 --shared --address 10.0.0.13/24
    wait_up 0
    wait_for 30 report_has 2 neighbours 'any(.neighbours[].ips[]; . == "10.0.0.13")'
    drop_sa 2 tx all
    # The first QP's address handle is freed after two idle seconds, and each ping comes later.
    sleep 5
    contains "$(on 2 ping -c2 -i5 -W5 10.0.0.3)" ' 0% packet loss'
    wait_reaches 2 10.0.0.13
}
