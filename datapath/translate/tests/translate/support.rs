//! Captured packets, and a builder and checker of packets that are not ours.

use std::net::Ipv6Addr;

use etherparse::checksum::Sum16BitWords;
use etherparse::{NetSlice, SlicedPacket, TransportSlice};
use ipoib_translate::ip::{Kind, Summary};
use ipoib_translate::{Origin, ethernet};
use proptest::test_runner::{Config, RngSeed};
use wire::{Gid, Guid, LinkAddr, Mac, Qpn};

pub const MAC: Mac = Mac([0x02, 0x11, 0x22, 0x33, 0x44, 0x55]);
pub const GUID_1: Guid = Guid(0x0014_05a1_b2c3_0011);
pub const GUID_2: Guid = Guid(0x0014_05a1_b2c3_0021);

pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(4391), failure_persistence: None, ..Config::default() }
}

pub struct Captured {
    pub ether_type: u16,
    pub packet: Vec<u8>,
    pub origin: Origin,
}

impl Captured {
    pub fn sender(&self, guid: Guid) -> LinkAddr {
        LinkAddr { qpn: self.origin.qpn, gid: Gid::new(Gid::DEFAULT_PREFIX, guid) }
    }
}

/// The IPoIB packets of a capture.
pub fn captured(name: &str) -> Vec<Captured> {
    let datagrams = vectors::capture(name).into_iter().filter(|packet| !packet.is_mad());
    datagrams
        .map(|datagram| Captured {
            ether_type: u16::from_be_bytes([datagram.payload[0], datagram.payload[1]]),
            packet: datagram.payload[4..].to_vec(),
            origin: Origin {
                qpn: Qpn(datagram.source_qpn),
                gid: datagram.grh.map(|grh| Gid(grh[8..24].try_into().unwrap())),
            },
        })
        .collect()
}

pub fn captured_of(name: &str, kind: Kind) -> Vec<Captured> {
    let mut all = captured(name);
    all.retain(|it| {
        it.ether_type != ethernet::ARP
            && Summary::parse(it.ether_type, &it.packet).unwrap().kind == kind
    });
    assert!(!all.is_empty(), "{name} has no {kind:?}");
    all
}

/// Spaces are ignored.
pub fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<_> = text.chars().filter_map(|digit| digit.to_digit(16)).collect();
    digits.chunks(2).map(|pair| u8::try_from(pair[0] << 4 | pair[1]).unwrap()).collect()
}

pub fn v6(text: &str) -> Ipv6Addr {
    text.parse().unwrap()
}

/// What a builder appends to a buffer that is already in use.
pub fn appended<T>(build: impl FnOnce(&mut Vec<u8>) -> T) -> (T, Vec<u8>) {
    let mut out = vec![0xa5; 7];
    let result = build(&mut out);
    assert_eq!(out[..7], [0xa5; 7]);
    (result, out.split_off(7))
}

pub fn checksum(bytes: &[u8]) -> [u8; 2] {
    Sum16BitWords::new().add_slice(bytes).ones_complement().to_ne_bytes()
}

/// An IPv6 packet with hop limit 255 around an ICMPv6 message, whose checksum is filled in.
pub fn icmpv6(source: &str, destination: &str, hop_by_hop: &[u8], message: &[u8]) -> Vec<u8> {
    let addresses = [v6(source).octets(), v6(destination).octets()].concat();
    let len = u16::try_from(message.len()).unwrap().to_be_bytes();
    let sum = checksum(&[&addresses, &len[..], &[0, 58], &message[..2], &message[4..]].concat());
    let [high, low] = u16::try_from(hop_by_hop.len() + message.len()).unwrap().to_be_bytes();
    let head = [0x60, 0, 0, 0, high, low, if hop_by_hop.is_empty() { 58 } else { 0 }, 255];
    [&head[..], &addresses, hop_by_hop, &message[..2], &sum, &message[4..]].concat()
}

/// Has etherparse check the lengths and checksums of a UDP, ICMP or ICMPv6 packet.
pub fn assert_sound(packet: &[u8]) {
    let sliced = SlicedPacket::from_ip(packet).unwrap();
    match (sliced.net.unwrap(), sliced.transport.unwrap()) {
        (NetSlice::Ipv4(ip), transport) => {
            let header = ip.header().to_header();
            assert_eq!(usize::from(header.total_len), packet.len());
            assert_eq!(header.header_checksum, header.calc_header_checksum());
            if let TransportSlice::Udp(udp) = transport {
                let sum = udp.to_header().calc_checksum_ipv4(&header, udp.payload());
                assert_eq!((udp.slice(), Ok(udp.checksum())), (ip.payload().payload, sum));
            } else {
                assert_eq!(checksum(ip.payload().payload), [0, 0]);
            }
        }
        (NetSlice::Ipv6(ip), TransportSlice::Icmpv6(icmp)) => {
            let header = ip.header();
            assert_eq!(usize::from(header.payload_length()) + 40, packet.len());
            assert!(icmp.is_checksum_valid(header.source(), header.destination()));
        }
        other => panic!("unexpected {other:?}"),
    }
}
