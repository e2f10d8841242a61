//! From a frame to its datagrams.
//!
//! A frame stays where the TAP put it. The IPoIB header overwrites the end of its Ethernet
//! header; a segment is a new header, written after the frame, and a slice of the frame.

use std::io::IoSlice;
use std::ops::Range;
use std::time::Instant;

use fabric::SendSpace;
use offload::{AdapterChecksums, Segmenter, VnetHeader};
use wire::ipoib;

use super::jobs::Epoch;
use super::observers::Observers;
use super::shared::Shared;
use crate::Counter::{self, TxMalformed};
use crate::forwarder::{FrameOrigin, Routing, Transmission};
use crate::limits::{FRAME_BYTES, MAX_SEGMENTS};
use crate::packets::{Outbound, PACKET_START, frame_head};
use crate::{Counters, Datagram};

const DATAGRAM_START: usize = PACKET_START - ipoib::HEADER_LEN;

/// Sends the next frame of a TAP queue that has waited. Returns whether there was one.
pub fn send_waiting(
    now: Instant,
    epoch: Epoch,
    queue: usize,
    space: &mut SendSpace<'_>,
    shared: &Shared,
    counters: &mut Counters,
) -> bool {
    let Some(frame) = shared.lock().forwarder.next_waiting(queue) else { return false };
    space.bytes()[..frame.len()].copy_from_slice(&frame);
    let from = FrameOrigin { queue, has_waited: true };
    send_frame(now, epoch, from, space, frame.len(), shared, counters);
    true
}

/// Sends the frame in the first `len` bytes of `space`. Returns whether frames that have waited are
/// ready.
pub fn send_frame(
    now: Instant,
    epoch: Epoch,
    from: FrameOrigin,
    space: &mut SendSpace<'_>,
    len: usize,
    shared: &Shared,
    counters: &mut Counters,
) -> bool {
    let buffer = &mut space.bytes()[..FRAME_BYTES];
    // Observers must see the checksums that go on the wire.
    let adapter =
        if shared.observers.is_empty() { shared.adapter_checksums() } else { Default::default() };
    let bytes = buffer.get_mut(..len).ok_or(TxMalformed);
    let parsed = bytes.and_then(|bytes| Outbound::parse(bytes, adapter));
    let Some(frame) = counters.count(parsed) else { return false };
    let mut state = shared.lock();
    if state.epoch != epoch {
        // The forwarder's addresses belong to a queue pair that this worker has yet to take up.
        counters[Counter::TxNoLink] += 1;
        return false;
    }
    let Routing { fabric, hairpin } = state.forwarder.route_frame(now, from, &frame, buffer);
    let observers = &shared.observers;
    let ipoib_header = ipoib::header(frame.header.ether_type);
    let mut has_waiting = false;
    match fabric {
        Some(to) if frame.offloads.is_gso() => {
            // The other workers may route their frames while this one is checksummed.
            let address = &to.address.clone();
            let Transmission { source, remote, len, .. } = to;
            drop(state);
            let to = Transmission { address, source, remote, len };
            let outcome = Sender { counters, observers, space, to, ipoib_header }
                .send_segments(&frame.offloads, adapter);
            counters.count(outcome);
        }
        Some(to) => {
            Sender { counters, observers, space, to, ipoib_header }.send_packet(&frame.offloads);
            drop(state);
        }
        None => {
            has_waiting = state.forwarder.has_waiting(from.queue);
            drop(state);
        }
    }
    if let Some(header) = hairpin {
        let head = frame_head(frame.offloads, header);
        let packet = &space.bytes()[PACKET_START..][..frame.len];
        let written = shared.tap.write_parts(&mut [IoSlice::new(&head), IoSlice::new(packet)]);
        counters[written.map_or(Counter::RxTapRefused, |()| Counter::HairpinFrames)] += 1;
    }
    has_waiting
}

/// Turns the packet at [`PACKET_START`] of a space into datagrams for one destination.
struct Sender<'a, 'ring> {
    counters: &'a mut Counters,
    observers: &'a Observers,
    space: &'a mut SendSpace<'ring>,
    to: Transmission<'a>,
    ipoib_header: [u8; ipoib::HEADER_LEN],
}

impl Sender<'_, '_> {
    #[inline]
    fn send_packet(&mut self, offloads: &VnetHeader) {
        self.space.bytes()[DATAGRAM_START..PACKET_START].copy_from_slice(&self.ipoib_header);
        self.send([DATAGRAM_START..PACKET_START + self.to.len, 0..0], offloads.needs_checksum());
    }

    fn send_segments(
        &mut self,
        offloads: &VnetHeader,
        adapter: AdapterChecksums,
    ) -> Result<(), Counter> {
        let headers_start = PACKET_START + self.to.len;
        let (frame, headers) = self.space.bytes().split_at_mut(headers_start);
        let segments = Segmenter::new(offloads, &frame[PACKET_START..]).map_err(|_| TxMalformed)?;
        let segments = segments.for_adapter(adapter);
        let needs_checksum = segments.leaves_checksums();
        let count = segments.count();
        let stride = ipoib::HEADER_LEN + segments.header_len();
        let mut payloads = [const { 0..0 }; MAX_SEGMENTS];
        for (index, out) in headers.chunks_exact_mut(stride).take(count).enumerate() {
            let (ipoib_header, out) = out.split_at_mut(ipoib::HEADER_LEN);
            ipoib_header.copy_from_slice(&self.ipoib_header);
            payloads[index] = segments.write_header(index, out).ok_or(TxMalformed)?;
        }
        for (index, payload) in payloads[..count].iter().enumerate() {
            let header = headers_start + index * stride;
            let payload = PACKET_START + payload.start..PACKET_START + payload.end;
            self.send([header..header + stride, payload], needs_checksum);
        }
        self.counters[Counter::TxSuperPackets] += 1;
        Ok(())
    }

    #[inline]
    fn send(&mut self, parts: [Range<usize>; 2], needs_checksum: bool) {
        self.counters[Counter::TxPackets] += 1;
        self.counters[Counter::TxBytes] += (parts[0].len() + parts[1].len()) as u64;
        if !self.observers.is_empty() {
            let bytes = &*self.space.bytes();
            let parts = parts.clone().map(|part| &bytes[part]);
            let source = self.to.source;
            let destination = self.to.remote;
            self.observers.show(&Datagram { outbound: true, source, destination, parts });
        }
        self.space.send(self.to.address, parts, needs_checksum);
    }
}
