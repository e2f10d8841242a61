//! The CQ, and the receive queues of the QP and of its guests. Whoever polls sorts the datagrams
//! into the workers' inboxes.
//!
//! A buffer goes round: posted to the adapter, in an inbox, lent to a worker, idle, and posted
//! again. Sorting happens under the same lock as polling, so an inbox keeps the order of arrival.

use std::collections::{BTreeSet, VecDeque};
use std::mem;
use std::sync::Arc;

use wire::Qpn;

use super::buffers::{Buffers, Slots};
use super::options::QueueOptions;
use super::send_queue::SendQueue;
use super::status::{Status, WorkerSet};
use crate::Result;
use crate::raw::{Completion, CompletionStatus, RawReceiveQueue, RawSrqReceives};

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
    /// Datagrams that could not be received, or that came to a guest with keys that no longer hold.
    pub failed_receives: u64,
    /// How many of the two receive queues may have had no buffer to receive into.
    pub times_empty: u64,
}

/// The receive queue of the guests' QPs.
pub(super) struct Srq {
    raw: Box<dyn RawSrqReceives>,
    buffers: Buffers,
    /// The QPs whose datagrams are dropped, because they still have old keys.
    muted: BTreeSet<Qpn>,
    /// The QPs that have failed a receive.
    failed: BTreeSet<Qpn>,
}

impl Srq {
    /// Posts all the buffers.
    pub fn new(raw: Box<dyn RawSrqReceives>, slots: Slots) -> Result<Self> {
        let (muted, failed) = Default::default();
        let mut srq = Self { raw, buffers: Buffers::new(slots), muted, failed };
        srq.post_idle().map(|()| srq)
    }

    #[inline]
    fn post_idle(&mut self) -> Result<()> {
        // SAFETY: an idle slot is in no inbox and no batch, and enters one only by its completion.
        self.buffers.post_idle(|requests| unsafe { self.raw.post_receive(requests) })
    }
}

pub(super) struct ReceiveQueue {
    raw: Box<dyn RawReceiveQueue>,
    sends: Arc<SendQueue>,
    status: Arc<Status>,
    /// Whether the workers must keep away from the QP, which providers require while it is reset.
    is_suspended: bool,
    buffers: Buffers,
    srq: Option<Srq>,
    inboxes: Box<[VecDeque<Completion>]>,
    /// The datagrams that [`ReceiveQueue::drain`] has taken from the CQ.
    unsorted: VecDeque<Completion>,
    /// What has been found since a worker's last poll.
    polled: Polled,
    completions: Box<[Completion]>,
}

impl ReceiveQueue {
    pub fn new(
        raw: Box<dyn RawReceiveQueue>,
        sends: Arc<SendQueue>,
        status: Arc<Status>,
        slots: Slots,
        options: &QueueOptions,
    ) -> Self {
        let inbox = |_| VecDeque::with_capacity(slots.count as usize);
        Self {
            raw,
            sends,
            status,
            is_suspended: true,
            inboxes: (0..options.workers).map(inbox).collect(),
            buffers: Buffers::new(slots),
            srq: None,
            unsorted: VecDeque::new(),
            polled: Polled::default(),
            completions: vec![Completion::default(); options.rings.poll_batch].into(),
        }
    }

    /// Empties the CQ, and moves the oldest datagrams of `worker`'s inbox to `batch`.
    pub fn poll(
        &mut self,
        worker: usize,
        flow_hash: impl Fn(&[u8]) -> usize,
        batch: &mut Vec<Completion>,
    ) -> Result<Polled> {
        while let Some(completion) = self.unsorted.pop_front() {
            self.sort(completion, &flow_hash);
        }
        if !self.is_suspended {
            self.empty_cq(|queue, completion| queue.sort(completion, &flow_hash))?;
        }
        let mut polled = mem::take(&mut self.polled);
        polled.wake.0 &= !(1 << worker);
        let inbox = &mut self.inboxes[worker];
        batch.extend(inbox.drain(..inbox.len().min(self.completions.len())));
        polled.is_drained = inbox.is_empty();
        Ok(polled)
    }

    /// Empties the CQ for the QP's control, and keeps what it finds for the next poll. That poll is
    /// sure to come, since these completions have raised their notification as any others do.
    pub fn drain(&mut self) -> Result<()> {
        self.empty_cq(|queue, completion| queue.unsorted.push_back(completion))
    }

    /// The loop ends, because no buffer is posted meanwhile, and only one send in many makes a
    /// completion.
    #[inline]
    fn empty_cq(&mut self, keep: impl Fn(&mut Self, Completion)) -> Result<()> {
        while self.poll_once(&keep)? >= self.completions.len() {}
        // Only an empty CQ shows how many buffers the adapter still has.
        self.polled.times_empty += u64::from(self.buffers.settle());
        if let Some(srq) = &mut self.srq {
            self.polled.times_empty += u64::from(srq.buffers.settle());
        }
        Ok(())
    }

    #[inline]
    fn poll_once(&mut self, keep: impl Fn(&mut Self, Completion)) -> Result<usize> {
        let count = self.raw.poll(&mut self.completions)?;
        let mut last_send = None;
        for position in 0..count {
            let completion = self.completions[position];
            let Some(number) = SendQueue::number_of(&completion) else {
                if self.accept(&completion) {
                    keep(self, completion);
                }
                continue;
            };
            last_send = Some(number);
            if completion.status != CompletionStatus::Success {
                self.status.raise(Status::SEND_ERROR);
                self.polled.failed_sends += 1;
            }
        }
        if let Some(number) = last_send {
            self.polled.wake.0 |= self.sends.complete(number).0;
        }
        self.polled.completions += count;
        Ok(count)
    }

