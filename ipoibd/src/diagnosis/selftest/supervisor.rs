//! Starts the worker, passes its findings on, and cleans up after it however it has ended.

use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use fabric::Fabric;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

use super::memberships::{self, Leave, Membership};
use super::progress::{Message, REPORT_IT};
use super::sa::SaClient;
use super::system::System;
use crate::diagnosis::findings::Findings;
use crate::diagnosis::{Diagnosis, no_thread};

/// The steps end at the first of these times, and the clean-up at the second.
const STEPS_TIME: Duration = Duration::from_secs(21);
const TOTAL_TIME: Duration = Duration::from_secs(27);
/// A killed worker's last messages are waited for this long, in case it is stuck in the kernel.
const LAST_MESSAGES: Duration = Duration::from_millis(500);
/// An SA with several threads may serve a leave before the join that was sent just ahead of it.
const JOIN_IN_FLIGHT: Duration = Duration::from_millis(300);
const SYSFS_TIME: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(20);
const CLEAN_UP: &str = "clean-up";

pub fn run(fabric: impl Fabric + 'static, findings: &mut Findings) -> System {
    let start = Instant::now();
    let mut state = WorkerState::new();
    match Worker::start() {
        Ok(mut worker) => {
            let fault = worker.follow(start + STEPS_TIME, &mut state, findings);
            if let Some(fault) = fault {
                findings.fault(&state.step, &fault);
            }
            clean_up(fabric, &mut worker, &state, start + TOTAL_TIME, findings);
        }
        Err(fault) => {
            findings.fault(&state.step, &fault.context("cannot start the steps").or_cure(REPORT_IT))
        }
    }
    let WorkerState { port, firmware, manager, .. } = state;
    let without_adapter = System::read(None, firmware.clone(), manager.clone());
    within(SYSFS_TIME, move || System::read(port, firmware, manager)).unwrap_or(without_adapter)
}

/// Makes a call into a driver that may hang, on a thread that is then left to itself.
fn within<T: Send + 'static>(
    time: Duration,
    call: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, outcome) = mpsc::channel();
    thread::Builder::new().spawn(move || sender.send(call()).ok()).ok()?;
    outcome.recv_timeout(time).ok()
}

/// What the worker has said of itself.
struct WorkerState {
    port: Option<(String, u8)>,
    firmware: Option<String>,
    manager: Option<String>,
    step: String,
    step_began: Instant,
    memberships: Vec<Membership>,
    has_ended: bool,
}

impl WorkerState {
    fn new() -> Self {
        Self {
            port: None,
            firmware: None,
            manager: None,
            step: "adapter".into(),
            step_began: Instant::now(),
            memberships: Vec::new(),
            has_ended: false,
        }
    }

    fn handle(&mut self, message: Message, findings: &mut Findings) {
        match message {
            Message::Port { device, number } => self.port = Some((device, number)),
            Message::Firmware(version) => self.firmware = Some(version),
            Message::Manager(text) => self.manager = Some(text),
            Message::Begin(step) => (self.step, self.step_began) = (step, Instant::now()),
            Message::Finding(finding) => findings.relay(&finding),
            Message::Joining(membership) => self.memberships.push(membership),
            Message::Left(membership) => self.memberships.retain(|held| *held != membership),
            Message::End => self.has_ended = true,
        }
    }
}

struct Worker {
    process: Child,
    messages: Receiver<Message>,
    is_interrupted: Arc<AtomicBool>,
}

impl Worker {
    fn start() -> Result<Self, Diagnosis> {
        let is_interrupted = Arc::default();
        for signal in [SIGINT, SIGTERM, SIGHUP, SIGQUIT] {
            signal_hook::flag::register(signal, Arc::clone(&is_interrupted))?;
        }
        let (reader, writer) = io::pipe()?;
        let (sender, messages) = mpsc::channel();
        let read = move || {
            // A provider may print lines of its own.
            let lines = BufReader::new(reader).split(b'\n').map_while(Result::ok);
            let mut messages = lines.filter_map(|line| serde_json::from_slice(&line).ok());
            messages.try_for_each(|message| sender.send(message)).ok();
        };
        thread::Builder::new().spawn(read).map_err(no_thread)?;
        // The worker gets no signal from the terminal. It holds none of our caller's pipes either,
        // since the caller would then wait for a worker that is stuck in the kernel.
        let process = Command::new(env::current_exe()?)
            .args(["selftest", "--worker"])
            .args(env::args_os().skip(2))
            .stdin(Stdio::null())
            .stdout(writer)
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()?;
        Ok(Self { process, messages, is_interrupted })
    }

