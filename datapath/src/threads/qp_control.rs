//! The thread for the calls that may sleep. On mlx4 and mlx5 each is a command to the firmware.
//!
//! Attachments come by the hundred, and no packet waits for one. So they keep their own order,
//! and every other job goes ahead of them.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;
use std::sync::mpsc::TryRecvError::{Disconnected, Empty};

use fabric::Error::DeviceGone;
use fabric::{QpControl, Rings};

use super::checksum_proof::prove_checksums;
use super::heartbeat::Heartbeat;
use super::jobs::{Epoch, Job, JobResult, Maintenance};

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
        let attachments = VecDeque::new();
        let result = Box::new(result);
        Self { control: None, epoch: 0, attachments, old_rings, result, activity }
    }

    /// Runs until nobody can send it a job.
    pub fn run(mut self, jobs: &Receiver<Job>) {
        loop {
            self.activity.heartbeat.beat();
            match jobs.try_recv() {
                Ok(job) => self.execute_or_queue(job),
                Err(Disconnected) => return,
                Err(Empty) => match self.attachments.pop_front() {
                    Some(job) => self.execute(job),
                    None => {
                        self.activity.is_busy.store(false, Relaxed);
                        let Ok(job) = jobs.recv() else { return };
                        self.activity.is_busy.store(true, Relaxed);
                        self.execute_or_queue(job);
                    }
                },
            }
        }
    }

    fn execute_or_queue(&mut self, job: Job) {
        match job {
            Job::Attach(..) | Job::Detach(..) => self.attachments.push_back(job),
            _ => self.execute(job),
        }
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
            Job::NoteError => {
                let Ok(qp) = control else { return };
                qp.note_error();
                JobResult::ErrorNoted
            }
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
        self.old_rings.iter().take(rings).for_each(drop);
        let Some(mut control) = control else { return };
        // The QP would detach them itself as it is dropped, but with no heartbeat for all that time.
        for (mgid, mlid) in control.attachments().collect::<Vec<_>>() {
            let _ = control.detach(mgid, mlid);
            self.activity.heartbeat.beat();
        }
    }
}
