//! A guest receives through a QP of its own, and reaches the host through the TAP.

use std::sync::mpsc;

use ipoib_datapath::{Command, NeighbourKind};
use offload::VnetHeader;
use translate::ethernet;
use wire::{Mac, Qpn};

use crate::rig::*;

const GUEST_IP: [u8; 4] = [10, 0, 0, 7];
const GUEST_MAC: Mac = Mac([2, 0, 0, 0, 0, 7]);

/// Has the guest send a datagram to the host, and returns its QPN.
fn add_guest(rig: &Rig) -> Qpn {
    let frame = udp_frame([GUEST_MAC, HOST_MAC], [GUEST_IP, HOST_IP], b"hello");
    rig.host_sends(VnetHeader::default(), &frame);
    let (header, packet) = rig.frame_for_host();
    assert_eq!((header.destination, &packet[..]), (HOST_MAC, &frame[ethernet::Header::LEN..]));
    let mut qpn = None;
    wait_until(|| {
        let (reply, answer) = mpsc::channel();
        rig.thread.send(Command::Neighbours(Box::new(move |all| drop(reply.send(all)))));
        qpn = answer.recv().unwrap().into_iter().find_map(|row| match row.kind {
            NeighbourKind::Guest { qpn } => qpn,
            NeighbourKind::Peer { .. } => None,
        });
        qpn.is_some()
    });
    qpn.unwrap()
}

#[test]
fn one_flow_to_two_qps_is_not_merged() {
    let rig = Rig::new();
    let (guest, host) = (add_guest(&rig), rig.link.address.qpn);
    let packet = udp_from_peer([10, 9, 0, 1], &[0; 100]);
    rig.while_paused(|| {
        [guest, host, guest]
            .into_iter()
            .for_each(|qpn| rig.peer_sends_to(qpn, ethernet::IPV4, &packet));
    });
    let frames = [(); 2].map(|()| rig.frame_for_host());
    let sizes = frames.map(|(header, packet)| (header.destination, packet.len()));
    assert_eq!(sizes, [(GUEST_MAC, packet.len() + 100), (HOST_MAC, packet.len())]);
}

#[test]
fn a_super_packet_is_turned_back_whole() {
    let rig = Rig::new();
    add_guest(&rig);
    let (offloads, frame) = super_packet(GUEST_MAC, 20, 1000);
    rig.host_sends(offloads, &frame);
    let (header, packet) = rig.frame_for_host();
    assert_eq!((header.destination, &packet[..]), (GUEST_MAC, &frame[ethernet::Header::LEN..]));
}
