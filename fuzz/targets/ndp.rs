#![no_main]

use translate::ndp::Message;
use translate::{Hardware, Origin};
use wire::{Gid, Guid, LinkAddr, Mac, Qpn};

const PEER: LinkAddr =
    LinkAddr { qpn: Qpn(0x48), gid: Gid::new(Gid::DEFAULT_PREFIX, Guid(1 << 16)) };

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for packet in ipoibd_fuzz::raw_and_repaired(input) {
        for origin in [None, Some(Origin { qpn: PEER.qpn, gid: None })] {
            cross::<LinkAddr, _>(&packet, origin, Some(Mac([2, 0, 0, 0, 0, 1])));
        }
        cross::<Mac, _>(&packet, None, Some(PEER));
        cross::<Mac, LinkAddr>(&packet, None, None);
    }
});

fn cross<From: Hardware, To: Hardware>(packet: &[u8], origin: Option<Origin>, address: Option<To>) {
    let Ok(before) = Message::<From>::parse(packet, origin) else { return };
    let mut rewritten = Vec::new();
    before.rewrite(address, 2044, &mut rewritten);
    assert!(ipoibd_fuzz::is_valid(&rewritten));

    let after = Message::<To>::parse(&rewritten, None).expect("a rewritten message is valid");
    assert_eq!(after.address, before.address.and(address));
    assert_eq!(
        (after.kind, after.source, after.destination, after.target, after.is_from_router()),
        (before.kind, before.source, before.destination, before.target, before.is_from_router())
    );
}
