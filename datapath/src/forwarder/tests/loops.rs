//! A bridge may join two interfaces, and must not set their daemons off against each other.

use std::net::IpAddr;

use translate::ethernet;
use wire::Mac;

use super::rig::*;
use crate::clock::at;
use crate::{Host, LinkConfig};

/// The interface of another port, with no address.
fn on_port(port: u64) -> Rig {
    let mut rig = Rig::new();
    rig.set_host(Host { is_bridged: true, ..Host::default() });
    rig.forwarder.start_link(at(rig.time), LinkConfig { address: address(port, 0x48), ..link() });
    rig.advance(60_000);
    rig.to_host.clear();
    rig
}

/// Floods what `from` has written to its TAP into that of `to`. Returns how many frames that was.
fn flood(from: &mut Rig, to: &mut Rig) -> usize {
    let frames = std::mem::take(&mut from.to_host);
    for (header, packet) in &frames {
        to.host_sends([header.source, header.destination], header.ether_type, packet);
    }
    frames.len()
}

#[test]
fn two_daemons_do_not_ask_each_other_without_end() {
    let ipv6: IpAddr = "fd00::7".parse().unwrap();
    for (ip, knows_peers) in [(ipv6, false), (GUEST_IP.into(), false), (GUEST_IP.into(), true)] {
        let (mut one, mut other) = (on_port(5), on_port(6));
        if knows_peers {
            one.learn_peer(PEER, PEER_IP);
            other.learn_peer(address(3, 0x48), [10, 0, 0, 3]);
        }
        one.restore_guests(vec![(ip, GUEST_MAC)]);
        for _ in 0..100 {
            one.advance(100);
            other.advance(100);
            let is_quiet = |_| flood(&mut one, &mut other) + flood(&mut other, &mut one) == 0;
            assert!((0..10).any(is_quiet), "{ip}");
        }
    }
}

#[test]
fn what_we_have_sent_is_not_taken_back_from_another_port_of_the_partition() {
    let (mut rig, mut other) = (Rig::new(), on_port(5));
    let guest = rig.add_guest(GUEST_MAC, GUEST_IP);
    for (sender, ip) in [(OWN, HOST_IP), (guest, GUEST_IP)] {
        let request = arp_request(sender, ip, PEER_IP);
        other.to_host = Vec::from_iter(other.peer_sends(OWN, true, ethernet::ARP, &request));
        assert_eq!(other.to_host[0].0.destination, Mac::BROADCAST);
        flood(&mut other, &mut rig);
    }
    assert_eq!((rig.count("tx_reflected"), rig.to_fabric.len(), rig.guest_qps.len()), (2, 0, 1));
}
