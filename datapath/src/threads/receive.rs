//! From a batch of datagrams to the TAP.
//!
//! Packets stay where the adapter put them. Each write has a new Ethernet header and one
//! packet, or a run of packets that the kernel takes as one.

use std::io::IoSlice;
use std::time::Instant;

use fabric::Received;
use offload::{Coalescer, MAX_HEADERS, MAX_RUN, Run, VnetHeader};
use translate::ethernet;
use wire::{Grh, LinkAddr, Qpn, ipoib};

use super::prefetch::{AHEAD, prefetch};
use super::shared::Shared;
use crate::Counter::{self, RxMalformed, RxNoLink, RxOwnMulticast, RxTapRefused};
use crate::limits::RING_SIZES;
use crate::packets::{Inbound, ReceiveInfo, frame_head};
use crate::{Counters, Datagram, LinkConfig, Offloads, Tap};

/// Where a receive buffer's ARP or IP packet starts.
const PACKET_START: usize = Grh::LEN + ipoib::HEADER_LEN;

/// Chooses the worker for the datagram in a receive buffer.
#[inline]
pub fn flow_of(buffer: &[u8]) -> usize {
    buffer.get(PACKET_START..).map_or(0, offload::flow_hash)
}

pub struct Receiver {
    coalescer: Coalescer,
    drops_superseded_acks: bool,
    /// The packet that a translation makes.
    translated: Vec<u8>,
}

impl Receiver {
    pub fn new(tap: &Tap, drops_superseded_acks: bool) -> Self {
        let coalescer =
            Coalescer::new(RING_SIZES.poll_batch, tap.offloads() == Offloads::TcpAndUdp);
        Self { coalescer, drops_superseded_acks, translated: Vec::new() }
    }

    /// Returns how many frames the batch made.
    pub fn deliver(
        &mut self,
        now: Instant,
        batch: &mut Received<'_>,
        shared: &Shared,
        counters: &mut Counters,
    ) -> usize {
        let count = batch.completions().len();
        let tap = &*shared.tap;
        let state = shared.lock();
        let (link, shield) = (state.forwarder.link(), state.forwarder.shield());
        drop(state);
        let Some(link) = link else {
            counters[RxNoLink] += count as u64;
            return 0;
        };
        let merge_limit = tap.merge_limit();
        let coalescing = count > 1 && merge_limit > 0;
        self.coalescer.set_longest(merge_limit);
        self.coalescer.clear();
        for index in 0..count {
            if index + AHEAD < count {
                prefetch(batch.bytes(index + AHEAD));
            }
            let buffer = batch.bytes(index);
            let info = ReceiveInfo::parse(&batch.completions()[index], buffer);
            let admitted = admit(&link, &info, buffer, shared, counters);
            let Some(inbound) = counters.count(admitted) else { continue };
            let outcome = if inbound.needs_translation() {
                let out = &mut self.translated;
                let header = shared.lock().forwarder.translate(now, &info, &inbound, out);
                write_packet(tap, header, out)
            } else if coalescing && !inbound.ip.is_some_and(|ip| shield.covers(&info, &ip)) {
                let is_verified = batch.completions()[index].checksums_hold;
                self.coalescer.push(index, info.receiver.0, inbound.packet, is_verified);
                Ok(())
            } else {
                let header = shared.lock().forwarder.header_for(now, &info, &inbound, 1);
                let len = inbound.packet.len();
                write_in_place(tap, header, batch.bytes_mut(index), len)
            };
            counters.count(outcome);
        }
        let mut runs = self.coalescer.runs().peekable();
        let mut frames = count;
        while let Some(run) = runs.next() {
            frames -= run.packets() - 1;
            let packet = |run: &Run<'_>| &batch.bytes(run.first())[PACKET_START..];
            let receiver = |run: &Run<'_>| batch.completions()[run.first()].qpn;
            let supersedes = |next: &Run<'_>| {
                offload::supersedes(packet(next), packet(&run)) && receiver(next) == receiver(&run)
            };
            if self.drops_superseded_acks && runs.peek().is_some_and(supersedes) {
                counters[Counter::RxAcksSuperseded] += 1;
                frames -= 1;
                continue;
            }
            if let Err(reason) = write_run(now, &link, batch, &run, shared, counters) {
                counters[reason] += run.packets() as u64;
            }
        }
        frames
    }
}

