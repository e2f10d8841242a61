//! The host and its guests reach each other where no switch joins them.

use std::time::Duration;

use translate::ethernet;
use translate::membership::{self, Timing};
use wire::Mac;

use super::rig::*;
use crate::{Host, macs};

const GROUP: [u8; 4] = [239, 1, 2, 3];

fn with_guests(host: Host) -> Rig {
    let mut rig = Rig::new();
    rig.set_host(Host { addresses: vec![HOST_IP.into()], ..host });
    rig.add_guest(guest(7), GUEST_IP);
    rig.add_guest(guest(8), [10, 0, 0, 8]);
    rig
}

/// Who gets a packet behind the TAP, and whether the fabric does.
fn outcome(rig: &mut Rig, macs: [Mac; 2], ether_type: u16, packet: &[u8]) -> (Vec<Mac>, bool) {
    rig.to_fabric.clear();
    rig.host_sends(macs, ether_type, packet);
    rig.advance(200);
    let mut copies = rig.to_host.iter().filter(|(_, written)| written == packet);
    assert!(copies.all(|(header, _)| header.source == macs::UNKNOWN_SENDER));
    (rig.take_receivers(packet), !rig.to_fabric.is_empty())
}

#[test]
fn data_is_turned_back_between_the_host_and_a_guest_and_never_to_its_sender() {
    let (mut rig, to_group) = (with_guests(Host::default()), Mac::of_group(GROUP.into()));
    rig.host_sends([guest(8), to_group], ethernet::IPV4, &igmp_v3([10, 0, 0, 8], GROUP));
    for (macs, ip, receivers, leaves) in [
        ([guest(7), HOST_MAC], HOST_IP, vec![HOST_MAC], false),
        ([HOST_MAC, guest(7)], GUEST_IP, vec![guest(7)], false),
        // A macvlan's mode decides whether it reaches the others.
        ([guest(8), guest(7)], GUEST_IP, vec![], false),
        ([guest(7), to_group], GROUP, vec![HOST_MAC], true),
        ([HOST_MAC, to_group], GROUP, vec![guest(8)], true),
        ([HOST_MAC, Mac::BROADCAST], [255; 4], vec![guest(7), guest(8)], true),
    ] {
        let packet = udp([[10, 0, 0, 9], ip], [1, 2], b"");
        assert_eq!(
            outcome(&mut rig, macs, ethernet::IPV4, &packet),
            (receivers, leaves),
            "{macs:?}"
        );
    }
}

/// Linux forwards what comes to its own MAC, and a subnet's broadcast address looks like any other.
#[test]
fn a_subnets_broadcast_that_is_turned_back_cannot_be_forwarded() {
    let mut rig = with_guests(Host::default());
    for (sender, copies) in [(guest(7), 1), (HOST_MAC, 2)] {
        let packet = udp([[10, 0, 1, 9], [10, 0, 1, 255]], [1, 2], b"");
        rig.host_sends([sender, Mac::BROADCAST], ethernet::IPV4, &packet);
        rig.advance(0);
        assert_eq!(rig.to_fabric.pop().unwrap().1, packet);
        assert_eq!(rig.take_receivers(&with_one_hop(&packet)).len(), copies);
    }
}

#[test]
fn a_switch_above_gets_nothing_back() {
    let mut rig = with_guests(Host { is_bridged: true, ..Host::default() });
    let packet = udp([GUEST_IP, HOST_IP], [1, 2], b"");
    for macs in [[guest(7), HOST_MAC], [HOST_MAC, guest(7)], [guest(7), Mac::BROADCAST]] {
        assert_eq!(outcome(&mut rig, macs, ethernet::IPV4, &packet).0, [], "{macs:?}");
    }
}

#[test]
fn the_hosts_request_goes_to_the_owner_and_a_probe_to_all_if_nobody_answers() {
    for (is_bonded, from, about, receivers, probes) in [
        (false, HOST_IP, GUEST_IP, vec![guest(7)], 0),
        (false, HOST_IP, [10, 0, 0, 9], vec![], 1),
        (false, [0; 4], GUEST_IP, vec![guest(7)], 0),
        (false, [0; 4], [10, 0, 0, 9], vec![], 0),
        (true, HOST_IP, [10, 0, 0, 9], vec![], 0),
    ] {
        let mut rig = with_guests(Host { is_bonded, ..Host::default() });
        let request = arp_request(HOST_MAC, from, about);
        rig.host_sends([HOST_MAC, Mac::BROADCAST], ethernet::ARP, &request);
        rig.advance(200);
        let probe = arp_request(macs::daemon(OWN), [0; 4], about);
        assert_eq!(rig.to_host.iter().filter(|(_, written)| *written == probe).count(), probes);
        assert_eq!(rig.take_receivers(&request), receivers, "{from:?} asks about {about:?}");
    }
}

