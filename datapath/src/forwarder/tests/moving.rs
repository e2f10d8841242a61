//! Peers learn soon that an address has a new QPN, whatever its new owner says.

use std::net::{IpAddr, Ipv6Addr};

use translate::{arp, ethernet};
use wire::{LinkAddr, Mac};

use super::rig::*;
use crate::clock::at;
use crate::{Host, Report};

const GUEST_IPV6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 7);

/// A guest with two addresses, and its link address.
fn with_guest() -> (Rig, LinkAddr) {
    let mut rig = Rig::new();
    rig.take_ipv6(GUEST_MAC, GUEST_IPV6);
    let address = rig.add_guest(GUEST_MAC, GUEST_IP);
    (rig, address)
}

fn take_requests(rig: &mut Rig) -> Vec<IpAddr> {
    let broadcast = link().partition.broadcast().into();
    let sent = rig.to_fabric.drain(..).filter(|(to, _)| to.gid == broadcast);
    sent.filter_map(|(_, packet)| asked_for::<LinkAddr>(&packet)).collect()
}

fn reverse_request(mac: Mac) -> Vec<u8> {
    let mut packet = Vec::new();
    arp::write_reverse_request(mac, &mut packet);
    packet
}

#[test]
fn a_new_owner_that_only_probes_is_announced_to_the_peers_and_the_host() {
    let (mut rig, old) = with_guest();
    rig.answering.clear();
    rig.take_ipv6(guest(2), GUEST_IPV6);
    rig.advance(200);
    let (ip, new) = rig.take_announcements()[0];
    assert_eq!((ip, new != old), (GUEST_IPV6.into(), true));
    assert_eq!(rig.receiver(new, GUEST_IP), Some(guest(2)));
    let told = rig.to_host.iter().filter(|(_, packet)| announced(packet) == Some((ip, guest(2))));
    assert!(told.map(|(header, _)| header.destination).any(|mac| mac == HOST_MAC));
}

#[test]
fn a_new_owner_that_says_nothing_is_found_by_the_old_ones_traffic() {
    let (mut rig, old) = with_guest();
    rig.answering = vec![(GUEST_IP.into(), guest(2)), (GUEST_IPV6.into(), guest(2))];
    rig.receiver(old, GUEST_IP);
    rig.advance(900);
    let announced = rig.take_announcements();
    assert_eq!(announced.len(), 2);
    assert!(announced.iter().all(|&(_, new)| rig.receiver(new, GUEST_IP) == Some(guest(2))));
}

#[test]
fn the_fabric_is_asked_for_a_silent_guest_only_if_it_does_not_answer_an_active_port() {
    for (answers, is_standby, requests) in [(true, false, 0), (false, false, 2), (false, true, 0)] {
        let (mut rig, address) = with_guest();
        rig.set_host(Host { is_standby, ..Host::default() });
        rig.answering.retain(|_| answers);
        rig.receiver(address, GUEST_IP);
        rig.advance(30_000);
        assert_eq!(take_requests(&mut rig).len(), requests);
    }
}

#[test]
fn a_reverse_arp_crosses_the_fabric_and_the_old_host_asks_for_the_machines_addresses() {
    let mut new_host = Rig::new();
    let padded = [reverse_request(GUEST_MAC), vec![0; 18]].concat();
    new_host.host_sends([GUEST_MAC, Mac::BROADCAST], ethernet::RARP, &padded);
    let (_, request) = new_host.to_fabric.pop().unwrap();
    new_host.advance(100);
    assert_eq!(new_host.to_host[0].0.destination, Mac([1, 0, 0x5e, 0, 0, 1]));

    let (mut old_host, _) = with_guest();
    old_host.answering.retain(|&(_, mac)| mac == HOST_MAC);
    old_host.peer_sends(PEER, true, ethernet::RARP, &reverse_request(guest(2)));
    assert_eq!(old_host.to_fabric, []);
    assert_eq!(old_host.peer_sends(PEER, true, ethernet::RARP, &request), None);
    assert_eq!(take_requests(&mut old_host), [GUEST_IP.into(), IpAddr::from(GUEST_IPV6)]);
    old_host.advance(0);
    assert_eq!(old_host.take_announced(), [IpAddr::from(HOST_IP)]);
}

#[test]
fn an_address_that_moves_back_at_once_is_announced_where_it_is() {
    let mut rig = Rig::new();
    let first = rig.add_guest(guest(1), [10, 0, 0, 11]);
    for mac in [guest(1), guest(2), guest(1)] {
        rig.answering = vec![(GUEST_IP.into(), mac)];
        rig.host_sends([mac, Mac::BROADCAST], ethernet::ARP, &arp_request(mac, GUEST_IP, GUEST_IP));
    }
    rig.advance(5000);
    assert_eq!(rig.take_announcements().pop(), Some((GUEST_IP.into(), first)));
}

/// Where a guest's packet for the world goes, when it is sent to the MAC `gateway`.
fn next_hop(rig: &mut Rig, gateway: Mac) -> Option<LinkAddr> {
    let packet = udp([GUEST_IP, [192, 0, 2, 1]], [1, 2], b"");
    rig.host_sends([GUEST_MAC, gateway], ethernet::IPV4, &packet);
    rig.to_fabric.drain(..).find(|(_, sent)| *sent == packet).map(|(to, _)| to)
}

/// A guest that has sent to one peer, and through [`PEER`], whose MAC is returned.
fn with_gateway() -> (Rig, Mac) {
    let (mut rig, _) = with_guest();
    let (gateway, other) = (rig.learn_peer(PEER, PEER_IP), [10, 0, 0, 3]);
    let neighbour = rig.learn_peer(address(3, 0x48), other);
    rig.host_sends([GUEST_MAC, neighbour], ethernet::IPV4, &udp([GUEST_IP, other], [1, 2], b""));
    assert_eq!(next_hop(&mut rig, gateway), Some(PEER));
    rig.advance(1000);
    (rig, gateway)
}

#[test]
fn a_guest_keeps_its_gateway_over_a_restart_or_a_failover() {
    let (mut old, gateway) = with_gateway();
    let Some(Report::LocalAddresses(known)) = old.reports.pop() else { panic!("no record") };
    assert_eq!(known.gateways, [PEER]);
    let mut new = Rig::new();
    new.forwarder.restore(at(new.time), known);
    assert_eq!(next_hop(&mut new, gateway), Some(PEER));
}

#[test]
fn the_old_host_introduces_the_gateway_of_a_guest_that_has_moved() {
    let (mut old, gateway) = with_gateway();
    old.learn_peer(address(4, 0x101), GUEST_IP);
    old.advance(0);
    let [(_, introduction)] = &old.to_fabric[..] else { panic!("{:?}", old.to_fabric) };

    let mut new = Rig::new();
    assert_eq!(next_hop(&mut new, gateway), None);
    assert_eq!(new.peer_sends(address(5, 0x48), true, ethernet::ARP, introduction), None);
    assert_eq!(next_hop(&mut new, gateway), Some(PEER));
}
