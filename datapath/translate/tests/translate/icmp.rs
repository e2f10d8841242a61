use etherparse::icmpv4::DestUnreachableHeader::FragmentationNeeded;
use etherparse::{Icmpv4Type, Icmpv6Type, IpSlice, PacketBuilder, SlicedPacket, TransportSlice};

use crate::support::{appended, assert_sound, hex, icmpv6, v6};

fn too_big(packet: &[u8]) -> Option<Vec<u8>> {
    let (answered, error) =
        appended(|out| ipoib_translate::icmp::too_big(packet, 2044, v6("fe80::9"), out));
    assert_eq!(answered, !error.is_empty());
    answered.then_some(error).inspect(|error| assert_sound(error))
}

fn route(packet: &[u8]) -> String {
    let ip = IpSlice::from_slice(packet).unwrap();
    format!("{} > {}", ip.source_addr(), ip.destination_addr())
}

fn ping_v4() -> Vec<u8> {
    let mut packet = Vec::new();
    let builder = PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).icmpv4_echo_request(1, 1);
    builder.write(&mut packet, &[7; 3000]).unwrap();
    packet
}

fn message_v6(source: &str, destination: &str, extensions: &str, icmp_type: u8) -> Vec<u8> {
    icmpv6(source, destination, &hex(extensions), &[vec![icmp_type], vec![0; 3000]].concat())
}

#[test]
fn ipv4_gets_fragmentation_needed() {
    let error = too_big(&ping_v4()).unwrap();
    assert_eq!((route(&error).as_str(), error.len()), ("10.0.0.2 > 10.0.0.1", 576));
    let transport = SlicedPacket::from_ip(&error).unwrap().transport;
    let Some(TransportSlice::Icmpv4(icmp)) = transport else { panic!("not ICMP") };
    let expected = Icmpv4Type::DestinationUnreachable(FragmentationNeeded { next_hop_mtu: 2044 });
    assert_eq!((icmp.icmp_type(), icmp.payload()), (expected, &ping_v4()[..548]));
}

#[test]
fn ipv6_gets_packet_too_big_and_never_from_a_group() {
    for (destination, source) in [("fd00::2", "fd00::2"), ("ff05::7", "fe80::9")] {
        let packet = message_v6("fd00::1", destination, "", 128);
        let error = too_big(&packet).unwrap();
        assert_eq!((route(&error), error.len()), (format!("{source} > fd00::1"), 1280));
        let transport = SlicedPacket::from_ip(&error).unwrap().transport;
        let Some(TransportSlice::Icmpv6(icmp)) = transport else { panic!("not ICMPv6") };
        let expected = Icmpv6Type::PacketTooBig { mtu: 2044 };
        assert_eq!((icmp.icmp_type(), icmp.payload()), (expected, &packet[..1232]));
    }
}

#[test]
fn ipv4_is_silent_where_rfc_1812_says() {
    for (why, at, bytes) in [
        ("may be fragmented", 6, "0000"),
        ("later fragment", 6, "4001"),
        ("no source", 12, "00000000"),
        ("from a group", 12, "e0000001"),
        ("multicast", 16, "ef010203"),
        ("broadcast", 16, "ffffffff"),
        ("unreachable", 20, "03"),
        ("time exceeded", 20, "0b"),
        ("cut off", 2, "ffff"),
    ] {
        let (mut packet, bytes) = (ping_v4(), hex(bytes));
        packet[at..][..bytes.len()].copy_from_slice(&bytes);
        assert_eq!(too_big(&packet), None, "{why}");
    }
}

#[test]
fn ipv6_is_silent_where_rfc_4443_says() {
    let fragment = |offset: &str| format!("2c 00 010400000000  3a 00 {offset} 00000001");
    let answers = |source, extensions: &str, icmp_type| {
        too_big(&message_v6(source, "fd00::2", extensions, icmp_type)).is_some()
    };
    assert!(answers("fd00::1", &fragment("0001"), 128));
    assert!(!answers("fd00::1", &fragment("0009"), 128));
    assert!(!answers("fd00::1", &fragment("0001"), 1));
    assert!(!answers("fd00::1", "", 2));
    assert!(!answers("fd00::1", "", 137));
    assert!(!answers("::", "", 128));
    assert!(!answers("ff02::1", "", 128));
}