    /// Passes the findings on until the worker ends or must be killed. Returns why its last step
    /// was cut short, if it was.
    fn follow(
        &mut self,
        deadline: Instant,
        state: &mut WorkerState,
        findings: &mut Findings,
    ) -> Option<Diagnosis> {
        let fault = loop {
            match self.messages.recv_timeout(POLL) {
                Ok(message) => state.handle(message, findings),
                Err(RecvTimeoutError::Disconnected) => break None,
                Err(RecvTimeoutError::Timeout) if Instant::now() >= deadline => {
                    break Some(out_of_time(state.step_began.elapsed()));
                }
                Err(RecvTimeoutError::Timeout) => {}
            }
            if self.is_interrupted.load(Ordering::SeqCst) {
                break Some(Diagnosis::new("a signal has interrupted it", "run it again"));
            }
        };
        self.process.kill().ok();
        while let Ok(message) = self.messages.recv_timeout(LAST_MESSAGES) {
            state.handle(message, findings);
        }
        if state.has_ended {
            return None;
        }
        fault.or_else(|| {
            let status = self.wait(Instant::now() + LAST_MESSAGES).unwrap_or("no status".into());
            Some(Diagnosis::new(
                format!("the process that tried it has died ({status})"),
                REPORT_IT,
            ))
        })
    }

    /// How the worker has ended. Its QPs are gone by then.
    fn wait(&mut self, deadline: Instant) -> Option<String> {
        loop {
            match self.process.try_wait() {
                Ok(Some(status)) => return Some(status.to_string()),
                // The kernel has reaped it, because our caller ignores SIGCHLD.
                Err(error) => return Some(error.to_string()),
                Ok(None) if Instant::now() >= deadline => return None,
                Ok(None) => thread::sleep(POLL),
            }
        }
    }
}

fn out_of_time(step_time: Duration) -> Diagnosis {
    let (all, step) = (STEPS_TIME.as_secs(), step_time.as_secs());
    Diagnosis::new(
        format!("time ran out after {all} s, of which this step had taken {step} s"),
        format!("the adapter's firmware or the subnet manager is very slow or hangs; {REPORT_IT}"),
    )
}

fn clean_up(
    fabric: impl Fabric + 'static,
    worker: &mut Worker,
    state: &WorkerState,
    deadline: Instant,
    findings: &mut Findings,
) {
    let Some((device, number)) = state.port.clone() else { return };
    let (held, time_left) =
        (state.memberships.clone(), deadline.saturating_duration_since(Instant::now()));
    let leave = move || leave_all(&fabric, (&device, number), &held, deadline);
    let left = within(time_left + 3 * JOIN_IN_FLIGHT, leave)
        .unwrap_or_else(|| Err("the driver hangs, so a scratch group may be left behind".into()));
    let has_exited = worker.wait(deadline).is_some();
    match left {
        Ok(Leave::Ignored) => findings.note(CLEAN_UP, memberships::IGNORED),
        Ok(_) if has_exited => findings.ok(CLEAN_UP, "no QP, group or membership is left behind"),
        Ok(_) => {}
        Err(fault) => findings.fault(CLEAN_UP, &fault.or_cure(REPORT_IT)),
    }
    if !has_exited {
        let cause = format!("process {} is stuck in the adapter's driver", worker.process.id());
        let cure = "wait: it has been killed, and its QPs go as soon as the driver returns";
        findings.fault(CLEAN_UP, &Diagnosis::new(cause, cure));
    }
}

pub(super) fn leave_all(
    fabric: &dyn Fabric,
    (device, number): (&str, u8),
    memberships: &[Membership],
    deadline: Instant,
) -> Result<Leave, Diagnosis> {
    if memberships.is_empty() {
        return Ok(Leave::Done);
    }
    // The subnet manager forgets the memberships of a port that has gone, or gone down.
    let port = match fabric.open(device, number) {
        Err(fabric::Error::NoDevice(_) | fabric::Error::DeviceGone) => return Ok(Leave::Done),
        port => port?,
    };
    let info = port.info()?;
    if info.sa_address().is_none() {
        return Ok(Leave::Done);
    }
    let mut sa = SaClient::new(port.open_sa()?, info);
    let time_left = || deadline.saturating_duration_since(Instant::now());
    if memberships::leave(&mut sa, memberships, time_left())? == Leave::Done {
        return Ok(Leave::Done);
    }
    thread::sleep(JOIN_IN_FLIGHT.min(time_left()));
    memberships::leave(&mut sa, memberships, time_left().clamp(JOIN_IN_FLIGHT, SaClient::BRIEFLY))
}
