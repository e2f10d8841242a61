//! Tracks whether a strategy for waiting has saved more time than it has cost.

use std::time::Duration;

/// The cap on credit, so that a change in the traffic is soon followed.
const MOST_CREDIT: Duration = Duration::from_millis(16);
/// A strategy that keeps failing costs at most one part in this many of the worker's time.
const HIGHEST_PENALTY: u32 = 128;

/// A loss that the credit does not cover becomes a debt, which grows with each failure in a row.
/// Only time spent working repays it, so that sparse traffic does not retry the strategy at each
/// packet.
#[derive(Clone, Copy, Debug, Default)]
pub struct Account {
    credit: Duration,
    debt: Duration,
    penalty: u32,
}

impl Account {
    #[inline]
    pub fn is_paid_up(&self) -> bool {
        self.debt.is_zero()
    }

    #[inline]
    pub fn record(&mut self, gain: Duration, loss: Duration) {
        match (self.credit + gain).checked_sub(loss) {
            Some(credit) if credit < MOST_CREDIT => self.credit = credit,
            Some(_) => (self.credit, self.penalty) = (MOST_CREDIT, 0),
            None => {
                self.penalty = (self.penalty * 2).clamp(1, HIGHEST_PENALTY);
                self.credit = Duration::ZERO;
                self.debt = loss.min(MOST_CREDIT) * self.penalty;
            }
        }
    }

    #[inline]
    pub fn repay(&mut self, work: Duration) {
        self.debt = self.debt.saturating_sub(work);
    }
}
