use offload::{Malformed, Segmenter, VnetHeader};
use proptest::prelude::*;

use crate::packets::Packet;
use crate::{burst, cut, seeded};

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn segments_are_what_etherparse_builds(
        (mut packet, size) in burst(),
        ip_options in prop_oneof![Just(0), 1..=4_u8],
        cwr: bool,
        has_partial_checksum: bool,
    ) {
        packet.ip_options = ip_options;
        packet.tcp.cwr = cwr;
        let (mut header, mut bytes) = packet.gso(size);
        header.hdr_len = 1;
        if !has_partial_checksum {
            header.flags = 0;
            bytes = packet.bytes();
        }
        let segmenter = Segmenter::new(&header, &bytes).unwrap();
        let expected = packet.wire(size);
        prop_assert_eq!(segmenter.header_len(), packet.header_len());
        prop_assert_eq!(segmenter.largest_packet(), expected[0].len());
        prop_assert_eq!(cut(&segmenter, &bytes), expected);
    }
}

#[test]
fn with_a_routing_header_the_checksum_covers_the_final_destination() {
    let packet = Packet { ip_options: 3, ..Packet::new(true, false, 3000) };
    let send_by_way_of_a_router = |bytes: &mut Vec<u8>| (bytes[6], bytes[39]) = (43, 99);
    let (header, mut bytes) = packet.gso(1000);
    let mut expected = packet.wire(1000);
    expected.iter_mut().chain([&mut bytes]).for_each(send_by_way_of_a_router);
    assert_eq!(cut(&Segmenter::new(&header, &bytes).unwrap(), &bytes), expected);
}

#[test]
fn an_empty_payload_is_one_segment() {
    let packet = Packet::new(false, false, 0);
    let (header, bytes) = packet.gso(1000);
    assert_eq!(cut(&Segmenter::new(&header, &bytes).unwrap(), &bytes), [packet.bytes()]);
}

#[test]
fn there_is_no_header_past_the_end_or_in_too_little_room() {
    let (header, bytes) = Packet::new(false, false, 2000).gso(1000);
    let segmenter = Segmenter::new(&header, &bytes).unwrap();
    assert_eq!(segmenter.write_header(1, &mut [0; 52]), Some(1052..2052));
    assert_eq!(segmenter.write_header(1, &mut [0; 51]), None);
    assert_eq!(segmenter.write_header(2, &mut [0; 52]), None);
    assert_eq!(segmenter.write_header(usize::MAX, &mut [0; 52]), None);
}

#[test]
fn a_packet_that_belies_its_header_is_refused() {
    type Damage = fn(&mut VnetHeader, &mut Vec<u8>);
    let cases: [(&str, Damage); 11] = [
        ("not GSO", |header, _| header.gso_type = 0),
        ("IP fragmentation", |header, _| header.gso_type = 3),
        ("wrong version", |header, _| header.gso_type = 4),
        ("wrong protocol", |header, _| header.gso_type = 5),
        ("no size", |header, _| header.gso_size = 0),
        ("a tunnel", |header, _| header.csum_start += 50),
        ("cut off", |_, bytes| bytes.truncate(2051)),
        ("a fragment", |_, bytes| bytes[6] |= 0x20),
        ("short IP header", |_, bytes| bytes[0] = 0x44),
        ("short TCP header", |_, bytes| bytes[32] = 0x40),
        ("length within the headers", |_, bytes| (bytes[2], bytes[3]) = (0, 51)),
    ];
    for (name, damage) in cases {
        let (mut header, mut bytes) = Packet::new(false, false, 2000).gso(1000);
        damage(&mut header, &mut bytes);
        assert_eq!(Segmenter::new(&header, &bytes).err(), Some(Malformed), "{name}");
    }
}
