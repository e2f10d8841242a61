#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    for packet in ipoibd_fuzz::raw_and_repaired(input) {
        let Ok(report) = translate::membership::parse(&packet) else { continue };
        assert!(report.clone().count() <= packet.len() / 8);
        report.for_each(|(group, _)| assert!(group.is_multicast()));
    }
});
