//! The policy's unit of time, which is what a lone packet costs a worker.
//!
//! Waking a thread costs about as much, on a fast processor and on a slow one. So the policy's
//! lengths are multiples of what it measures, and none needs tuning for a machine.

use std::time::Duration;

use crate::threads::lanes::Budget;

const UNITS: [Duration; 2] = [Duration::from_nanos(100), Duration::from_millis(1)];
/// A poll lasts about as long as a peer takes to answer.
const POLL_UNITS: u32 = 20;
const LONGEST_POLL: Duration = Duration::from_millis(4);
/// Spinning for this long costs no more than a sleep would.
const SPIN_UNITS: u32 = 2;
/// A socket's default buffer holds about so many full datagrams.
const NAP_DATAGRAMS: u32 = 64;
/// A shorter nap saves less than its timer costs, and a longer one overfills sockets.
const NAPS: [Duration; 2] = [Duration::from_micros(50), Duration::from_millis(1)];
/// Sending may hold up receiving, and the other lanes, for about this long.
const LONGEST_TURN: Duration = Duration::from_millis(2);
const FRAMES_PER_TURN: [u32; 2] = [8, 64];
/// A kernel peer acknowledges a long chain less often, which gains a stream more than the wait
/// costs.
const BYTES_PER_TURN: usize = 384 * 1024;

#[derive(Clone, Copy, Debug)]
pub struct TimeScale {
    unit: Duration,
}

impl Default for TimeScale {
    fn default() -> Self {
        Self { unit: Duration::from_micros(5) }
    }
}

impl TimeScale {
    /// A turn's time, without what a preemption may have added.
    #[inline]
    pub fn work(self, elapsed: Duration, datagrams: u32) -> Duration {
        elapsed.min(self.unit * 3 * datagrams)
    }

    /// Learns what a lone packet took. One that closely followed other work is ignored, since it
    /// found the caches warm.
    #[inline]
    pub fn learn(&mut self, work: Duration, gap: Duration) {
        if gap >= self.unit {
            self.unit = ((self.unit * 7 + work) / 8).clamp(UNITS[0], UNITS[1]);
        }
    }

    #[inline]
    pub fn poll(self) -> Duration {
        (self.unit * POLL_UNITS).min(LONGEST_POLL)
    }

    #[inline]
    pub fn spin(self) -> Duration {
        self.unit * SPIN_UNITS
    }

    /// A nap lasts as long as a batch takes, going by the `work` that so many `datagrams` were.
    #[inline]
    pub fn nap(work: Duration, datagrams: u32) -> Duration {
        (work * NAP_DATAGRAMS / datagrams).clamp(NAPS[0], NAPS[1])
    }

    #[inline]
    pub fn budget(self) -> Budget {
        let [fewest, most] = FRAMES_PER_TURN;
        let frames =
            (LONGEST_TURN.subsec_nanos() / self.unit.subsec_nanos()).clamp(fewest, most) as usize;
        Budget { frames, bytes: BYTES_PER_TURN }
    }
}
