//! Nothing that a user sends, and no silence of the SA's, stops what worked before.

use std::net::Ipv6Addr;

use translate::{ethernet, ndp};
use wire::{Mac, Mgid};

use super::rig::*;
use crate::clock::at;
use crate::{Report, limits};

fn send_to_groups(rig: &mut Rig, count: u16) {
    for [high, low] in (0..count).map(u16::to_be_bytes) {
        let group = [239, 1, high, low];
        rig.host_sends(
            [HOST_MAC, Mac::of_group(group.into())],
            ethernet::IPV4,
            &udp([HOST_IP, group], [1, 2], b""),
        );
    }
}

fn solicit(rig: &mut Rig, number: u128) -> Mgid {
    let (source, mut packet) = (Ipv6Addr::from_bits(0xfd << 120), Vec::new());
    let group =
        ndp::solicitation(source, (source.to_bits() + number).into(), HOST_MAC, &mut packet);
    rig.host_sends([HOST_MAC, Mac::of_group(group.into())], ethernet::IPV6, &packet);
    link().partition.group(group.into())
}

fn ask_for_peer(rig: &mut Rig) -> Mgid {
    rig.host_sends(
        [HOST_MAC, Mac::BROADCAST],
        ethernet::ARP,
        &arp_request(HOST_MAC, HOST_IP, PEER_IP),
    );
    link().partition.broadcast()
}

#[test]
fn arp_and_solicitations_leave_after_4200_groups_and_a_scan_of_the_subnet() {
    let mut rig = Rig::new();
    send_to_groups(&mut rig, 4200);
    assert_eq!(rig.count("tx_backlog_full"), 4200 - limits::GROUPS_SENT_TO as u64);
    rig.to_fabric.clear();
    let mut groups: Vec<_> = (1..3000).map(|number| solicit(&mut rig, number)).collect();
    groups.push(ask_for_peer(&mut rig));
    assert!(rig.to_fabric.iter().map(|(to, _)| to.gid).eq(groups.into_iter().map(Into::into)));
}

#[test]
fn they_find_room_to_wait_while_the_sa_has_yet_to_answer_for_those_groups() {
    let mut rig = Rig::new();
    rig.sa_answers = false;
    send_to_groups(&mut rig, 4200);
    for mgid in [ask_for_peer(&mut rig), solicit(&mut rig, 2)] {
        rig.forwarder.handle_group_route(at(rig.time), mgid, Some(Default::default()));
    }
    send_to_groups(&mut rig, 1);
    assert_eq!(rig.to_fabric.len(), 2);
}

#[test]
fn the_first_packet_to_a_new_peer_finds_room_to_wait_too() {
    let mut rig = Rig::new();
    rig.sa_answers = false;
    send_to_groups(&mut rig, 4200);
    rig.sa_answers = true;
    let peer = rig.learn_peer(PEER, PEER_IP);
    let packet = udp([HOST_IP, PEER_IP], [1, 2], b"");
    rig.host_sends([HOST_MAC, peer], ethernet::IPV4, &packet);
    assert_eq!(rig.to_fabric, [(PEER, packet)]);
}

#[test]
fn an_arp_reply_gets_its_path_query_when_data_has_used_up_the_others() {
    let mut rig = Rig::new();
    rig.sa_answers = false;
    for port in 10..1200 {
        let mac = rig.learn_peer(address(port, 0x48), [10, 0, 9, 9]);
        rig.host_sends(
            [HOST_MAC, mac],
            ethernet::IPV4,
            &udp([HOST_IP, [10, 0, 9, 9]], [1, 2], b""),
        );
    }
    assert_eq!(rig.reports.len(), limits::PATH_QUERIES);
    let peer = rig.learn_peer(PEER, PEER_IP);
    rig.host_sends([HOST_MAC, peer], ethernet::ARP, &arp_reply(HOST_MAC, HOST_IP, peer, PEER_IP));
    assert!(matches!(rig.reports.last(), Some(Report::NeedPath(PEER))));
}

#[test]
fn both_qps_of_a_port_are_reached_while_the_sa_is_silent() {
    let (mut rig, second) = (Rig::new(), address(2, 0x49));
    let ping = |rig: &mut Rig, mac| {
        rig.host_sends([HOST_MAC, mac], ethernet::IPV4, &udp([HOST_IP, PEER_IP], [1, 2], b""));
        rig.to_fabric.pop().map(|(to, _)| to)
    };
    let first_mac = rig.learn_peer(PEER, PEER_IP);
    assert_eq!(ping(&mut rig, first_mac), Some(PEER));
    rig.sa_answers = false;
    let second_mac = rig.learn_peer(second, [10, 0, 0, 3]);
    for _ in 0..5 {
        rig.advance(30_000);
        assert_eq!(
            [ping(&mut rig, first_mac), ping(&mut rig, second_mac)],
            [Some(PEER), Some(second)]
        );
    }
}
