//! The sizes are those of RFC 791, appendix A, example 2. etherparse reads the headers.

use etherparse::{IpNumber, Ipv4Header};
use ipoib_translate::fragment::split;

fn packet(payload_len: u8, change: impl FnOnce(&mut Ipv4Header)) -> Vec<u8> {
    let payload: Vec<_> = (0..payload_len).flat_map(|byte| [byte; 2]).collect();
    let mut header = Ipv4Header::new(0, 123, IpNumber::TCP, [10, 0, 0, 1], [10, 0, 0, 2]).unwrap();
    header.identification = 111;
    header.dont_fragment = false;
    change(&mut header);
    header.set_payload_len(payload.len()).unwrap();
    header.header_checksum = header.calc_header_checksum();
    [&header.to_bytes()[..], &payload].concat()
}

/// Each fragment's total length, flag and offset.
fn shapes(packet: &[u8], mtu: usize) -> Vec<(u16, bool, u16)> {
    let (fragments, mut payload) = (split(packet, mtu).unwrap(), Vec::new());
    let shapes = fragments.iter().map(|fragment| {
        let (header, rest) = Ipv4Header::from_slice(fragment).unwrap();
        assert_eq!(
            (header.identification, header.header_checksum),
            (111, header.calc_header_checksum())
        );
        payload.extend(rest);
        (header.total_len, header.more_fragments, header.fragment_offset.value())
    });
    let shapes = shapes.collect();
    assert_eq!(Ipv4Header::from_slice(packet).unwrap().1.to_vec(), payload as Vec<u8>);
    shapes
}

#[test]
fn a_datagram_of_472_bytes_crosses_a_link_of_280() {
    assert_eq!(shapes(&packet(226, |_| {}), 280), [(276, true, 0), (216, false, 32)]);
}

#[test]
fn a_fragment_is_cut_again_and_stays_in_its_place() {
    let middle = packet(228, |header| {
        header.more_fragments = true;
        header.fragment_offset = 100.try_into().unwrap();
    });
    assert_eq!(shapes(&middle, 280), [(276, true, 100), (220, true, 132)]);
}

#[test]
fn later_fragments_have_only_the_options_that_are_copied() {
    let (record_route, router_alert) = ([7, 7, 4, 0, 0, 0, 0, 1], [0x94, 4, 0, 0]);
    let options = [&record_route[..], &router_alert].concat();
    let packet = packet(200, |header| header.options = options[..].try_into().unwrap());
    let fragments = split(&packet, 280).unwrap();
    assert_eq!(fragments[0][20..32], options);
    assert_eq!(fragments[1][20..32], [&[1; 8][..], &router_alert].concat());
}

#[test]
fn what_may_not_be_fragmented_is_not() {
    assert_eq!(split(&packet(226, |header| header.dont_fragment = true), 280), None);
    assert_eq!(split(&packet(226, |_| {}), 27), None);
    assert_eq!(split(&[0x60; 400], 280), None);
}
