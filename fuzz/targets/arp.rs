#![no_main]

use translate::arp::Arp;
use translate::{FlaggedLinkAddr, Hardware};
use wire::{LinkAddr, Mac};

libfuzzer_sys::fuzz_target!(|packet: &[u8]| {
    round_trip::<Mac>(packet);
    round_trip::<LinkAddr>(packet);
    round_trip::<FlaggedLinkAddr>(packet);
});

fn round_trip<H: Hardware>(packet: &[u8]) {
    let Ok(arp) = Arp::<H>::parse(packet) else { return };
    let mut written = Vec::new();
    arp.write(&mut written);
    assert_eq!(Arp::parse(&written), Ok(arp));
    assert!(!(arp.is_probe() && arp.is_gratuitous()));
}
