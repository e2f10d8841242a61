//! Whether the SA answers at all.

use std::time::{Duration, Instant};

use super::pacing::SilentRounds;

/// This is more rounds than a restarting OpenSM ignores.
const ROUNDS_UNTIL_LOST: u32 = 4;
const SHORTEST_PROBE_INTERVAL: Duration = Duration::from_secs(4);
const LONGEST_PROBE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Debug, Default)]
pub(super) struct Reachability {
    pub last_reply: Option<Instant>,
    lost_at: Option<Instant>,
    /// Counts only the requests that every SA answers.
    silent_rounds: SilentRounds,
}

impl Reachability {
    pub fn is_reachable(&self) -> Option<bool> {
        if self.lost_at.is_some() { Some(false) } else { self.last_reply.map(|_| true) }
    }

    pub fn answered(&mut self, now: Instant) {
        self.last_reply = Some(now);
        self.lost_at = None;
        self.silent_rounds.answered(now);
    }

    pub fn timed_out(&mut self, now: Instant, sent: Instant) {
        self.silent_rounds.timed_out(now, sent);
        if self.silent_rounds.count >= ROUNDS_UNTIL_LOST {
            self.lost_at.get_or_insert(now);
        }
    }

    /// The wait before a lost SA is probed again, which grows with its silence.
    pub fn probe_interval(&self, now: Instant) -> Option<Duration> {
        let silence = now.saturating_duration_since(self.lost_at?);
        Some((silence / 2).clamp(SHORTEST_PROBE_INTERVAL, LONGEST_PROBE_INTERVAL))
    }
}
