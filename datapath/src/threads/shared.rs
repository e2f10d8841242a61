//! What the workers of an interface have in common.

use std::io;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use fabric::{QueuePair, Rings};
use offload::AdapterChecksums;
use wire::Qpn;

use super::doorbell::Doorbell;
use super::drop_mirror::DropMirror;
use super::duty_cycle::DutyCycle;
use super::heartbeat::Heartbeat;
use super::jobs::{Epoch, Job, Maintenance};
use super::observers::Observers;
use super::sleep::{Poller, Source, Timer};
use crate::forwarder::earliest;
use crate::forwarder::{Forwarder, Output};
use crate::{Counter, Counters, Report, Tap};

pub type Reporter = Box<dyn Fn(Report) + Send>;

pub struct Shared {
    pub tap: Arc<Tap>,
    pub workers: Box<[WorkerHandle]>,
    pub observers: Observers,
    pub is_stopping: AtomicBool,
    pub old_rings: Sender<Rings>,
    /// The checksums that the present adapter has proven it fills in. This changes only under the
    /// lock, so a worker that reads it and then finds its epoch current has read the right value.
    adapter_checksums: AtomicU8,
    state: Mutex<State>,
}

/// What other threads see of a worker.
pub struct WorkerHandle {
    pub doorbell: Arc<Doorbell>,
    pub poller: Poller,
    pub heartbeat: Heartbeat,
}

pub struct State {
    pub forwarder: Forwarder,
    /// What the workers have counted up to their last turns.
    pub counters: Counters,
    drop_mirror: DropMirror,
    pub epoch: Epoch,
    /// The present queue pair, and how many workers it has rings for.
    queue_pair: Option<(Qpn, usize)>,
    /// For each worker, the present queue pair's rings until it takes them.
    pub new_rings: Vec<Option<Rings>>,
    /// What QP control has been asked for, and has yet to answer.
    pub maintenance: Option<Maintenance>,
    /// For each worker, whether it knows of the frames that are ready for it.
    is_notified: Box<[bool]>,
    timer: Timer,
    duty_cycle: DutyCycle,
    jobs: Sender<Job>,
    report: Reporter,
}

