//! IP groups to MGIDs (RFC 4391, 4) and to Ethernet addresses (RFC 1112, 6.4; RFC 2464, 7).

use ipoib_wire::ipoib::{Partition, interface_id};
use ipoib_wire::{Guid, Lid, Mac, Mgid, PKey, Rate};

/// The group, the link's P_Key and scope, the MGID and the MAC. Those with P_Key 0x8000 are the
/// RFC's own examples.
const GROUPS: &[(&str, u16, u8, &str, &str)] = &[
    ("224.0.0.1", 0xffff, 2, "ff12:401b:ffff::1", "01:00:5e:00:00:01"),
    ("224.0.0.2", 0x8000, 2, "ff12:401b:8000::2", "01:00:5e:00:00:02"),
    ("224.0.0.251", 0xffff, 2, "ff12:401b:ffff::fb", "01:00:5e:00:00:fb"),
    ("239.255.255.250", 0xffff, 2, "ff12:401b:ffff::fff:fffa", "01:00:5e:7f:ff:fa"),
    ("224.1.2.3", 0xffff, 2, "ff12:401b:ffff::1:203", "01:00:5e:01:02:03"),
    ("239.129.2.3", 0xffff, 2, "ff12:401b:ffff::f81:203", "01:00:5e:01:02:03"),
    ("239.1.2.3", 0x8001, 5, "ff15:401b:8001::f01:203", "01:00:5e:01:02:03"),
    ("ff02::1", 0xffff, 2, "ff12:601b:ffff::1", "33:33:00:00:00:01"),
    ("ff02::2", 0x8000, 2, "ff12:601b:8000::2", "33:33:00:00:00:02"),
    ("ff05::2", 0xffff, 2, "ff12:601b:ffff::2", "33:33:00:00:00:02"),
    ("ff02::1:ff28:581", 0xffff, 2, "ff12:601b:ffff::1:ff28:581", "33:33:ff:28:05:81"),
    ("ff05::1:3", 0xffff, 2, "ff12:601b:ffff::1:3", "33:33:00:01:00:03"),
    (
        "ff3e:30:2001:db8:1:2:8000:1234",
        0xffff,
        2,
        "ff12:601b:ffff:db8:1:2:8000:1234",
        "33:33:80:00:12:34",
    ),
];

#[test]
fn ip_groups() {
    for &(group, pkey, scope, mgid, mac) in GROUPS {
        let (group, link) = (group.parse().unwrap(), Partition::with_scope(PKey(pkey), scope));
        assert_eq!(link.group(group).to_string(), mgid);
        assert_eq!(Partition::of(mgid.parse().unwrap()), Some(link));
        assert_eq!(Mac::of_group(group).to_string(), mac);
    }
}

#[test]
fn broadcast_keeps_all_32_bits_and_a_limited_member_names_the_full_key() {
    let link = Partition::new(PKey(0x0001));
    assert_eq!(link.broadcast().to_string(), "ff12:401b:8001::ffff:ffff");
    assert_eq!(link.group([255; 4].into()), link.broadcast());
}

#[test]
fn other_gids_are_on_no_link() {
    assert_eq!(Partition::of("ff12:a01b:ffff::1".parse().unwrap()), None);
    assert_eq!(Partition::of("::".parse().unwrap()), None);
    assert!("fe80::1".parse::<Mgid>().is_err());
}

#[test]
fn the_interface_id_sets_the_universal_bit_and_never_clears_it() {
    assert_eq!(interface_id(Guid(0xf452_1403_0028_0581)), 0xf652_1403_0028_0581);
    assert_eq!(interface_id(Guid(0xf652_1403_0028_0581)), 0xf652_1403_0028_0581);
}

#[test]
fn lid_ranges() {
    let lids = [0, 1, 0xbfff, 0xc000, 0xfffe, 0xffff].map(Lid);
    assert_eq!(lids.map(Lid::is_unicast), [false, true, true, false, false, false]);
    assert_eq!(lids.map(Lid::is_multicast), [false, false, false, true, true, false]);
}

#[test]
fn rate_codes_are_those_of_libibverbs() {
    let cases = [(2, 2_500), (5, 5_000), (7, 40_000), (12, 56_000), (16, 100_000), (21, 400_000)];
    for (code, mbps) in cases {
        assert_eq!((Rate(code).mbps(), Rate::from_mbps(mbps)), (Some(mbps), Some(Rate(code))));
    }
    assert_eq!([0, 1, 63].map(|code| Rate(code).mbps()), [None; 3]);
}
