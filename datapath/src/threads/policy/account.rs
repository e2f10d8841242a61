//! Whether a way of waiting has paid.

use std::time::Duration;

/// Past gains excuse only this much, so that a change in the traffic is soon followed.
const MOST_CREDIT: Duration = Duration::from_millis(16);
/// A way of waiting that keeps failing costs at most one part in this many of the worker's time.
const HIGHEST_PENALTY: u32 = 128;

/// A loss that the credit does not cover becomes a debt, which grows with each failure in a row.
/// It is worked off, not waited out, so that sparse packets are not each the subject of a trial.
#[derive(Clone, Copy, Debug, Default)]
pub struct Account {
    credit: Duration,
    debt: Duration,
    penalty: u32,
}

impl Account {
    #[inline]
    pub fn is_open(&self) -> bool {
        self.debt.is_zero()
    }

    #[inline]
    pub fn book(&mut self, gain: Duration, loss: Duration) {
        match (self.credit + gain).checked_sub(loss) {
            Some(credit) if credit < MOST_CREDIT => self.credit = credit,
            Some(_) => (self.credit, self.penalty) = (MOST_CREDIT, 0),
            None => {
                self.penalty = (self.penalty * 2).clamp(1, HIGHEST_PENALTY);
                (self.credit, self.debt) = (Duration::ZERO, loss.min(MOST_CREDIT) * self.penalty);
            }
        }
    }

    #[inline]
    pub fn work_off(&mut self, work: Duration) {
        self.debt = self.debt.saturating_sub(work);
    }
}
