//! The buffers of one receive queue: where they lie, and which of them the adapter has.

use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;

use super::options::narrow;
use crate::Result;
use crate::memory::Region;
use crate::raw::{Completion, PostResult, ReceiveRequest, Span};

/// Where the buffers lie. They are equal, and their requests' identifiers follow each other.
#[derive(Clone)]
pub(super) struct Slots {
    pub memory: Arc<Region>,
    pub start: usize,
    pub slot_bytes: usize,
    pub first_id: u64,
    pub count: u32,
}

impl Slots {
    #[inline]
    fn index(&self, id: u64) -> usize {
        usize::try_from(id.wrapping_sub(self.first_id)).unwrap_or(usize::MAX)
    }

    #[inline]
    pub fn contains(&self, id: u64) -> bool {
        self.index(id) < self.count as usize
    }

    #[inline]
    fn request(&self, id: u64) -> ReceiveRequest {
        let offset = narrow(self.start + self.index(id) * self.slot_bytes);
        ReceiveRequest { id, buffer: Span { offset, len: narrow(self.slot_bytes) } }
    }

    /// The bytes that `completion` says were received. Its buffer must be one of these.
    #[inline]
    pub fn locate(&self, completion: &Completion) -> NonNull<[u8]> {
        let slot = self.request(completion.id).buffer;
        let used = Span { len: completion.len.min(slot.len), ..slot }.range();
        let start = self.memory.pointer(used.clone()).expect("slots lie within the region");
        NonNull::slice_from_raw_parts(start, used.len())
    }
}

pub(super) struct Buffers {
    slots: Slots,
    /// For each slot, whether the adapter has it, and for how many that is so.
    is_posted: Box<[bool]>,
    posted: usize,
    idle: Vec<ReceiveRequest>,
    /// How many of the buffers that the adapter had when the CQ was last empty have yet to
    /// complete. The adapter cannot have run out of buffers before this reaches zero.
    reserve: usize,
    has_run_out: bool,
}

impl Buffers {
    pub fn new(slots: Slots) -> Self {
        Self {
            is_posted: vec![false; slots.count as usize].into(),
            posted: 0,
            idle: (slots.first_id..)
                .take(slots.count as usize)
                .map(|id| slots.request(id))
                .collect(),
            slots,
            reserve: 0,
            has_run_out: false,
        }
    }

    #[inline]
    pub fn slots(&self) -> &Slots {
        &self.slots
    }

    /// Takes a buffer from the adapter, and returns whether the adapter had it. One that came back
    /// twice would be lent to two workers.
    #[inline]
    pub fn complete(&mut self, id: u64) -> bool {
        let was_posted = self.is_posted.get_mut(self.slots.index(id)).is_some_and(mem::take);
        self.posted -= usize::from(was_posted);
        was_posted
    }

    #[inline]
    pub fn count_datagram(&mut self) {
        self.reserve = self.reserve.saturating_sub(1);
        self.has_run_out |= self.reserve == 0;
    }

    /// Notes that the CQ is empty, and returns whether the adapter may have had no buffer since it
    /// last was.
    #[inline]
    pub fn settle(&mut self) -> bool {
        self.reserve = self.posted;
        mem::take(&mut self.has_run_out)
    }

    /// Takes back a buffer that has completed, and returns whether it is one of these.
    #[inline]
    pub fn release(&mut self, id: u64) -> bool {
        let is_ours = self.slots.contains(id);
        if is_ours {
            self.idle.push(self.slots.request(id));
        }
        is_ours
    }

    /// Gives `post` the buffers that neither the adapter nor a worker has.
    #[inline]
    pub fn post_idle(&mut self, post: impl FnOnce(&[ReceiveRequest]) -> PostResult) -> Result<()> {
        if self.idle.is_empty() {
            return Ok(());
        }
        let outcome = post(&self.idle);
        let posted = outcome.as_ref().map_or_else(|error| error.posted, |()| self.idle.len());
        for request in self.idle.drain(..posted) {
            self.is_posted[self.slots.index(request.id)] = true;
        }
        if self.posted == 0 {
            self.reserve = posted;
        }
        self.posted += posted;
        outcome.map_err(|error| error.cause)
    }

    /// Takes the posted buffers back from a queue that has been reset.
    pub fn reclaim_posted(&mut self) {
        for (id, is_posted) in (self.slots.first_id..).zip(&mut self.is_posted) {
            if mem::take(is_posted) {
                self.idle.push(self.slots.request(id));
            }
        }
        self.posted = 0;
    }
}
