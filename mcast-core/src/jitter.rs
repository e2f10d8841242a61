//! Random waits, so that the ports of a subnet do not ask the SA at the same moments.

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

/// A random share of `duration`.
pub(crate) fn jitter(rng: &mut Rng, duration: Duration, share: Range<f64>) -> Duration {
    duration.mul_f64(share.start + (share.end - share.start) * rng.f64())
}

/// `wait`, shortened by up to a quarter.
pub(crate) fn shortened(rng: &mut Rng, wait: Duration) -> Duration {
    jitter(rng, wait, 0.75..1.0)
}
