//! The thread for the calls that may sleep. On mlx4 and mlx5 each is a command to the firmware.
//!
//! Attachments come by the hundred and guests by the thousand, and no packet waits for one. So
//! they take turns, a step at a time, and every other job goes ahead of them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, TryRecvError};
use std::time::Instant;

use fabric::Error::DeviceGone;
use fabric::raw::RawQp;
use fabric::{QpControl, Rings};
use wire::Mac;

use super::checksum_proof::prove_checksums;
use super::heartbeat::Heartbeat;
use super::jobs::{Epoch, Job, JobResult, Maintenance};

/// How many new guests may go ahead of one attachment.
const GUESTS_PER_ATTACHMENT: usize = 16;

#[derive(Clone, Copy)]
enum Step {
    Attachment,
    NewGuest,
    /// A repair or a removal. Each takes two steps, and removals must keep up with new guests.
    GuestUpkeep,
    OldGuest,
}

impl Step {
    const OF_GUESTS: [Self; 4] =
        [Self::NewGuest, Self::GuestUpkeep, Self::GuestUpkeep, Self::OldGuest];
    const ROUND: usize = 1 + GUESTS_PER_ATTACHMENT * Self::OF_GUESTS.len();

    /// The kind of step that has this place in a round.
    fn at(turn: usize) -> Self {
        if turn == 0 { Self::Attachment } else { Self::OF_GUESTS[turn % Self::OF_GUESTS.len()] }
    }
}

/// What the watchdog sees of the thread.
#[derive(Default)]
pub struct Activity {
    heartbeat: Heartbeat,
    is_busy: AtomicBool,
}

impl Activity {
    pub fn is_alive(&self) -> bool {
        self.heartbeat.has_beaten() || !self.is_busy.load(Relaxed)
    }
}

pub struct ControlThread {
    control: Option<Box<QpControl>>,
    epoch: Epoch,
    attachments: VecDeque<Job>,
    new_guests: VecDeque<Mac>,
    /// The guests' QPs of earlier queue pairs, which wait to be destroyed.
    old_guests: Vec<Box<dyn RawQp>>,
    /// The place in the round of the last step.
    turn: usize,
    /// The last part of a queue pair to be dropped destroys it, which may sleep. So the workers
    /// return their rings to this thread.
    old_rings: Receiver<Rings>,
    result: Box<dyn Fn(Epoch, JobResult) + Send>,
    activity: Arc<Activity>,
}

impl ControlThread {
    pub fn new(
        old_rings: Receiver<Rings>,
        activity: Arc<Activity>,
        result: impl Fn(Epoch, JobResult) + Send + 'static,
    ) -> Self {
        Self {
            control: None,
            epoch: 0,
            attachments: VecDeque::new(),
            new_guests: VecDeque::new(),
            old_guests: Vec::new(),
            turn: 0,
            old_rings,
            result: Box::new(result),
            activity,
        }
    }

