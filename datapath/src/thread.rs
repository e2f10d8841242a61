//! The packet thread, as the control plane holds it.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use rustix::event::{EventfdFlags, eventfd};
use rustix::thread::{CpuSet, sched_setaffinity};

use crate::packet_loop::PacketLoop;
use crate::{Command, Report, Tap};

/// How the thread uses its processor.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    /// The only processor that it may run on.
    pub cpu: Option<usize>,
    /// The longest that it stays awake for a packet that it expects.
    pub busy_poll: Duration,
}

/// One interface's packet thread. Dropping it ends the thread and destroys the queue pair.
pub struct PacketThread {
    commands: Sender<Command>,
    signals: Arc<Signals>,
    thread: Option<JoinHandle<()>>,
}

impl PacketThread {
    /// Starts a thread that has no queue pair yet. It calls `report`, which must not wait.
    pub fn spawn(
        tap: Arc<Tap>,
        tuning: Tuning,
        report: impl Fn(Report) + Send + 'static,
    ) -> io::Result<Self> {
        let (commands, inbox) = mpsc::channel();
        let signals = Arc::new(Signals {
            doorbell: eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?,
            has_mail: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
            pulse: AtomicU64::new(0),
        });
        let mailbox = Mailbox { inbox, signals: Arc::clone(&signals) };
        let (pinned, outcome) = mpsc::sync_channel(1);
        let thread = thread::Builder::new().name("packets".into()).spawn(move || {
            let _ = pinned.send(tuning.cpu.map_or(Ok(()), pin_to));
            PacketLoop::new(tap, Box::new(report), mailbox, tuning.busy_poll).run();
        })?;
        let handle = Self { commands, signals, thread: Some(thread) };
        outcome.recv().map_err(io::Error::other)??;
        Ok(handle)
    }

    /// Queues a command, and wakes the thread.
    pub fn send(&self, command: Command) {
        // A thread that has ended shows in its pulse.
        let _ = self.commands.send(command);
        self.signals.ring();
    }

    /// A number that changes at least once a second while the thread is alive and not stuck.
    pub fn pulse(&self) -> u64 {
        self.signals.pulse.load(Ordering::Relaxed)
    }
}

impl Drop for PacketThread {
    fn drop(&mut self) {
        self.signals.stopping.store(true, Ordering::SeqCst);
        self.signals.ring();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

fn pin_to(cpu: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        set.set(cpu);
    }
    sched_setaffinity(None, &set).map_err(|_| {
        io::Error::other(format!(
            "CPU {cpu} does not exist or is closed to this process; `nproc` counts the usable ones"
        ))
    })
}

struct Signals {
    doorbell: OwnedFd,
    /// Spares a busy thread a look at the doorbell.
    has_mail: AtomicBool,
    stopping: AtomicBool,
    pulse: AtomicU64,
}

impl Signals {
    fn ring(&self) {
        if !self.has_mail.swap(true, Ordering::SeqCst) {
            // This fails only when the counter is full, and so rings already.
            let _ = rustix::io::write(&self.doorbell, &1_u64.to_ne_bytes());
        }
    }
}

/// The thread's end of a [`PacketThread`].
pub(crate) struct Mailbox {
    inbox: Receiver<Command>,
    signals: Arc<Signals>,
}

impl Mailbox {
    #[inline]
    pub fn beat(&self) {
        let pulse = &self.signals.pulse;
        pulse.store(pulse.load(Ordering::Relaxed).wrapping_add(1), Ordering::Relaxed);
    }

    /// Whether anything has happened since this last returned true.
    #[inline]
    pub fn take_notice(&self) -> bool {
        let has_mail = &self.signals.has_mail;
        has_mail.load(Ordering::Relaxed) && has_mail.swap(false, Ordering::SeqCst)
    }

    pub fn is_stopping(&self) -> bool {
        self.signals.stopping.load(Ordering::SeqCst)
    }

    pub fn next(&self) -> Option<Command> {
        self.inbox.try_recv().ok()
    }

    pub fn doorbell(&self) -> BorrowedFd<'_> {
        self.signals.doorbell.as_fd()
    }

    pub fn silence_doorbell(&self) {
        let _ = rustix::io::read(&self.signals.doorbell, &mut [0; 8]);
    }
}
