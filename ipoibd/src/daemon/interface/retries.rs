//! The steps that have failed, why, and when each may be tried again.

use std::time::{Duration, Instant};

use super::diff::Step;
use crate::diagnosis::Diagnosis;

const FIRST_DELAY: Duration = Duration::from_millis(250);
const LONGEST_DELAY: Duration = Duration::from_secs(4);

struct Failure {
    step: Step,
    reason: Diagnosis,
    delay: Duration,
    /// `None` from when it is due until it has failed again.
    next_try: Option<Instant>,
}

#[derive(Default)]
pub struct Retries(Vec<Failure>);

impl Retries {
    /// Returns whether the reason is news.
    pub fn record_failure(&mut self, now: Instant, step: Step, reason: Diagnosis) -> bool {
        let Some(failure) = self.0.iter_mut().find(|failure| failure.step == step) else {
            let next_try = Some(now + FIRST_DELAY);
            self.0.push(Failure { step, reason, delay: FIRST_DELAY, next_try });
            return true;
        };
        failure.delay = (failure.delay * 2).min(LONGEST_DELAY);
        failure.next_try = Some(now + failure.delay);
        std::mem::replace(&mut failure.reason, reason) != failure.reason
    }

    pub fn is_waiting(&self, step: &Step) -> bool {
        self.0.iter().any(|failure| failure.next_try.is_some() && failure.step == *step)
    }

    /// Ends the waits that are over.
    pub fn advance(&mut self, now: Instant) {
        for failure in &mut self.0 {
            failure.next_try.take_if(|next_try| *next_try <= now);
        }
    }

    /// Ends every wait, because something has changed that may have been the cause.
    pub fn hasten(&mut self) {
        self.0.iter_mut().for_each(|failure| failure.next_try = None);
    }

    /// Forgets the steps that have succeeded, or are no longer wanted.
    pub fn retain(&mut self, is_wanted: impl Fn(&Step) -> bool) {
        self.0.retain(|failure| is_wanted(&failure.step));
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.0.iter().filter_map(|failure| failure.next_try).min()
    }

    pub fn failures(&self) -> impl Iterator<Item = (&Step, &Diagnosis)> {
        self.0.iter().map(|failure| (&failure.step, &failure.reason))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Step = Step::SetMtu(4092);

    #[test]
    fn the_wait_doubles_up_to_a_limit_and_a_reason_is_news_once() {
        let (mut retries, mut now) = (Retries::default(), Instant::now());
        let mut fail = |reason: &str| {
            let is_news = retries.record_failure(now, STEP, reason.into());
            let wait = retries.deadline().unwrap() - now;
            retries.advance(now + wait / 2);
            assert!(retries.is_waiting(&STEP) && !retries.is_waiting(&Step::SetMtu(2044)));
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
    fn a_hastened_step_keeps_its_reason_until_it_is_no_longer_wanted() {
        let mut retries = Retries::default();
        retries.record_failure(Instant::now(), STEP, "refused".into());
        retries.hasten();
        assert_eq!((retries.is_waiting(&STEP), retries.deadline()), (false, None));
        assert_eq!(retries.failures().collect::<Vec<_>>(), [(&STEP, &"refused".into())]);
        retries.retain(|_| false);
        assert_eq!(retries.failures().count(), 0);
    }
}
