#![no_main]

use etherparse::IpSlice;
use translate::ethernet::{self, Header};
use translate::ip::Summary;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    if let Ok(header) = Header::parse(input) {
        assert_eq!(header.to_bytes(), input[..Header::LEN]);
    }
    for packet in ipoibd_fuzz::raw_and_repaired(input) {
        let summary = Summary::parse(ethernet::IPV4, &packet)
            .or_else(|_| Summary::parse(ethernet::IPV6, &packet));
        assert!(!summary.is_ok_and(|summary| summary.len > packet.len()));

        let Ok(theirs) = IpSlice::from_slice(&packet) else { continue };
        let ours = summary.expect("etherparse accepts it");
        let len = match &theirs {
            IpSlice::Ipv4(ip) => usize::from(ip.header().total_len()),
            IpSlice::Ipv6(ip) => usize::from(ip.header().payload_length()) + 40,
        };
        assert_eq!(
            (ours.source, ours.destination, ours.len),
            (theirs.source_addr(), theirs.destination_addr(), len)
        );
    }
});
