//! Keeps a fault that repeats, or one that hits a thousand groups, from flooding the log.

use std::time::{Duration, Instant};

use tracing::warn;

const WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: u32 = 10;

#[derive(Default)]
pub struct LogLimit {
    window_start: Option<Instant>,
    lines: u32,
}

impl LogLimit {
    /// Whether a line about `subject` may be logged now.
    pub fn admits(&mut self, now: Instant, subject: &str) -> bool {
        if self.window_start.is_none_or(|start| now - start >= WINDOW) {
            *self = Self { window_start: Some(now), lines: 0 };
        }
        self.lines = self.lines.saturating_add(1);
        if self.lines == LINES_PER_WINDOW + 1 {
            warn!(
                "{subject}: too many messages; see `ipoibd status` and `ipoibd groups` for the rest"
            );
        }
        self.lines <= LINES_PER_WINDOW
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_window_admits_a_few_lines() {
        let (mut limit, start) = (LogLimit::default(), Instant::now());
        let mut admitted = |now| (0..1000).filter(|_| limit.admits(now, "ipoib0")).count();
        assert_eq!(
            [admitted(start), admitted(start + WINDOW / 2), admitted(start + WINDOW)],
            [10, 0, 10]
        );
    }
}
