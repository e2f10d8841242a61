//! The host has other interfaces on the same link, and the port has other users.

use std::net::IpAddr;

use translate::ethernet;
use wire::{LinkAddr, Mac};

use super::rig::*;
use crate::{Host, Rails, Report};

const OTHER_RAIL: [u8; 4] = [10, 0, 0, 11];
const IB0: LinkAddr = address(1, 0x47);

fn beside(kernel: Option<LinkAddr>) -> (Rig, Mac) {
    let mut rig = Rig::new();
    let kernel = kernel.iter().map(|ib0| (ib0.gid.guid(), ib0.qpn)).collect();
    let rails = Rails { addresses: [OTHER_RAIL.into()].into(), kernel };
    rig.set_host(Host { addresses: vec![HOST_IP.into()], rails, ..Host::default() });
    let peer = rig.learn_peer(PEER, PEER_IP);
    (rig, peer)
}

fn take_sender_ips(rig: &mut Rig) -> Vec<[u8; 4]> {
    rig.take_arp().iter().map(|(_, arp)| arp.sender_ip.octets()).collect()
}

#[test]
fn only_an_announcement_leaves_in_the_name_of_another_rail() {
    let ((mut rig, peer), dummy) = (beside(None), [10, 0, 0, 99]);
    for ip in [OTHER_RAIL, HOST_IP, dummy] {
        rig.host_sends([HOST_MAC, peer], ethernet::ARP, &arp_reply(HOST_MAC, ip, peer, PEER_IP));
    }
    assert_eq!(take_sender_ips(&mut rig), [HOST_IP, dummy]);
    for target in [PEER_IP, OTHER_RAIL] {
        let request = arp_request(HOST_MAC, OTHER_RAIL, target);
        rig.host_sends([HOST_MAC, Mac::BROADCAST], ethernet::ARP, &request);
    }
    assert_eq!(take_sender_ips(&mut rig), [HOST_IP, OTHER_RAIL]);
}

#[test]
fn beside_the_kernel_an_announcement_follows_each_answer_and_each_of_its_requests_in_our_name() {
    let (mut rig, peer) = beside(Some(IB0));
    rig.host_sends([HOST_MAC, peer], ethernet::ARP, &arp_reply(HOST_MAC, HOST_IP, peer, PEER_IP));
    let sent: Vec<_> = rig.take_arp().iter().map(|(to, arp)| (*to, arp.is_gratuitous())).collect();
    assert_eq!(sent, [(PEER, false), (PEER, true)]);

    assert_eq!(rig.peer_sends(IB0, true, ethernet::ARP, &arp_request(IB0, HOST_IP, PEER_IP)), None);
    rig.advance(5000);
    assert_eq!(rig.take_announced(), [IpAddr::from(HOST_IP); 3]);
    assert_eq!(rig.count("address_conflicts"), 0);
}

#[test]
fn a_leave_is_reported_only_if_it_comes_from_our_own_port() {
    let leave = igmp(PEER_IP, [239, 1, 2, 3], false);
    let mut rig = Rig::new();
    for sender in [PEER, IB0] {
        rig.peer_sends(sender, true, ethernet::IPV4, &leave);
    }
    assert!(
        matches!(rig.reports[..], [Report::PortLeaves(ip)] if ip == IpAddr::from([239, 1, 2, 3]))
    );
}

#[test]
fn a_muted_spare_takes_only_unicast() {
    let mut rig = Rig::new();
    rig.set_host(Host { is_standby: true, is_muted: true, ..Host::default() });
    let taken = [(true, [239, 1, 2, 3]), (false, HOST_IP)].map(|(to_group, ip)| {
        rig.peer_sends(PEER, to_group, ethernet::IPV4, &udp([PEER_IP, ip], [1, 2], b"")).is_some()
    });
    assert_eq!((taken, rig.count("rx_standby")), ([false, true], 1));
}
