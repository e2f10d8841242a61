//! The kernel's counters of the interface show the daemon's losses, and nothing else.

use std::fs;
use std::net::UdpSocket;

use fabric_soft::Subnet;

use crate::hostile::{inject, stranger};
use crate::support::*;

/// Columns of `/proc/net/dev`, after the interface's name.
const RX_PACKETS: usize = 1;
const RX_DROPPED: usize = 3;
const TX_PACKETS: usize = 9;
const TX_DROPPED: usize = 11;

fn kernel_counts<const N: usize>(namespace: &Namespace, columns: [usize; N]) -> [u64; N] {
    let table = namespace.inside(|| fs::read_to_string("/proc/thread-self/net/dev")).unwrap();
    let row = table.lines().find_map(|row| row.trim().strip_prefix("ipoib0:")).unwrap();
    columns.map(|column| row.split_whitespace().nth(column).unwrap().parse().unwrap())
}

fn drops(namespace: &Namespace) -> [u64; 2] {
    kernel_counts(namespace, [RX_DROPPED, TX_DROPPED])
}

#[track_caller]
fn await_drops(namespace: &Namespace, rx_and_tx: [u64; 2]) {
    eventually(|| drops(namespace) == rx_and_tx);
    assert_eq!(drops(namespace), rx_and_tx);
}

/// A host without IPv6, which sends nothing of its own accord.
fn quiet_host(offload: bool) -> Host {
    let [host] = hosts_with(&Subnet::default(), |host| {
        host.sysctl("ipv6/conf/default/disable_ipv6", "1");
        host.settings().addresses.truncate(1);
        host.settings().offload = offload;
    });
    // Until the host's frames get through, a recent kernel counts them as dropped itself.
    wait_for("the host's answer", || host.count("announcements") > 0);
    host
}

/// Sends datagrams to a peer that nobody knows, in bursts that the TAP's queue holds.
fn lose_outgoing(host: &Host, sender: &Namespace, count: u64) {
    sender.ip("neighbour replace 10.77.9.9 lladdr b6:01:02:03:04:05 dev ipoib0");
    let socket = sender.inside(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    for _ in 0..count / 100 {
        let [read] = kernel_counts(sender, [TX_PACKETS]);
        (0..100).for_each(|_| _ = socket.send_to(b"lost", "10.77.9.9:9").unwrap());
        wait_for("the burst", || kernel_counts(sender, [TX_PACKETS])[0] >= read + 100);
    }
    let lost = || host.count("tx_backlog_full") + host.count("tx_unknown_peer");
    wait_for("the daemon's own count", || lost() == count);
}

fn lose_incoming(host: &Host, count: usize) {
    inject(host, vec![(stranger(0), vec![0x08, 0, 0, 0, 0x45]); count]);
}

#[test]
fn each_loss_is_counted_once_in_its_direction_and_is_no_packet() {
    for offload in [true, false] {
        let a = quiet_host(offload);
        let [received, sent] = kernel_counts(&a, [RX_PACKETS, TX_PACKETS]);
        let [_, early] = drops(&a);
        lose_incoming(&a, 1234);
        await_drops(&a, [1234, early]);
        lose_outgoing(&a, &a, 1500);
        await_drops(&a, [1234, early + 1500]);
        assert_eq!(a.count("tx_reflected"), 0);
        // The daemon also asks the host about its address, a few times.
        let [now_received, now_sent] = kernel_counts(&a, [RX_PACKETS, TX_PACKETS]);
        assert!(now_received - received < 20 && now_sent - sent < 1520);
    }
}

#[test]
fn what_is_left_out_on_purpose_is_no_drop() {
    let a = quiet_host(true);
    let [_, early] = drops(&a);
    a.ip("neighbour replace 10.77.9.9 lladdr 02:01:02:03:04:05 dev ipoib0");
    let socket = a.udp(a.ipv4);
    socket.set_broadcast(true).unwrap();
    for _ in 0..50 {
        socket.send_to(b"flooded", "10.77.9.9:9").unwrap();
        socket.send_to(b"looped back", "10.77.255.255:9").unwrap();
    }
    let filtered = || a.count("tx_not_for_fabric") == 50 && a.count("rx_own_multicast") >= 50;
    wait_for("the daemon's own counts", filtered);
    // Any earlier drop would be counted no later than this one.
    lose_incoming(&a, 1);
    await_drops(&a, [1, early]);
}

#[test]
fn in_a_container_every_loss_counts_as_received_and_no_other_link_is_touched() {
    let (a, container) = (quiet_host(true), Namespace::new());
    let index = a.index();
    container.sysctl("ipv6/conf/default/disable_ipv6", "1");
    a.ip(&format!("link set ipoib0 netns {}", container.path()));
    a.ip(&format!("link add ipoib0 index {index} up type bridge"));
    container.ip("link set ipoib0 up");
    container.ip("address add 10.77.0.21/16 dev ipoib0");
    wait_for("the move", || a.status().moved.is_some());
    wait_for("carrier", || container.link("ipoib0")["operstate"] != "DOWN");
    let [rx, tx] = drops(&container);
    lose_outgoing(&a, &container, 500);
    await_drops(&container, [rx + 500, tx]);
    await_drops(&a, [0, 0]);
}
