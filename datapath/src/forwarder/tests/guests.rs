//! Each guest has a QP, which alone decides what the guest gets.

use std::net::{IpAddr, Ipv6Addr};

use translate::{ethernet, ndp};
use wire::{LinkAddr, Mac};

use super::rig::*;
use crate::clock::at;
use crate::{Host, LocalAddresses, NeighbourKind, Report, limits};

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

/// Sends ARP from `count` MACs that never answer.
fn spray(rig: &mut Rig, count: u16) {
    for number in 0..count {
        let (mac, [high, low]) = (guest(number), number.to_be_bytes());
        let request = arp_request(mac, [10, 9, high, low], PEER_IP);
        rig.host_sends([mac, Mac::BROADCAST], ethernet::ARP, &request);
    }
}

#[test]
fn a_datagram_goes_to_the_station_of_its_qp_whatever_its_destination() {
    let mut rig = Rig::new();
    let [first, second] = [7, 8].map(|last| rig.add_guest(guest(last.into()), [10, 0, 0, last]));
    assert_eq!((first.gid, rig.guest_qps.len()), (OWN.gid, 2));
    for ip in [HOST_IP, GUEST_IP, [10, 9, 0, 1]] {
        let receivers = [OWN, first, second, address(1, 9)].map(|to| rig.receiver(to, ip));
        assert_eq!(receivers, [Some(HOST_MAC), Some(guest(7)), Some(guest(8)), None]);
    }
    assert_eq!((rig.count("rx_no_guest"), rig.to_host.len()), (3, 0));
    let listed = rig.forwarder.neighbours(at(rig.time)).find(|row| row.mac == guest(7)).unwrap();
    assert_eq!(listed.kind, NeighbourKind::Guest { qpn: Some(first.qpn) });
    assert_eq!(listed.ips, [IpAddr::from(GUEST_IP)]);
}

#[test]
fn neighbour_discovery_carries_the_qpn_of_the_mac_that_it_names() {
    let mut rig = Rig::new();
    let own = rig.add_guest(GUEST_MAC, GUEST_IP);
    for source in [GUEST_MAC, HOST_MAC] {
        let mut packet = Vec::new();
        let group = ndp::advertisement("fd00::7".parse().unwrap(), GUEST_MAC, false, &mut packet);
        rig.host_sends([source, Mac::of_group(group.into())], ethernet::IPV6, &packet);
        assert_eq!(rig.take_announcements(), [("fd00::7".parse().unwrap(), own)]);
    }
}

#[test]
fn a_source_address_or_an_unanswered_claim_takes_nothing() {
    let mut rig = Rig::new();
    let peer = rig.learn_peer(PEER, PEER_IP);
    rig.add_guest(GUEST_MAC, GUEST_IP);
    let before = rig.forwarder.local_addresses();
    for ip in [GUEST_IP, HOST_IP, [192, 0, 2, 1]] {
        rig.host_sends([guest(1), peer], ethernet::IPV4, &udp([ip, PEER_IP], [1, 2], b""));
        rig.host_sends([guest(1), peer], ethernet::ARP, &arp_request(guest(1), ip, PEER_IP));
    }
    rig.advance(60_000);
    assert_eq!((rig.take_announced(), rig.forwarder.local_addresses()), (vec![], before));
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
    let mut announced = rig.take_announcements();
    announced.sort_by_key(|&(ip, _)| ip);
    let qpn = rig.guest_qps.first().copied().unwrap();
    assert_eq!(announced, [(HOST_IP.into(), OWN), (alive.0, LinkAddr { qpn, ..OWN })]);
    assert!(rig.to_host.iter().any(|(header, _)| header.destination == Mac([1, 0, 0x5e, 0, 0, 1])));
    rig.advance(400_000);
    assert!(!rig.take_announced().contains(&gone.0));
    assert_eq!(rig.guest_qps.len(), 1);
    assert_eq!(reported(rig).pop(), Some(only(vec![alive])));
}

#[test]
fn a_guest_keeps_its_qpn_with_the_interfaces_and_gets_a_new_one_with_it() {
    for loses_qp in [false, true] {
        let mut rig = Rig::new();
        let before = rig.add_guest(GUEST_MAC, GUEST_IP);
        if loses_qp {
            rig.forwarder.lose_queue_pair()
        } else {
            rig.forwarder.end_link()
        }
        rig.forwarder.start_link(at(rig.time), link());
        rig.advance(0);
        let (_, after) = rig.take_announcements().into_iter().find(|&(_, at)| at != OWN).unwrap();
        assert_eq!((after != before, rig.receiver(after, GUEST_IP)), (loses_qp, Some(GUEST_MAC)));
    }
}

#[test]
fn a_guest_that_has_gone_loses_its_qp_after_five_minutes() {
    let mut rig = Rig::new();
    rig.add_guest(GUEST_MAC, GUEST_IP);
    rig.answering.pop();
    let counts = [290_000, 10_000].map(|time| (rig.advance(time), rig.guest_qps.len()).1);
    assert_eq!(counts, [1, 0]);
}

