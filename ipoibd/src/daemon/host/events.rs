//! Reads the host's events: at once, or in batches while they are all about other links.
//!
//! Waking up costs more than an event does, and a container host makes links all day.

use std::io;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use netlink::News;
use tracing::warn;

use crate::daemon::environment::Environment;
use crate::daemon::inbox::{Input, Watch};
use crate::diagnosis::Diagnosis;

/// So many readings within this time, none of which concerns an interface, begin the batches.
const FOREIGN_READINGS: u32 = 16;
const FOREIGN_WITHIN: Duration = Duration::from_secs(1);
/// The longest that an event then waits.
const BATCH_PERIOD: Duration = Duration::from_millis(100);

/// What one reading found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reading {
    Empty,
    Foreign,
    Ours,
}

impl Reading {
    pub fn of(news: &News, concerns_us: bool) -> Self {
        match (concerns_us, *news == News::default()) {
            (true, _) => Self::Ours,
            (false, true) => Self::Empty,
            (false, false) => Self::Foreign,
        }
    }
}

pub struct HostEvents {
    /// `None` during the batches, since a watched descriptor wakes the thread for every event.
    watch: Option<Watch>,
    pace: Pace,
    has_failed: bool,
}

impl HostEvents {
    pub fn new(environment: &Environment) -> io::Result<Self> {
        Ok(Self { watch: Some(watch(environment)?), pace: Pace::default(), has_failed: false })
    }

    pub fn read(&mut self, environment: &mut Environment) -> News {
        let news = environment.observer.read(&environment.netlink);
        self.has_failed = news.is_err();
        let news = news.map_err(|error| warn!("{}", Diagnosis::from(error))).unwrap_or_default();
        if news.is_partial {
            environment.inbox.send(Input::HostChanged);
        }
        news
    }

    /// Whether the last reading failed, and so must be made good.
    pub fn has_failed(&self) -> bool {
        self.has_failed
    }

    pub fn record_reading(&mut self, now: Instant, reading: Reading, environment: &Environment) {
        self.pace.record(now, reading);
        if self.pace.next_batch.is_some() {
            self.watch = None;
        } else if self.watch.is_none() {
            // A new watch reports the events that are already waiting.
            self.watch = watch(environment).ok();
            // Without a descriptor to spare, the batches go on.
            self.pace.next_batch = self.watch.is_none().then_some(now + BATCH_PERIOD);
        }
    }

    /// When to read without being told to.
    pub fn deadline(&self) -> Option<Instant> {
        self.pace.next_batch
    }
}

fn watch(environment: &Environment) -> io::Result<Watch> {
    environment.inbox.watch(environment.observer.as_fd(), || Input::HostChanged)
}

#[derive(Default)]
struct Pace {
    /// When the latest run of foreign readings began, and how many it has.
    foreign: Option<(Instant, u32)>,
    next_batch: Option<Instant>,
}

impl Pace {
    fn record(&mut self, now: Instant, reading: Reading) {
        match reading {
            Reading::Ours => *self = Self::default(),
            Reading::Empty => self.next_batch = None,
            Reading::Foreign => {
                self.foreign.take_if(|(since, _)| now - *since >= FOREIGN_WITHIN);
                let (_, count) = self.foreign.get_or_insert((now, 0));
                *count += 1;
                if *count >= FOREIGN_READINGS || self.next_batch.is_some() {
                    self.next_batch = Some(now + BATCH_PERIOD);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes 100 foreign readings that are `gap` ms apart and then `last`, and says whether the
    /// next one waits for a batch.
    fn batches_after(gap: u64, last: &[Reading]) -> bool {
        let (mut pace, mut now) = (Pace::default(), Instant::now());
        for &reading in [Reading::Foreign; 100].iter().chain(last) {
            now += Duration::from_millis(gap);
            pace.record(now, reading);
        }
        pace.next_batch.inspect(|&due| assert_eq!(due - now, BATCH_PERIOD)).is_some()
    }

    #[test]
    fn only_a_steady_stream_of_foreign_events_is_read_in_batches() {
        assert_eq!([22, 100].map(|gap| batches_after(gap, &[])), [true, false]);
    }

    #[test]
    fn a_quiet_period_or_an_event_of_ours_ends_the_batches() {
        assert!(!batches_after(22, &[Reading::Empty]));
        assert!(!batches_after(22, &[Reading::Ours, Reading::Foreign]));
    }
}
