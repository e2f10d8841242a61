use etherparse::checksum::Sum16BitWords;
use offload::checksum::{IMPLEMENTATIONS, Sum};
use offload::{Malformed, VnetHeader, finish_checksum};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::packets::{Packet, plain_sum};
use crate::{burst, seeded};

fn assert_all_agree(bytes: &[u8]) {
    let expected = !plain_sum(bytes);
    assert_eq!(Sum16BitWords::new().add_slice(bytes).ones_complement().to_be(), expected);
    assert_eq!(Sum::of(bytes).checksum(), expected);
    for (name, implementation) in IMPLEMENTATIONS {
        match implementation(bytes) {
            Some(sum) => assert_eq!(sum.checksum(), expected, "{name}, {} bytes", bytes.len()),
            None => assert_eq!(*name, "avx2", "every CPU can run the portable one"),
        }
    }
}

#[test]
fn the_example_of_rfc_1071() {
    assert_eq!(Sum::of(&[0x00, 0x01, 0xf2, 0x03, 0xf4, 0xf5, 0xf6, 0xf7]).checksum(), !0xddf2);
}

#[test]
fn every_length_with_no_carries_and_with_the_most() {
    for fill in [0x00, 0xfe, 0xff] {
        for len in (0..=520).chain([65_535, 1 << 20]) {
            assert_all_agree(&vec![fill; len]);
        }
    }
}

#[test]
fn the_header_has_the_kernels_layout() {
    let fields = [66_u16, 1992, 34, 16].map(u16::to_ne_bytes);
    let bytes: [u8; 10] = [&[1, 0x81], fields.as_flattened()].concat().try_into().unwrap();
    let header = VnetHeader::parse(&bytes);
    assert_eq!((header.flags, header.gso_type, header.hdr_len), (1, 0x81, 66));
    assert_eq!((header.gso_size, header.csum_start, header.csum_offset), (1992, 34, 16));
    assert_eq!(header.to_bytes(), bytes);
    assert!(header.is_gso() && !VnetHeader::default().is_gso());
}

#[test]
fn a_checksum_of_zero_is_all_ones_only_for_udp() {
    for (udp, expected) in [(true, [0xff, 0xff]), (false, [0, 0])] {
        let mut packet = Packet::new(false, udp, 0);
        let field = packet.checksum_field()..packet.checksum_field() + 2;
        packet.payload = vec![0, 0];
        packet.payload = packet.bytes()[field.clone()].to_vec();

        let (header, mut bytes) = packet.unfinished();
        finish_checksum(&header, &mut bytes).unwrap();
        assert_eq!(bytes[field.clone()], expected);

        let (header, bytes) = packet.gso(2);
        let segments = crate::cut(&offload::Segmenter::new(&header, &bytes).unwrap(), &bytes);
        assert_eq!(segments[0][field], expected);
    }
}

#[test]
fn offsets_outside_the_packet_are_refused() {
    let (header, mut bytes) = Packet::new(false, true, 0).unfinished();
    for (csum_start, csum_offset) in [(13, 6), (34, 7), (43, 0), (u16::MAX, u16::MAX)] {
        let header = VnetHeader { csum_start, csum_offset, ..header };
        assert_eq!(finish_checksum(&header, &mut bytes), Err(Malformed));
    }
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn any_bytes_at_any_alignment(bytes in vec(any::<u8>(), 32..4200), skip in 0..32_usize) {
        assert_all_agree(&bytes[skip..]);
    }

    #[test]
    fn finishing_gives_etherparses_checksum_and_only_when_asked((packet, _) in burst()) {
        let (header, mut bytes) = packet.unfinished();
        finish_checksum(&header, &mut bytes).unwrap();
        finish_checksum(&VnetHeader { flags: 0, ..header }, &mut bytes).unwrap();
        prop_assert_eq!(bytes, packet.bytes());
    }
}
