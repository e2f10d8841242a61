//! The shape of a queue pair, and of its registered memory.

use wire::Grh;

use crate::raw::{QpHints, QueueSizes};

pub(super) const CACHE_LINE: usize = 64;

/// The sizes of a queue pair's rings.
#[derive(Clone, Copy, Debug)]
pub struct RingSizes {
    /// Entries in the two work queues. Each worker has this many sends, and all share the receives.
    pub queues: QueueSizes,
    /// The most completions that one poll takes.
    pub poll_batch: usize,
    /// Bytes of send memory for each worker; several times `space_bytes`.
    pub send_bytes: usize,
    /// The size of each [`crate::SendSpace`].
    pub space_bytes: usize,
    /// The most datagrams that one [`crate::SendSpace`] sends; well below the send queue's size.
    pub space_datagrams: usize,
}

/// All that can be chosen about a queue pair.
#[derive(Clone, Copy, Debug)]
pub struct QueueOptions {
    /// The sizes of its rings.
    pub rings: RingSizes,
    /// How many threads share it, from 1 to [`QueueOptions::MAX_WORKERS`].
    pub workers: usize,
    /// What to ask of the adapter.
    pub hints: QpHints,
}

impl QueueOptions {
    /// The most threads that can share a queue pair.
    pub const MAX_WORKERS: usize = 64;

    /// The bytes to be registered, and so locked, on a port whose largest packet is `mtu`.
    pub(super) fn registered_bytes(&self, mtu: usize) -> usize {
        self.receive_start() + slot_bytes(mtu) * self.rings.queues.receive as usize
    }

    /// The workers' send memory comes first, and then the receive buffers.
    pub(super) fn receive_start(&self) -> usize {
        self.workers * self.rings.send_bytes
    }
}

pub(super) fn slot_bytes(mtu: usize) -> usize {
    (Grh::LEN + mtu).next_multiple_of(CACHE_LINE)
}

/// A position or a length within the registered memory, as work requests hold it.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "a queue pair refuses 4 GiB of memory")]
pub(super) fn narrow(bytes: usize) -> u32 {
    bytes as u32
}
