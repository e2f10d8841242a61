//! How a watchdog tells an idle thread from a stuck one, without waking it.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

/// It has cache lines of its own, because a worker writes it in every turn.
#[derive(Default)]
#[repr(align(128))]
pub struct Heartbeat(AtomicBool);

impl Heartbeat {
    #[inline]
    pub fn beat(&self) {
        self.0.store(true, Relaxed);
    }

    /// Whether the thread has made progress since the last call.
    pub fn has_beaten(&self) -> bool {
        self.0.swap(false, Relaxed)
    }
}
