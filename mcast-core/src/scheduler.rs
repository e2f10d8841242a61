//! Whose turn it is to ask the SA, and which request a reply belongs to.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use fastrand::Rng;
use wire::sa::{Mad, Message};

use crate::group::Key;
use crate::pacing::Pacing;
use crate::question::{Answer, Question};
use crate::{PathId, Stats};

/// How many sendings of one request a reply is matched with.
const SENDINGS_KEPT: usize = 16;
/// How many answered transactions are remembered, to tell duplicate replies from late ones.
const ANSWERED_KEPT: usize = 64;

/// Something that has one request open at most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Job {
    Group(Key),
    Path(PathId),
    Capabilities,
    Audit,
}

const URGENT: usize = 0;
const GROUPS: usize = 1;
const PATHS: usize = 2;

impl Job {
    fn lane(self) -> usize {
        match self {
            Self::Group(key) if key.is_broadcast() => URGENT,
            Self::Capabilities => URGENT,
            Self::Group(_) | Self::Audit => GROUPS,
            Self::Path(_) => PATHS,
        }
    }
}

/// One question, and each time that it was sent.
#[derive(Debug)]
struct Exchange {
    question: Question,
    sendings: VecDeque<(u32, Instant)>,
    timeouts: u32,
    /// Set while it is in flight.
    deadline: Option<Instant>,
}

/// The end of an exchange.
#[derive(Debug)]
pub(crate) struct Reply {
    pub job: Job,
    pub answer: Answer,
    pub sent: Instant,
}

#[derive(Debug)]
pub(crate) struct Scheduler {
    max_in_flight: usize,
    pacing: Pacing,
    /// Jobs by ticket, so that each lane is first in, first out, and any job can step out.
    lanes: [BTreeMap<u64, Job>; 3],
    tickets: BTreeMap<Job, u64>,
    next_ticket: u64,
    paths_next: bool,
    paused_until: Option<Instant>,
    exchanges: BTreeMap<Job, Exchange>,
    by_tid: BTreeMap<u32, Job>,
    deadlines: BTreeSet<(Instant, Job)>,
    answered: VecDeque<u32>,
    last_tid: u32,
}

impl Scheduler {
    pub fn new(max_in_flight: usize, first_tid: u32) -> Self {
        Self {
            max_in_flight: max_in_flight.max(1),
            pacing: Pacing::new(),
            lanes: Default::default(),
            tickets: BTreeMap::new(),
            next_ticket: 0,
            paths_next: false,
            paused_until: None,
            exchanges: BTreeMap::new(),
            by_tid: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            answered: VecDeque::new(),
            last_tid: first_tid,
        }
    }

    /// Forgets every job, and all that was learnt about the SA.
    pub fn restart(&mut self, paused_until: Option<Instant>) {
        *self = Self { paused_until, ..Self::new(self.max_in_flight, self.last_tid) };
    }

    pub fn end_pause_if_due(&mut self, now: Instant) {
        self.paused_until.take_if(|until| *until <= now);
    }

    /// Queues a job, unless it is queued or in flight.
    pub fn enqueue(&mut self, job: Job) {
        if !self.is_in_flight(job) && !self.tickets.contains_key(&job) {
            self.next_ticket += 1;
            self.tickets.insert(job, self.next_ticket);
            self.lanes[job.lane()].insert(self.next_ticket, job);
        }
    }

    /// Takes a job out of its queue, and stops waiting for its reply.
    pub fn cancel(&mut self, job: Job) {
        if let Some(ticket) = self.tickets.remove(&job) {
            self.lanes[job.lane()].remove(&ticket);
        }
        if let Some(exchange) = self.exchanges.remove(&job) {
            for (tid, _) in exchange.sendings {
                self.by_tid.remove(&tid);
            }
            if let Some(deadline) = exchange.deadline {
                self.deadlines.remove(&(deadline, job));
            }
        }
    }

    pub fn is_in_flight(&self, job: Job) -> bool {
        self.exchanges.get(&job).is_some_and(|exchange| exchange.deadline.is_some())
    }

    /// Whether a reply for the job would still be taken.
    pub fn has_exchange(&self, job: Job) -> bool {
        self.exchanges.contains_key(&job)
    }

    pub fn has_group_jobs(&self) -> bool {
        // Groups sort before all other jobs.
        let first = [self.tickets.keys().next(), self.exchanges.keys().next()];
        first.into_iter().any(|job| matches!(job, Some(Job::Group(_))))
    }

