//! Whose turn it is to ask the SA, and what to do when no reply comes.
//!
//! A time-out has two possible causes. If the SA is *silent* it answers nothing: the whole port
//! backs off, and requests that nobody waits for are deferred until a probe is answered. If it
//! *ignores* a request while it answers others, that request backs off alone or is given up.

mod exchanges;
mod mad_timeouts;
mod pacing;
mod queue;
mod reachability;

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use fastrand::Rng;
use wire::sa::{Message, Method};

use crate::jitter::shortened;
use crate::transaction::{SaReply, SaRequest};
use crate::{Output, Stats};
use exchanges::{Answered, Exchanges};
use mad_timeouts::MadTimeouts;
use pacing::Pacing;
pub(crate) use queue::Job;
use queue::{Lane, Queue};
use reachability::Reachability;

/// After this many time-outs in a row, random loss is no longer a likely cause.
pub(crate) const TRIES: u32 = 3;
/// A join counts as ignored after this many time-outs while the SA answers others. An overloaded SA
/// drops requests at random, and seldom the same one this often.
const JOIN_TRIES: u32 = 8;
/// After this many silent rounds, only a probe can tell whether the SA is there.
const ROUNDS_UNTIL_PROBE: u32 = 2;
/// After this many, some two minutes, the port pauses between its rounds of joins.
const ROUNDS_UNTIL_PAUSES: u32 = 64;
const PAUSE: Duration = Duration::from_secs(15);
/// How long an SA may be overloaded after it has had every port of the subnet join again.
const REJOIN_STORM: Duration = Duration::from_secs(90);
/// The longest wait before a join that the SA ignores is sent again.
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// However many joins the SA ignores, their retries are this far apart.
const IGNORED_SPACING: Duration = Duration::from_secs(10);
/// A table takes the SA far longer than one record does, so its first time-out is that of a request
/// which has already timed out this often.
const TABLE_HEAD_START: u32 = 3;

/// A request that had no reply in time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct TimedOut {
    pub job: Job,
    /// How often that has happened to it.
    pub timeouts: u32,
    /// Whether the SA ignores it, so that it will not be sent again.
    pub is_given_up: bool,
}

#[derive(Debug, Default)]
pub(crate) struct Scheduler {
    max_in_flight: usize,
    last_tid: u32,
    mad_timeouts: MadTimeouts,
    reachability: Reachability,
    pacing: Pacing,
    queue: Queue,
    exchanges: Exchanges,
    /// The joins of essential groups, which all other groups wait for.
    essential_joins: BTreeSet<Job>,
    lookups_next: bool,
    /// Nothing is sent before this.
    starts_at: Option<Instant>,
    /// Only lookups are sent before this.
    paused_until: Option<Instant>,
    /// The end of the last [`REJOIN_STORM`].
    rejoin_storm_until: Option<Instant>,
    /// The latest time for which the retry of an ignored join is set.
    last_ignored_turn: Option<Instant>,
}

impl Scheduler {
    pub fn new(max_in_flight: usize, first_tid: u32) -> Self {
        Self { max_in_flight: max_in_flight.max(1), last_tid: first_tid, ..Self::default() }
    }

    /// Forgets every job and the SA's latency. It keeps the requests that the kernel still has
    /// open, and whether the SA is reachable. `starts_at` is given when all ports restart at once.
    pub fn restart(&mut self, starts_at: Option<Instant>) {
        let old = std::mem::replace(self, Self::new(self.max_in_flight, self.last_tid));
        self.mad_timeouts = old.mad_timeouts;
        self.reachability = old.reachability;
        self.starts_at = starts_at;
        self.rejoin_storm_until = starts_at.map(|at| at + REJOIN_STORM);
    }

    pub fn advance(&mut self, now: Instant) {
        self.starts_at.take_if(|at| *at <= now);
        self.paused_until.take_if(|until| *until <= now);
        self.queue.resume_delayed(now);
    }

    /// Queues a job, unless it is in flight.
    pub fn enqueue(&mut self, job: Job) {
        if !self.is_in_flight(job) {
            self.essential_joins.remove(&job);
            self.queue.push(job, job.lane());
        }
    }

