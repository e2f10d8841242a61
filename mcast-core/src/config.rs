//! What a caller may tune.

use std::time::Duration;

/// An engine's settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// The most requests that await a reply at once. 0 counts as 1.
    pub max_in_flight: usize,
    /// The most path queries that may be pending.
    pub max_paths: usize,
    /// The mean time between audits, each within a fifth of it. Zero turns them off.
    pub audit_interval: Duration,
}

impl Default for Config {
    /// Repairs a membership that was deleted in silence within a minute.
    fn default() -> Self {
        Self { max_in_flight: 16, max_paths: 4096, audit_interval: Duration::from_secs(45) }
    }
}
