//! Whether two builds differ by more than their rounds do.
//!
//! The two run back to back in each round, so a slow spell of the machine cancels out of their ratio.

use serde::Serialize;

/// The mean of fewer rounds is too far from normally distributed.
const FEWEST_ROUNDS: usize = 20;
/// Student's t for 95%, at the fewest rounds. With more it falls toward 1.96.
const STANDARD_ERRORS: f64 = 2.093;

/// The geometric mean of the rounds' ratios, and its confidence interval.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Change {
    pub ratio: f64,
    pub low: f64,
    pub high: f64,
}

impl Change {
    /// `None` with too few rounds, or if any sample is zero.
    pub fn between(before: &[f64], after: &[f64]) -> Option<Self> {
        let logs: Vec<_> = after.iter().zip(before).map(|(new, old)| (new / old).ln()).collect();
        let rounds = logs.len() as f64;
        let mean = logs.iter().sum::<f64>() / rounds;
        let variance = logs.iter().map(|log| (log - mean).powi(2)).sum::<f64>() / (rounds - 1.0);
        let margin = STANDARD_ERRORS * (variance / rounds).sqrt();
        let [ratio, low, high] = [mean, mean - margin, mean + margin].map(f64::exp);
        (logs.len() >= FEWEST_ROUNDS && mean.is_finite()).then_some(Self { ratio, low, high })
    }

    pub fn verdict(self) -> &'static str {
        match (self.low > 1.0, self.high < 1.0) {
            (true, _) => "higher",
            (_, true) => "lower",
            _ => "no clear difference",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_spell_that_hits_both_builds_hides_nothing() {
        let change = Change::between(&[1.0, 10.0].repeat(10), &[0.9, 9.0].repeat(10)).unwrap();
        assert_eq!(format!("{:.3} {:.3}", change.low, change.high), "0.900 0.900");
        assert_eq!(change.verdict(), "lower");
    }

    /// The logarithms are 1 and -1, so the standard error is the root of 1/19.
    #[test]
    fn rounds_that_disagree_widen_the_interval() {
        let change = Change::between(&[1.0; 20], &[1.0, -1.0].map(f64::exp).repeat(10)).unwrap();
        assert_eq!(format!("{:.3} {:.3}", change.low, change.high), "0.619 1.616");
        assert_eq!(change.verdict(), "no clear difference");
    }

    #[test]
    fn few_rounds_and_zeros_give_no_verdict() {
        assert!(Change::between(&[1.0; 19], &[2.0; 19]).is_none());
        assert!(Change::between(&[1.0; 20], &[0.0; 20]).is_none());
    }
}
