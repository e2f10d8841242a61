//! The send ring: bytes that are handed out in order, and come back in order as sends complete.
//!
//! A frame takes only the bytes that it fills, and an idle ring starts again at its first byte,
//! so that traffic stays within a few cache lines or one super-packet's worth.

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;

use wire::QKey;

use super::address::{Address, Addresses};
use super::{CACHE_LINE, RingSizes};
use crate::Result;
use crate::memory::Region;
use crate::raw::{Completion, RawQueuePair, SendRequest, Span};

/// Marks the identifier of a send; a failed completion has no other sign of its direction.
const SEND_ID: u64 = 1 << 63;

/// A completion is asked for after this many sends or bytes, so a lone packet wakes nobody.
const SIGNAL_AFTER_SENDS: usize = 32;
const SIGNAL_AFTER_BYTES: usize = 16 * 1024;

pub(super) struct SendRing {
    memory: Arc<Region>,
    sizes: RingSizes,
    /// Where the next space starts.
    head: usize,
    /// Where the space of each unfinished send starts, by its number.
    starts: Box<[u32]>,
    /// Sends are numbered from 0. Those below `completed` are over, and `next` is unused.
    completed: u64,
    next: u64,
    staged: Vec<SendRequest>,
    unsignalled_sends: usize,
    unsignalled_bytes: usize,
}

impl SendRing {
    pub fn new(memory: Arc<Region>, sizes: &RingSizes) -> Self {
        let depth = sizes.queues.send as usize;
        // Unsignalled sends alone must never fill the ring: no completion would empty it.
        assert!(depth > sizes.space_datagrams + SIGNAL_AFTER_SENDS);
        assert!(sizes.send_bytes > 3 * sizes.space_bytes + SIGNAL_AFTER_BYTES);
        Self {
            memory,
            sizes: *sizes,
            head: 0,
            starts: vec![0; depth.next_power_of_two()].into(),
            completed: 0,
            next: 0,
            staged: Vec::with_capacity(depth),
            unsignalled_sends: 0,
            unsignalled_bytes: 0,
        }
    }

    pub fn owns(completion: &Completion) -> bool {
        completion.id & SEND_ID != 0
    }

    pub fn completed(&self) -> u64 {
        self.completed
    }

    pub fn staged(&self) -> usize {
        self.staged.len()
    }

    pub fn signal_next(&mut self) {
        self.unsignalled_sends = SIGNAL_AFTER_SENDS;
    }

    /// A completion also ends every send before it.
    pub fn complete(&mut self, completion: &Completion) {
        self.completed = self.completed.max((completion.id & !SEND_ID) + 1);
    }

    /// Ends every send of a QP that has been reset. Returns how many never reached it.
    pub fn discard_all(&mut self) -> u64 {
        self.completed = self.next;
        self.staged.drain(..).count() as u64
    }

    fn index(&self, number: u64) -> usize {
        number as usize & (self.starts.len() - 1)
    }

    #[inline]
    pub fn space<'a>(&'a mut self, addresses: &'a Addresses, qkey: QKey) -> Option<SendSpace<'a>> {
        let unfinished = (self.next - self.completed) as usize;
        if unfinished + self.sizes.space_datagrams > self.sizes.queues.send as usize {
            return None;
        }
        let start = if unfinished == 0 { 0 } else { self.free_offset()? };
        let bytes = self.memory.pointer(start..start + self.sizes.space_bytes)?;
        let datagrams_left = self.sizes.space_datagrams;
        Some(SendSpace { ring: self, addresses, qkey, start, bytes, used: 0, datagrams_left })
    }

    /// Where a whole space fits. The head never catches up with the tail, or the ring would
    /// look empty.
    fn free_offset(&self) -> Option<usize> {
        let tail = self.starts[self.index(self.completed)] as usize;
        let needed = self.sizes.space_bytes + CACHE_LINE;
        if self.head < tail {
            (self.head + needed < tail).then_some(self.head)
        } else if self.head + needed <= self.sizes.send_bytes {
            Some(self.head)
        } else {
            (needed < tail).then_some(0)
        }
    }

    pub fn post(&mut self, raw: &mut dyn RawQueuePair) -> Result<()> {
        self.unsignalled_sends += self.staged.len();
        let Some(last) = self.staged.last_mut() else { return Ok(()) };
        if self.unsignalled_sends >= SIGNAL_AFTER_SENDS
            || self.unsignalled_bytes >= SIGNAL_AFTER_BYTES
        {
            last.signalled = true;
            (self.unsignalled_sends, self.unsignalled_bytes) = (0, 0);
        }
        // SAFETY: `space` lends no byte of a send again until `completed` has passed it.
        let outcome = unsafe { raw.post_send(&self.staged) };
        let posted = outcome.as_ref().map_or_else(|error| error.posted, |()| self.staged.len());
        self.staged.drain(..posted);
        outcome.map_err(|error| error.cause)
    }
}

/// Registered bytes to read or build a frame in, and to send parts of as datagrams.
///
/// The datagrams leave at the next [`super::QueuePair::flush`]. Unsent bytes are lent again.
pub struct SendSpace<'a> {
    ring: &'a mut SendRing,
    addresses: &'a Addresses,
    qkey: QKey,
    start: usize,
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
    /// # Panics
    /// If a range is outside the space, the space has sent all the datagrams that it may, or
    /// the address belongs to another queue pair.
    #[inline]
    pub fn send(&mut self, to: &Address, parts: [Range<usize>; 2]) {
        let end = parts[0].end.max(parts[1].end);
        assert!(end <= self.ring.sizes.space_bytes && self.datagrams_left > 0);
        assert!(self.addresses.owns(to));
        self.datagrams_left -= 1;

        let ring = &mut *self.ring;
        if end > self.used {
            ring.unsignalled_bytes += end - self.used;
            ring.head = (self.start + end).next_multiple_of(CACHE_LINE);
            self.used = end;
        }
        let span = |part: Range<usize>| Span {
            offset: (self.start + part.start) as u32,
            len: part.len() as u32,
        };
        ring.staged.push(SendRequest {
            id: ring.next | SEND_ID,
            parts: parts.map(span),
            address: to.id,
            qpn: to.qpn,
            qkey: self.qkey,
            signalled: false,
        });
        ring.starts[ring.index(ring.next)] = self.start as u32;
        ring.next += 1;
        to.needed_until.set(ring.next);
    }
}
