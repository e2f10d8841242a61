use std::net::{IpAddr, Ipv4Addr};
use std::time::Duration;

use etherparse::{IpNumber, Ipv4Header};
use ipoib_translate::Malformed;
use ipoib_translate::ip::Kind;
use ipoib_translate::membership::Interest::{self, Listening, MaybeLeft};
use ipoib_translate::membership::{Timing, igmp_query, mld_query, parse};

use crate::support::*;

const GROUP_V4: Ipv4Addr = Ipv4Addr::new(239, 1, 2, 3);
const GROUP_V6: &str = "ff05 0000 0000 0000 0000 0000 0000 0007";
const DEFAULTS: Timing =
    Timing { max_response: Duration::from_secs(10), interval: Duration::from_secs(125) };

fn igmp(message: &str) -> Vec<u8> {
    let mut message = hex(message);
    let sum = checksum(&message);
    message[2..4].copy_from_slice(&sum);
    let len = u16::try_from(message.len()).unwrap();
    let header = Ipv4Header::new(len, 1, IpNumber::IGMP, [10, 0, 0, 1], [224, 0, 0, 22]).unwrap();
    let mut packet = Vec::new();
    header.write(&mut packet).unwrap();
    [packet, message].concat()
}

fn mld(message: &[&str]) -> Vec<u8> {
    icmpv6("fe80::1", "ff02::16", &hex("3a 00 05020000 0100"), &hex(&message.concat()))
}

fn groups(packet: &[u8]) -> Result<Vec<(IpAddr, Interest)>, Malformed> {
    parse(packet).map(Iterator::collect)
}

#[test]
fn reads_what_linux_sends() {
    let first = |name| groups(&captured_of(name, Kind::Membership)[0].packet).unwrap();
    assert_eq!(first("ipv4-multicast-join"), [(GROUP_V4.into(), Listening)]);
    assert_eq!(first("ipv4-multicast-leave"), [(GROUP_V4.into(), MaybeLeft)]);
    assert_eq!(
        first("ipv6-dad-conflict"),
        ["ff02::1:ff00:1", "ff02::1:ffc3:21"].map(|group| (v6(group).into(), Listening))
    );
}

#[test]
fn reads_the_older_versions() {
    for (code, interest) in [("12", Listening), ("16", Listening), ("17", MaybeLeft)] {
        let packet = igmp(&format!("{code} 00 0000 ef010203"));
        assert_eq!(groups(&packet), Ok(vec![(GROUP_V4.into(), interest)]));
    }
    for (code, interest) in [("83", Listening), ("84", MaybeLeft)] {
        let packet = mld(&[code, "00 0000 0000 0000", GROUP_V6]);
        assert_eq!(groups(&packet), Ok(vec![(v6("ff05::7").into(), interest)]));
    }
}

#[test]
fn any_wanted_source_means_listening() {
    let (yes, maybe) = (Some(Listening), Some(MaybeLeft));
    // For each record type: with no source, and with one.
    let table =
        [[maybe, yes], [yes, yes], [maybe, yes], [yes, yes], [None, yes], [None, maybe], [None; 2]];
    for (record_type, row) in (1..).zip(table) {
        for (sources, interest) in row.into_iter().enumerate() {
            // The second record is found only if sources and auxiliary data are stepped over.
            let packet = igmp(&format!(
                "22 00 0000 0000 0002  {record_type:02x} 01 {sources:04x} ef010203 {} aabbccdd \
                 04 00 0000 ef090909",
                "0a000001".repeat(sources)
            ));
            let first = interest.map(|interest| (GROUP_V4.into(), interest));
            let expected = first.into_iter().chain([([239, 9, 9, 9].into(), Listening)]);
            assert_eq!(groups(&packet), Ok(expected.collect()), "type {record_type}");
        }
    }
}

#[test]
fn a_unicast_address_is_no_group() {
    assert_eq!(groups(&igmp("16 00 0000 0a000001")), Ok(vec![]));
    assert_eq!(groups(&igmp("22 00 0000 0000 0001 04 00 0000 0a000001")), Ok(vec![]));
}

