//! The load that a port puts on the SA: how long it waits for a reply, and how many it awaits.
//!
//! A silent SA affects every request, so the whole port backs off.

use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::jitter::shortened;

/// The wait for a reply after each number of time-outs. A restarted OpenSM ignores the first
/// join, so the early ones are short; the last bounds the time to notice the SA's return.
const TIMEOUTS_MS: [u64; 6] = [300, 400, 750, 800, 1600, 2500];
/// The longest wait for an SA that has been answering slowly.
const LONGEST_WAIT: Duration = Duration::from_secs(30);
/// The window is at least two, so that one request that is never answered holds up no other.
const SMALLEST_WINDOW: usize = 2;

/// Counts the rounds of requests in a row that nothing answered. Requests that were in flight
/// together are one round.
#[derive(Debug, Default)]
pub(super) struct SilentRounds {
    pub count: u32,
    /// The last reply, or the end of the last silent round.
    start: Option<Instant>,
}

impl SilentRounds {
    pub fn answered(&mut self, now: Instant) {
        *self = Self { count: 0, start: Some(now) };
    }

    /// Returns whether this ends a round.
    pub fn timed_out(&mut self, now: Instant, sent: Instant) -> bool {
        let ends_round = self.start.is_none_or(|start| start <= sent);
        if ends_round {
            *self = Self { count: self.count.saturating_add(1), start: Some(now) };
        }
        ends_round
    }
}

#[derive(Debug, Default)]
pub(super) struct Pacing {
    /// The replies since the last silent round. Each widens the window by one.
    replies: usize,
    silent_rounds: SilentRounds,
    last_latency: Duration,
}

impl Pacing {
    pub fn window(&self) -> usize {
        SMALLEST_WINDOW.saturating_add(self.replies)
    }

    pub fn silent_rounds(&self) -> u32 {
        self.silent_rounds.count
    }

    /// How long to wait for a request that has timed out `timeouts` times already.
    pub fn timeout(&self, now: Instant, rng: &mut Rng, timeouts: u32) -> Duration {
        let step = (timeouts.max(self.silent_rounds()) as usize).min(TIMEOUTS_MS.len() - 1);
        // An SA that answers slowly is overloaded, and repeats would only lengthen its queue. A
        // measured latency applies for as long again after its reply.
        let is_recent = self.silent_rounds.start.is_some_and(|at| now <= at + self.last_latency);
        let expected = self.last_latency.saturating_mul(if is_recent { 3 } else { 0 });
        shortened(rng, Duration::from_millis(TIMEOUTS_MS[step]).max(expected.min(LONGEST_WAIT)))
    }

    pub fn answered(&mut self, now: Instant, latency: Duration) {
        self.replies = self.replies.saturating_add(1);
        self.silent_rounds.answered(now);
        self.last_latency = latency;
    }

    pub fn timed_out(&mut self, now: Instant, sent: Instant) {
        if self.silent_rounds.timed_out(now, sent) {
            self.replies = 0;
            self.last_latency /= 2;
        }
    }
}
