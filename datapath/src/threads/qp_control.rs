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

use super::heartbeat::Heartbeat;
use super::mailbox::{Answer, Epoch, Job, Maintenance};
use super::proof::prove_checksums;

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
    /// The last part of a queue pair to be dropped destroys it, so workers hand in their rings.
    old_rings: Receiver<Rings>,
    answer: Box<dyn Fn(Epoch, Answer) + Send>,
    activity: Arc<Activity>,
}

impl ControlThread {
    pub fn new(
        old_rings: Receiver<Rings>,
        activity: Arc<Activity>,
        answer: impl Fn(Epoch, Answer) + Send + 'static,
    ) -> Self {
        let (attachments, answer) = (VecDeque::new(), Box::new(answer));
        Self { control: None, epoch: 0, attachments, old_rings, answer, activity }
    }

    /// Runs until nobody can send it a job.
    pub fn run(mut self, jobs: &Receiver<Job>) {
        loop {
            self.activity.heartbeat.beat();
            match jobs.try_recv() {
                Ok(job) => self.accept(job),
                Err(Disconnected) => return,
                Err(Empty) => match self.attachments.pop_front() {
                    Some(job) => self.carry_out(job),
                    None => {
                        self.activity.is_busy.store(false, Relaxed);
                        let Ok(job) = jobs.recv() else { return };
                        self.activity.is_busy.store(true, Relaxed);
                        self.accept(job);
                    }
                },
            }
        }
    }

    fn accept(&mut self, job: Job) {
        match job {
            Job::Attach(..) | Job::Detach(..) => self.attachments.push_back(job),
            _ => self.carry_out(job),
        }
    }

    fn carry_out(&mut self, job: Job) {
        let control = self.control.as_deref_mut().ok_or(DeviceGone);
        let answer = match job {
            Job::Replace { successor, epoch, rings, obituary } => {
                self.destroy(rings);
                (self.control, self.epoch) = (successor, epoch);
                let Some(report) = obituary else { return };
                Answer::Destroyed(report)
            }
            Job::ProveChecksums(link) => {
                let Ok(qp) = control else { return };
                Answer::ChecksumsProven(prove_checksums(qp, &link))
            }
            Job::SetKeys(link) => {
                Answer::KeysSet(link, control.and_then(|qp| qp.set_keys(link.keys)))
            }
            Job::MakeAddress(request) => {
                let made = control.and_then(|qp| qp.create_address(&request.vector, request.qpn));
                Answer::AddressMade(request, made.ok())
            }
            Job::NoteError => {
                let Ok(qp) = control else { return };
                qp.note_error();
                Answer::ErrorNoted
            }
            Job::Maintain(Maintenance::Repair) => {
                Answer::Maintained(control.and_then(QpControl::repair))
            }
            Job::Maintain(Maintenance::DestroyAddresses) => {
                Answer::Maintained(control.map(QpControl::destroy_unused_addresses).map(|()| false))
            }
            Job::Attach(mgid, mlid) => {
                Answer::Attached(mgid, mlid, control.and_then(|qp| qp.attach(mgid, mlid)))
            }
            Job::Detach(mgid, mlid) => {
                // This fails only where there is nothing to detach.
                let _ = control.and_then(|qp| qp.detach(mgid, mlid));
                Answer::Detached(mgid, mlid)
            }
        };
        (self.answer)(self.epoch, answer);
    }

    fn destroy(&mut self, rings: usize) {
        let control = self.control.take();
        // Every attach is answered, in its order, although it now fails.
        while let Some(job) = self.attachments.pop_front() {
            self.carry_out(job);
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
