//! The QP's one receive queue and CQ. Whoever polls sorts the datagrams into the workers' inboxes.
//!
//! A buffer goes round: posted to the adapter, in an inbox, lent to a worker, idle, and posted
//! again. Sorting happens under the same lock as polling, so an inbox keeps the order of arrival.

use std::collections::VecDeque;
use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;

use super::options::{QueueOptions, narrow};
use super::send_queue::SendQueue;
use super::status::{Status, WorkerSet};
use crate::Result;
use crate::memory::Region;
use crate::raw::{Completion, CompletionStatus, RawReceiveQueue, ReceiveRequest, Span};

/// What one poll found.
#[derive(Clone, Copy, Debug, Default)]
pub struct Polled {
    /// How many completions it took from the CQ, for all workers and both directions.
    pub completions: usize,
    /// Whether it left the CQ and this worker's inbox empty.
    pub is_drained: bool,
    /// The other workers that now have datagrams, or room to send. The caller must wake them.
    pub wake: WorkerSet,
    /// Sends that failed or were flushed.
    pub failed_sends: u64,
    /// Datagrams that could not be received.
    pub failed_receives: u64,
    /// It is 1 if the adapter may have had no buffer to receive into, and else 0.
    pub times_empty: u64,
}

/// Where the receive buffers lie. They are equal, and a buffer's number is its request's `id`.
#[derive(Clone)]
pub(super) struct Slots {
    pub memory: Arc<Region>,
    pub start: usize,
    pub slot_bytes: usize,
}

impl Slots {
    #[inline]
    fn request(&self, id: u64) -> ReceiveRequest {
        let offset = narrow(self.start + index(id) * self.slot_bytes);
        ReceiveRequest { id, buffer: Span { offset, len: narrow(self.slot_bytes) } }
    }

    /// The bytes that `completion` says were received.
    #[inline]
    pub fn locate(&self, completion: &Completion) -> NonNull<[u8]> {
        let slot = self.request(completion.id).buffer;
        let used = Span { len: completion.len.min(slot.len), ..slot }.range();
        let start = self.memory.pointer(used.clone()).expect("slots lie within the region");
        NonNull::slice_from_raw_parts(start, used.len())
    }
}

#[inline]
fn index(id: u64) -> usize {
    usize::try_from(id).unwrap_or(usize::MAX)
}

pub(super) struct ReceiveQueue {
    raw: Box<dyn RawReceiveQueue>,
    sends: Arc<SendQueue>,
    status: Arc<Status>,
    slots: Slots,
    /// Whether the workers must keep away from the QP, which providers require while it is reset.
    is_suspended: bool,
    /// For each slot, whether the adapter has it, and for how many that is so.
    is_posted: Box<[bool]>,
    posted: usize,
    idle: Vec<ReceiveRequest>,
    inboxes: Box<[VecDeque<Completion>]>,
    completions: Box<[Completion]>,
    /// How many of the buffers that the adapter had when the CQ was last empty have yet to
    /// complete. The adapter cannot have run out of buffers before this reaches zero.
    reserve: usize,
}

impl ReceiveQueue {
    pub fn new(
        raw: Box<dyn RawReceiveQueue>,
        sends: Arc<SendQueue>,
        status: Arc<Status>,
        slots: Slots,
        options: &QueueOptions,
    ) -> Self {
        let count = options.rings.queues.receive;
        let inbox = |_| VecDeque::with_capacity(count as usize);
        Self {
            raw,
            sends,
            status,
            is_suspended: true,
            is_posted: vec![false; count as usize].into(),
            posted: 0,
            idle: (0..count).map(|slot| slots.request(slot.into())).collect(),
            slots,
            inboxes: (0..options.workers).map(inbox).collect(),
            completions: vec![Completion::default(); options.rings.poll_batch].into(),
            reserve: 0,
        }
    }

    /// Empties the CQ, and moves the oldest datagrams of `worker`'s inbox to `batch`.
    pub fn poll(
        &mut self,
        worker: usize,

        flow_hash: impl Fn(&[u8]) -> usize,
        batch: &mut Vec<Completion>,
    ) -> Result<Polled> {
        let mut polled = Polled::default();
        let limit = self.completions.len();
        // Only an empty CQ shows how many buffers the adapter still has. The loop ends, because no
        // buffer is posted meanwhile, and only one send in many makes a completion.
        while !self.is_suspended && self.poll_once(&flow_hash, &mut polled)? >= limit {}
        self.reserve = self.posted;
        polled.wake.0 &= !(1 << worker);
        let inbox = &mut self.inboxes[worker];
        batch.extend(inbox.drain(..inbox.len().min(limit)));
        polled.is_drained = inbox.is_empty();
        Ok(polled)
    }

