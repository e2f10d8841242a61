//! Many endpoints behind one interface.

use std::io::Write;
use std::net::IpAddr;

use fabric_soft::Subnet;
use ipoibd::report::NeighbourKind;

use crate::support::*;

/// A namespace whose `eth0` is a macvlan on the host's interface, with these addresses.
pub fn macvlan_guest(host: &Host, addresses: &[IpAddr]) -> Namespace {
    let guest = Namespace::new();
    host.ip(&format!("link add link ipoib0 name eth0 netns {} type macvlan", guest.path()));
    configure(&guest, "eth0", addresses);
    guest
}

fn configure(namespace: &Namespace, name: &str, addresses: &[IpAddr]) {
    let mut batch = tempfile::NamedTempFile::new().unwrap();
    writeln!(batch, "link set {name} up").unwrap();
    for address in addresses {
        let prefix = if address.is_ipv4() { "16" } else { "64 nodad" };
        writeln!(batch, "address add dev {name} {address}/{prefix}").unwrap();
    }
    namespace.ip(&format!("-batch {}", batch.path().display()));
}

/// Asks every address at once, and again those that have not answered.
#[track_caller]
fn await_answers(peer: &Host, guest: &Namespace, addresses: &[IpAddr]) {
    let asker = peer.udp(peer.ipv4);
    let mut silent: Vec<_> = addresses.iter().map(|&address| guest.udp(address)).collect();
    wait_for(&format!("answers from {} and the rest", addresses[0]), || {
        while let Ok((_, source)) = asker.recv_from(&mut [0]) {
            silent.retain(|socket| socket.local_addr().unwrap() != source);
        }
        for socket in &silent {
            match socket.recv_from(&mut [0]) {
                Ok((_, source)) => socket.send_to(b"!", source).ok(),
                Err(_) => asker.send_to(b"?", socket.local_addr().unwrap()).ok(),
            };
        }
        silent.is_empty()
    });
    // All namespaces share one neighbour table, which by default holds 1024 entries.
    peer.ip("neighbour flush dev ipoib0");
}

#[test]
fn a_thousand_guest_addresses_are_reachable_also_after_a_new_qp() {
    let [host, peer] = hosts(&Subnet::default());
    let guests = [1, 2, 3, 4, 5, 6, 7, 8, 9, 10].map(|guest| {
        let addresses: Vec<_> = (1..=100).map(|n| ip(&format!("10.77.{guest}.{n}"))).collect();
        (macvlan_guest(&host, &addresses), addresses)
    });
    guests.iter().for_each(|(guest, addresses)| await_answers(&peer, guest, addresses));
    let known = host.daemon().neighbours().unwrap().neighbours;
    for (guest, addresses) in &guests {
        let mac = guest.link("eth0")["address"].take();
        let own =
            known.iter().filter(|n| n.kind == NeighbourKind::Guest && mac == n.mac.to_string());
        let listed: Vec<_> = own.flat_map(|neighbour| &neighbour.ips).collect();
        assert!(addresses.iter().all(|address| listed.contains(&address)), "{listed:?}");
    }

    let (qpn, announced) = (host.status().qpn, host.count("announcements"));
    host.adapter.fail_cqs();
    wait_for("a new QP", || ![None, qpn].contains(&host.status().qpn));
    wait_for("the announcements", || host.count("announcements") >= announced + 1000);
    guests.iter().for_each(|(guest, addresses)| await_answers(&peer, guest, addresses));
    await_traffic(&peer, &host);
}