    /// Queues a join that goes before those of other groups. They wait for its reply, since
    /// they could otherwise take the last MLID while a lost request is repeated.
    pub fn enqueue_essential(&mut self, job: Job) {
        if self.exchanges.get(job).is_some_and(|exchange| exchange.ignored >= TRIES) {
            self.enqueue(job);
        } else if !self.is_in_flight(job) {
            self.essential_joins.insert(job);
            self.queue.push(job, Lane::Essential);
        }
    }

    /// Takes a job out of its queue, and stops waiting for its reply.
    pub fn cancel(&mut self, job: Job) {
        self.essential_joins.remove(&job);
        self.queue.remove(job);
        self.exchanges.remove(job);
    }

    /// As `cancel`, but a request in flight keeps its place in the window until its reply or
    /// time-out, so that cancelling cannot be used to flood the SA.
    pub fn withdraw(&mut self, job: Job) {
        if !self.is_in_flight(job) {
            self.cancel(job);
        }
    }

    pub fn is_in_flight(&self, job: Job) -> bool {
        self.exchanges.is_in_flight(job)
    }

    /// Whether a reply for the job would still be taken.
    pub fn has_exchange(&self, job: Job) -> bool {
        self.exchanges.get(job).is_some()
    }

    pub fn has_group_jobs(&self) -> bool {
        // Groups sort before all other jobs.
        let least = [self.queue.least(), self.exchanges.least()];
        least.into_iter().any(|job| matches!(job, Some(Job::Group(_))))
    }

    pub fn sa_is_silent(&self) -> bool {
        self.pacing.silent_rounds() >= TRIES
    }

    pub fn sa_is_reachable(&self) -> Option<bool> {
        self.reachability.is_reachable()
    }

    /// The job whose turn it is. The caller must `send` for it, defer it or `cancel` it.
    pub fn next_job(&mut self) -> Option<Job> {
        use Lane::{Essential, Groups, Lookups, Urgent};
        let window = self.pacing.window().min(self.max_in_flight);
        if self.starts_at.is_some() || self.exchanges.in_flight() >= window {
            return None;
        }
        let groups = if self.essential_joins.is_empty() { Groups } else { Essential };
        let lanes: &[Lane] = match (self.paused_until, self.lookups_next) {
            (Some(_), _) => &[Lookups],
            (None, true) => &[Urgent, Lookups, groups],
            (None, false) => &[Urgent, groups, Lookups],
        };
        let job = lanes.iter().find_map(|lane| self.queue.pop(*lane))?;
        self.lookups_next = job.lane() != Lookups;
        Some(job)
    }

    /// Sets a job aside until the SA answers, if it has not lately. Returns whether it did.
    pub fn defer_if_silent(&mut self, now: Instant, job: Job, rng: &mut Rng) -> bool {
        let is_silent = self.pacing.silent_rounds() >= ROUNDS_UNTIL_PROBE;
        if is_silent {
            self.queue.defer(job);
            self.probe(now, rng);
        }
        is_silent
    }

    fn probe(&mut self, now: Instant, rng: &mut Rng) {
        if !self.queue.contains(Job::Probe) && !self.is_in_flight(Job::Probe) {
            match self.reachability.probe_interval(now) {
                Some(interval) => self.queue.delay(Job::Probe, now + shortened(rng, interval)),
                None => self.enqueue(Job::Probe),
            }
        }
    }

    pub fn send(
        &mut self,
        now: Instant,
        job: Job,
        request: SaRequest,
        rng: &mut Rng,
        stats: &mut Stats,
    ) -> Output {
        let timeouts = self.exchanges.timeouts(job, &request);
        stats.requests += 1;
        stats.retries += u64::from(timeouts > 0);
        match request {
            SaRequest::Join { .. } => stats.joins += 1,
            SaRequest::Leave(_) => stats.leaves += 1,
            SaRequest::Path(_) => stats.path_queries += 1,
            SaRequest::Capabilities | SaRequest::GroupsOf(_) | SaRequest::Query(_) => {}
        }
        let is_table = request.header(0).method == Method::GET_TABLE;
        let step = timeouts.saturating_add(if is_table { TABLE_HEAD_START } else { 0 });
        let wait = self.pacing.timeout(now, rng, step);

        self.last_tid = self.last_tid.wrapping_add(1);
        let mad = Box::new(request.to_mad(self.last_tid));
        self.exchanges.sent(job, request, self.last_tid, now, now + wait);
        Output::SendMad { mad, timeout: self.mad_timeouts.choose(now, self.last_tid, wait) }
    }

