//! The daemon announces only addresses that the host answers for, and notices conflicts.

use std::net::{IpAddr, Ipv6Addr};
use std::sync::mpsc;

use translate::{ethernet, ndp};
use wire::{LinkAddr, Mac};

use super::rig::*;
use crate::clock::at;
use crate::{ProbeError, Report};

const SHARED: [u8; 4] = [10, 0, 0, 50];
const V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 50);

#[test]
fn a_new_address_is_announced_only_if_the_host_answers_for_it() {
    for ip in [IpAddr::from(SHARED), V6.into()] {
        for (answers, announcements) in [(true, 3), (false, 0)] {
            let mut rig = Rig::new();
            rig.answering.extend(answers.then_some((ip, HOST_MAC)));
            rig.set_addresses(&[HOST_IP.into(), ip]);
            rig.advance(60_000);
            assert_eq!(rig.take_announced(), vec![ip; announcements]);
        }
    }
}

#[test]
fn the_host_is_solicited_at_its_group_and_a_guest_by_unicast_at_both_layers() {
    let (mut rig, guest) = (Rig::new(), Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, 7));
    rig.set_addresses(&[V6.into()]);
    rig.restore_guests(vec![(guest.into(), GUEST_MAC)]);
    rig.advance(0);
    let destinations = rig.to_host.iter().map(|(header, packet)| {
        (header.destination, ndp::Message::<Mac>::parse(packet, None).unwrap().destination)
    });
    let group = (Mac([0x33, 0x33, 0xff, 0, 0, 50]), "ff02::1:ff00:32".parse().unwrap());
    assert_eq!(destinations.collect::<Vec<_>>(), [(GUEST_MAC, guest), group]);
}

#[test]
fn a_hidden_address_stays_unspoken_at_a_new_link_and_when_the_host_asks_in_its_name() {
    let mut rig = Rig::new();
    rig.set_addresses(&[HOST_IP.into(), SHARED.into()]);
    rig.forwarder.end_link();
    rig.forwarder.start_link(at(rig.time), link());
    rig.host_sends(
        [HOST_MAC, Mac::BROADCAST],
        ethernet::ARP,
        &arp_request(HOST_MAC, SHARED, PEER_IP),
    );
    rig.advance(60_000);
    assert_eq!(rig.take_announced(), [IpAddr::from(HOST_IP); 3]);
}

#[test]
fn an_idle_interface_has_no_timer() {
    let mut rig = Rig::new();
    let peer = rig.learn_peer(PEER, PEER_IP);
    rig.host_sends([HOST_MAC, peer], ethernet::IPV4, &udp([HOST_IP, PEER_IP], [1, 2], b""));
    rig.advance(61_000);
    assert_eq!((rig.to_fabric.len(), rig.forwarder.next_deadline()), (1, None));
}

fn conflicts(rig: &Rig) -> Vec<(IpAddr, LinkAddr)> {
    let conflict = |report: &Report| match *report {
        Report::AddressConflict { ip, rival } => Some((ip, rival)),
        _ => None,
    };
    rig.reports.iter().filter_map(conflict).collect()
}

#[test]
fn a_rival_for_an_answered_address_is_a_conflict_and_one_for_a_hidden_address_is_not() {
    let mut rig = Rig::new();
    rig.set_addresses(&[HOST_IP.into(), SHARED.into()]);
    for ip in [SHARED, HOST_IP, HOST_IP] {
        rig.learn_peer(PEER, ip);
        rig.advance(2000);
    }
    assert_eq!(rig.count("address_conflicts"), 2);
    assert_eq!(conflicts(&rig), [(HOST_IP.into(), PEER)]);
}

#[test]
fn a_peer_that_fails_the_hosts_duplicate_address_detection_is_named() {
    let (mut rig, mut probe, mut ethernet_form, mut defence) = (Rig::new(), vec![], vec![], vec![]);
    let group = ndp::solicitation(Ipv6Addr::UNSPECIFIED, V6, HOST_MAC, &mut probe);
    rig.host_sends([HOST_MAC, Mac::of_group(group.into())], ethernet::IPV6, &probe);
    ndp::advertisement(V6, GUEST_MAC, false, &mut ethernet_form);
    ndp::Message::<Mac>::parse(&ethernet_form, None).unwrap().rewrite(
        Some(PEER),
        2044,
        &mut defence,
    );
    assert!(rig.peer_sends(PEER, true, ethernet::IPV6, &defence).is_some());
    assert_eq!(conflicts(&rig), [(V6.into(), PEER)]);
}

fn probe(rig: &mut Rig) -> mpsc::Receiver<Result<Vec<LinkAddr>, ProbeError>> {
    let (reply, outcome) = mpsc::channel();
    rig.probe(PEER_IP, Box::new(move |answers| drop(reply.send(answers))));
    outcome
}

#[test]
fn the_host_sees_no_answer_to_a_probe_that_was_not_in_its_name() {
    let mut rig = Rig::new();
    rig.set_addresses(&[]);
    let outcome = probe(&mut rig);
    rig.advance(900);
    let reply = arp_reply(PEER, PEER_IP, OWN, [192, 0, 0, 8]);
    assert_eq!(rig.peer_sends(PEER, false, ethernet::ARP, &reply), None);
    rig.advance(300);
    assert_eq!(outcome.try_recv(), Ok(Ok(vec![PEER])));
}

#[test]
fn a_probe_collects_every_port_that_answers() {
    let (mut rig, ports) = (Rig::new(), [PEER, address(3, 0x50)]);
    let outcome = probe(&mut rig);
    rig.advance(900);
    for port in ports {
        rig.peer_sends(port, false, ethernet::ARP, &arp_reply(port, PEER_IP, OWN, HOST_IP));
    }
    rig.advance(300);
    assert_eq!((outcome.try_recv(), rig.to_fabric.len()), (Ok(Ok(ports.into())), 3));
    rig.forwarder.end_link();
    assert_eq!(probe(&mut rig).try_recv(), Ok(Err(ProbeError::LinkDown)));
}
