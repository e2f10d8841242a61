//! Decides when a list that has changed is sent again. The first few changes are sent at once,
//! since a crash may follow. If it keeps changing, a longer list is sent less often.

use std::time::{Duration, Instant};

/// What sending a list uses up of the budget, which grows back with time.
const COST: Duration = Duration::from_millis(50);
const COST_PER_ENTRY: Duration = Duration::from_micros(100);
const BUDGET: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub struct Pacer {
    due: Option<Instant>,
    /// When the budget will be whole again.
    repaid: Option<Instant>,
}

impl Pacer {
    pub fn note_change(&mut self, now: Instant) {
        let debt = self.repaid.map(|repaid| repaid.saturating_duration_since(now));
        self.due.get_or_insert(now + debt.unwrap_or_default().saturating_sub(BUDGET));
    }

    /// Returns whether the list, which has so many `entries`, is to be sent now.
    pub fn poll(&mut self, now: Instant, entries: usize) -> bool {
        let is_due = self.due.take_if(|due| *due <= now).is_some();
        if is_due {
            let cost = COST + COST_PER_ENTRY * u32::try_from(entries).unwrap_or(u32::MAX);
            self.repaid = Some(self.repaid.unwrap_or(now).max(now) + cost);
        }
        is_due
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.due
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::at;

    #[test]
    fn a_burst_is_sent_at_once_and_a_long_list_that_keeps_changing_seldom() {
        let (mut pacer, mut now) = (Pacer::default(), at(0));
        let mut send = |entries| {
            pacer.note_change(now);
            now = pacer.next_deadline().unwrap();
            assert!(pacer.poll(now, entries));
            (now - at(0)).as_millis()
        };
        assert_eq!([0; 20].map(&mut send), [0; 20]);
        assert_eq!([8000; 3].map(&mut send), [0, 850, 1700]);
    }
}
