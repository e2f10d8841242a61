//! Notices a packet thread that stands still.

use std::time::Duration;

const STUCK_AFTER: Duration = Duration::from_secs(10);

#[derive(Default)]
pub struct Watchdog {
    pulse: u64,
    silence: Duration,
}

impl Watchdog {
    /// Ticks are counted and not timed, so that a suspended process is not taken for a stuck one.
    pub fn tick(&mut self, interval: Duration, pulse: u64) {
        let stood_still = std::mem::replace(&mut self.pulse, pulse) == pulse;
        self.silence = if stood_still { self.silence + interval } else { Duration::ZERO };
    }

    pub fn is_stuck(&self) -> bool {
        self.silence >= STUCK_AFTER
    }
}