#[test]
fn the_host_is_told_of_a_silent_guest_that_it_has_asked_for() {
    let mut rig = Rig::new();
    rig.answering.push((GUEST_IP.into(), GUEST_MAC));
    let request = arp_request(HOST_MAC, HOST_IP, GUEST_IP);
    rig.host_sends([HOST_MAC, Mac::BROADCAST], ethernet::ARP, &request);
    rig.advance(100);
    assert_eq!(rig.take_receivers(&arp_request(GUEST_MAC, GUEST_IP, GUEST_IP)), [HOST_MAC]);
}

#[test]
fn a_request_that_a_peer_answers_is_not_turned_back() {
    let (mut rig, request) = (Rig::new(), arp_request(HOST_MAC, HOST_IP, PEER_IP));
    rig.host_sends([HOST_MAC, Mac::BROADCAST], ethernet::ARP, &request);
    rig.peer_sends(PEER, false, ethernet::ARP, &arp_reply(PEER, PEER_IP, OWN, HOST_IP));
    rig.advance(1000);
    assert_eq!(rig.to_host, []);
}

#[test]
fn the_host_defends_its_address_against_a_guests_probe() {
    let mut rig = with_guests(Host::default());
    let probe = arp_request(guest(7), [0; 4], HOST_IP);
    rig.host_sends([guest(7), Mac::BROADCAST], ethernet::ARP, &probe);
    assert_eq!(rig.take_receivers(&arp_reply(HOST_MAC, HOST_IP, guest(7), [0; 4])), [guest(7)]);
}

#[test]
fn a_migrated_guest_reaches_its_new_neighbours_at_their_macs_as_peers() {
    let mut rig = with_guests(Host { is_bridged: true, ..Host::default() });
    let neighbour = rig.add_guest(guest(9), [10, 0, 0, 9]);
    for (address, receiver) in [(OWN, HOST_MAC), (neighbour, guest(9))] {
        let macs = [guest(7), macs::peer(address)];
        let packet = udp([GUEST_IP, [192, 0, 2, 1]], [1, 2], b"");
        assert_eq!(outcome(&mut rig, macs, ethernet::IPV4, &packet), (vec![receiver], false));
    }
}

#[test]
fn a_group_with_an_older_listener_is_copied_to_those_that_it_may_have_silenced() {
    let (mut rig, to_group) = (with_guests(Host::default()), Mac::of_group(GROUP.into()));
    rig.host_sends([guest(8), to_group], ethernet::IPV4, &igmp([10, 0, 0, 8], GROUP, true));
    rig.advance(60_000);
    let packet = udp([HOST_IP, GROUP], [1, 2], b"");
    let (receivers, _) = outcome(&mut rig, [HOST_MAC, to_group], ethernet::IPV4, &packet);
    assert_eq!(receivers, [guest(7), guest(8)]);
}

#[test]
fn a_multicast_router_on_the_host_asks_the_guests_and_hears_them() {
    let (mut rig, to_group) = (with_guests(Host::default()), Mac::of_group(GROUP.into()));
    let (mut query, time) = (Vec::new(), Duration::from_secs(10));
    membership::igmp_query(None, Timing { max_response: time, interval: time }, &mut query);
    for (sender, packet, receivers) in [
        (HOST_MAC, query, vec![guest(7), guest(8)]),
        (guest(7), igmp(GUEST_IP, GROUP, true), vec![HOST_MAC]),
        // The daemon's own query is open too by now.
        (guest(7), igmp(GUEST_IP, GROUP, false), vec![HOST_MAC]),
        (guest(8), igmp([10, 0, 0, 8], GROUP, true), vec![HOST_MAC]),
        (HOST_MAC, igmp(HOST_IP, GROUP, true), vec![]),
    ] {
        assert_eq!(
            outcome(&mut rig, [sender, to_group], ethernet::IPV4, &packet),
            (receivers, true)
        );
    }
}

#[test]
fn the_host_finds_a_silent_ipvlan_which_is_not_announced_for_that() {
    let mut rig = Rig::new();
    rig.answering.push((GUEST_IP.into(), HOST_MAC));
    let request = arp_request(HOST_MAC, HOST_IP, GUEST_IP);
    for receivers in [vec![], vec![HOST_MAC]] {
        assert_eq!(
            outcome(&mut rig, [HOST_MAC, Mac::BROADCAST], ethernet::ARP, &request).0,
            receivers
        );
    }
    rig.advance(600_000);
    assert!(rig.take_announced().is_empty());
}
