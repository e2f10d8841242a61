//! What crosses, in which form, and what is dropped.

use etherparse::{Icmpv4Type, SlicedPacket, TransportSlice, icmpv4::DestUnreachableHeader};
use ipoib_datapath::{Counter, macs};
use offload::VnetHeader;
use translate::ethernet;
use wire::Mac;

use crate::rig::{
    HOST_IP, HOST_MAC, MTU, PEER_IP, Rig, super_packet, udp_frame, udp_from_peer, udp_to_peer,
};

#[test]
fn a_packet_crosses_unchanged_behind_the_ipoib_header() {
    let mut rig = Rig::new();
    let frame = udp_to_peer(rig.connect(), &[9; MTU - 28]);
    rig.host_sends(VnetHeader::default(), &frame);
    assert_eq!(rig.datagram_for_peer(), [&[0x08, 0x00, 0, 0], &frame[14..]].concat());
}

#[test]
fn segments_carry_the_payload_with_checksums_that_hold() {
    let mut rig = Rig::new();
    let (offloads, frame) = super_packet(rig.connect(), 30, 2004);
    rig.host_sends(offloads, &frame);
    let mut payload = Vec::new();
    for _ in 0..30 {
        let datagram = rig.datagram_for_peer();
        let Some(TransportSlice::Tcp(tcp)) =
            SlicedPacket::from_ip(&datagram[4..]).unwrap().transport
        else {
            panic!("not TCP");
        };
        assert_eq!(tcp.checksum(), tcp.calc_checksum_ipv4(HOST_IP, PEER_IP).unwrap());
        assert_eq!(tcp.sequence_number() as usize, payload.len());
        payload.extend_from_slice(tcp.payload());
    }
    assert_eq!(payload, frame[54..]);
}

#[test]
fn an_unknown_sender_is_delivered_and_a_known_one_is_named() {
    let rig = Rig::new();
    let packet = udp_from_peer(HOST_IP, b"hello");
    rig.peer_sends(ethernet::IPV4, &packet);
    let (unknown, delivered) = rig.frame_for_host();
    assert_eq!((unknown.destination, &delivered), (HOST_MAC, &packet));
    let peer = rig.learn_peer();
    rig.peer_sends(ethernet::IPV4, &packet);
    assert_eq!(rig.frame_for_host().0.source, peer);
    assert!(macs::is_peer_kind(peer) && peer != unknown.source);
    assert_eq!(rig.stats().counters[Counter::RxUnknownSender], 1);
}

#[test]
fn what_exceeds_the_mtu_is_answered_and_never_sent() {
    let mut rig = Rig::new();
    let peer = rig.connect();
    for (offloads, frame) in
        [(VnetHeader::default(), udp_to_peer(peer, &[0; MTU - 27])), super_packet(peer, 2, 2005)]
    {
        rig.host_sends(offloads, &frame);
        let reply = rig.frame_for_host().1;
        let Some(TransportSlice::Icmpv4(icmp)) = SlicedPacket::from_ip(&reply).unwrap().transport
        else {
            panic!("not ICMP");
        };
        let too_big =
            DestUnreachableHeader::FragmentationNeeded { next_hop_mtu: MTU.try_into().unwrap() };
        assert_eq!(icmp.icmp_type(), Icmpv4Type::DestinationUnreachable(too_big));
    }
    rig.await_drops(Counter::TxOverMtu, 2);
    assert_eq!(rig.stats().counters[Counter::TxPackets], 1);
}

#[test]
fn frames_that_cannot_cross_are_counted() {
    let mut rig = Rig::new();
    let peer = rig.connect();
    let with_type = |ether_type| {
        let header = ethernet::Header { destination: Mac::BROADCAST, source: HOST_MAC, ether_type };
        [&header.to_bytes()[..], &[0; 46]].concat()
    };
    let (vlan, lldp, stp_length) = (0x8100, 0x88cc, 38);
    let plain = [
        with_type(vlan),
        with_type(lldp),
        with_type(stp_length),
        with_type(ethernet::ARP),
        udp_to_peer(peer, b"cut")[..30].to_vec(),
        udp_to_peer(Mac([2, 0, 0, 0, 0, 9]), b"flooded"),
        udp_frame([peer, Mac::BROADCAST], [PEER_IP, HOST_IP], b"looped"),
    ];
    plain.iter().for_each(|frame| rig.host_sends(VnetHeader::default(), frame));
    let (offloads, frame) = super_packet(peer, 129, 100);
    rig.host_sends(offloads, &frame);
    rig.await_drops(Counter::TxUnsupported, 3);
    rig.await_drops(Counter::TxMalformed, 2);
    rig.await_drops(Counter::TxNotForFabric, 1);
    rig.await_drops(Counter::TxReflected, 1);
    rig.await_drops(Counter::TxTooManySegments, 1);
}

#[test]
fn damaged_input_from_either_side_stops_nothing() {
    let mut rig = Rig::new();
    let peer = rig.connect();
    let mut random = fastrand::Rng::with_seed(4391);
    let (offloads, frame) = super_packet(Mac([2, 0, 0, 0, 0, 9]), 3, 40);
    let outbound = [&offloads.to_bytes()[..], &frame].concat();
    let mut damage = |bytes: &[u8]| {
        let mut bytes = bytes[..random.usize(VnetHeader::LEN..=bytes.len())].to_vec();
        for _ in 0..3 {
            let position = random.usize(..bytes.len());
            bytes[position] = random.u8(..);
        }
        bytes
    };
    for _ in 0..2000 {
        let bytes = damage(&outbound);
        let (offloads, frame) = bytes.split_first_chunk().unwrap();
        rig.host_sends(VnetHeader::parse(offloads), frame);
    }
    for _ in 0..500 {
        rig.peer_sends(ethernet::ARP, &damage(&udp_from_peer(HOST_IP, &[0; 60])));
    }
    rig.await_drops(Counter::RxMalformed, 500);
    rig.host_sends(VnetHeader::default(), &udp_to_peer(peer, b"still here"));
    assert!(rig.datagram_for_peer().ends_with(b"still here"));
}
