//! How long the kernel is asked to keep each request open.
//!
//! The kernel discards a reply that comes after its request's time-out, so a long time-out lets an
//! overloaded SA be heard. But newer kernels let an agent have only 16 SA requests open, and hold
//! back the rest until one is answered or times out (Linux, `core/mad.c`). So only some requests
//! get the long time-out, and the rest time out as soon as the engine would repeat them.

use std::time::{Duration, Instant};

/// OpenSM sheds load only once requests have queued for 10 s, by when its queue is far longer.
const LONG_TIMEOUT: Duration = Duration::from_secs(45);
/// How many of the kernel's 16 open requests may have the long time-out.
const MAX_LONG_TIMEOUTS: usize = 12;

/// The transactions that are open with a long time-out, and when each ends.
#[derive(Debug, Default)]
pub(super) struct MadTimeouts(Vec<(u32, Instant)>);

impl MadTimeouts {
    /// The time-out of a request that the engine will repeat after `wait`.
    pub fn choose(&mut self, now: Instant, tid: u32, wait: Duration) -> Duration {
        self.0.retain(|(_, end)| *end > now);
        if self.0.len() == MAX_LONG_TIMEOUTS {
            return wait;
        }
        self.0.push((tid, now + LONG_TIMEOUT));
        LONG_TIMEOUT
    }

    /// Any reply closes its request in the kernel, even one that the engine ignores.
    pub fn replied(&mut self, tid: u32) {
        self.0.retain(|(open, _)| *open != tid);
    }
}