impl Shared {
    pub fn new(
        tap: Arc<Tap>,
        worker_count: usize,
        jobs: Sender<Job>,
        old_rings: Sender<Rings>,
        report: Reporter,
    ) -> io::Result<Self> {
        let workers: Box<[_]> =
            (0..worker_count).map(|_| WorkerHandle::new()).collect::<io::Result<_>>()?;
        let timer = Timer::new()?;
        workers[0].poller.watch(Source::Timer, &timer.fd)?;
        let state = Mutex::new(State {
            forwarder: Forwarder::default(),
            counters: Counters::default(),
            drop_mirror: DropMirror::spawn(Arc::clone(&tap))?,
            epoch: 0,
            queue_pair: None,
            new_rings: Vec::new(),
            maintenance: None,
            is_notified: vec![false; worker_count].into(),
            timer,
            duty_cycle: DutyCycle::default(),
            jobs,
            report,
        });
        Ok(Self {
            tap,
            workers,
            observers: Observers::default(),
            is_stopping: AtomicBool::new(false),
            old_rings,
            adapter_checksums: AtomicU8::new(0),
            state,
        })
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn adapter_checksums(&self) -> AdapterChecksums {
        AdapterChecksums(self.adapter_checksums.load(Relaxed))
    }

    pub fn set_adapter_checksums(&self, proven: AdapterChecksums) {
        self.adapter_checksums.store(proven.0, Relaxed);
    }

    pub fn wake_all(&self) {
        self.workers.iter().for_each(|handle| handle.doorbell.ring());
    }

    /// Does what the forwarder asks for.
    #[inline]
    pub fn drain_outputs(&self, state: &mut State) {
        while let Some(output) = state.forwarder.poll_output() {
            match output {
                Output::Report(report) => state.report(report),
                Output::MakeAddress(request) => state.start_job(Job::MakeAddress(request)),
                Output::AddGuest(mac) => state.start_job(Job::AddGuest(mac)),
                Output::RemoveGuest(qpn) => state.start_job(Job::RemoveGuest(qpn)),
                Output::ToHost(frame) => {
                    let written = self.tap.write(&frame);
                    state.counters.count(written.map_err(|_| Counter::RxTapRefused));
                }
            }
        }
    }

    /// Runs the forwarder's timers that are due, handles its outputs, and wakes the workers that
    /// have frames ready. Returns the next deadline.
    #[inline]
    pub fn follow_up(&self, now: Instant, state: &mut State, worker: usize) -> Option<Instant> {
        let mut deadline = state.next_deadline();
        if deadline.is_some_and(|due| due <= now) {
            self.run_timers(now, state);
            deadline = state.next_deadline();
        }
        self.drain_outputs(state);
        state.drop_mirror.note(state.counters.losses() + state.forwarder.losses());
        for (queue, handle) in self.workers.iter().enumerate() {
            let has_waiting = state.forwarder.has_waiting(queue);
            // A worker is woken only once. Two that cannot send would otherwise wake each other for
            // ever.
            let was_notified = std::mem::replace(&mut state.is_notified[queue], has_waiting);
            if has_waiting && !was_notified && queue != worker {
                handle.doorbell.ring();
            }
        }
        let deadline = earliest([deadline, self.observers.remove_finished(now)]);
        state.timer.fire_by(now, deadline);
        deadline
    }

    #[cold]
    fn run_timers(&self, now: Instant, state: &mut State) {
        let start = Instant::now();
        state.forwarder.handle_timeout(now);
        // The host's stack runs inside each write to the TAP, which is most of the cost.
        self.drain_outputs(state);
        state.duty_cycle.note_run(start, Instant::now());
    }

    /// Ends the link, gives QP control the present queue pair to destroy, and leaves the new one's
    /// rings for the workers.
    pub fn replace_queue_pair(
        &self,
        state: &mut State,
        replacement: Option<Box<QueuePair>>,
        failure: Option<fabric::Error>,
    ) {
        state.forwarder.lose_queue_pair();
        self.drain_outputs(state);
        let (replacement, rings) = replacement.map(|parts| (parts.control, parts.rings)).unzip();
        let rings: Vec<_> = rings.into_iter().flatten().map(Some).collect();
        let new = replacement.as_ref().map(|control| (control.qpn(), rings.len()));
        let old = std::mem::replace(&mut state.queue_pair, new);
        for untaken in std::mem::replace(&mut state.new_rings, rings).into_iter().flatten() {
            self.return_rings(untaken);
        }
        state.epoch += 1;
        self.set_adapter_checksums(AdapterChecksums::default());
        state.maintenance = None;
        state.start_job(Job::Replace {
            replacement: replacement.map(Box::new),
            epoch: state.epoch,
            rings: old.map_or(0, |(_, rings)| rings),
            failure_report: old
                .zip(failure)
                .map(|((qpn, _), cause)| Report::QueuePairFailed(qpn, cause)),
        });
        self.wake_all();
    }

    pub fn return_rings(&self, rings: Rings) {
        // QP control outlives the workers.
        let _ = self.old_rings.send(rings);
    }
}

impl WorkerHandle {
    fn new() -> io::Result<Self> {
        let doorbell = Arc::new(Doorbell::new()?);
        let poller = Poller::new()?;
        poller.watch(Source::Doorbell, &doorbell)?;
        Ok(Self { doorbell, poller, heartbeat: Heartbeat::default() })
    }

    /// Whether the worker has made progress since the last call, or is asleep with no work waiting.
    pub fn is_alive(&self) -> bool {
        self.heartbeat.has_beaten() || self.doorbell.is_asleep() && !self.poller.has_work()
    }
}

impl State {
    #[inline]
    fn next_deadline(&self) -> Option<Instant> {
        self.duty_cycle.defer(self.forwarder.next_deadline())
    }

    pub fn report(&self, report: Report) {
        (self.report)(report);
    }

    pub fn start_job(&self, job: Job) {
        // QP control outlives the workers.
        let _ = self.jobs.send(job);
    }
}
