//! An interface's threads, as the control plane holds them.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::dispatcher::Dispatcher;
use super::mailbox::Order;
use super::options::PacketOptions;
use super::qp_control::{Activity, ControlThread};
use super::scheduling;
use super::shared::{Reporter, Shared};
use super::worker::Worker;
use crate::{Command, Report, Request, Tap};

/// One interface's workers and QP control. Dropping it ends them and destroys the queue pair.
pub struct PacketThread {
    // QP control ends when the workers' state has gone, so the order of these fields matters.
    workers: Vec<Joined>,
    shared: Arc<Shared>,
    control: Joined,
    activity: Arc<Activity>,
    orders: Sender<Order>,
    pulse: AtomicU64,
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
    ) -> io::Result<Self> {
        if !PacketOptions::WORKERS.contains(&options.workers) || options.workers < tap.readers() {
            let cause = format!("{} workers cannot serve this TAP", options.workers);
            return Err(io::Error::new(io::ErrorKind::InvalidInput, cause));
        }
        let (mut handle, dispatcher) =
            Self::start_control(tap, options.workers, Box::new(report)).map_err(cannot_start)?;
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
        let ((jobs, job_queue), (rings, old_rings)) = (mpsc::channel(), mpsc::channel());
        let ((orders, order_queue), (answers, answer_queue)) = (mpsc::channel(), mpsc::channel());
        let shared = Arc::new(Shared::new(tap, workers, (jobs, rings), report)?);
        let (activity, doorbell) = (Arc::default(), Arc::clone(&shared.seats[0].doorbell));
        let control = ControlThread::new(old_rings, Arc::clone(&activity), move |epoch, answer| {
            // Nobody needs an answer once the workers have ended.
            let _ = answers.send((epoch, answer));
            doorbell.ring();
        });
        let control = Joined::spawn("qp-control".into(), move || control.run(&job_queue))?;
        let (workers, pulse, nice) = Default::default();
        let handle = Self { workers, shared, control, activity, orders, pulse, nice };
        Ok((handle, Dispatcher::new(order_queue, answer_queue)))
    }

    fn start_worker(
        &mut self,
        number: usize,
        worker: Worker,
        options: &PacketOptions,
    ) -> io::Result<()> {
        let name = if number == 0 { "packets".into() } else { format!("packets-{number}") };
        let (cpu, nice) = (options.cpu_of(number), options.nice);
        let (placed, outcome) = mpsc::sync_channel(1);
        let thread = Joined::spawn(name, move || {
            let priority = scheduling::Priority::take(nice);
            let _ = placed.send(cpu.map_or(Ok(()), scheduling::pin_to).map(|()| priority.usual()));
            worker.run(priority);
        });
        self.workers.push(thread.map_err(cannot_start)?);
        self.nice = outcome.recv().map_err(io::Error::other)??;
        Ok(())
    }

    /// Queues a command, and wakes the first worker.
    pub fn send(&self, command: Command) {
        self.post(Order::Command(command));
    }

    /// Queues a request behind the commands that were sent, and wakes the first worker.
    pub fn request(&self, request: Request) {
        self.post(Order::Request(request));
    }

    fn post(&self, order: Order) {
        // A worker that has ended shows in the pulse.
        let _ = self.orders.send(order);
        self.shared.seats[0].doorbell.ring();
    }

    /// A number that changes from one call to the next, unless a thread has work and has not moved
    /// meanwhile. An idle thread is not woken for it.
    pub fn pulse(&self) -> u64 {
        let stuck = self.shared.seats.iter().filter(|seat| !seat.is_alive()).count();
        let step = u64::from(self.activity.is_alive() && stuck == 0);
        self.pulse.fetch_add(step, Ordering::Relaxed) + step
    }

    /// The nice value that the workers have, which the system may not have let them choose.
    pub fn nice(&self) -> i32 {
        self.nice
    }

    /// The kinds of packet whose checksums the adapter has been seen to fill in, and now does.
    pub fn checksum_offload(&self) -> impl Iterator<Item = &'static str> {
        self.shared.adapter_checksums().names()
    }

    /// Ends the workers, which frees the TAP, but waits only so long for the queue pair to be
    /// destroyed. Each of its groups is detached first, and that can take many seconds in all.
    pub fn stop(mut self, patience: Duration) {
        self.control.until = Instant::now().checked_add(patience);
    }
}

impl Drop for PacketThread {
    fn drop(&mut self) {
        self.shared.is_stopping.store(true, Ordering::SeqCst);
        self.shared.wake_all();
    }
}

fn cannot_start(cause: io::Error) -> io::Error {
    io::Error::other(fabric::Error::system("start the packet threads", cause))
}

/// A thread that is waited for when this is dropped.
struct Joined {
    thread: Option<JoinHandle<()>>,
    /// From then on it is left to end by itself.
    until: Option<Instant>,
}

impl Joined {
    fn spawn(name: String, body: impl FnOnce() + Send + 'static) -> io::Result<Self> {
        Ok(Self { thread: Some(thread::Builder::new().name(name).spawn(body)?), until: None })
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        let Some(thread) = self.thread.take() else { return };
        while let Some(until) = self.until.filter(|_| !thread.is_finished()) {
            if Instant::now() >= until {
                return;
            }
            thread::sleep(Duration::from_millis(1));
        }
        // A panic has been printed already.
        let _ = thread.join();
    }
}
