//! The QP's one send queue, where the workers' chains are put in order.
//!
//! Sends are numbered from 0 as they are posted. They complete in that order, so one number says
//! which are over.

use wire::QKey;

use super::address::Address;
use super::status::WorkerSet;
use super::sync::atomic::AtomicU64;
use super::sync::atomic::Ordering::{AcqRel, Acquire};
use super::sync::{Mutex, lock};
use crate::raw::{Completion, RawSendQueue, SendRequest};

/// Marks the identifier of a send; a failed completion has no other sign of its direction.
const SEND_ID: u64 = 1 << 63;

pub(super) struct SendQueue {
    posting: Mutex<PostState>,
    /// The sends below this number are over.
    completed: AtomicU64,
    /// Counts the resets. What was staged before one is not posted after it, when the QP may be
    /// in another partition.
    generation: AtomicU64,
    /// The workers that wait for sends to complete, as the bits of a [`WorkerSet`].
    waiting: AtomicU64,
}

struct PostState {
    raw: Box<dyn RawSendQueue>,
    next: u64,
    /// The key to send with, or `None` while the QP is being reset.
    qkey: Option<QKey>,
    /// The addresses of unfinished sends whose ring is gone.
    orphans: Vec<Address>,
}

/// What became of a chain.
pub(super) struct Posted {
    /// Its bytes are free once [`SendQueue::completed`] has reached this.
    pub end: u64,
    /// How many of its sends did not reach the adapter.
    pub lost: usize,
    /// Whether the adapter refused them, as opposed to a reset discarding them.
    pub was_refused: bool,
}

impl SendQueue {
    pub fn new(raw: Box<dyn RawSendQueue>) -> Self {
        Self {
            posting: Mutex::new(PostState { raw, next: 0, qkey: None, orphans: Vec::new() }),
            completed: AtomicU64::new(0),
            generation: AtomicU64::new(0),
            waiting: AtomicU64::new(0),
        }
    }

    /// The number of the send that `completion` ends, unless it ends a receive.
    #[inline]
    pub fn number_of(completion: &Completion) -> Option<u64> {
        (completion.id & SEND_ID != 0).then_some(completion.id & !SEND_ID)
    }

    #[inline]
    pub fn completed(&self) -> u64 {
        self.completed.load(Acquire)
    }

    #[inline]
    pub fn generation(&self) -> u64 {
        self.generation.load(Acquire)
    }

    /// Ends the sends up to and including `number`, and returns who was waiting for room.
    pub fn complete(&self, number: u64) -> WorkerSet {
        self.completed.fetch_max(number + 1, AcqRel);
        WorkerSet(self.waiting.swap(0, AcqRel))
    }

    /// Makes the next [`SendQueue::complete`] return `worker`, which must check for space again
    /// before it sleeps.
    pub fn wait_for_room(&self, worker: usize) {
        self.waiting.fetch_or(1 << worker, AcqRel);
    }

    /// Numbers and posts a chain that was begun in `generation`.
    ///
    /// # Safety
    /// The chain's bytes and address handles must stay as they are until [`Posted::end`].
    pub unsafe fn post(&self, chain: &mut [SendRequest], generation: u64) -> Posted {
        let posting = &mut *lock(&self.posting);
        let Some(qkey) = posting.qkey.filter(|_| generation == self.generation()) else {
            return Posted { end: 0, lost: chain.len(), was_refused: false };
        };
        for (request, number) in chain.iter_mut().zip(posting.next..) {
            request.id = number | SEND_ID;
            request.qkey = qkey;
        }
        // SAFETY: the caller's promise covers the time until the last of these has completed.
        let outcome = unsafe { posting.raw.post_send(chain) };
        let posted = outcome.as_ref().map_or_else(|error| error.posted, |()| chain.len());
        posting.next += posted as u64;
        Posted { end: posting.next, lost: chain.len() - posted, was_refused: outcome.is_err() }
    }

    /// Keeps addresses alive for as long as the queue.
    pub fn keep(&self, addresses: impl Iterator<Item = Address>) {
        lock(&self.posting).orphans.extend(addresses);
    }

    /// Keeps the workers away from the QP, which providers require while it is reset.
    pub fn suspend(&self) {
        let mut posting = lock(&self.posting);
        posting.qkey = None;
        self.generation.fetch_add(1, AcqRel);
    }

    /// Ends every send of a QP that has been reset.
    pub fn discard_all(&self) {
        self.completed.fetch_max(lock(&self.posting).next, AcqRel);
    }

    pub fn resume(&self, qkey: QKey) {
        lock(&self.posting).qkey = Some(qkey);
    }
}
