//! The jobs that wait for their turn to ask the SA.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use crate::key::Key;
use crate::{PathId, QueryId};

/// Something that has one request open at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Job {
    Group(Key),
    Path(PathId),
    Query(QueryId),
    Capabilities,
    /// Finds out whether the SA answers at all.
    Probe,
    Audit,
}

/// Jobs that are served first in, first out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Lane {
    Urgent,
    Essential,
    Groups,
    Lookups,
}

impl Job {
    pub(super) fn lane(self) -> Lane {
        match self {
            Self::Group(key) if key.is_broadcast() => Lane::Urgent,
            Self::Capabilities | Self::Probe => Lane::Urgent,
            Self::Group(_) | Self::Audit => Lane::Groups,
            Self::Path(_) | Self::Query(_) => Lane::Lookups,
        }
    }
}

#[derive(Clone, Copy, Debug)]
enum Place {
    /// In a lane, under this ticket.
    Ready(Lane, u64),
    /// Backing off until then.
    Delayed(Lane, Instant),
    /// Waiting for the SA to answer something else.
    Deferred,
}

#[derive(Debug, Default)]
pub(super) struct Queue {
    places: BTreeMap<Job, Place>,
    lanes: [BTreeMap<u64, Job>; 4],
    last_ticket: u64,
    delayed: BTreeSet<(Instant, Job)>,
    deferred: BTreeSet<Job>,
}

impl Queue {
    /// Queues a job. One that is in that lane keeps its turn, and one that backs off its time.
    pub fn push(&mut self, job: Job, lane: Lane) {
        match self.places.get(&job) {
            Some(&Place::Ready(present, _)) if present == lane => {}
            Some(&Place::Delayed(_, until)) => self.put(job, Place::Delayed(lane, until)),
            _ => self.make_ready(job, lane),
        }
    }

    pub fn delay(&mut self, job: Job, until: Instant) {
        self.put(job, Place::Delayed(job.lane(), until));
    }

    pub fn defer(&mut self, job: Job) {
        self.put(job, Place::Deferred);
    }

    pub fn pop(&mut self, lane: Lane) -> Option<Job> {
        let (_, job) = self.lanes[lane as usize].pop_first()?;
        self.places.remove(&job);
        Some(job)
    }

    pub fn remove(&mut self, job: Job) {
        match self.places.remove(&job) {
            Some(Place::Ready(lane, ticket)) => drop(self.lanes[lane as usize].remove(&ticket)),
            Some(Place::Delayed(_, until)) => drop(self.delayed.remove(&(until, job))),
            Some(Place::Deferred) => drop(self.deferred.remove(&job)),
            None => {}
        }
    }

    pub fn resume_deferred(&mut self) {
        while let Some(&job) = self.deferred.first() {
            self.make_ready(job, job.lane());
        }
    }

    /// Ends the delays that last until `time` at most.
    pub fn resume_delayed(&mut self, time: Instant) {
        while let Some(&(_, job)) = self.delayed.first().filter(|(until, _)| *until <= time)
            && let Some(&Place::Delayed(lane, _)) = self.places.get(&job)
        {
            self.make_ready(job, lane);
        }
    }

    pub fn next_resumption(&self) -> Option<Instant> {
        self.delayed.first().map(|(until, _)| *until)
    }

    pub fn contains(&self, job: Job) -> bool {
        self.places.contains_key(&job)
    }

    /// The first job in the order of [`Job`], not of their turns.
    pub fn least(&self) -> Option<&Job> {
        self.places.keys().next()
    }

    fn make_ready(&mut self, job: Job, lane: Lane) {
        self.last_ticket += 1;
        self.put(job, Place::Ready(lane, self.last_ticket));
    }

    fn put(&mut self, job: Job, place: Place) {
        self.remove(job);
        self.places.insert(job, place);
        match place {
            Place::Ready(lane, ticket) => drop(self.lanes[lane as usize].insert(ticket, job)),
            Place::Delayed(_, until) => drop(self.delayed.insert((until, job))),
            Place::Deferred => drop(self.deferred.insert(job)),
        }
    }
}