    #[inline]
    fn poll_once(
        &mut self,
        flow_hash: impl Fn(&[u8]) -> usize,
        polled: &mut Polled,
    ) -> Result<usize> {
        let count = self.raw.poll(&mut self.completions)?;
        let mut last_send = None;
        for position in 0..count {
            let completion = self.completions[position];
            let Some(number) = SendQueue::number_of(&completion) else {
                self.sort(completion, &flow_hash, polled);
                continue;
            };
            last_send = Some(number);
            if completion.status != CompletionStatus::Success {
                self.status.raise(Status::SEND_ERROR);
                polled.failed_sends += 1;
            }
        }
        if let Some(number) = last_send {
            polled.wake.0 |= self.sends.complete(number).0;
        }
        polled.completions += count;
        Ok(count)
    }

    #[inline]
    fn sort(
        &mut self,
        completion: Completion,
        flow_hash: impl Fn(&[u8]) -> usize,
        polled: &mut Polled,
    ) {
        // A slot that came back twice would be lent to two workers.
        if !self.is_posted.get_mut(index(completion.id)).is_some_and(mem::take) {
            return self.status.raise(Status::NEEDS_RESTART);
        }
        self.posted -= 1;
        if completion.status != CompletionStatus::Success {
            self.status.raise(Status::QP_ERROR);
            // A flushed buffer was empty.
            polled.failed_receives += u64::from(completion.status != CompletionStatus::Flushed);
            return self.idle.push(self.slots.request(completion.id));
        }
        self.reserve = self.reserve.saturating_sub(1);
        // No buffer is posted during a poll, so the ring can have run out only once.
        polled.times_empty = u64::from(self.reserve == 0);
        let worker = match self.inboxes.len() {
            1 => 0,
            // SAFETY: the adapter has given the slot back, and no worker has it yet.
            workers => flow_hash(unsafe { self.slots.locate(&completion).as_ref() }) % workers,
        };
        self.inboxes[worker].push_back(completion);
        polled.wake.0 |= 1 << worker;
    }

    /// Takes back the buffers of a batch, and gives the adapter every idle one.
    pub fn release(&mut self, batch: &mut Vec<Completion>) {
        self.idle.extend(batch.drain(..).map(|completion| self.slots.request(completion.id)));
        // A QP in the error state would flush each buffer again, and the CQ would never empty.
        let may_post =
            !self.is_suspended && !self.status.has(Status::QP_ERROR | Status::NEEDS_RESTART);
        if may_post && self.post_idle().is_err() {
            self.status.raise(Status::NEEDS_RESTART);
        }
    }

    pub fn post_idle(&mut self) -> Result<()> {
        if self.idle.is_empty() {
            return Ok(());
        }
        // SAFETY: an idle slot is in no inbox and no batch, and enters one only by its completion.
        let outcome = unsafe { self.raw.post_receive(&self.idle) };
        let posted = outcome.as_ref().map_or_else(|error| error.posted, |()| self.idle.len());
        for request in self.idle.drain(..posted) {
            self.is_posted[index(request.id)] = true;
        }
        if self.posted == 0 {
            self.reserve = posted;
        }
        self.posted += posted;
        outcome.map_err(|error| error.cause)
    }

    pub fn set_suspended(&mut self, is_suspended: bool) {
        self.is_suspended = is_suspended;
    }

    /// Takes the posted buffers back from a QP that has been reset, and empties the inboxes: their
    /// datagrams may be of a partition that the QP has left.
    pub fn reclaim_posted(&mut self) {
        for completion in self.inboxes.iter_mut().flat_map(|inbox| inbox.drain(..)) {
            self.idle.push(self.slots.request(completion.id));
        }
        for (slot, is_posted) in (0..).zip(&mut self.is_posted) {
            if mem::take(is_posted) {
                self.idle.push(self.slots.request(slot));
            }
        }
        self.posted = 0;
    }

    pub fn arm(&mut self) -> Result<()> {
        self.raw.arm()
    }

    pub fn acknowledge(&mut self) -> Result<()> {
        self.raw.acknowledge()
    }
}
