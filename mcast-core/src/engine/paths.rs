//! Path queries. They are not cached: the caller knows better how long a path is good for.

use std::time::{Duration, Instant};

use wire::sa::{PathRecord, Status};
use wire::{Gid, PKey};

use super::state::{Engine, PathQuery};
use crate::scheduler::Job;
use crate::transaction::SaReply;
use crate::{Output, PathError, PathId};

/// This allows about five tries. It is no longer, because packets wait for the answer.
const TIME_LIMIT: Duration = Duration::from_secs(3);

impl Engine {
    /// Asks for the path to `dgid`. One [`Output::Path`] follows within three seconds.
    pub fn resolve_path(&mut self, now: Instant, dgid: Gid, pkey: PKey, tclass: u8) -> PathId {
        self.advance(now);
        let id = PathId(self.next_id());
        if self.port.is_none() {
            self.finish_path(id, Err(PathError::PortDown));
        } else if self.paths.len() >= self.config.max_paths {
            self.finish_path(id, Err(PathError::TooMany));
        } else {
            let pkey = pkey.full();
            let record = PathRecord { dgid, pkey, tclass, path_count: 1, ..PathRecord::default() };
            self.paths.insert(id, PathQuery { record, deadline: self.now + TIME_LIMIT });
            self.scheduler.enqueue(Job::Path(id));
        }
        id
    }

    /// Gives up a query. No output follows.
    pub fn cancel_path(&mut self, id: PathId) {
        if self.paths.remove(&id).is_none() {
            self.outputs
                .retain(|output| !matches!(output, Output::Path { id: of, .. } if *of == id));
        } else {
            self.scheduler.withdraw(Job::Path(id));
        }
    }

    pub(super) fn path_answered(&mut self, id: PathId, reply: &SaReply) {
        let result = match *reply {
            SaReply::Path(record) => Ok(record),
            SaReply::Refused(Status::NO_RECORDS) => Err(PathError::NotFound),
            SaReply::Refused(status) => Err(PathError::Refused(status)),
            _ => return,
        };
        if self.paths.contains_key(&id) {
            self.finish_path(id, result);
        }
    }

    pub(super) fn expire_paths(&mut self) {
        while let Some((&id, query)) = self.paths.first_key_value()
            && query.deadline <= self.now
        {
            self.finish_path(id, Err(PathError::NoAnswer));
        }
    }

    /// Asks again, since an answer from before the port's change may be wrong.
    pub(super) fn restart_paths(&mut self) {
        for id in self.paths.keys().copied().collect::<Vec<_>>() {
            match self.port {
                Some(_) => self.scheduler.enqueue(Job::Path(id)),
                None => self.finish_path(id, Err(PathError::PortDown)),
            }
        }
    }

    fn finish_path(&mut self, id: PathId, result: Result<PathRecord, PathError>) {
        if self.paths.contains_key(&id) {
            self.cancel_path(id);
        }
        self.outputs.push_back(Output::Path { id, result });
    }
}
