//! A worker's send memory: bytes that are lent in order, and come back as their sends complete.
//!
//! A frame takes only the bytes that it fills, and an idle ring starts again at its first byte,
//! so that traffic stays within a few cache lines or one super-packet's worth.

use std::collections::VecDeque;
use std::mem;
use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use wire::QKey;

use super::address::Address;
use super::options::{CACHE_LINE, RingSizes, narrow};
use super::send_queue::SendQueue;
use super::status::Status;
use crate::memory::Region;
use crate::raw::{SendRequest, Span};

/// A completion is asked for after this many sends or bytes, so a lone packet wakes nobody.
const SIGNAL_AFTER_SENDS: usize = 32;
const SIGNAL_AFTER_BYTES: usize = 16 * 1024;

/// One worker's share of the send queue, and of the registered memory.
pub struct SendRing {
    queue: Arc<SendQueue>,
    status: Arc<Status>,
    memory: Arc<Region>,
    sizes: RingSizes,
    worker: usize,
    /// Where the next space starts, from the start of this ring.
    head: usize,
    staged: Vec<SendRequest>,
    /// The chain that `staged` will become, and the queue's generation when it was begun.
    next_chain: Chain,
    generation: u64,
    in_flight: VecDeque<Chain>,
    /// The sends of `in_flight` and `staged`, and the addresses that they use, oldest first.
    unfinished: usize,
    addresses: VecDeque<Address>,
    unsignalled_sends: usize,
    unsignalled_bytes: usize,
    lost: u64,
}

/// Sends that were posted together.
#[derive(Clone, Copy, Default)]
struct Chain {
    /// Where its bytes start in the ring.
    start: usize,
    sends: usize,
    addresses: usize,
    /// It is over once the queue has completed this many sends.
    end: u64,
}

impl SendRing {
    pub(super) fn new(
        queue: Arc<SendQueue>,
        status: Arc<Status>,
        memory: Arc<Region>,
        sizes: RingSizes,
        worker: usize,
    ) -> Self {
        let depth = sizes.queues.send as usize;
        // Unsignalled sends alone must never fill the ring: no completion would empty it.
        assert!(depth > sizes.space_datagrams + SIGNAL_AFTER_SENDS);
        assert!(sizes.send_bytes > 3 * sizes.space_bytes + SIGNAL_AFTER_BYTES);
        Self {
            queue,
            status,
            memory,
            sizes,
            worker,
            head: 0,
            staged: Vec::with_capacity(depth),
            next_chain: Chain::default(),
            generation: 0,
            in_flight: VecDeque::with_capacity(depth),
            unfinished: 0,
            addresses: VecDeque::with_capacity(depth),
            unsignalled_sends: 0,
            unsignalled_bytes: 0,
            lost: 0,
        }
    }

