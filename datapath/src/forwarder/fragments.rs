//! Fragments for a frame that exceeds the link's MTU, as one from a bond, a bridge or a guest
//! with a larger MTU does.

use offload::{Segmenter, VnetHeader};
use translate::fragment;

use crate::packets::{Outbound, PACKET_START, frame_head};

/// The frames to send in its place, or `None` if it must not be fragmented.
pub fn of(frame: &Outbound, bytes: &[u8], mtu: usize) -> Option<Vec<Vec<u8>>> {
    let packet = &bytes[PACKET_START..];
    let mut fragments = Vec::new();
    if frame.offloads.is_gso() {
        let segments = Segmenter::new(&frame.offloads, packet).ok()?;
        for index in 0..segments.count() {
            let mut segment = vec![0; segments.header_len()];
            let payload = segments.write_header(index, &mut segment)?;
            segment.extend(&packet[payload]);
            fragments.extend(fragment::split(&segment, mtu)?);
        }
    } else {
        // No adapter can sum a packet that it sees only in pieces.
        let mut packet = packet.to_vec();
        offload::finish_checksum(&frame.offloads, &mut packet).ok()?;
        fragments = fragment::split(&packet, mtu)?;
    }
    let head = frame_head(VnetHeader::default(), frame.header);
    Some(fragments.iter().map(|fragment| [&head[..], fragment].concat()).collect())
}
