//! Takes the changes of the set of interfaces one at a time, and one small step in each turn.

use std::mem::discriminant;
use std::time::Instant;

use super::change_queue::{InProgress, Pending};
use super::state::Daemon;
use crate::control::Change;

impl Daemon {
    /// Returns whether there is more to do at once.
    pub(super) fn advance_changes(&mut self, now: Instant) -> bool {
        if self.stopping_since.is_some() {
            return false;
        }
        self.follow_plan(now);
        // A reload looks up every name again, and must report what came of that.
        let is_reloading = matches!(self.changes.current, Some(InProgress::Reloading { .. }));
        if self.planning.awaits_resolver(now)
            && (is_reloading || self.planning.has_unresolved_names())
        {
            return false;
        }
        if self.do_next_job(now) {
            return true;
        }
        let stage = self.changes.current.as_ref().map(discriminant);
        self.changes.current = match self.changes.current.take() {
            Some(change) => self.continue_change(now, change),
            None => match self.changes.waiting.pop_front() {
                Some(change) => self.begin_change(now, change),
                None => return false,
            },
        };
        // Whatever a change waits for wakes the loop itself.
        stage.is_none() || stage != self.changes.current.as_ref().map(discriminant)
    }

    fn begin_change(&mut self, now: Instant, change: Pending) -> Option<InProgress> {
        match change {
            Pending::Settings(config, reply) => self.take_settings(now, Ok(*config), false, reply),
            Pending::Asked(Change::Reload { force, reply }) => self.begin_reload(now, force, reply),
            Pending::Asked(Change::Add { interface, owner, reply }) => {
                self.begin_add(now, *interface, owner, reply)
            }
            Pending::Asked(Change::Remove { name, force, reply }) => {
                reply.send(self.remove_added(now, &name, force)).ok();
                None
            }
        }
    }

    fn continue_change(&mut self, now: Instant, change: InProgress) -> Option<InProgress> {
        match change {
            InProgress::Reading { config, since, force, reply } => {
                self.await_files(now, config, since, force, reply)
            }
            InProgress::Reloading { failures, since, reply } => {
                self.finish_reload(now, failures, since, reply)
            }
            InProgress::Adding { table_name, is_new, reply } => {
                self.finish_add(now, &table_name, is_new, reply);
                None
            }
        }
    }
}
