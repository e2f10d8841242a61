//! The engine, and the loop that carries values in and out of it.

mod audit;
mod commands;
mod groups;
mod listing;
mod paths;
mod port_changes;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use fastrand::Rng;
use wire::sa::JoinState;
use wire::{Lid, PKey};

use crate::attachments::Attachments;
use crate::group::{Group, Key};
use crate::pacing::PATIENCE;
use crate::question::Question;
use crate::scheduler::{Job, Scheduler};
use crate::{Config, Handle, Output, PathId, Port, Stats};

/// All the multicast memberships and path queries of one port. See the [crate] for its use.
#[derive(Debug)]
pub struct Engine {
    config: Config,
    /// The latest time that the caller gave.
    now: Instant,
    rng: Rng,
    last_id: u64,
    port: Option<Port>,
    groups: BTreeMap<Key, Group>,
    handles: BTreeMap<Handle, Key>,
    /// When each group's next refused member may ask again.
    retry_timers: BTreeSet<(Instant, Key)>,
    /// The broadcast groups that the rest of their link waits for.
    awaited_links: BTreeSet<Key>,
    shared: BTreeSet<PKey>,
    sender_state: Option<JoinState>,
    /// Whether the SA may have been replaced since it gave `sender_state`.
    sender_state_is_old: bool,
    attachments: Attachments,
    /// Oldest, and so earliest deadline, first.
    paths: BTreeMap<PathId, paths::Query>,
    audit: audit::Audit,
    scheduler: Scheduler,
    outputs: VecDeque<Output>,
    stats: Stats,
}

impl Engine {
    /// An engine whose port is down. Give each port of a subnet its own `seed`, such as its
    /// GUID, or they will all retry at the same moments.
    pub fn new(now: Instant, seed: u64, config: Config) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            config,
            now,
            scheduler: Scheduler::new(config.max_in_flight, rng.u32(..)),
            rng,
            last_id: 0,
            port: None,
            groups: BTreeMap::new(),
            handles: BTreeMap::new(),
            retry_timers: BTreeSet::new(),
            awaited_links: BTreeSet::new(),
            shared: BTreeSet::new(),
            sender_state: None,
            sender_state_is_old: false,
            attachments: Attachments::default(),
            paths: BTreeMap::new(),
            audit: audit::Audit::default(),
            outputs: VecDeque::new(),
            stats: Stats::default(),
        }
    }

    /// Takes a MAD, or a reassembled table, that came from the LID `from`. Anything but the
    /// SA's reply to an open request is counted in [`Stats`] and changes nothing.
    pub fn handle_mad(&mut self, now: Instant, from: Lid, bytes: &[u8]) {
        self.advance(now);
        if self.port.as_ref().is_some_and(|port| port.sm_lid != from) {
            self.stats.foreign += 1;
        } else if let Some(reply) = self.scheduler.receive(self.now, bytes, &mut self.stats) {
            match reply.job {
                Job::Group(key) => self.group_answered(key, &reply.answer),
                Job::Path(id) => self.path_answered(id, &reply.answer),
                Job::Capabilities => self.capabilities_answered(&reply.answer),
                Job::Audit => self.audit_answered(reply.answer, reply.sent),
            }
        }
    }

    /// Does all that is due. Calling it early is harmless.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.advance(now);
        let earlier_timeouts = self.stats.timeouts;
        while let Some((job, timeouts)) = self.scheduler.expire(self.now) {
            self.stats.timeouts += 1;
            if let Job::Group(key) = job {
                self.group_timed_out(key, timeouts);
            }
        }
        if self.stats.timeouts > earlier_timeouts {
            self.outputs.push_back(Output::ReadPort);
            if self.scheduler.sa_is_silent() {
                self.report_silence();
            }
        }
        self.retry_refused();
        self.expire_paths();
        self.start_audit_if_due();
    }

    /// The next thing to do or to know.
    pub fn poll_output(&mut self) -> Option<Output> {
        while let Some(output) = self.outputs.pop_front() {
            match output {
                Output::Event { handle, .. } if !self.handles.contains_key(&handle) => {}
                output => return Some(output),
            }
        }
        self.next_request()
    }

    /// When to call [`Engine::handle_timeout`], once [`Engine::poll_output`] has given `None`.
    pub fn poll_timeout(&self) -> Option<Instant> {
        let deadlines = [
            self.scheduler.next_deadline(),
            self.retry_timers.first().map(|(at, _)| *at),
            self.paths.values().next().map(|query| query.deadline),
            self.audit.due,
        ];
        deadlines.into_iter().flatten().min()
    }

    fn next_request(&mut self) -> Option<Output> {
        let port_gid = self.port.as_ref()?.gid;
        loop {
            let job = self.scheduler.next_job()?;
            let question = match job {
                Job::Group(key) => self.group_question(key, port_gid),
                Job::Path(id) => self.paths.get(&id).map(|query| query.question(port_gid)),
                Job::Capabilities => Some(Question::Capabilities),
                Job::Audit => Some(Question::GroupsOf(port_gid)),
            };
            if let Some(question) = question {
                let (rng, stats) = (&mut self.rng, &mut self.stats);
                let mad = Box::new(self.scheduler.send(self.now, job, question, rng, stats));
                return Some(Output::SendMad { mad, timeout: PATIENCE });
            }
            self.scheduler.cancel(job);
        }
    }

    fn advance(&mut self, now: Instant) {
        self.now = self.now.max(now);
        self.scheduler.end_pause_if_due(self.now);
    }

    fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}