    /// Takes a buffer from the adapter, and returns whether it holds a datagram for a worker.
    #[inline]
    fn accept(&mut self, completion: &Completion) -> bool {
        let Completion { id, status, qpn, .. } = *completion;
        let has_failed = status != CompletionStatus::Success;
        let (buffers, is_muted) = match &mut self.srq {
            Some(srq) if srq.buffers.slots().contains(id) => {
                if has_failed {
                    srq.failed.insert(qpn);
                    self.status.raise(Status::GUEST_ERROR);
                }
                (&mut srq.buffers, srq.muted.contains(&qpn))
            }
            _ => {
                if has_failed {
                    self.status.raise(Status::QP_ERROR);
                }
                (&mut self.buffers, false)
            }
        };
        if !buffers.complete(id) {
            self.status.raise(Status::NEEDS_RESTART);
            return false;
        }
        if !has_failed {
            buffers.count_datagram();
        }
        if has_failed || is_muted {
            // A flushed buffer was empty.
            self.polled.failed_receives += u64::from(status != CompletionStatus::Flushed);
            buffers.release(id);
            return false;
        }
        true
    }

    #[inline]
    fn sort(&mut self, completion: Completion, flow_hash: impl Fn(&[u8]) -> usize) {
        let worker = match self.inboxes.len() {
            1 => 0,
            workers => {
                let guests = self.guest_slots().filter(|slots| slots.contains(completion.id));
                let datagram = guests.unwrap_or(self.buffers.slots()).locate(&completion);
                // SAFETY: the adapter has given the slot back, and no worker has it yet.
                flow_hash(unsafe { datagram.as_ref() }) % workers
            }
        };
        self.inboxes[worker].push_back(completion);
        self.polled.wake.0 |= 1 << worker;
    }

    /// Takes back the buffers of a batch, and gives the adapter every idle one.
    pub fn release(&mut self, batch: &mut Vec<Completion>) {
        for Completion { id, .. } in batch.drain(..) {
            // A buffer that belongs to neither is of an SRQ that has been destroyed.
            if !self.buffers.release(id)
                && let Some(srq) = &mut self.srq
            {
                srq.buffers.release(id);
            }
        }
        // A QP in the error state would flush each buffer again, and the CQ would never empty.
        let may_post =
            !self.is_suspended && !self.status.has(Status::QP_ERROR | Status::NEEDS_RESTART);
        if may_post && self.post_idle().is_err() {
            self.status.raise(Status::NEEDS_RESTART);
        }
        self.refill_srq();
    }

    pub fn post_idle(&mut self) -> Result<()> {
        // SAFETY: an idle slot is in no inbox and no batch, and enters one only by its completion.
        self.buffers.post_idle(|requests| unsafe { self.raw.post_receive(requests) })
    }

    /// An SRQ has no state to repair. What it refuses is offered again with the next batch, and its
    /// failure comes as an event.
    #[inline]
    pub fn refill_srq(&mut self) {
        if let Some(srq) = &mut self.srq {
            let _ = srq.post_idle();
        }
    }

    pub fn set_suspended(&mut self, is_suspended: bool) {
        self.is_suspended = is_suspended;
    }

    /// Takes the buffers back from a QP that has been reset, and drops its waiting datagrams: they
    /// may be of a partition that it has left.
    pub fn reclaim_posted(&mut self) -> Result<()> {
        // Some providers leave the QP's completions in the CQ, among those of the guests.
        self.drain()?;
        for inbox in self.inboxes.iter_mut().chain([&mut self.unsorted]) {
            inbox.retain(|completion| !self.buffers.release(completion.id));
        }
        self.buffers.reclaim_posted();
        Ok(())
    }

    #[inline]
    pub fn guest_slots(&self) -> Option<&Slots> {
        self.srq.as_ref().map(|srq| srq.buffers.slots())
    }

    /// Returns the old SRQ, whose waiting datagrams are dropped. Destroying it may sleep.
    #[must_use]
    pub fn replace_srq(&mut self, srq: Option<Srq>) -> Option<Srq> {
        self.drop_guest_datagrams();
        let old = mem::replace(&mut self.srq, srq);
        if let Some(slots) = self.guest_slots() {
            let room = (self.buffers.slots().count + slots.count) as usize;
            for inbox in self.inboxes.iter_mut().chain([&mut self.unsorted]) {
                inbox.reserve_exact(room - inbox.len());
            }
        }
        old
    }

    /// Drops the guests' datagrams that are waiting, and from now on those of `qps`.
    pub fn mute(&mut self, qps: BTreeSet<Qpn>) {
        self.drop_guest_datagrams();
        self.refill_srq();
        if let Some(srq) = &mut self.srq {
            srq.muted = qps;
        }
    }

    pub fn unmute(&mut self, qpn: Qpn) {
        if let Some(srq) = &mut self.srq {
            srq.muted.remove(&qpn);
        }
    }

    fn drop_guest_datagrams(&mut self) {
        let Some(srq) = &mut self.srq else { return };
        for inbox in self.inboxes.iter_mut().chain([&mut self.unsorted]) {
            inbox.retain(|completion| !srq.buffers.release(completion.id));
        }
    }

    /// The guests' QPs that have failed a receive since the last call.
    pub fn take_failed_guests(&mut self) -> BTreeSet<Qpn> {
        self.status.take(Status::GUEST_ERROR);
        self.srq.as_mut().map(|srq| mem::take(&mut srq.failed)).unwrap_or_default()
    }

    pub fn arm(&mut self) -> Result<()> {
        self.raw.arm()
    }

    pub fn acknowledge(&mut self) -> Result<()> {
        self.raw.acknowledge()
    }
}
