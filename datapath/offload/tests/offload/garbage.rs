//! Damaged input gives an error or a consistent result, never a panic.

use offload::{Segmenter, VnetHeader, finish_checksum};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::packets::Packet;
use crate::{cut, merge, seeded};

prop_compose! {
    /// A GSO packet with a few bytes overwritten, which gets further than noise does.
    fn damaged()(
        (ipv6, udp) in any::<(bool, bool)>(),
        ip_options in 0..2_u8,
        edits in vec((0..90_usize, prop_oneof![any::<u8>(), 0..70_u8]), 0..6),
        keep in prop_oneof![0..150_usize, Just(usize::MAX), Just(usize::MAX)],
    ) -> (VnetHeader, Vec<u8>) {
        let (header, bytes) = Packet { ip_options, ..Packet::new(ipv6, udp, 100) }.gso(30);
        let mut frame = [&header.to_bytes()[..], &bytes].concat();
        for (at, value) in edits {
            frame[at] = value;
        }
        let (header, bytes) = frame.split_first_chunk().unwrap();
        (VnetHeader::parse(header), bytes[..keep.min(bytes.len())].to_vec())
    }
}

fn garbage() -> impl Strategy<Value = (VnetHeader, Vec<u8>)> {
    let header = any::<[u8; 10]>().prop_map(|bytes| VnetHeader::parse(&bytes));
    prop_oneof![4 => damaged(), 1 => (header, vec(any::<u8>(), 0..120))]
}

proptest! {
    #![proptest_config(seeded(4096))]

    #[test]
    fn finishing_changes_at_most_the_checksum((header, bytes) in garbage()) {
        let mut finished = bytes.clone();
        let allowed = if finish_checksum(&header, &mut finished).is_ok() { 2 } else { 0 };
        prop_assert!(bytes.iter().zip(&finished).filter(|(old, new)| old != new).count() <= allowed);
    }

    #[test]
    fn no_segment_exceeds_the_largest((header, bytes) in garbage()) {
        if let Ok(segmenter) = Segmenter::new(&header, &bytes) {
            let largest = cut(&segmenter, &bytes).iter().map(Vec::len).max();
            prop_assert_eq!(largest, Some(segmenter.largest_packet()));
        }
    }

    #[test]
    fn every_packet_is_in_exactly_one_run(frames in vec(garbage(), 0..6)) {
        // Finished checksums take damaged packets past the verification.
        let finish = |(header, mut bytes): (VnetHeader, Vec<u8>)| {
            finish_checksum(&header, &mut bytes).ok();
            [bytes.clone(), bytes]
        };
        let packets: Vec<_> = frames.into_iter().flat_map(finish).collect();
        let mut seen: Vec<_> = merge(&packets).into_iter().flat_map(|write| write.indices).collect();
        seen.sort_unstable();
        prop_assert!(seen.into_iter().eq(0..packets.len()));
    }
}
