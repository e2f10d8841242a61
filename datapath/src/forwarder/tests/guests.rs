//! Guests are found again by a new forwarder, and may have the partition to themselves.

use std::net::IpAddr;

use translate::ethernet;
use wire::Mac;

use super::rig::*;
use crate::clock::at;
use crate::{LocalAddresses, Report};

fn only(guests: Vec<(IpAddr, Mac)>) -> LocalAddresses {
    LocalAddresses { guests, ..LocalAddresses::default() }
}

fn reported(rig: Rig) -> Vec<LocalAddresses> {
    let list = |report| match report {
        Report::LocalAddresses(list) => Some(list),
        _ => None,
    };
    rig.reports.into_iter().filter_map(list).collect()
}

fn destination_of(rig: &mut Rig, ip: [u8; 4]) -> Option<Mac> {
    let delivery = rig.peer_sends(PEER, false, ethernet::IPV4, &udp([PEER_IP, ip], [1, 2], b""));
    delivery.map(|(header, _)| header.destination)
}

#[test]
fn the_guests_of_an_earlier_run_are_announced_if_they_answer_and_else_forgotten() {
    let mut rig = Rig::new();
    let (alive, gone) = ((GUEST_IP.into(), GUEST_MAC), ([10, 0, 0, 8].into(), Mac([2; 6])));
    rig.answering.push(alive);
    rig.forwarder.end_link();
    rig.restore_guests(vec![alive, gone]);
    // No guest is given up for a silence that the link is to blame for.
    rig.advance(3_600_000);
    rig.forwarder.start_link(at(rig.time), link());
    rig.advance(0);
    let mut announced = rig.take_announced();
    announced.sort();
    assert_eq!(announced, [HOST_IP, GUEST_IP].map(IpAddr::from));
    assert!(rig.to_host.iter().any(|(header, _)| header.destination == Mac([1, 0, 0x5e, 0, 0, 1])));
    rig.advance(400_000);
    assert!(!rig.take_announced().contains(&gone.0));
    assert_eq!(reported(rig).pop(), Some(only(vec![alive])));
}

#[test]
fn a_guest_that_moves_to_a_peer_leaves_the_list() {
    let mut rig = Rig::new();
    rig.host_sends(
        [GUEST_MAC, Mac::BROADCAST],
        ethernet::ARP,
        &arp_request(GUEST_MAC, GUEST_IP, PEER_IP),
    );
    rig.advance(100);
    rig.learn_peer(PEER, GUEST_IP);
    rig.advance(100);
    let lists = [vec![(GUEST_IP.into(), GUEST_MAC)], vec![]].map(only);
    assert_eq!(reported(rig), lists);
}

#[test]
fn with_guests_only_nothing_leaves_the_host_and_no_unicast_reaches_it() {
    let mut rig = Rig::new();
    rig.answering.push((GUEST_IP.into(), GUEST_MAC));
    rig.forwarder.set_guests_only(true);
    let destinations =
        [HOST_IP, [192, 0, 2, 1], GUEST_IP, GUEST_IP].map(|ip| destination_of(&mut rig, ip));
    assert_eq!(destinations, [None, None, None, Some(GUEST_MAC)]);
    rig.host_sends(
        [HOST_MAC, Mac::BROADCAST],
        ethernet::ARP,
        &arp_request(HOST_MAC, HOST_IP, PEER_IP),
    );
    assert_eq!(rig.to_fabric, []);
    assert_eq!((rig.count("rx_guests_only"), rig.count("tx_guests_only")), (3, 1));
}
