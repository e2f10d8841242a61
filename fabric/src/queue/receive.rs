//! The receive ring: equal slots, each either the adapter's or ours.

use std::ptr::NonNull;
use std::sync::Arc;

use super::RingSizes;
use crate::Result;
use crate::memory::Region;
use crate::raw::{Completion, CompletionStatus, RawQueuePair, ReceiveRequest, Span};

pub(super) struct ReceiveRing {
    memory: Arc<Region>,
    start: usize,
    slot_bytes: usize,
    slots: u32,
    /// The slots that are ours.
    idle: Vec<ReceiveRequest>,
    /// The completions of those idle slots that hold a datagram.
    filled: Vec<Completion>,
}

impl ReceiveRing {
    pub fn new(memory: Arc<Region>, start: usize, slot_bytes: usize, sizes: &RingSizes) -> Self {
        let slots = sizes.queues.receive;
        let idle = Vec::with_capacity(slots as usize);
        let filled = Vec::with_capacity(sizes.poll_batch);
        Self { memory, start, slot_bytes, slots, idle, filled }
    }

    fn request(&self, slot: u64) -> ReceiveRequest {
        let offset = (self.start + slot as usize * self.slot_bytes) as u32;
        ReceiveRequest { id: slot, buffer: Span { offset, len: self.slot_bytes as u32 } }
    }

    /// Takes every slot back from a QP that has been reset.
    pub fn reclaim_all(&mut self) {
        self.idle.clear();
        for slot in 0..self.slots {
            self.idle.push(self.request(slot.into()));
        }
    }

    pub fn forget_batch(&mut self) {
        self.filled.clear();
    }

    pub fn complete(&mut self, completion: &Completion) {
        self.idle.push(self.request(completion.id));
        if completion.status == CompletionStatus::Success {
            self.filled.push(*completion);
        }
    }

    pub fn received(&mut self) -> Option<Received<'_>> {
        (!self.filled.is_empty()).then_some(Received { ring: self })
    }

    pub fn repost(&mut self, raw: &mut dyn RawQueuePair) -> Result<()> {
        self.forget_batch();
        if self.idle.is_empty() {
            return Ok(());
        }
        // SAFETY: slots are reached only through `filled`, which each enters by its completion.
        let outcome = unsafe { raw.post_receive(&self.idle) };
        self.idle.drain(..outcome.as_ref().map_or_else(|error| error.posted, |()| self.idle.len()));
        outcome.map_err(|error| error.cause)
    }
}

/// A batch of datagrams, where the adapter put them. Each starts with 40 bytes for a GRH.
pub struct Received<'a> {
    ring: &'a mut ReceiveRing,
}

impl Received<'_> {
    /// Who sent each datagram, in order of arrival.
    #[inline]
    pub fn completions(&self) -> &[Completion] {
        &self.ring.filled
    }

    /// The bytes of the datagram at `index`.
    #[inline]
    pub fn bytes(&self, index: usize) -> &[u8] {
        // SAFETY: the slot is ours until the ring, which `self` borrows, reposts it.
        unsafe { self.locate(index).as_ref() }
    }

    /// The bytes of the datagram at `index`, to rewrite in place.
    #[inline]
    pub fn bytes_mut(&mut self, index: usize) -> &mut [u8] {
        // SAFETY: as in `bytes`, and the exclusive borrow rules out any other view.
        unsafe { self.locate(index).as_mut() }
    }

    #[inline]
    fn locate(&self, index: usize) -> NonNull<[u8]> {
        let completion = &self.ring.filled[index];
        let slot = self.ring.request(completion.id).buffer;
        let used = Span { len: completion.len.min(slot.len), ..slot }.range();
        let start = self.ring.memory.pointer(used.clone()).expect("slots lie within the region");
        NonNull::slice_from_raw_parts(start, used.len())
    }
}