    pub fn sa_is_silent(&self) -> bool {
        self.pacing.is_silent()
    }

    /// The job whose turn it is. The caller must `send` for it, or `cancel` it.
    pub fn next_job(&mut self) -> Option<Job> {
        let window = self.pacing.window().min(self.max_in_flight);
        if self.paused_until.is_some() || self.deadlines.len() >= window {
            return None;
        }
        let order = if self.paths_next { [URGENT, PATHS, GROUPS] } else { [URGENT, GROUPS, PATHS] };
        let (_, job) = order.into_iter().find_map(|lane| self.lanes[lane].pop_first())?;
        self.tickets.remove(&job);
        self.paths_next = job.lane() != PATHS;
        Some(job)
    }

    pub fn send(
        &mut self,
        now: Instant,
        job: Job,
        question: Question,
        rng: &mut Rng,
        stats: &mut Stats,
    ) -> Mad {
        if self.exchanges.get(&job).is_some_and(|open| open.question != question) {
            self.cancel(job);
        }
        let fresh = Exchange { question, sendings: VecDeque::new(), timeouts: 0, deadline: None };
        let exchange = self.exchanges.entry(job).or_insert(fresh);
        if exchange.sendings.len() == SENDINGS_KEPT
            && let Some((oldest, _)) = exchange.sendings.pop_front()
        {
            self.by_tid.remove(&oldest);
        }
        self.last_tid = self.last_tid.wrapping_add(1);
        exchange.sendings.push_back((self.last_tid, now));
        self.by_tid.insert(self.last_tid, job);

        let deadline = now + self.pacing.timeout(now, rng, exchange.timeouts);
        exchange.deadline = Some(deadline);
        self.deadlines.insert((deadline, job));

        stats.requests += 1;
        stats.retries += u64::from(exchange.timeouts > 0);
        match question {
            Question::Join { .. } => stats.joins += 1,
            Question::Leave(_) => stats.leaves += 1,
            Question::Path(_) => stats.path_queries += 1,
            Question::Capabilities | Question::GroupsOf(_) => {}
        }
        question.to_mad(self.last_tid)
    }

    /// Ends the exchange that `bytes` answers, or counts why they are ignored.
    pub fn receive(&mut self, now: Instant, bytes: &[u8], stats: &mut Stats) -> Option<Reply> {
        let Some(message) = Message::parse(bytes).ok().filter(|m| m.header.method.is_response())
        else {
            stats.malformed += 1;
            return None;
        };
        // The kernel owns the upper half.
        let tid = message.header.tid as u32;
        let Some(&job) = self.by_tid.get(&tid) else {
            *if self.answered.contains(&tid) { &mut stats.duplicate } else { &mut stats.late } += 1;
            return None;
        };
        let exchange = self.exchanges.get(&job)?;
        let question = exchange.question;
        let answer = match question.read(&message) {
            Some(Answer::Busy) => {
                stats.busy += 1;
                return None;
            }
            Some(answer) => answer,
            None => {
                stats.malformed += 1;
                return None;
            }
        };
        let &(_, sent) = exchange.sendings.iter().find(|(sending, _)| *sending == tid)?;
        self.answered.extend(exchange.sendings.iter().map(|(tid, _)| tid));
        self.answered.drain(..self.answered.len().saturating_sub(ANSWERED_KEPT));
        self.cancel(job);

        let latency = now.saturating_duration_since(sent);
        self.pacing.answered(now, latency);
        stats.latency.record(latency);
        stats.refusals += u64::from(matches!(answer, Answer::Refused(_)));
        Some(Reply { job, answer, sent })
    }

    /// Queues a job whose request is overdue, and says how often that has happened to it.
    pub fn expire(&mut self, now: Instant) -> Option<(Job, u32)> {
        self.deadlines.first().filter(|(deadline, _)| *deadline <= now)?;
        let (_, job) = self.deadlines.pop_first()?;
        let exchange = self.exchanges.get_mut(&job)?;
        exchange.deadline = None;
        exchange.timeouts = exchange.timeouts.saturating_add(1);
        let timeouts = exchange.timeouts;
        self.pacing.timed_out(now, exchange.sendings.back()?.1);
        self.enqueue(job);
        Some((job, timeouts))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let resume = self.paused_until.filter(|_| !self.tickets.is_empty());
        self.deadlines.first().map(|(deadline, _)| *deadline).into_iter().chain(resume).min()
    }
}
