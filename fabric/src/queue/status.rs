//! The flags that the parts of a queue pair share, and the sets of workers to wake.

use super::sync::atomic::AtomicU8;
use super::sync::atomic::Ordering::{AcqRel, Acquire};

/// Some of a queue pair's workers, by number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WorkerSet(pub(super) u64);

impl Iterator for WorkerSet {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        let lowest = (self.0 != 0).then(|| self.0.trailing_zeros() as usize)?;
        self.0 &= self.0 - 1;
        Some(lowest)
    }
}

/// The work that waits for the QP's control, as a set of flags that any thread may raise.
#[derive(Debug, Default)]
pub(super) struct Status(AtomicU8);

impl Status {
    /// The adapter failed a send. The QP's state tells how bad that is.
    pub const SEND_ERROR: u8 = 1;
    /// The adapter failed a receive, or raised an error on the whole QP.
    pub const QP_ERROR: u8 = 2;
    /// The rings may disagree with the adapter.
    pub const NEEDS_RESTART: u8 = 4;
    pub const DAMAGE: u8 = Self::SEND_ERROR | Self::QP_ERROR | Self::NEEDS_RESTART;
    /// An address handle is no longer used.
    pub const UNUSED_ADDRESS: u8 = 8;
    /// The adapter failed a receive on a guest's QP.
    pub const GUEST_ERROR: u8 = 16;

    pub fn raise(&self, flags: u8) {
        self.0.fetch_or(flags, AcqRel);
    }

    #[inline]
    pub fn has(&self, flags: u8) -> bool {
        self.0.load(Acquire) & flags != 0
    }

    /// Lowers `flags`, and returns those of them that were raised.
    pub fn take(&self, flags: u8) -> u8 {
        self.0.fetch_and(!flags, AcqRel) & flags
    }
}
