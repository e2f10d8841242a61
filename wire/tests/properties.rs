//! Round trips, and garbage.

use ipoib_wire::sa::{
    Attribute, ClassPortInfo, Header, McMemberRecord, Message, Method, PathRecord, Status,
};
use ipoib_wire::{Gid, Grh, LinkAddr, ParseError, ipoib};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Any bytes that are long enough parse, and writing gives them back but for the ignored bits.
macro_rules! check_codec {
    ($codec:ty, $bytes:expr, $ignored:expr) => {
        match <$codec>::parse($bytes) {
            Ok(value) => {
                let written = value.to_bytes();
                prop_assert_eq!(<$codec>::parse(&written), Ok(value));
                for (offset, (ours, theirs)) in written.iter().zip($bytes).enumerate() {
                    let ignored: fn(usize) -> u8 = $ignored;
                    prop_assert_eq!((ours ^ theirs) & !ignored(offset), 0, "at {}", offset);
                }
            }
            Err(error) => {
                prop_assert!($bytes.len() < <$codec>::LEN && error == ParseError::Truncated);
            }
        }
    };
}

fn header() -> impl Strategy<Value = Header> {
    any::<(u8, u16, u64, u16, u64)>().prop_map(|(method, status, tid, attribute, mask)| Header {
        method: Method(method),
        status: Status(status),
        tid,
        attribute: Attribute(attribute),
        mask,
    })
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(4391),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn records_survive_a_round_trip(bytes in vec(any::<u8>(), 0..150)) {
        check_codec!(McMemberRecord, &bytes, |at| match at { 49 => 0x7f, 50.. => 0xff, _ => 0 });
        check_codec!(PathRecord, &bytes, |at| match at {
            0..8 | 52 | 57.. => 0xff,
            44 | 53 => 0xf0,
            _ => 0,
        });
        check_codec!(ClassPortInfo, &bytes, |at| match at { 2..8 => 0, _ => 0xff });
        check_codec!(Grh, &bytes, |at| match at { 0 => 0xf0, 6 => 0xff, _ => 0 });
        check_codec!(LinkAddr, &bytes, |at| match at { 0 => 0xff, _ => 0 });
        prop_assert_eq!(ipoib::split_header(&bytes).is_ok(), bytes.len() >= ipoib::HEADER_LEN);
    }

    #[test]
    fn a_table_survives_a_round_trip(header in header(), records in vec(any::<[u8; 52]>(), 0..9)) {
        let bytes = header.with_table(records.iter().copied());
        let message = Message::parse(&bytes).unwrap();
        prop_assert_eq!(message.header, header);
        prop_assert_eq!(message.table().map(|row| &row[..52]).collect::<Vec<_>>(), records);
    }

    #[test]
    fn garbage_is_a_message_only_behind_the_sa_class(
        start in prop_oneof![Just([1, 3, 2]), any::<[u8; 3]>()],
        rest in vec(any::<u8>(), 0..400),
    ) {
        let bytes = [&start[..], &rest].concat();
        let parsed = Message::parse(&bytes);
        prop_assert_eq!(parsed.is_ok(), start == [1, 3, 2] && bytes.len() >= 56);
        if let Ok(message) = parsed {
            prop_assert!(message.table().map(<[u8]>::len).sum::<usize>() <= message.data.len());
        }
    }

    #[test]
    fn a_gid_survives_printing(bytes: [u8; 16]) {
        prop_assert_eq!(Gid(bytes).to_string().parse(), Ok(Gid(bytes)));
    }
}