    /// Room to build datagrams in, or `None` until more sends have completed. The poll that finds
    /// their completion then names this worker in [`crate::Polled::wake`].
    #[inline]
    pub fn space(&mut self) -> Option<SendSpace<'_>> {
        let start = self.find_room().or_else(|| {
            self.queue.wait_for_room(self.worker);
            self.find_room()
        })?;
        if self.staged.is_empty() {
            self.next_chain.start = start;
            self.generation = self.queue.generation();
        }
        let offset = self.worker * self.sizes.send_bytes + start;
        let bytes = self.memory.pointer(offset..offset + self.sizes.space_bytes)?;
        let datagrams_left = self.sizes.space_datagrams;
        Some(SendSpace { ring: self, start, offset, bytes, used: 0, datagrams_left })
    }

    /// How many datagrams wait for [`SendRing::flush`].
    #[inline]
    pub fn staged(&self) -> usize {
        self.staged.len()
    }

    /// Posts the staged datagrams as one chain.
    pub fn flush(&mut self) {
        self.unsignalled_sends += self.staged.len();
        let Some(last) = self.staged.last_mut() else { return };
        if self.unsignalled_sends >= SIGNAL_AFTER_SENDS
            || self.unsignalled_bytes >= SIGNAL_AFTER_BYTES
        {
            last.signalled = true;
            self.unsignalled_sends = 0;
            self.unsignalled_bytes = 0;
        }
        // SAFETY: the chain's bytes are not lent, nor its addresses dropped, until `reclaim`
        // finds it over. A ring that is dropped sooner leaves the addresses to the queue.
        let posted = unsafe { self.queue.post(&mut self.staged, self.generation) };
        if posted.was_refused {
            self.status.raise(Status::NEEDS_RESTART);
        }
        self.lost += posted.lost as u64;
        let sends = self.staged.drain(..).len();
        let chain = Chain { sends, end: posted.end, ..mem::take(&mut self.next_chain) };
        self.in_flight.push_back(chain);
    }

    /// Gives up on sends that never complete: the next repair resets the QP.
    pub fn abandon_sends(&self) {
        self.status.raise(Status::NEEDS_RESTART);
    }

    /// How many datagrams could not be posted since the last call.
    #[inline]
    pub fn take_lost(&mut self) -> u64 {
        mem::take(&mut self.lost)
    }

    /// Takes back the bytes and addresses of the chains that are over.
    #[inline]
    fn reclaim(&mut self) {
        let completed = self.queue.completed();
        while let Some(&chain) = self.in_flight.front().filter(|chain| chain.end <= completed) {
            self.in_flight.pop_front();
            self.unfinished -= chain.sends;
            self.addresses.drain(..chain.addresses);
        }
    }

    /// Where a whole space fits. The head never catches up with the tail, or the ring would
    /// look empty.
    #[inline]
    fn find_room(&mut self) -> Option<usize> {
        self.reclaim();
        if self.unfinished == 0 {
            return Some(0);
        }
        if self.unfinished + self.sizes.space_datagrams > self.sizes.queues.send as usize {
            return None;
        }
        let tail = self.in_flight.front().unwrap_or(&self.next_chain).start;
        let needed = self.sizes.space_bytes + CACHE_LINE;
        if self.head < tail {
            (self.head + needed < tail).then_some(self.head)
        } else if self.head + needed <= self.sizes.send_bytes {
            Some(self.head)
        } else {
            (needed < tail).then_some(0)
        }
    }
}

impl Drop for SendRing {
    fn drop(&mut self) {
        self.reclaim();
        // The adapter may still read these handles, so they must last as long as the QP.
        self.queue.keep(self.addresses.drain(..));
    }
}

/// Registered bytes to read or build a frame in, and to send parts of as datagrams.
///
/// The datagrams leave at the next [`SendRing::flush`]. Unsent bytes are lent again.
pub struct SendSpace<'a> {
    ring: &'a mut SendRing,
    /// Where it starts in the ring, and in the registered memory.
    start: usize,
    offset: usize,
    bytes: NonNull<u8>,
    used: usize,
    datagrams_left: usize,
}

impl SendSpace<'_> {
    /// The whole space, with whatever was in it before.
    #[inline]
    pub fn bytes(&mut self) -> &mut [u8] {
        let space = NonNull::slice_from_raw_parts(self.bytes, self.ring.sizes.space_bytes);
        // SAFETY: no posted send covers the space, and none is posted while `self` borrows the ring.
        unsafe { &mut *space.as_ptr() }
    }

    /// Stages one datagram made of two ranges of the space, of which one may be empty.
    ///
    /// `needs_checksum` asks the adapter to fill in the checksums. Ask only for what
    /// [`crate::QpControl::try_checksums`] has shown to work.
    ///
    /// # Panics
    /// If a range is outside the space, the space has sent all the datagrams that it may, or
    /// the address belongs to another queue pair.
    #[inline]
    pub fn send(&mut self, to: &Address, parts: [Range<usize>; 2], needs_checksum: bool) {
        let ring = &mut *self.ring;
        let end = parts[0].end.max(parts[1].end);
        assert!(end <= ring.sizes.space_bytes && self.datagrams_left > 0);
        self.datagrams_left -= 1;

        if ring.staged.is_empty() || !ring.addresses.back().is_some_and(|last| last.is_clone_of(to))
        {
            assert!(to.belongs_to(&ring.status));
            ring.addresses.push_back(to.clone());
            ring.next_chain.addresses += 1;
        }
        if end >= self.used {
            ring.unsignalled_bytes += end - self.used;
            ring.head = (self.start + end).next_multiple_of(CACHE_LINE);
            self.used = end;
        }
        let span = |part: Range<usize>| Span {
            offset: narrow(self.offset + part.start),
            len: narrow(part.len()),
        };
        let (address, qpn) = to.destination();
        // The queue fills in the identifier and the key.
        let id = 0;
        let qkey = QKey(0);
        let parts = parts.map(span);
        let signalled = false;
        ring.staged.push(SendRequest { id, parts, address, qpn, qkey, signalled, needs_checksum });
        ring.unfinished += 1;
    }
}
