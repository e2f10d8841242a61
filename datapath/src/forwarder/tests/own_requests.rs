//! No request of the daemon's can be taken for a conflicting probe, and its requests find the
//! addresses that the host answers for.

use std::net::{IpAddr, Ipv4Addr};

use translate::arp::Arp;
use translate::ethernet;
use wire::Mac;

use super::rig::*;
use crate::clock::at;
use crate::{Host, LocalAddresses};

const ALIAS: [u8; 4] = [10, 0, 0, 99];

fn take_requests(rig: &mut Rig) -> Vec<(Mac, Ipv4Addr)> {
    let questions = rig.to_host.drain(..).filter_map(|(_, packet)| Arp::<Mac>::parse(&packet).ok());
    questions.map(|arp| (arp.sender, arp.sender_ip)).collect()
}

fn ask_guest_for(rig: &mut Rig, ip: [u8; 4]) {
    rig.restore_guests(vec![(ip.into(), GUEST_MAC)]);
    rig.advance(0);
}

#[test]
fn the_host_is_probed_with_its_own_mac() {
    let mut rig = Rig::new();
    rig.set_addresses(&[HOST_IP.into(), ALIAS.into()]);
    rig.advance(0);
    assert_eq!(take_requests(&mut rig), [(HOST_MAC, Ipv4Addr::UNSPECIFIED)]);
}

#[test]
fn an_ipvlan_of_the_hosts_is_not_asked_to_answer_its_own_mac() {
    let mut rig = Rig::new();
    let (peer, addresses) = (rig.learn_peer(PEER, PEER_IP), vec![HOST_IP.into(), ALIAS.into()]);
    rig.set_host(Host { addresses, ipvlan_addresses: [ALIAS.into()].into(), ..Host::default() });
    rig.advance(0);
    assert_eq!(take_requests(&mut rig), [(peer, PEER_IP.into())]);
    assert_eq!(rig.forwarder.local_addresses().peers, [(PEER_IP.into(), peer)]);
}

#[test]
fn anyone_else_is_asked_in_a_peers_name_and_that_peer_gets_only_answers_to_its_own_questions() {
    let mut rig = Rig::new();
    ask_guest_for(&mut rig, ALIAS);
    assert_eq!(take_requests(&mut rig)[0].1, Ipv4Addr::new(192, 0, 0, 8));
    let peer = rig.learn_peer(PEER, PEER_IP);
    rig.answering.push((GUEST_IP.into(), GUEST_MAC));
    ask_guest_for(&mut rig, GUEST_IP);
    assert_eq!(take_requests(&mut rig), [(peer, PEER_IP.into())]);
    assert!(rig.take_arp().iter().all(|(_, arp)| arp.is_gratuitous()));

    rig.peer_sends(PEER, true, ethernet::ARP, &arp_request(PEER, PEER_IP, GUEST_IP));
    rig.host_sends(
        [GUEST_MAC, peer],
        ethernet::ARP,
        &arp_reply(GUEST_MAC, GUEST_IP, peer, PEER_IP),
    );
    assert_eq!(rig.take_arp()[0].0, PEER);
}

#[test]
fn the_host_can_defend_an_address_against_a_peers_probe() {
    let mut rig = Rig::new();
    let probe = rig.peer_sends(PEER, true, ethernet::ARP, &arp_request(PEER, [0; 4], HOST_IP));
    let peer = probe.unwrap().0.source;
    rig.host_sends([HOST_MAC, peer], ethernet::ARP, &arp_reply(HOST_MAC, HOST_IP, peer, [0; 4]));
    assert_eq!(rig.take_arp()[0].0, PEER);
}

#[test]
fn the_fabric_is_asked_in_the_name_of_an_answered_address_or_else_of_nobody() {
    for (addresses, name) in [(&[HOST_IP.into()][..], HOST_IP), (&[], [192, 0, 0, 8])] {
        let mut rig = Rig::new();
        rig.set_addresses(addresses);
        rig.probe(PEER_IP, Box::new(drop));
        let forgotten = Mac([0xb6, 1, 2, 3, 4, 5]);
        rig.host_sends(
            [HOST_MAC, forgotten],
            ethernet::IPV4,
            &udp([HOST_IP, PEER_IP], [1, 2], b""),
        );
        rig.advance(0);
        let names: Vec<_> = rig.take_arp().iter().map(|(_, arp)| arp.sender_ip.octets()).collect();
        assert_eq!(names, [name; 2]);
    }
}

#[test]
fn an_address_that_is_not_on_the_interface_is_announced_by_the_next_run_if_it_is_still_answered() {
    let mut rig = Rig::new();
    let peer = rig.learn_peer(PEER, PEER_IP);
    rig.host_sends([HOST_MAC, peer], ethernet::ARP, &arp_reply(HOST_MAC, ALIAS, peer, PEER_IP));
    let local_addresses = rig.forwarder.local_addresses();
    assert_eq!(local_addresses.aliases, [IpAddr::from(ALIAS)]);
    for (is_answered, announcements) in [(true, 3), (false, 0)] {
        let mut next = Rig::new();
        next.answering.extend(is_answered.then_some((ALIAS.into(), HOST_MAC)));
        next.forwarder.restore(at(next.time), local_addresses.clone());
        next.advance(400_000);
        assert_eq!(next.take_announced(), vec![IpAddr::from(ALIAS); announcements]);
        assert_eq!(next.forwarder.local_addresses().aliases.len(), usize::from(is_answered));
    }
    rig.learn_peer(PEER, ALIAS);
    assert_eq!(rig.forwarder.local_addresses(), LocalAddresses::default());
}

#[test]
fn an_answer_is_ours_only_if_it_goes_to_the_mac_that_we_asked_from() {
    let mut rig = Rig::new();
    rig.learn_peer(PEER, PEER_IP);
    rig.add_guest(GUEST_MAC, GUEST_IP);
    // The guest was asked in the name of an address that now fails over to the host.
    rig.set_addresses(&[PEER_IP.into()]);
    let request = arp_request(HOST_MAC, PEER_IP, GUEST_IP);
    rig.host_sends([HOST_MAC, Mac::BROADCAST], ethernet::ARP, &request);
    assert_eq!(rig.take_receivers(&arp_reply(GUEST_MAC, GUEST_IP, HOST_MAC, PEER_IP)), [HOST_MAC]);

    // Another daemon that has no address asks in the same nobody's name as we do.
    let (nobody, other) = ([192, 0, 0, 8], address(3, 0x48));
    let asked = rig.peer_sends(other, true, ethernet::ARP, &arp_request(other, nobody, GUEST_IP));
    let daemon = asked.unwrap().0.source;
    let reply = arp_reply(GUEST_MAC, GUEST_IP, daemon, nobody);
    rig.host_sends([GUEST_MAC, daemon], ethernet::ARP, &reply);
    assert_eq!(rig.take_arp().pop().unwrap().0, other);
}
