//! When each refused group may ask again.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use crate::key::{Key, Priority};

/// However many ordinary groups are refused, their retries are at least this far apart. The gap
/// doubles after every few that fail, until it reaches the second value.
const SPACING: (Duration, Duration) = (Duration::from_millis(250), Duration::from_secs(10));
const RETRIES_PER_DOUBLING: u32 = 8;

/// When a group's next refused member may ask again.
type Timer = (Priority, Instant);

#[derive(Debug, Default)]
pub(crate) struct RetryTimers {
    essential: BTreeSet<(Instant, Key)>,
    ordinary: BTreeSet<(Instant, Key)>,
    /// No ordinary group asks again before this.
    next_turn: Option<Instant>,
    /// The retries of ordinary groups since one last succeeded.
    failed_retries: u32,
}

impl RetryTimers {
    pub fn replace(&mut self, key: Key, old: Option<Timer>, new: Option<Timer>) {
        if let Some((priority, at)) = old {
            self.timers(priority).remove(&(at, key));
        }
        if let Some((priority, at)) = new {
            self.timers(priority).insert((at, key));
        }
    }

    /// The next group to ask again, and when.
    pub fn next(&self) -> Option<(Instant, Key)> {
        let spaced = |&(at, key): &(Instant, Key)| (self.next_turn.map_or(at, |t| t.max(at)), key);
        self.essential.first().copied().into_iter().chain(self.ordinary.first().map(spaced)).min()
    }

    /// Notes a successful retry. The cause of the refusals may have gone, so the next need not
    /// wait.
    pub fn one_succeeded(&mut self) {
        self.next_turn = None;
        self.failed_retries = 0;
    }

    /// Notes that an ordinary group asks again.
    pub fn take_turn(&mut self, now: Instant) {
        let (first, longest) = SPACING;
        let doublings = (self.failed_retries / RETRIES_PER_DOUBLING).min(8);
        self.next_turn = Some(now + longest.min(first * (1 << doublings)));
        self.failed_retries = self.failed_retries.saturating_add(1);
    }

    /// The essential groups that wait, by their turn.
    pub fn essential_groups(&self) -> impl Iterator<Item = Key> {
        self.essential.iter().map(|(_, key)| *key)
    }

    fn timers(&mut self, priority: Priority) -> &mut BTreeSet<(Instant, Key)> {
        if priority == Priority::Ordinary { &mut self.ordinary } else { &mut self.essential }
    }
}
