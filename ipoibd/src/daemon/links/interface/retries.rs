//! The steps that have failed, why, and when each may be tried again.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::diff::Step;
use crate::diagnosis::Diagnosis;

const FIRST_DELAY: Duration = Duration::from_millis(250);
const LONGEST_DELAY: Duration = Duration::from_secs(4);

struct Failure {
    /// Its place among the failures, by when each first failed.
    number: u64,
    reason: Diagnosis,
    delay: Duration,
    /// `None` from when it is due until it has failed again.
    next_try: Option<Instant>,
}

#[derive(Default)]
pub struct Retries {
    failures: HashMap<Step, Failure>,
    count: u64,
}

impl Retries {
    /// Returns whether the reason is news.
    pub fn record_failure(&mut self, now: Instant, step: Step, reason: Diagnosis) -> bool {
        let earlier = self.failures.get(&step);
        let is_news = earlier.is_none_or(|earlier| earlier.reason != reason);
        let delay = earlier.map_or(FIRST_DELAY, |earlier| LONGEST_DELAY.min(earlier.delay * 2));
        let number = earlier.map_or(self.count, |earlier| earlier.number);
        self.count += 1;
        self.failures.insert(step, Failure { number, reason, delay, next_try: Some(now + delay) });
        is_news
    }

    pub fn is_waiting(&self, step: &Step) -> bool {
        self.failures.get(step).is_some_and(|failure| failure.next_try.is_some())
    }

    /// Ends the waits that are over.
    pub fn advance(&mut self, now: Instant) {
        for failure in self.failures.values_mut() {
            failure.next_try.take_if(|next_try| *next_try <= now);
        }
    }

    /// Ends every wait, because something has changed that may have been the cause.
    pub fn make_all_due(&mut self) {
        self.failures.values_mut().for_each(|failure| failure.next_try = None);
    }

    /// Forgets the steps that have succeeded, or are no longer wanted.
    pub fn keep_only<'a>(&mut self, wanted: impl Iterator<Item = &'a Step>) {
        if !self.failures.is_empty() {
            self.failures = wanted.filter_map(|step| self.failures.remove_entry(step)).collect();
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.failures.values().filter_map(|failure| failure.next_try).min()
    }

    pub fn failures(&self) -> impl Iterator<Item = (&Step, &Diagnosis)> {
        let mut all: Vec<_> = self.failures.iter().collect();
        all.sort_by_key(|(_, failure)| failure.number);
        all.into_iter().map(|(step, failure)| (step, &failure.reason))
    }
}

#[cfg(test)]
mod tests {
    use super::super::diff::TapStep::SetMtu;
    use super::*;

    const STEP: Step = Step::Tap(SetMtu(4092));

    #[test]
    fn the_wait_doubles_up_to_a_limit_and_a_reason_is_news_once() {
        let (mut retries, mut now) = (Retries::default(), Instant::now());
        let mut fail = |reason: &str| {
            let is_news = retries.record_failure(now, STEP, reason.into());
            let wait = retries.deadline().unwrap() - now;
            retries.advance(now + wait / 2);
            assert!(retries.is_waiting(&STEP) && !retries.is_waiting(&SetMtu(2044).into()));
            now += wait;
            retries.advance(now);
            assert!(!retries.is_waiting(&STEP));
            (wait.as_millis(), is_news)
        };
        let waits = ["a", "a", "b", "b", "b", "b"].map(&mut fail);
        let expected =
            [(250, true), (500, false), (1000, true), (2000, false), (4000, false), (4000, false)];
        assert_eq!(waits, expected);
    }

    #[test]
    fn a_step_that_is_made_due_keeps_its_reason_until_it_is_no_longer_wanted() {
        let mut retries = Retries::default();
        retries.record_failure(Instant::now(), STEP, "refused".into());
        retries.make_all_due();
        assert_eq!((retries.is_waiting(&STEP), retries.deadline()), (false, None));
        assert_eq!(retries.failures().collect::<Vec<_>>(), [(&STEP, &"refused".into())]);
        retries.keep_only([].iter());
        assert_eq!(retries.failures().count(), 0);
    }
}