#[test]
fn a_returning_link_announces_only_the_guests_that_are_still_there() {
    let [host, heir, peer] = hosts(&Subnet::default());
    let (moved, stayed) = ([ip("10.77.1.1"), ip("fd77::1:1")], [ip("10.77.1.2"), ip("fd77::1:2")]);
    let (leaver, stayer) = (macvlan_guest(&host, &moved), macvlan_guest(&host, &stayed));
    let reach = |guest, [ipv4, ipv6]: [IpAddr; 2]| {
        await_reachable((&peer, peer.ipv4), (guest, ipv4));
        await_reachable((&peer, peer.ipv6), (guest, ipv6));
    };
    reach(&leaver, moved);
    reach(&stayer, stayed);
    let owners = |addresses: [IpAddr; 2]| {
        addresses.map(|ip| {
            let entry = peer.ip(&format!("neighbour show {ip}"));
            entry.split_whitespace().skip_while(|&word| word != "lladdr").nth(1).map(str::to_owned)
        })
    };

    host.adapter.unplug();
    host.await_down("gone");
    leaver.ip("link delete eth0");
    let newcomer = macvlan_guest(&heir, &moved);
    await_reachable((&newcomer, moved[0]), (&peer, peer.ipv4));
    await_reachable((&newcomer, moved[1]), (&peer, peer.ipv6));
    let (at_heir, at_old_qp) = (owners(moved), owners(stayed));

    host.adapter.plug();
    wait_for("the announcements", || owners(stayed).iter().zip(&at_old_qp).all(|(a, b)| a != b));
    assert_eq!(owners(moved), at_heir);
}

#[test]
fn a_guest_on_a_bridge_has_tcp_and_multicast_beside_the_host() {
    let ([host, peer], guest) = (hosts(&Subnet::default()), Namespace::new());
    let addresses = [ip("10.77.1.1"), ip("fd77::1:1")];
    host.ip("link add br0 type bridge");
    host.ip(&format!("link add veth0 master br0 up type veth peer eth0 netns {}", guest.path()));
    host.ip("link set ipoib0 master br0");
    host.ip("address flush dev ipoib0");
    configure(&host, "br0", &[host.ipv4, host.ipv6]);
    configure(&guest, "eth0", &addresses);

    await_traffic(&peer, &host);
    for (own, theirs) in addresses.into_iter().zip([peer.ipv4, peer.ipv6]) {
        await_reachable((&peer, theirs), (&guest, own));
        Connection::open(&peer, &guest, own).exchange(1 << 20);
    }
    let listener = Listener::bind(&guest, ip("239.1.1.1"));
    listener.socket.join_multicast_v4(&[239, 1, 1, 1].into(), &[10, 77, 1, 1].into()).unwrap();
    listener.await_from(&peer);
    drop(listener);
    wait_for("the leave", || host.membership(mgid(ip("239.1.1.1"))).is_empty());
}

#[test]
fn silent_guests_are_reachable_after_a_restart() {
    let [mut host, peer] = hosts_with(&Subnet::default(), |host| host.settings().persist = true);
    let addresses = [ip("10.77.1.1"), ip("fd77::1:1")];
    let guest = macvlan_guest(&host, &addresses);
    // The guest never shows its addresses unasked, and the peer never doubts what it has learnt.
    for family in ["ipv4", "ipv6"] {
        guest.sysctl(&format!("{family}/neigh/eth0/delay_first_probe_time"), "3600");
        peer.sysctl(&format!("{family}/neigh/ipoib0/delay_first_probe_time"), "3600");
    }
    let reach = || {
        await_reachable((&peer, peer.ipv4), (&guest, addresses[0]));
        await_reachable((&peer, peer.ipv6), (&guest, addresses[1]));
    };
    reach();
    host.stop();
    host.start();
    reach();
}

#[test]
fn a_guest_is_a_gateway_for_a_peer_and_a_neighbour_of_its_host() {
    let [host, peer] = hosts(&Subnet::default());
    let (own, routed) = ([ip("10.77.1.1"), ip("fd77::1:1")], [ip("10.9.0.1"), ip("fd09::1")]);
    let guest = macvlan_guest(&host, &own);
    configure(&guest, "lo", &routed);
    let (on_peer, on_host) = ([peer.ipv4, peer.ipv6], [host.ipv4, host.ipv6]);
    for family in 0..2 {
        peer.ip(&format!("route add {} via {}", routed[family], own[family]));
        await_reachable((&peer, on_peer[family]), (&guest, routed[family]));
        Connection::open(&peer, &guest, routed[family]).exchange(1 << 20);
        await_reachable((&host, on_host[family]), (&guest, own[family]));
        Connection::open(&guest, &host, on_host[family]).exchange(1 << 20);
    }
    let rows = |node: &Host| node.daemon().neighbours().unwrap().neighbours.into_iter();
    let [here, there] =
        [&host, &peer].map(|node| rows(node).find(|row| row.ips.contains(&own[0])).unwrap().qpn);
    assert!(here == there && ![None, host.status().qpn].contains(&here), "{here:?} {there:?}");
}
