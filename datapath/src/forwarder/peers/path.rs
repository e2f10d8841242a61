//! The path to one peer, and when to ask the SA for it.

use std::time::{Duration, Instant};

use wire::Lid;

use super::route::Route;
use crate::{PathOutcome, PathState};

/// The least time between two queries for one path.
const QUERY_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Debug)]
pub struct Path {
    pub route: Route,
    /// Whether the SA is to be asked at the next use, from `next_query` on.
    is_stale: bool,
    next_query: Option<Instant>,
    is_querying: bool,
}

impl Default for Path {
    fn default() -> Self {
        Self { route: Route::default(), is_stale: true, next_query: None, is_querying: false }
    }
}

impl Path {
    pub fn dlid(&self) -> Option<Lid> {
        self.route.vector().map(|vector| vector.dlid)
    }

    pub fn is_querying(&self) -> bool {
        self.is_querying
    }

    #[inline]
    pub fn needs_query(&self, now: Instant) -> bool {
        self.is_stale && !self.is_querying && self.next_query.is_none_or(|next| now >= next)
    }

    pub fn start_query(&mut self) {
        self.is_stale = false;
        self.is_querying = true;
    }

    pub fn end_query(&mut self, now: Instant, outcome: PathOutcome) {
        self.is_querying = false;
        self.next_query = Some(now + QUERY_INTERVAL);
        self.is_stale |= !matches!(outcome, PathOutcome::Found(_));
        match outcome {
            PathOutcome::Found(vector) => self.route.set(Some(vector)),
            PathOutcome::Refused => self.route.set(None),
            PathOutcome::Unanswered => {}
        }
    }

    /// Makes the next use ask the SA again. The path stays in use meanwhile.
    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// Makes the next use ask the SA again, without waiting for the usual interval.
    pub fn refresh(&mut self) {
        self.is_stale = true;
        self.next_query = None;
    }

    pub fn forget(&mut self) {
        *self = Self { is_querying: self.is_querying, ..Self::default() };
    }

    pub fn state(&self) -> PathState {
        match (self.route.vector(), self.is_querying, self.next_query) {
            (Some(_), false, _) => PathState::Resolved,
            (Some(_), true, _) => PathState::Refreshing,
            (None, true, _) => PathState::Resolving,
            (None, false, Some(_)) => PathState::Failed,
            (None, false, None) => PathState::Unused,
        }
    }
}
