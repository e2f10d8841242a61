use ipoib_translate::ip::Kind::NeighbourDiscovery;
use ipoib_translate::ndp::{self, Kind, Message};
use ipoib_translate::{Hardware, Malformed, Origin};
use proptest::prelude::*;
use wire::{Gid, Guid, LinkAddr, Mac, Qpn};

use crate::support::*;

const MTU: usize = 2044;
const ADVERTISEMENT: &str = "86 00 0000 40 00 0708 00000000 00000000";
const TARGET: &str = "fd000000000000000000000000000001";
const MAC_OPTION: &str = "01 01 021122334455";

fn packet(message: &[&str]) -> Vec<u8> {
    icmpv6("fe80::1", "fe80::2", &[], &hex(&message.concat()))
}

fn rewritten<From: Hardware, To: Hardware>(packet: &[u8], address: Option<To>) -> Vec<u8> {
    let message = Message::<From>::parse(packet, None).unwrap();
    let (_, out) = appended(|out| message.rewrite(address, MTU, out));
    assert_sound(&out);
    out
}

#[test]
fn reads_what_linux_sends() {
    let packets = captured_of("ipv6-ns-na-icmp", NeighbourDiscovery);
    let expected = [
        (Kind::NeighbourSolicitation, GUID_2, false),
        (Kind::NeighbourAdvertisement, GUID_1, true),
    ];
    for (it, (kind, guid, is_router)) in packets.iter().zip(expected) {
        let message = Message::parse(&it.packet, Some(it.origin)).unwrap();
        assert_eq!((message.kind, message.target), (kind, Some(v6("fd00::1"))));
        assert_eq!(message.address, Some(it.sender(guid)));
        assert_eq!((message.is_from_router(), message.is_dad_probe()), (is_router, false));
    }
}

#[test]
fn what_we_build_becomes_what_linux_sends() {
    let solicitation = &captured_of("ipv6-ns-na-icmp", NeighbourDiscovery)[0];
    let defence = &captured_of("ipv6-dad-conflict", NeighbourDiscovery)[1];
    let (source, target) = (v6("fd00::214:5a1:b2c3:21"), v6("fd00::1"));
    let cases = [
        (solicitation, GUID_2, appended(|out| ndp::solicitation(source, target, MAC, out))),
        (defence, GUID_1, appended(|out| ndp::advertisement(target, MAC, true, out))),
    ];
    for (linux, guid, (group, built)) in cases {
        assert_sound(&built);
        assert_eq!(group.octets(), linux.packet[24..40]);
        assert_eq!(built, rewritten::<LinkAddr, _>(&linux.packet, Some(MAC)));

        let ours = rewritten::<Mac, _>(&built, Some(linux.sender(guid)));
        let mut expected = linux.packet.clone();
        // Linux sets the connected-mode flag, and the checksum differs with it.
        expected[68] = 0;
        expected[42..44].copy_from_slice(&ours[42..44]);
        assert_eq!(ours, expected);
    }
}

#[test]
fn a_hosts_advertisement_only_overrides() {
    let (_, built) = appended(|out| ndp::advertisement(v6("fd00::1"), MAC, false, out));
    let message = hex(&["88 00 0000 20000000", TARGET, "02 01 021122334455"].concat());
    assert_eq!(built, icmpv6("fd00::1", "ff02::1", &[], &message));
}

#[test]
fn a_dad_probe_keeps_its_nonce_and_gains_no_address() {
    let probe = &captured_of("ipv6-dad-conflict", NeighbourDiscovery)[0].packet;
    let message = Message::<LinkAddr>::parse(probe, None).unwrap();
    assert!(message.is_dad_probe() && message.address.is_none());
    assert_eq!(&rewritten::<LinkAddr, _>(probe, Some(MAC)), probe);

    let (_, built) = appended(|out| ndp::solicitation(v6("::"), v6("fd00::1"), MAC, out));
    assert!(Message::<Mac>::parse(&built, None).unwrap().is_dad_probe());
}

#[test]
fn dnsmasqs_advertisements_keep_their_prefix_and_name_the_router() {
    let mut packets = captured_of("ipv6-dad-rs-ra", NeighbourDiscovery);
    packets.retain(|it| it.packet[40] == 134);
    assert_eq!(packets.len(), 2);
    for it in packets {
        for origin in [None, Some(it.origin)] {
            let message = Message::parse(&it.packet, origin).unwrap();
            assert_eq!((message.address, message.target), (Some(it.sender(GUID_1)), None));
        }
        let out = rewritten::<LinkAddr, _>(&it.packet, Some(MAC));
        assert_eq!(out[44..], [&it.packet[44..96], &hex(MAC_OPTION)].concat());
    }
}

