//! Carries replies and the time in, and outputs out.

use std::time::Instant;

use wire::Lid;

use super::state::Engine;
use crate::Output;
use crate::group::GroupOp;
use crate::scheduler::{Job, TimedOut};
use crate::transaction::SaRequest;

impl Engine {
    /// Takes a MAD, or a reassembled table, that came from the LID `from`. Anything but the
    /// SA's reply to an open request is counted in [`crate::Stats`] and changes nothing.
    pub fn handle_mad(&mut self, now: Instant, from: Lid, bytes: &[u8]) {
        self.advance(now);
        if self.port.as_ref().is_some_and(|port| port.sm_lid != from) {
            self.stats.foreign += 1;
        } else if let Some(answered) = self.scheduler.receive(self.now, bytes, &mut self.stats) {
            let reply = answered.reply;
            match answered.job {
                Job::Group(key) => self.group_answered(key, &reply),
                Job::Path(id) => self.path_answered(id, &reply),
                Job::Query(id) => self.query_answered(id, reply),
                Job::Capabilities => self.capabilities_answered(&reply),
                Job::Audit => self.audit_answered(reply, answered.sent),
                Job::Probe => {}
            }
        }
    }

    /// Does all that is due. Calling it early is harmless.
    pub fn handle_timeout(&mut self, now: Instant) {
        self.advance(now);
        let earlier_timeouts = self.stats.timeouts;
        while let Some(TimedOut { job, timeouts, is_given_up }) =
            self.scheduler.expire(self.now, &mut self.rng)
        {
            self.stats.timeouts += 1;
            match job {
                Job::Group(key) if is_given_up => self.leave_ignored(key),
                Job::Group(key) => self.group_timed_out(key, timeouts),
                Job::Query(id) if is_given_up => self.query_ignored(id),
                Job::Audit if is_given_up => self.give_up_tables(),
                _ => {}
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
        self.expire_queries();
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
            self.retries.next().map(|(at, _)| at),
            self.queries.next_deadline(),
            self.paths.values().next().map(|query| query.deadline),
            self.audit.due,
        ];
        deadlines.into_iter().flatten().min()
    }

    fn next_request(&mut self) -> Option<Output> {
        let port_gid = self.port.as_ref()?.gid;
        loop {
            let job = self.scheduler.next_job()?;
            if self.can_wait(job) && self.scheduler.defer_if_silent(self.now, job, &mut self.rng) {
                continue;
            }
            let request = match job {
                Job::Group(key) => self.group_request(key, port_gid),
                Job::Path(id) => self.paths.get(&id).map(|query| query.request(port_gid)),
                Job::Query(id) => self.queries.request(id),
                Job::Capabilities | Job::Probe => Some(SaRequest::Capabilities),
                Job::Audit => Some(SaRequest::GroupsOf(port_gid)),
            };
            if let Some(request) = request {
                let rng = &mut self.rng;
                let stats = &mut self.stats;
                return Some(self.scheduler.send(self.now, job, request, rng, stats));
            }
            self.scheduler.cancel(job);
        }
    }

    /// Whether the job need not be repeated to an SA that is silent.
    fn can_wait(&self, job: Job) -> bool {
        match job {
            Job::Group(key) => {
                matches!(self.next_op(key), Some(GroupOp::Leave(_) | GroupOp::Confirm(..)))
            }
            Job::Query(id) => {
                self.scheduler.has_exchange(job) && self.queries.request(id).is_some()
            }
            Job::Audit => true,
            Job::Path(_) | Job::Capabilities | Job::Probe => false,
        }
    }
}
