//! Simulated time for tests.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

static START: LazyLock<Instant> = LazyLock::new(Instant::now);

/// The instant that is so many milliseconds into a test.
pub fn at(milliseconds: u64) -> Instant {
    *START + Duration::from_millis(milliseconds)
}

/// Jumps from deadline to deadline up to `until`, and returns what was due at which millisecond.
pub fn run<M, T>(
    table: &mut M,
    until: u64,
    next_deadline: impl Fn(&M) -> Option<Instant>,
    mut poll: impl FnMut(&mut M, Instant) -> Option<T>,
) -> Vec<(u128, T)> {
    let mut items = Vec::new();
    while let Some(now) = next_deadline(table).filter(|&due| due <= at(until)) {
        items.extend(poll(table, now).map(|item| ((now - *START).as_millis(), item)));
    }
    items
}