fn read_option(body: &[&[u8]], origin: Option<Origin>) -> Option<LinkAddr> {
    let message = [hex(ADVERTISEMENT), vec![1, 3], body.concat()].concat();
    Message::parse(&icmpv6("fe80::1", "ff02::1", &[], &message), origin).unwrap().address
}

proptest! {
    #![proptest_config(seeded())]

    /// With zeros at both ends, the padding alone cannot tell the layouts apart.
    #[test]
    fn either_padding_gives_the_address(
        qpn in prop_oneof![2..0x1_0000_u32, 2..0xff_ffff_u32],
        prefix in prop_oneof![Just(Gid::DEFAULT_PREFIX), Just(0xfec0 << 48), Just(0x2001_0db8 << 32)],
        guid in any::<u64>().prop_flat_map(|guid| prop_oneof![Just(guid), Just(guid << 16)]),
        has_grh: bool,
    ) {
        let address = LinkAddr { qpn: Qpn(qpn), gid: Gid::new(prefix, Guid(guid)) };
        let origin = Origin { qpn: address.qpn, gid: has_grh.then_some(address.gid) };
        let bytes = address.to_bytes();
        for body in [[&[0, 0], &bytes[..]], [&bytes[..], &[0, 0]]] {
            prop_assert_eq!(read_option(&body, Some(origin)), Some(address));
            if prefix >> 56 == 0xfe {
                prop_assert_eq!(read_option(&body, None), Some(address));
            }
        }
    }

    #[test]
    fn no_damaged_message_is_accepted(at in 4..88_usize, flip in 1..=255_u8) {
        let mut packet = captured_of("ipv6-ns-na-icmp", NeighbourDiscovery).remove(0).packet;
        packet[at] ^= flip;
        prop_assert!(Message::<LinkAddr>::parse(&packet, None).is_err());
    }
}

#[test]
fn a_redirect_names_a_third_party_and_keeps_its_quote() {
    let fixed = ["89 00 0000 00000000", TARGET, TARGET].concat();
    let quote = "04 02 000000000000 6000000000003b40";
    let third = LinkAddr { qpn: Qpn(0x48), gid: Gid::new(Gid::DEFAULT_PREFIX, Guid(0x1_0000)) };
    let option = "02 03 0000 00000048 fe80000000000000 0000000000010000";
    let out = rewritten::<Mac, _>(&packet(&[&fixed, "02 01 021122334455", quote]), Some(third));
    assert_eq!(out, packet(&[&fixed, option, quote]));
    let router = Origin { qpn: Qpn(0x99), gid: None };
    assert_eq!(Message::parse(&out, Some(router)).unwrap().address, Some(third));
}

#[test]
fn an_advertised_mtu_is_only_lowered() {
    let with_mtu = |mtu: u32| packet(&[ADVERTISEMENT, &format!("05 01 0000 {mtu:08x}")]);
    for (advertised, expected) in [(9000, 2044), (1500, 1500)] {
        assert_eq!(rewritten::<Mac, LinkAddr>(&with_mtu(advertised), None), with_mtu(expected));
    }
}

#[test]
fn unwanted_repeated_and_misplaced_addresses_are_dropped() {
    let crowded = packet(&[ADVERTISEMENT, "02 01 020000000001", MAC_OPTION, "01 01 020000000002"]);
    assert_eq!(Message::parse(&crowded, None).unwrap().address, Some(MAC));
    assert_eq!(rewritten::<Mac, _>(&crowded, Some(MAC)), packet(&[ADVERTISEMENT, MAC_OPTION]));
    assert_eq!(rewritten::<Mac, LinkAddr>(&crowded, None), packet(&[ADVERTISEMENT]));
}

#[test]
fn refuses_what_rfc_4861_does() {
    use Malformed::{Invalid, Truncated};
    let mut forwarded = packet(&[ADVERTISEMENT]);
    forwarded[7] = 254;
    let solicitation = hex(&["87 00 0000 00000000", TARGET, MAC_OPTION].concat());
    for (why, packet, error) in [
        ("hop limit", forwarded, Invalid),
        ("code", packet(&["85 01 0000 00000000"]), Invalid),
        ("echo", packet(&["80 00 0000 00000000"]), Invalid),
        ("no target", packet(&["87 00 0000 00000000"]), Truncated),
        ("group target", packet(&["87 00 0000 00000000 ff02", &TARGET[4..]]), Invalid),
        ("empty option", packet(&[ADVERTISEMENT, "03 00 000000000000"]), Invalid),
        ("long option", packet(&[ADVERTISEMENT, "03 02 000000000000"]), Truncated),
        ("address length", packet(&[ADVERTISEMENT, "01 03 000000000000", TARGET]), Invalid),
        ("probe with address", icmpv6("::", "ff02::1:ff00:1", &[], &solicitation), Invalid),
    ] {
        assert_eq!(Message::<Mac>::parse(&packet, None).err(), Some(error), "{why}");
    }
}
