//! The reloads, additions and removals that wait for their turn, and the one in progress.

use std::collections::VecDeque;
use std::time::Instant;

use tokio::sync::oneshot;

use crate::config::{Config, Source};
use crate::control::{Added, Change, Reloaded, Reply};

pub enum Pending {
    Asked(Change),
    /// A reload whose settings come with it, for a daemon that has no files.
    Settings(Box<Config>, Reply<Reloaded>),
}

pub enum InProgress {
    /// A thread reads the files, which may be on a slow file system.
    Reading {
        config: oneshot::Receiver<anyhow::Result<Config>>,
        since: Instant,
        force: bool,
        reply: Reply<Reloaded>,
    },
    Reloading {
        /// Those that are known before any interface is touched.
        failures: Vec<String>,
        since: Instant,
        reply: Reply<Reloaded>,
    },
    Adding {
        table_name: String,
        /// Whether a failure must take the table out again.
        is_new: bool,
        reply: Reply<Added>,
    },
}

/// One change is made at a time, so that each sees the outcome of those before it.
#[derive(Default)]
pub struct ChangeQueue {
    /// Each client has one change waiting at most.
    pub waiting: VecDeque<Pending>,
    pub current: Option<InProgress>,
    /// Where a reload reads the settings.
    pub source: Option<Source>,
    pub last_reload_failed: bool,
}