    /// Ends the exchange that `bytes` answers, or counts why they are ignored.
    pub fn receive(&mut self, now: Instant, bytes: &[u8], stats: &mut Stats) -> Option<Answered> {
        let Some(message) = Message::parse(bytes).ok().filter(|m| m.header.method.is_response())
        else {
            stats.malformed += 1;
            return None;
        };
        // The kernel owns the upper half.
        let tid = (message.header.tid & 0xffff_ffff) as u32;
        self.mad_timeouts.replied(tid);
        let answered = self.exchanges.receive(now, tid, &message, stats)?;
        self.cancel(answered.job);
        // The SA has answered one join that it ignored before, so the other ignored ones are
        // retried now.
        if answered.ignored >= JOIN_TRIES
            && let Some(last) = self.last_ignored_turn.take()
        {
            self.queue.resume_delayed(last);
        }

        let latency = now.saturating_duration_since(answered.sent);
        stats.latency.record(latency);
        stats.refusals += u64::from(matches!(answered.reply, SaReply::Refused(_)));
        self.pacing.answered(now, latency);
        self.reachability.answered(now);
        self.paused_until = None;
        self.queue.remove(Job::Probe);
        self.queue.resume_deferred();
        Some(answered)
    }

    /// Queues, delays or gives up a job whose request is overdue.
    pub fn expire(&mut self, now: Instant, rng: &mut Rng) -> Option<TimedOut> {
        let (job, exchange) = self.exchanges.expire(now)?;
        let (sent, sent_before) = exchange.last_attempts()?;
        let sa_was_heard = self.reachability.last_reply.is_some_and(|at| at > sent_before);
        let was_ignored = exchange.ignored >= JOIN_TRIES;
        exchange.ignored += u32::from(sa_was_heard || was_ignored);
        let timeouts = exchange.timeouts;
        let ignored = exchange.ignored;
        let is_always_answered = exchange.request.is_always_answered();

        if !was_ignored {
            self.pacing.timed_out(now, sent);
        }
        if self.pacing.silent_rounds() >= ROUNDS_UNTIL_PAUSES && job.lane() != Lane::Lookups {
            self.paused_until.get_or_insert(now + shortened(rng, PAUSE));
        }
        if job == Job::Probe || (is_always_answered && ignored == 0) {
            self.reachability.timed_out(now, sent);
        }
        let is_given_up = !is_always_answered && sa_was_heard && timeouts >= TRIES;
        match job {
            _ if is_given_up => self.cancel(job),
            Job::Probe => self.probe(now, rng),
            Job::Group(_) | Job::Capabilities if ignored >= JOIN_TRIES => {
                let delay =
                    Duration::from_secs(1 << (ignored - JOIN_TRIES).min(6)).min(LONGEST_DELAY);
                let mut until = now + shortened(rng, delay);
                if job.lane() != Lane::Urgent {
                    until =
                        until.max(self.last_ignored_turn.map_or(now, |at| at + IGNORED_SPACING));
                    self.last_ignored_turn = Some(until);
                }
                self.queue.delay(job, until);
            }
            _ => self.enqueue(job),
        }
        if is_always_answered && matches!(job, Job::Group(_)) && !was_ignored {
            if self.rejoin_storm_until.is_some_and(|until| now < until) {
                // The repeated joins will show when the SA is back, so probes would only add to its
                // load.
                self.queue.remove(Job::Probe);
            } else if self.pacing.silent_rounds() == TRIES {
                // A probe tells whether the SA ignores only this join, before it is called lost.
                self.probe(now, rng);
            }
        }
        self.probe_if_lost(now, rng);
        Some(TimedOut { job, timeouts, is_given_up })
    }

    /// Makes sure that the return of a lost SA is noticed, even if nothing else is asked of it.
    pub fn probe_if_lost(&mut self, now: Instant, rng: &mut Rng) {
        if self.sa_is_reachable() == Some(false) {
            self.probe(now, rng);
        }
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let pauses = [self.starts_at, self.paused_until];
        let pauses = pauses.into_iter().filter(|_| self.queue.least().is_some());
        pauses.chain([self.exchanges.next_deadline(), self.queue.next_resumption()]).flatten().min()
    }
}
