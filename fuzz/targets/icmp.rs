#![no_main]

use std::net::Ipv6Addr;

use translate::icmp::too_big;

const OURS: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for packet in ipoibd_fuzz::raw_and_repaired(input) {
        let mut error = Vec::new();
        if too_big(&packet, 2044, OURS, &mut error) {
            assert!(ipoibd_fuzz::is_valid(&error));
            assert!(error.len() <= if error[0] >> 4 == 4 { 576 } else { 1280 });
            assert!(!too_big(&error, 2044, OURS, &mut Vec::new()));
        } else {
            assert_eq!(error, []);
        }
    }
});