    /// Runs until nobody can send it a job.
    pub fn run(mut self, jobs: &Receiver<Job>) {
        loop {
            self.activity.heartbeat.beat();
            let job = match jobs.try_recv() {
                Ok(job) => Ok(job),
                Err(TryRecvError::Disconnected) => break,
                Err(TryRecvError::Empty) if self.take_next_step() => continue,
                Err(TryRecvError::Empty) => self.wait(jobs),
            };
            match job {
                Ok(job @ (Job::Attach(..) | Job::Detach(..))) => self.attachments.push_back(job),
                Ok(job) => self.execute(job),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        // The workers have ended, so all rings are back. The guests' QPs go last, with `self`.
        self.destroy(usize::MAX);
    }

    fn wait(&mut self, jobs: &Receiver<Job>) -> Result<Job, RecvTimeoutError> {
        self.activity.is_busy.store(false, Relaxed);
        let job = match self.control.as_mut().and_then(|qp| qp.guests().deadline()) {
            Some(deadline) => jobs.recv_timeout(deadline.saturating_duration_since(Instant::now())),
            None => jobs.recv().map_err(RecvTimeoutError::from),
        };
        self.activity.is_busy.store(true, Relaxed);
        job
    }

    /// Takes the next step of the round for which there is work, and returns whether there was one.
    fn take_next_step(&mut self) -> bool {
        (0..Step::ROUND).any(|_| {
            self.turn = (self.turn + 1) % Step::ROUND;
            self.take_step(Step::at(self.turn)).is_some()
        })
    }

    fn take_step(&mut self, step: Step) -> Option<()> {
        match step {
            Step::Attachment => {
                let job = self.attachments.pop_front()?;
                self.execute(job);
            }
            Step::NewGuest => {
                let mac = self.new_guests.pop_front()?;
                let made =
                    self.control.as_deref_mut().ok_or(DeviceGone).and_then(QpControl::add_guest);
                (self.result)(self.epoch, JobResult::GuestAdded(mac, made));
            }
            Step::GuestUpkeep => {
                if self.control.as_mut()?.guests().step(Instant::now())? {
                    (self.result)(self.epoch, JobResult::GuestRepaired);
                }
            }
            Step::OldGuest => drop(self.old_guests.pop()?),
        }
        Some(())
    }

    fn execute(&mut self, job: Job) {
        let control = self.control.as_deref_mut().ok_or(DeviceGone);
        let result = match job {
            Job::Replace { replacement, epoch, rings, failure_report } => {
                self.destroy(rings);
                self.control = replacement;
                self.epoch = epoch;
                let Some(report) = failure_report else { return };
                JobResult::Destroyed(report)
            }
            Job::ProveChecksums(link) => {
                let Ok(qp) = control else { return };
                JobResult::ChecksumsProven(prove_checksums(qp, &link))
            }
            Job::SetKeys(link) => {
                JobResult::KeysSet(link, control.and_then(|qp| qp.set_keys(link.keys)))
            }
            Job::MakeAddress(request) => {
                let made = control.and_then(|qp| qp.create_address(&request.vector, request.qpn));
                JobResult::AddressMade(request, made.ok())
            }
            Job::NoteEvent(event) => {
                if !control.is_ok_and(|qp| qp.note_event(event)) {
                    return;
                }
                JobResult::ErrorNoted
            }
            Job::AddGuest(mac) => return self.new_guests.push_back(mac),
            Job::RemoveGuest(qpn) => return control.map_or((), |qp| qp.guests().remove(qpn)),
            Job::Maintain(Maintenance::CheckGuests) => JobResult::Maintained(
                control.map(|qp| qp.guests().note_receive_errors()).map(|()| false),
            ),
            Job::Maintain(Maintenance::Repair) => {
                JobResult::Maintained(control.and_then(QpControl::repair))
            }
            Job::Maintain(Maintenance::DestroyAddresses) => JobResult::Maintained(
                control.map(QpControl::destroy_unused_addresses).map(|()| false),
            ),
            Job::Attach(mgid, mlid) => {
                JobResult::Attached(mgid, mlid, control.and_then(|qp| qp.attach(mgid, mlid)))
            }
            Job::Detach(mgid, mlid) => {
                // This fails only where there is nothing to detach.
                let _ = control.and_then(|qp| qp.detach(mgid, mlid));
                JobResult::Detached(mgid, mlid)
            }
        };
        (self.result)(self.epoch, result);
    }

    fn destroy(&mut self, rings: usize) {
        let control = self.control.take();
        // Every attach is answered, in its order, although it now fails.
        while let Some(job) = self.attachments.pop_front() {
            self.execute(job);
        }
        // A result of an old epoch would be ignored.
        self.new_guests.clear();
        self.old_rings.iter().take(rings).for_each(drop);
        let Some(mut control) = control else { return };
        self.old_guests.extend(control.guests().take_all());
        // The QP would detach them itself as it is dropped, but with no heartbeat for all that time.
        for (mgid, mlid) in control.attachments().collect::<Vec<_>>() {
            let _ = control.detach(mgid, mlid);
            self.activity.heartbeat.beat();
        }
    }
}

#[cfg(test)]
mod tests;
