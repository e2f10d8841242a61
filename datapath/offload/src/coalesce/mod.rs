//! Merges received packets into GSO packets, so that the host's stack runs once for many.

mod acks;
mod rules;

use std::ops::Range;

use crate::VnetHeader;
use crate::headers::{Transport, low16, put16, tcp};
use crate::segment::gso_type;
use crate::vnet::ETHERNET_LEN;
pub use acks::supersedes;
use rules::{Candidate, Flow, MAX_IP_LENGTH, Merged};
pub use rules::{MAX_HEADERS, MAX_RUN};

/// The most runs that grow at once. It bounds the search that each packet makes.
const MAX_OPEN: usize = 16;

/// Sorts one batch of packets into runs, each of which goes to the TAP in one write.
///
/// For each batch: [`clear`](Self::clear), [`push`](Self::push) each packet in order of arrival,
/// then write the [`runs`](Self::runs) in order. Every packet is in exactly one run, and those of
/// a flow keep their order. The kernel trusts a GSO packet, so only packets with correct checksums
/// merge; any other is a run of its own, which the kernel checks.
#[derive(Debug)]
pub struct Coalescer {
    udp: bool,
    longest: usize,
    runs: Vec<RunState>,
    entries: Vec<RunEntry>,
    /// The runs that can still grow, oldest first, and at most one for each flow.
    open: Vec<OpenRun>,
}

#[derive(Debug)]
struct OpenRun {
    flow: Flow,
    receiver: u32,
    run: usize,
    last_entry: Option<usize>,
}

#[derive(Debug)]
struct RunState {
    first: usize,
    first_entry: usize,
    merged: Option<Merged>,
}

/// A packet that follows another in its run.
#[derive(Debug)]
struct RunEntry {
    index: usize,
    len: usize,
    next: usize,
}

impl Coalescer {
    /// Makes room for batches of `max_packets`; a larger batch works, but allocates.
    /// `udp` says whether the kernel takes UDP GSO packets.
    pub fn new(max_packets: usize, udp: bool) -> Self {
        Self {
            udp,
            longest: MAX_IP_LENGTH,
            runs: Vec::with_capacity(max_packets),
            entries: Vec::with_capacity(max_packets),
            open: Vec::with_capacity(MAX_OPEN),
        }
    }

    /// Limits the length of a merged packet, with its IP header.
    #[inline]
    pub fn set_longest(&mut self, bytes: usize) {
        self.longest = bytes.min(MAX_IP_LENGTH);
    }

    /// Forgets the last batch.
    #[inline]
    pub fn clear(&mut self) {
        self.runs.clear();
        self.entries.clear();
        self.open.clear();
    }

    /// Adds a packet. `index` is the caller's name for it, which the runs give back.
    ///
    /// Only packets for one `receiver` merge. `is_verified` says that the adapter has already checked
    /// its checksums.
    pub fn push(&mut self, index: usize, receiver: u32, packet: &[u8], is_verified: bool) {
        let Some(mut candidate) = Candidate::parse(packet) else {
            // A fragment or a packet with IP options may belong to any flow: nothing overtakes it.
            self.open.clear();
            return self.start_run(index);
        };
        candidate.is_verified = is_verified;
        let mergeable = candidate.is_mergeable(self.udp);
        let is_own = |open: &OpenRun| open.flow.owns(&candidate) && open.receiver == receiver;
        if let Some(position) = self.open.iter().rposition(is_own) {
            if mergeable && self.open[position].flow.continues_with(&candidate, self.longest) {
                return self.extend_run(position, index, &candidate);
            }
            self.open.remove(position);
        }
        if mergeable && !candidate.is_last() && candidate.checksums_hold() {
            if self.open.len() == MAX_OPEN {
                self.open.remove(0);
            }
            let flow = Flow::starting_with(&candidate);
            self.open.push(OpenRun { flow, receiver, run: self.runs.len(), last_entry: None });
        }
        self.start_run(index);
    }

    /// The runs, in the order of their first packets.
    pub fn runs(&self) -> impl ExactSizeIterator<Item = Run<'_>> {
        self.runs.iter().map(|state| Run { state, entries: &self.entries })
    }

    fn start_run(&mut self, first: usize) {
        self.runs.push(RunState { first, first_entry: 0, merged: None });
    }

    fn extend_run(&mut self, position: usize, index: usize, candidate: &Candidate) {
        if !candidate.checksums_hold() {
            self.open.remove(position);
            return self.start_run(index);
        }
        let open = &mut self.open[position];
        let run = &mut self.runs[open.run];
        let entry = self.entries.len();
        self.entries.push(RunEntry { index, len: candidate.len(), next: 0 });
        match open.last_entry.replace(entry) {
            Some(previous) => self.entries[previous].next = entry,
            None => run.first_entry = entry,
        }
        run.merged = Some(open.flow.append(candidate));
        if open.flow.ends_with(candidate) {
            self.open.remove(position);
        }
    }
}

/// One write to the TAP: a whole first packet, then the payloads of the rest.
#[derive(Clone, Copy, Debug)]
pub struct Run<'a> {
    state: &'a RunState,
    entries: &'a [RunEntry],
}

impl<'a> Run<'a> {
    /// The index of the first packet.
    #[inline]
    pub fn first(&self) -> usize {
        self.state.first
    }

    /// The number of packets, from 1 to [`MAX_RUN`].
    #[inline]
    pub fn packets(&self) -> usize {
        self.state.merged.map_or(1, |merged| merged.packets)
    }

    /// The index of each packet after the first, and where in that packet its payload is.
    #[inline]
    pub fn rest(&self) -> impl ExactSizeIterator<Item = (usize, Range<usize>)> + use<'a> {
        let payload_start = self.state.merged.map_or(0, |merged| merged.layout.payload_start);
        let entries = self.entries;
        let mut next = self.state.first_entry;
        (1..self.packets()).map(move |_| {
            let entry = &entries[next];
            next = entry.next;
            (entry.index, payload_start..entry.len)
        })
    }

    /// Rewrites the first packet's headers to cover the whole run, and returns the virtio-net
    /// header to write before it. It changes nothing past [`MAX_HEADERS`], and no lone packet.
    #[inline]
    pub fn finish(&self, first_packet: &mut [u8]) -> VnetHeader {
        let Some(Merged { layout, len, segment_size, last_flags, .. }) = self.state.merged else {
            return VnetHeader::default();
        };
        let Some(headers) = first_packet.get_mut(..layout.payload_start) else {
            return VnetHeader::default();
        };
        layout.set_length(headers, len);
        if layout.transport == Transport::Tcp {
            headers[layout.transport_start + tcp::FLAGS] |= last_flags;
        }
        put16(headers, layout.checksum_field(), layout.partial_checksum(headers, len));
        VnetHeader {
            flags: VnetHeader::NEEDS_CSUM,
            gso_type: gso_type(&layout),
            hdr_len: low16(ETHERNET_LEN + layout.payload_start),
            gso_size: low16(segment_size),
            csum_start: low16(ETHERNET_LEN + layout.transport_start),
            csum_offset: low16(layout.transport.checksum_offset()),
        }
    }
}
