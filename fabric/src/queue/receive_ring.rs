//! A worker's view of the receive queue: one batch of datagrams at a time.

use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use super::buffers::Slots;
use super::receive_queue::{Polled, ReceiveQueue};
use super::status::Status;
use super::sync::{Mutex, lock};
use crate::Result;
use crate::raw::Completion;

/// One worker's access to the CQ, and to the datagrams of its flows.
pub struct ReceiveRing {
    queue: Arc<Mutex<ReceiveQueue>>,
    status: Arc<Status>,
    notification: Arc<OwnedFd>,
    slots: Slots,
    /// The SRQ's slots at the last poll. They keep a batch's memory, should the SRQ be destroyed.
    guest_slots: Option<Slots>,
    worker: usize,
    /// The datagrams whose buffers this worker has.
    batch: Vec<Completion>,
}

impl ReceiveRing {
    pub(super) fn new(
        queue: Arc<Mutex<ReceiveQueue>>,
        status: Arc<Status>,
        notification: Arc<OwnedFd>,
        slots: Slots,
        worker: usize,
        poll_batch: usize,
    ) -> Self {
        let batch = Vec::with_capacity(poll_batch);
        Self { queue, status, notification, slots, guest_slots: None, worker, batch }
    }

    /// Releases the last batch, empties the CQ, and takes this worker's next batch.
    ///
    /// With several workers, `flow_hash` is given each new datagram, and its result modulo their
    /// number chooses one. Every worker must pass the same function.
    #[inline]
    pub fn poll(&mut self, flow_hash: impl Fn(&[u8]) -> usize) -> Result<Polled> {
        let mut queue = lock(&self.queue);
        queue.release(&mut self.batch);
        let first_id = |slots: &Slots| slots.first_id;
        if self.guest_slots.as_ref().map(first_id) != queue.guest_slots().map(first_id) {
            self.guest_slots = queue.guest_slots().cloned();
        }
        queue.poll(self.worker, flow_hash, &mut self.batch)
    }

    /// The batch that the last poll took, unless it is empty or has been released.
    #[inline]
    pub fn received(&mut self) -> Option<Received<'_>> {
        let (slots, guest_slots) = (&self.slots, self.guest_slots.as_ref());
        (!self.batch.is_empty()).then_some(Received { slots, guest_slots, batch: &self.batch })
    }

    /// Gives the batch's buffers back to the adapter without waiting for the next poll.
    #[inline]
    pub fn release(&mut self) {
        if !self.batch.is_empty() {
            lock(&self.queue).release(&mut self.batch);
        }
    }

    /// Whether an error calls for [`crate::QpControl::repair`]. Sends are lost until then.
    #[inline]
    pub fn is_damaged(&self) -> bool {
        self.status.has(Status::DAMAGE)
    }

    /// Whether there is work for [`crate::QpControl::destroy_unused_addresses`].
    #[inline]
    pub fn has_unused_addresses(&self) -> bool {
        self.status.has(Status::UNUSED_ADDRESS)
    }

    /// Whether there is work for [`crate::GuestQps::note_receive_errors`].
    #[inline]
    pub fn has_failed_guests(&self) -> bool {
        self.status.has(Status::GUEST_ERROR)
    }

    /// Asks for a notification at the next completion. Poll once more before sleeping. The CQ is
    /// shared, so only one worker should wait for it.
    pub fn arm(&mut self) -> Result<()> {
        lock(&self.queue).arm()
    }

    /// Readable from a notification until [`ReceiveRing::acknowledge`].
    pub fn notification_fd(&self) -> &Arc<OwnedFd> {
        &self.notification
    }

    /// Consumes a notification.
    pub fn acknowledge(&mut self) -> Result<()> {
        lock(&self.queue).acknowledge()
    }
}

/// A batch of datagrams, where the adapter put them. Each starts with 40 bytes for a GRH.
pub struct Received<'a> {
    slots: &'a Slots,
    guest_slots: Option<&'a Slots>,
    batch: &'a [Completion],
}

impl Received<'_> {
    /// Who sent each datagram, and to which QP, in order of arrival.
    #[inline]
    pub fn completions(&self) -> &[Completion] {
        self.batch
    }

    /// The bytes of the datagram at `index`.
    #[inline]
    pub fn bytes(&self, index: usize) -> &[u8] {
        // SAFETY: the slot is ours until the ring, which `self` borrows exclusively, releases it.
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
        let completion = &self.batch[index];
        let guests = self.guest_slots.filter(|slots| slots.contains(completion.id));
        guests.unwrap_or(self.slots).locate(completion)
    }
}
