//! The open requests, and which of them a reply belongs to.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::fmt::Display;
use std::time::Instant;

use tracing::debug;
use wire::sa::{Header, Message};

use super::queue::Job;
use crate::Stats;
use crate::transaction::{SaReply, SaRequest};

/// How many attempts of one request a reply is matched with.
const ATTEMPTS_KEPT: usize = 16;
/// How many answered transactions are remembered, to tell duplicate replies from late ones.
const ANSWERED_KEPT: usize = 64;

/// One request, and each time that it was sent.
#[derive(Debug)]
pub(super) struct Exchange {
    pub request: SaRequest,
    attempts: VecDeque<(u32, Instant)>,
    pub timeouts: u32,
    /// How many of those came while the SA was answering other requests.
    pub ignored: u32,
    /// Set while it is in flight.
    deadline: Option<Instant>,
}

impl Exchange {
    /// When it was last sent, and when before that.
    pub fn last_attempts(&self) -> Option<(Instant, Instant)> {
        let mut times = self.attempts.iter().rev().map(|(_, at)| *at);
        let last = times.next()?;
        Some((last, times.next().unwrap_or(last)))
    }

    fn log(&self, outcome: impl Display, now: Instant, sent: Instant) {
        let Header { method, attribute, .. } = self.request.header(0);
        debug!(
            %method,
            %attribute,
            subject = self.request.subject().map(display),
            outcome = outcome.to_string(),
            attempt = self.timeouts + 1,
            after = ?now.saturating_duration_since(sent),
            "SA exchange"
        );
    }
}

/// The end of an exchange.
#[derive(Debug)]
pub(crate) struct Answered {
    pub job: Job,
    pub reply: SaReply,
    pub sent: Instant,
    /// See [`Exchange::ignored`].
    pub ignored: u32,
}

#[derive(Debug, Default)]
pub(super) struct Exchanges {
    by_job: BTreeMap<Job, Exchange>,
    by_tid: BTreeMap<u32, Job>,
    deadlines: BTreeSet<(Instant, Job)>,
    answered: VecDeque<u32>,
}

impl Exchanges {
    pub fn get(&self, job: Job) -> Option<&Exchange> {
        self.by_job.get(&job)
    }

    /// The first job in the order of [`Job`].
    pub fn least(&self) -> Option<&Job> {
        self.by_job.keys().next()
    }

    pub fn is_in_flight(&self, job: Job) -> bool {
        self.get(job).is_some_and(|exchange| exchange.deadline.is_some())
    }

    pub fn in_flight(&self) -> usize {
        self.deadlines.len()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|(deadline, _)| *deadline)
    }

    /// How often the job has had no reply to this very request.
    pub fn timeouts(&self, job: Job, request: &SaRequest) -> u32 {
        self.get(job).filter(|open| open.request == *request).map_or(0, |open| open.timeouts)
    }

    pub fn sent(&mut self, job: Job, request: SaRequest, tid: u32, now: Instant, until: Instant) {
        if self.get(job).is_some_and(|open| open.request != request) {
            self.remove(job);
        }
        let attempts = VecDeque::new();
        let fresh = Exchange { request, attempts, timeouts: 0, ignored: 0, deadline: None };
        let exchange = self.by_job.entry(job).or_insert(fresh);
        if exchange.attempts.len() == ATTEMPTS_KEPT
            && let Some((oldest, _)) = exchange.attempts.pop_front()
        {
            self.by_tid.remove(&oldest);
        }
        exchange.attempts.push_back((tid, now));
        exchange.deadline = Some(until);
        self.by_tid.insert(tid, job);
        self.deadlines.insert((until, job));
    }

    pub fn remove(&mut self, job: Job) {
        let Some(exchange) = self.by_job.remove(&job) else { return };
        for (tid, _) in exchange.attempts {
            self.by_tid.remove(&tid);
        }
        if let Some(deadline) = exchange.deadline {
            self.deadlines.remove(&(deadline, job));
        }
    }

    /// Ends the exchange that `message` answers, or counts why it is ignored.
    pub fn receive(
        &mut self,
        now: Instant,
        tid: u32,
        message: &Message<'_>,
        stats: &mut Stats,
    ) -> Option<Answered> {
        let Some(&job) = self.by_tid.get(&tid) else {
            *if self.answered.contains(&tid) { &mut stats.duplicate } else { &mut stats.late } += 1;
            return None;
        };
        let exchange = self.by_job.get(&job)?;
        let &(_, sent) = exchange.attempts.iter().find(|(attempt, _)| *attempt == tid)?;
        let Some(reply) = exchange.request.read(message) else {
            exchange.log("the reply does not fit the request", now, sent);
            stats.malformed += 1;
            return None;
        };
        exchange.log(message.header.status, now, sent);
        if let SaReply::Busy = reply {
            stats.busy += 1;
            return None;
        }
        self.answered.extend(exchange.attempts.iter().map(|(tid, _)| tid));
        self.answered.drain(..self.answered.len().saturating_sub(ANSWERED_KEPT));
        let ignored = exchange.ignored;
        self.remove(job);
        Some(Answered { job, reply, sent, ignored })
    }

    /// Takes a request that is overdue out of flight. A late reply to it still counts.
    pub fn expire(&mut self, now: Instant) -> Option<(Job, &mut Exchange)> {
        self.next_deadline().filter(|deadline| *deadline <= now)?;
        let (_, job) = self.deadlines.pop_first()?;
        let exchange = self.by_job.get_mut(&job)?;
        exchange.log("no reply", now, exchange.last_attempts()?.0);
        exchange.deadline = None;
        exchange.timeouts = exchange.timeouts.saturating_add(1);
        Some((job, exchange))
    }
}
