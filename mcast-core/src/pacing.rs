//! How hard a port presses the SA: how long it waits for a reply, and how many it awaits.
//!
//! Silence is a fact about the SA and not about one request, so the whole port backs off.

use std::ops::Range;
use std::time::{Duration, Instant};

use fastrand::Rng;

/// How long a reply is still taken. OpenSM sheds load only once requests have queued for 10 s.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
/// This many time-outs in a row are worth telling a joiner about.
pub(crate) const SILENCE: u32 = 3;

/// The wait for a reply after each number of time-outs. A restarted OpenSM ignores the first
/// join, so the early ones are short; the last bounds the time to notice the SA's return.
const TIMEOUTS_MS: [u64; 6] = [300, 400, 750, 800, 1600, 2500];
/// Two, so that one request that is never answered holds up no other.
const SMALLEST_WINDOW: usize = 2;

/// A random share of `duration`.
pub(crate) fn jitter(rng: &mut Rng, duration: Duration, share: Range<f64>) -> Duration {
    duration.mul_f64(share.start + (share.end - share.start) * rng.f64())
}

#[derive(Debug)]
pub(crate) struct Pacing {
    window: usize,
    /// Rounds of requests in a row that nothing answered.
    silent_rounds: u32,
    /// The last reply, or the end of the last silent round.
    round_start: Option<Instant>,
    last_latency: Duration,
}

impl Pacing {
    pub fn new() -> Self {
        Self {
            window: SMALLEST_WINDOW,
            silent_rounds: 0,
            round_start: None,
            last_latency: Duration::ZERO,
        }
    }

    pub fn window(&self) -> usize {
        self.window
    }

    pub fn is_silent(&self) -> bool {
        self.silent_rounds >= SILENCE
    }

    /// How long to wait for a request that has timed out `timeouts` times already.
    pub fn timeout(&self, now: Instant, rng: &mut Rng, timeouts: u32) -> Duration {
        let step = (timeouts.max(self.silent_rounds) as usize).min(TIMEOUTS_MS.len() - 1);
        // An SA that answers slowly is overloaded, and repeats would only lengthen its queue.
        // Such news is good for as long as it took to come.
        let is_news = self.round_start.is_some_and(|start| now <= start + self.last_latency);
        let expected = self.last_latency.saturating_mul(if is_news { 3 } else { 0 }).min(PATIENCE);
        jitter(rng, Duration::from_millis(TIMEOUTS_MS[step]).max(expected), 0.75..1.0)
    }

    pub fn answered(&mut self, now: Instant, latency: Duration) {
        self.window = self.window.saturating_add(1);
        self.silent_rounds = 0;
        self.round_start = Some(now);
        self.last_latency = latency;
    }

    pub fn timed_out(&mut self, now: Instant, sent: Instant) {
        if self.round_start.is_none_or(|start| start <= sent) {
            self.window = SMALLEST_WINDOW;
            self.silent_rounds = self.silent_rounds.saturating_add(1);
            self.round_start = Some(now);
            self.last_latency /= 2;
        }
    }
}