#[test]
fn a_guest_that_moves_to_a_peer_leaves_the_list() {
    let mut rig = Rig::new();
    rig.add_guest(GUEST_MAC, GUEST_IP);
    rig.learn_peer(PEER, GUEST_IP);
    rig.advance(100);
    assert_eq!(reported(rig), [vec![(GUEST_IP.into(), GUEST_MAC)], vec![]].map(only));
}

#[test]
fn a_mac_that_turns_out_to_be_the_hosts_gives_its_qp_up() {
    let mut rig = Rig::new();
    rig.add_guest(GUEST_MAC, GUEST_IP);
    rig.forwarder.set_host(at(rig.time), Host { mac: GUEST_MAC, ..Host::default() });
    rig.advance(0);
    assert_eq!((rig.take_announcements(), rig.guest_qps.len()), (vec![(GUEST_IP.into(), OWN)], 0));
}

#[test]
fn a_spray_of_macs_is_bounded_and_leaves_room_for_guests_that_answer() {
    let mut rig = Rig::new();
    let old = rig.add_guest(GUEST_MAC, GUEST_IP);
    spray(&mut rig, 10_000);
    let refused = 10_000 - limits::STRANGERS as u64;
    assert_eq!(["guests_refused", "tx_no_guest_qp"].map(|name| rig.count(name)), [refused; 2]);
    assert_eq!(rig.guest_qps.len(), limits::STRANGERS + 1);
    let new = rig.add_guest(Mac([2; 6]), [10, 0, 0, 8]);
    assert_eq!([old, new].map(|to| rig.receiver(to, GUEST_IP)), [GUEST_MAC, Mac([2; 6])].map(Some));
    assert_eq!(rig.forwarder.local_addresses().guests.len(), 2);
}

#[test]
fn a_stranger_gives_way_when_the_adapter_has_no_more_qps() {
    let mut rig = Rig::new();
    rig.most_qps = 10;
    spray(&mut rig, 20);
    let refusals = rig.reports.iter().filter(|report| matches!(report, Report::GuestRefused(..)));
    assert_eq!((refusals.count(), rig.count("guests_refused")), (1, 10));
    let new = rig.add_guest(GUEST_MAC, GUEST_IP);
    assert_eq!(rig.receiver(new, GUEST_IP), Some(GUEST_MAC));
}

#[test]
fn the_hosts_frames_have_room_to_wait_however_much_a_guest_sends() {
    let mut rig = Rig::new();
    for [high, low] in (0..5000).map(u16::to_be_bytes) {
        let group = [239, 1, high, low];
        for (to, ip) in
            [(Mac([0xb6, 1, 2, 3, high, low]), PEER_IP), (Mac::of_group(group.into()), group)]
        {
            rig.host_sends([GUEST_MAC, to], ethernet::IPV4, &udp([GUEST_IP, ip], [1, 2], b""));
        }
    }
    let (peer, group) = (rig.learn_peer(PEER, PEER_IP), [239, 2, 0, 1]);
    for (to, ip) in [(peer, PEER_IP), (Mac::of_group(group.into()), group)] {
        let packet = udp([HOST_IP, ip], [1, 2], b"");
        rig.host_sends([HOST_MAC, to], ethernet::IPV4, &packet);
        assert_eq!(rig.to_fabric.pop().unwrap().1, packet);
    }
}

#[test]
fn a_flood_of_probes_does_not_hold_up_the_hosts_announcements() {
    let mut rig = Rig::new();
    for number in 0..5000 {
        let (ip, mut probe) = (Ipv6Addr::new(0xfd00, 0, 0, 0, 0, number, 0, 7), Vec::new());
        let group = ndp::solicitation(Ipv6Addr::UNSPECIFIED, ip, GUEST_MAC, &mut probe);
        rig.host_sends([GUEST_MAC, Mac::of_group(group.into())], ethernet::IPV6, &probe);
    }
    rig.advance(1101);
    let new = IpAddr::from([10, 0, 0, 99]);
    rig.answering.push((new, HOST_MAC));
    rig.set_addresses(&[new]);
    rig.advance(0);
    assert_eq!(rig.take_announced(), [new]);
}

#[test]
fn a_guest_whose_mac_looks_like_a_peers_is_not_looked_for_on_the_fabric() {
    let (mut rig, mac) = (Rig::new(), Mac([0xb6, 1, 2, 3, 4, 5]));
    let own = rig.add_guest(mac, GUEST_IP);
    assert_eq!(rig.receiver(own, GUEST_IP), Some(mac));
    rig.host_sends([guest(8), mac], ethernet::IPV4, &udp([[10, 0, 0, 8], GUEST_IP], [1, 2], b""));
    assert_eq!((rig.to_fabric.len(), rig.count("tx_not_for_fabric")), (0, 1));
}