/// Counts a datagram, shows it to the observers, and reads its headers.
#[inline]
fn admit<'a>(
    link: &LinkConfig,
    info: &ReceiveInfo,
    buffer: &'a [u8],
    shared: &Shared,
    counters: &mut Counters,
) -> Result<Inbound<'a>, Counter> {
    if info.is_from(link.address) {
        return Err(RxOwnMulticast);
    }
    let datagram = buffer.get(Grh::LEN..).ok_or(RxMalformed)?;
    counters[Counter::RxPackets] += 1;
    counters[Counter::RxBytes] += datagram.len() as u64;
    if !shared.observers.is_empty() {
        let source = shared.lock().forwarder.sender_of(info);
        let own = LinkAddr { qpn: info.receiver, ..link.address };
        let destination = info.group.map_or(own, |gid| LinkAddr { qpn: Qpn::MULTICAST, gid });
        let parts = [datagram, &[]];
        shared.observers.show(&Datagram { outbound: false, source, destination, parts });
    }
    Inbound::parse(datagram, link.mtu)
}

/// There is no header for a packet that the forwarder has consumed, or has dropped and counted.
#[inline]
fn write_packet(tap: &Tap, header: Option<ethernet::Header>, packet: &[u8]) -> Result<(), Counter> {
    let Some(header) = header else { return Ok(()) };
    let head = frame_head(VnetHeader::default(), header);
    tap.write_parts(&mut [IoSlice::new(&head), IoSlice::new(packet)]).map_err(|_| RxTapRefused)
}

/// Puts the frame's headers over the datagram's, since the kernel takes one piece faster than two.
#[inline]
fn write_in_place(
    tap: &Tap,
    header: Option<ethernet::Header>,
    buffer: &mut [u8],
    packet_len: usize,
) -> Result<(), Counter> {
    let Some(header) = header else { return Ok(()) };
    let head = frame_head(VnetHeader::default(), header);
    let frame = &mut buffer[PACKET_START - head.len()..PACKET_START + packet_len];
    frame[..head.len()].copy_from_slice(&head);
    tap.write(frame).map_err(|_| RxTapRefused)
}

fn write_run(
    now: Instant,
    link: &LinkConfig,
    batch: &mut Received<'_>,
    run: &Run<'_>,
    shared: &Shared,
    counters: &mut Counters,
) -> Result<(), Counter> {
    let tap = &*shared.tap;
    let first = batch.bytes(run.first());
    let info = ReceiveInfo::parse(&batch.completions()[run.first()], first);
    let inbound = Inbound::parse(&first[Grh::LEN..], link.mtu)?;
    let header = shared.lock().forwarder.header_for(now, &info, &inbound, run.packets());
    let (Some(header), 2..) = (header, run.packets()) else {
        let len = inbound.packet.len();
        return write_in_place(tap, header, batch.bytes_mut(run.first()), len);
    };
    let packet = PACKET_START..PACKET_START + inbound.packet.len();
    let mut own_headers = [0; MAX_HEADERS];
    let saved = MAX_HEADERS.min(packet.len());
    own_headers[..saved].copy_from_slice(&inbound.packet[..saved]);
    let head = frame_head(run.finish(&mut batch.bytes_mut(run.first())[packet.clone()]), header);

    let mut parts = [IoSlice::new(&head); 1 + MAX_RUN];
    parts[1] = IoSlice::new(&batch.bytes(run.first())[packet]);
    for (part, (index, payload)) in parts[2..].iter_mut().zip(run.rest()) {
        *part = IoSlice::new(&batch.bytes(index)[PACKET_START..][payload]);
    }
    if tap.write_parts(&mut parts[..=run.packets()]).is_ok() {
        counters[Counter::RxSuperPackets] += 1;
        return Ok(());
    }
    // Some kernels refuse valid super-packets, and take their parts.
    batch.bytes_mut(run.first())[PACKET_START..][..saved].copy_from_slice(&own_headers[..saved]);
    for index in [run.first()].into_iter().chain(run.rest().map(|(index, _)| index)) {
        let part = Inbound::parse(&batch.bytes(index)[Grh::LEN..], link.mtu);
        counters.count(part.and_then(|part| write_packet(tap, Some(header), part.packet)));
    }
    Ok(())
}
