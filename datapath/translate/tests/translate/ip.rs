use etherparse::{IpSlice, PacketBuilder};
use ipoib_translate::Malformed;
use ipoib_translate::ethernet::{self, Header};
use ipoib_translate::ip::{Kind, Summary};
use wire::Mac;

use crate::support::{MAC, captured, hex};

fn udp(source: u16, destination: u16) -> Vec<u8> {
    let mut packet = Vec::new();
    let builder = PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).udp(source, destination);
    builder.write(&mut packet, b"payload").unwrap();
    packet
}

fn kind(packet: &[u8]) -> Result<Kind, Malformed> {
    Summary::parse(ethernet::IPV4, packet).map(|summary| summary.kind)
}

#[test]
fn ethernet_header() {
    let frame = hex("ffffffffffff 021122334455 0806");
    let header = Header { destination: Mac::BROADCAST, source: MAC, ether_type: ethernet::ARP };
    assert_eq!(Header::parse(&frame), Ok(header));
    assert_eq!(header.to_bytes()[..], frame);
    assert_eq!(Header::parse(&frame[..13]), Err(Malformed::Truncated));
}

#[test]
fn agrees_with_etherparse_cuts_padding_and_refuses_what_is_cut_off() {
    let all = vectors::names().into_iter().flat_map(|name| captured(&name));
    let packets: Vec<_> = all.filter(|it| it.ether_type != ethernet::ARP).collect();
    assert!(packets.len() > 30);
    for it in packets {
        let ours = Summary::parse(it.ether_type, &[&it.packet[..], &[0; 9]].concat()).unwrap();
        let theirs = IpSlice::from_slice(&it.packet).unwrap();
        assert_eq!(
            (ours.source, ours.destination, ours.len),
            (theirs.source_addr(), theirs.destination_addr(), it.packet.len())
        );
        for len in 0..it.packet.len() {
            assert_eq!(Summary::parse(it.ether_type, &it.packet[..len]), Err(Malformed::Truncated));
        }
    }
}

#[test]
fn sorts_the_captures_as_tshark_does() {
    use Kind::{Data, Dhcp, Membership as Mld, NeighbourDiscovery as Nd};
    let kinds = |name| -> Vec<_> {
        let packets = captured(name).into_iter().filter(|it| it.ether_type != ethernet::ARP);
        packets.map(|it| Summary::parse(it.ether_type, &it.packet).unwrap().kind).collect()
    };
    assert_eq!(kinds("ipv6-dad-rs-ra"), [Mld, Mld, Nd, Mld, Nd, Nd, Mld, Nd, Nd]);
    assert_eq!(kinds("ipv6-ns-na-icmp"), [Nd, Nd, Data, Data, Data, Data]);
    assert_eq!(kinds("ipv4-multicast-join"), [Kind::Membership; 2]);
    assert_eq!(kinds("arp-path-icmp"), [Data; 4]);
    assert_eq!(kinds("dhcp"), [Dhcp; 4]);
}

#[test]
fn dhcp_is_whole_and_has_a_client_at_one_end() {
    assert_eq!(kind(&udp(68, 67)), Ok(Kind::Dhcp));
    assert_eq!(kind(&udp(67, 68)), Ok(Kind::Dhcp));
    for (source, destination) in [(67, 67), (68, 68), (68 + 256, 67), (4000, 67)] {
        assert_eq!(kind(&udp(source, destination)), Ok(Kind::Data));
    }
    for fragment in [[0x20, 0], [0, 1]] {
        let mut packet = udp(68, 67);
        packet[6..8].copy_from_slice(&fragment);
        assert_eq!(kind(&packet), Ok(Kind::Data));
    }
}

#[test]
fn refuses_a_wrong_version_or_header_length() {
    for first in [0x44, 0x4f, 0x65] {
        assert_eq!(kind(&[&[first], &udp(1, 2)[1..]].concat()), Err(Malformed::Invalid));
    }
    let padded = [udp(1, 2), vec![0; 40]].concat();
    assert_eq!(Summary::parse(ethernet::IPV6, &padded), Err(Malformed::Invalid));
    assert_eq!(Summary::parse(0x8100, &padded), Err(Malformed::Invalid));
}
