//! The forwarder's parts. Each keeps one bounded table and its timers, and does no I/O.
//!
//! The caller passes the time in. A machine with timers has `next_deadline`, which is `None` while
//! nothing is pending, and `poll`, which yields what has become due, one item at a time.

pub mod announcer;
pub mod askers;
pub mod conflicts;
pub mod dad;
mod deadlines;
pub mod groups;
pub mod guests;
pub mod pacer;
pub mod peers;
pub mod port_claims;
pub mod prober;
pub mod querier;
pub mod route;
pub mod samples;
pub mod throttle;
pub mod waiting;

#[cfg(test)]
pub mod clock;

use std::time::Instant;

/// How many of one machine's due items are handled before packets get their turn again.
pub const STEPS_PER_TURN: usize = 32;

#[inline]
pub fn earliest<const N: usize>(deadlines: [Option<Instant>; N]) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}
