#![no_main]

use wire::sa::{ClassPortInfo, McMemberRecord, Message, PathRecord};
use wire::{Gid, Grh, LinkAddr, Mgid, ipoib};

macro_rules! round_trip {
    ($bytes:expr, $($format:ty),*) => {$(
        if let Ok(value) = <$format>::parse($bytes) {
            assert_eq!(<$format>::parse(&value.to_bytes()), Ok(value));
            assert!(!format!("{value:?}").is_empty());
        }
    )*};
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    round_trip!(input, Grh, LinkAddr);
    if let Ok((ether_type, _)) = ipoib::split_header(input) {
        assert_eq!(ipoib::header(ether_type)[..2], input[..2]);
    }
    if let Ok(message) = Message::parse(input) {
        let rebuilt = message.header.with_record(&[]);
        assert_eq!(Message::parse(&rebuilt).map(|again| again.header), Ok(message.header));
        for record in message.table().chain([message.data]) {
            round_trip!(record, ClassPortInfo, McMemberRecord, PathRecord);
        }
    }
    if let Ok(text) = str::from_utf8(input) {
        text.parse().into_iter().for_each(|gid: Gid| assert_eq!(gid.to_string().parse(), Ok(gid)));
        text.parse().into_iter().for_each(|id: Mgid| assert_eq!(id.to_string().parse(), Ok(id)));
    }
});