#[test]
fn a_damaged_report_gives_no_group_at_all() {
    let one_of_two = mld(&["8f 00 0000 0000 0002 04 00 0000", GROUP_V6]);
    assert_eq!(groups(&one_of_two), Err(Malformed::Truncated));
    let no_source = igmp("22 00 0000 0000 0001 04 00 0001 ef010203");
    assert_eq!(groups(&no_source), Err(Malformed::Truncated));
    for name in ["ipv4-multicast-join", "ipv6-dad-conflict"] {
        let packet = captured_of(name, Kind::Membership).remove(0).packet;
        for at in [15, packet.len() - 1] {
            let mut damaged = packet.clone();
            damaged[at] ^= 1;
            assert_eq!(groups(&damaged), Err(Malformed::Checksum));
        }
    }
}

#[test]
fn igmp_queries_follow_rfc_3376() {
    for (group, destination, field) in
        [(None, "e0000001", "00000000"), (Some(GROUP_V4), "ef010203", "ef010203")]
    {
        let (to, mut packet) = appended(|out| igmp_query(group, DEFAULTS, out));
        assert_eq!(to.octets()[..], hex(destination));
        assert_eq!(groups(&packet), Ok(vec![]));
        assert_eq!([checksum(&packet[..24]), checksum(&packet[24..])], [[0, 0]; 2]);
        packet[10..12].fill(0);
        packet[26..28].fill(0);
        let header = format!("46 c0 0024 0000 4000 01 02 0000 00000000 {destination} 94040000");
        assert_eq!(packet, hex(&format!("{header} 11 64 0000 {field} 02 7d 0000")));
    }
}

#[test]
fn mld_queries_follow_rfc_3810() {
    let everything = "00".repeat(16);
    for (group, destination, field) in
        [(None, "ff02::1", everything.as_str()), (Some(v6("ff05::7")), "ff05::7", GROUP_V6)]
    {
        let (to, packet) = appended(|out| mld_query(v6("fe80::1"), group, DEFAULTS, out));
        let message = hex(&format!("82 00 0000 2710 0000 {field} 02 7d 0000"));
        let mut expected = icmpv6("fe80::1", destination, &hex("3a 00 05020000 0100"), &message);
        expected[7] = 1;
        assert_eq!((to, &packet), (v6(destination), &expected));
        assert_eq!(groups(&packet), Ok(vec![]));
    }
}

#[test]
fn long_times_round_down_to_the_rfcs_floating_point() {
    let decode = |code: u64, bits: u64| match code >> (bits + 3) {
        0 => code,
        _ => (code & ((1 << bits) - 1) | 1 << bits) << ((code >> bits & 7) + 3),
    };
    let best = |value, bits: u64| (0..16 << bits).rfind(|&code| decode(code, bits) <= value);
    for value in [1, 127, 128, 135, 136, 1000, 31_744, 32_767, 32_768, 99_999, 8_387_584, 1 << 40] {
        let timing = |max_response| Timing { max_response, interval: Duration::from_secs(value) };
        let tenths = timing(Duration::from_millis(value * 100));
        let (_, igmp) = appended(|out| igmp_query(None, tenths, out));
        assert_eq!([igmp[25], igmp[33]].map(|code| Some(code.into())), [best(value, 4); 2]);
        let millis = timing(Duration::from_millis(value));
        let (_, mld) = appended(|out| mld_query(v6("fe80::1"), None, millis, out));
        assert_eq!(Some(u16::from_be_bytes([mld[52], mld[53]]).into()), best(value, 12));
    }
}

#[test]
fn only_a_report_of_the_present_state_may_be_an_answer() {
    use ipoib_translate::membership::Purpose::{Answer, Other, Query};
    for (packet, purpose) in [
        (igmp("11 64 0000 00000000"), Query),
        (igmp("16 00 0000 ef010203"), Answer),
        (igmp("17 00 0000 ef010203"), Other),
        (igmp("22 00 0000 0000 0001 02 00 0000 ef010203"), Answer),
        (igmp("22 00 0000 0000 0002 02 00 0000 ef010203 04 00 0000 ef090909"), Other),
        (mld(&["82 00 0000 2710 0000", GROUP_V6]), Query),
        (mld(&["83 00 0000 0000 0000", GROUP_V6]), Answer),
        (mld(&["8f 00 0000 0000 0001 04 00 0000", GROUP_V6]), Other),
    ] {
        assert_eq!(parse(&packet).unwrap().purpose(), purpose, "{packet:02x?}");
    }
}
