#![no_main]

use offload::{Segmenter, VnetHeader, finish_checksum};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some((header, input)) = input.split_first_chunk() else { return };
    let header = VnetHeader::parse(header);
    for mut packet in ipoibd_fuzz::raw_and_repaired(input) {
        if let Ok(segmenter) = Segmenter::new(&header, &packet) {
            check(&segmenter, &packet);
        }
        let before = packet.clone();
        let limit = if finish_checksum(&header, &mut packet).is_ok() { 2 } else { 0 };
        assert!(before.iter().zip(&packet).filter(|(old, new)| old != new).count() <= limit);
    }
});

fn check(segmenter: &Segmenter, packet: &[u8]) {
    // Behind options or extension headers, the sum builds on the one that the sender left.
    let is_plain = matches!(packet, [0x45, ..] | [0x60..=0x6f, _, _, _, _, _, 6 | 17, ..]);
    let mut covered = segmenter.header_len();
    for index in 0..segmenter.count() {
        let mut segment = vec![0; segmenter.header_len()];
        let payload = segmenter.write_header(index, &mut segment).expect("the segment exists");
        assert_eq!(payload.start, covered);
        covered = payload.end;
        segment.extend(&packet[payload]);
        assert!(segment.len() <= segmenter.largest_packet());
        assert!(!is_plain || ipoibd_fuzz::is_valid(&segment));
    }
    let length = |at: usize| usize::from(u16::from_be_bytes([packet[at], packet[at + 1]]));
    assert_eq!(covered, if packet[0] >> 4 == 4 { length(2) } else { length(4) + 40 });
    assert_eq!(segmenter.write_header(segmenter.count(), &mut packet.to_vec()), None);
}
