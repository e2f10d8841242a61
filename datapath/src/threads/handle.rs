//! An interface's threads, as the control plane holds them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use super::dispatcher::Dispatcher;
use super::options::PacketOptions;
use super::qp_control::{Activity, ControlThread};
use super::scheduling;
use super::shared::{Reporter, Shared};
use super::worker::Worker;
use crate::{Command, Report, Tap};

/// Why an interface's threads cannot be started.
#[derive(Debug, thiserror::Error)]
pub enum SpawnError {
    /// The number of workers is out of range, or is below that of the TAP's readers.
    #[error("{0} workers cannot serve this TAP")]
    Workers(usize),
    /// A worker cannot be pinned to its CPU.
    #[error("CPU {0} does not exist or is closed to this process")]
    Cpu(usize),
    /// The system has refused a thread or a descriptor.
    #[error("cannot start the packet threads: {0}")]
    System(io::Error),
}

impl SpawnError {
    /// What the operator can do about it.
    pub fn cure(&self) -> Option<&'static str> {
        matches!(self, Self::Cpu(_)).then_some("`nproc` counts the usable ones")
    }
}

/// One interface's workers and QP control. Dropping it ends them and destroys the queue pair.
pub struct PacketThread {
    // QP control ends when the workers' state has gone, so the order of these fields matters.
    workers: Vec<JoinOnDrop>,
    shared: Arc<Shared>,
    control: JoinOnDrop,
    activity: Arc<Activity>,
    commands: Sender<Command>,
    /// QP control calls what is sent here as its last act.
    on_end: Sender<Box<dyn FnOnce() + Send>>,
    heartbeat: AtomicU64,
    nice: i32,
}

impl PacketThread {
    /// Starts workers that have no queue pair yet. They call `report`, which must not wait.
    ///
    /// Each of the TAP's readers needs a worker, and queue pairs must come from
    /// [`PacketOptions::create_queue_pair`].
    pub fn spawn(
        tap: Arc<Tap>,
        options: &PacketOptions,
        report: impl Fn(Report) + Send + 'static,
    ) -> Result<Self, SpawnError> {
        if !PacketOptions::WORKERS.contains(&options.workers) || options.workers < tap.readers() {
            return Err(SpawnError::Workers(options.workers));
        }
        let (mut handle, dispatcher) = Self::start_control(tap, options.workers, Box::new(report))
            .map_err(SpawnError::System)?;
        let mut dispatcher = Some(dispatcher);
        for number in 0..options.workers {
            let worker =
                Worker::new(number, Arc::clone(&handle.shared), dispatcher.take(), options);
            handle.start_worker(number, worker, options)?;
        }
        Ok(handle)
    }

    fn start_control(
        tap: Arc<Tap>,
        workers: usize,
        report: Reporter,
    ) -> io::Result<(Self, Dispatcher)> {
        let (jobs, job_queue) = mpsc::channel();
        let (rings, old_rings) = mpsc::channel();
        let (commands, command_queue) = mpsc::channel();
        let (results, result_queue) = mpsc::channel();
        let (on_end, end_callbacks) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let shared = Arc::new(Shared::new(tap, workers, jobs, rings, report)?);
        let activity = Arc::default();
        let doorbell = Arc::clone(&shared.workers[0].doorbell);
        let control = ControlThread::new(old_rings, Arc::clone(&activity), move |epoch, result| {
            // Nobody needs a result once the workers have ended.
            let _ = results.send((epoch, result));
            doorbell.ring();
        });
        let control = JoinOnDrop::spawn("qp-control".into(), move || {
            control.run(&job_queue);
            end_callbacks.try_iter().for_each(|on_end| on_end());
        })?;
        let handle = Self {
            workers: Vec::new(),
            shared,
            control,
            activity,
            commands,
            on_end,
            heartbeat: AtomicU64::new(0),
            nice: 0,
        };
        Ok((handle, Dispatcher::new(command_queue, result_queue)))
    }

    fn start_worker(
        &mut self,
        number: usize,
        worker: Worker,
        options: &PacketOptions,
    ) -> Result<(), SpawnError> {
        let name = if number == 0 { "packets".into() } else { format!("packets-{number}") };
        let cpu = options.cpu_of(number);
        let nice = options.nice;
        let (placed, outcome) = mpsc::sync_channel(1);
        let thread = JoinOnDrop::spawn(name, move || {
            let priority = scheduling::Priority::take(nice);
            let pin = |cpu| scheduling::pin_to(cpu).map_err(|_| SpawnError::Cpu(cpu));
            let _ = placed.send(cpu.map_or(Ok(()), pin).map(|()| priority.usual()));
            worker.run(priority);
        });
        self.workers.push(thread.map_err(SpawnError::System)?);
        self.nice =
            outcome.recv().map_err(|ended| SpawnError::System(io::Error::other(ended)))??;
        Ok(())
    }

    /// Queues a command, and wakes the first worker.
    pub fn send(&self, command: Command) {
        // If the worker has ended, the watchdog finds that out from the heartbeat.
        let _ = self.commands.send(command);
        self.shared.workers[0].doorbell.ring();
    }

    /// A number that changes from one call to the next, unless a thread has work and has not moved
    /// meanwhile. An idle thread is not woken for it.
    pub fn heartbeat(&self) -> u64 {
        let stuck = self.shared.workers.iter().filter(|handle| !handle.is_alive()).count();
        let step = u64::from(self.activity.is_alive() && stuck == 0);
        self.heartbeat.fetch_add(step, Ordering::Relaxed) + step
    }

    /// The nice value that the workers have, which the system may not have let them choose.
    pub fn nice(&self) -> i32 {
        self.nice
    }

    /// The kinds of packet whose checksums the adapter has been seen to fill in, and now does.
    pub fn checksum_offload(&self) -> impl Iterator<Item = &'static str> {
        self.shared.adapter_checksums().names()
    }

    /// Ends the workers, so that the TAP is free on return. It does not wait for QP control, which
    /// may take many seconds to detach every group, and calls `on_end` once the QP is destroyed.
    pub fn stop(mut self, on_end: impl FnOnce() + Send + 'static) {
        // QP control cannot end before `self` is dropped, so it is sure to find the callback.
        let _ = self.on_end.send(Box::new(on_end));
        self.control.detach();
    }
}

impl Drop for PacketThread {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Ordering::SeqCst);
        self.shared.wake_all();
    }
}

/// A thread that is waited for when this is dropped.
struct JoinOnDrop(Option<JoinHandle<()>>);

impl JoinOnDrop {
    fn spawn(name: String, body: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        Ok(Self(Some(thread::Builder::new().name(name).spawn(body)?)))
    }

    /// Leaves the thread to end by itself.
    fn detach(&mut self) {
        self.0 = None;
    }
}

impl Drop for JoinOnDrop {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            // A panic has been printed already.
            let _ = thread.join();
        }
    }
}
