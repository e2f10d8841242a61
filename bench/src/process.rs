//! Child processes that end with their owners, and waits that a signal cuts short.
//!
//! A signal only sets a flag. Waits turn it into an error, and destructors clean up.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use tempfile::NamedTempFile;

/// How long anything may take beyond its planned time.
pub const GRACE_TIME: Duration = Duration::from_secs(30);

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

pub fn catch_signals() -> Result<()> {
    for signal in [SIGHUP, SIGINT, SIGTERM] {
        signal_hook::flag::register(signal, Arc::clone(&INTERRUPTED))?;
    }
    Ok(())
}

pub fn interrupted() -> bool {
    INTERRUPTED.load(Ordering::Relaxed)
}

pub fn words(line: &str) -> Vec<String> {
    line.split_whitespace().map(String::from).collect()
}

/// Calls `check` until it gives a value, seldom enough not to disturb a measurement.
pub fn wait_for<T>(limit: Duration, mut check: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let start = Instant::now();
    let mut pause = Duration::from_millis(1);
    loop {
        ensure!(!interrupted(), "interrupted");
        if let Some(value) = check()? {
            return Ok(value);
        }
        ensure!(start.elapsed() < limit, "gave up after {} s", limit.as_secs());
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
}

pub fn sleep(time: Duration) -> Result<()> {
    let start = Instant::now();
    wait_for(Duration::MAX, || Ok((start.elapsed() >= time).then_some(())))
}

/// A running program. Dropping it ends it.
pub struct Process {
    name: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    /// Starts `command`, keeping what it writes.
    pub fn spawn(command: &[String]) -> Result<Self> {
        Self::spawn_with(command, |_| ())
    }

    /// Starts `command`, after `adjust` has changed its settings.
    pub fn spawn_with(command: &[String], adjust: impl FnOnce(&mut Command)) -> Result<Self> {
        let (program, arguments) = command.split_first().context("an empty command")?;
        let stdout = NamedTempFile::new()?;
        let stderr = NamedTempFile::new()?;
        let mut builder = Command::new(program);
        // In a group of its own it is spared Ctrl-C, so that things end in the right order.
        builder.args(arguments).process_group(0).stdin(Stdio::null());
        adjust(builder.stdout(stdout.reopen()?).stderr(stderr.reopen()?));
        let child = builder.spawn().with_context(|| format!("cannot start {program}"))?;
        Ok(Self { name: command.join(" "), child, stdout, stderr })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// Waits until `check`, which is given the output so far, gives a value. Ending first is an error.
    pub fn wait_until<T>(&mut self, check: impl Fn(&str) -> Option<T>) -> Result<T> {
        let value = wait_for(GRACE_TIME, || {
            let status = self.child.try_wait()?;
            match (check(&fs::read_to_string(&self.stdout)?), status) {
                (None, Some(status)) => bail!(status),
                (value, _) => Ok(value),
            }
        });
        value.map_err(|error| self.explain(&error))
    }

    /// Waits for a line of output that starts with `prefix`, and returns the rest of it.
    pub fn line(&mut self, prefix: &str) -> Result<String> {
        self.wait_until(|output| {
            let mut lines = output.split_inclusive('\n').filter(|line| line.ends_with('\n'));
            lines.find_map(|line| Some(line.strip_prefix(prefix)?.trim().to_owned()))
        })
    }

    /// Waits for a successful end, due after `planned`, and returns the output.
    pub fn output(mut self, planned: Duration) -> Result<String> {
        let output =
            wait_for(planned.saturating_add(GRACE_TIME), || match self.child.try_wait()? {
                Some(status) if !status.success() => bail!(status),
                Some(_) => Ok(Some(fs::read_to_string(&self.stdout)?)),
                None => Ok(None),
            });
        output.map_err(|error| self.explain(&error))
    }

    /// Ends a program that must have run until now.
    pub fn stop(mut self) -> Result<()> {
        if self.is_running() { Ok(()) } else { Err(self.explain(&anyhow!("ended early"))) }
    }

    /// Adds the command and the last lines that it wrote.
    fn explain(&self, error: &Error) -> Error {
        let text =
            [&self.stdout, &self.stderr].map(|file| fs::read_to_string(file).unwrap_or_default());
        let lines: Vec<_> = text.iter().flat_map(|text| text.lines()).map(str::trim).collect();
        anyhow!("`{}`: {error:#} {}", self.name, lines[lines.len().saturating_sub(4)..].join(" "))
    }

    fn is_running(&mut self) -> bool {
        matches!(self.child.try_wait(), Ok(None))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.is_running() && self.signal(Signal::TERM).is_ok() {
            let start = Instant::now();
            while self.is_running() && start.elapsed() < GRACE_TIME / 3 {
                thread::sleep(Duration::from_millis(2));
            }
        }
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shell(script: &str) -> Process {
        Process::spawn(&["sh", "-c", script].map(String::from)).unwrap()
    }

    #[test]
    fn dropping_a_process_ends_it() {
        let mut process = shell("echo ready 7; exec sleep 600");
        assert_eq!(process.line("ready").unwrap(), "7");
        let directory = format!("/proc/{}", process.id());
        drop(process);
        assert!(!fs::exists(directory).unwrap());
    }

    #[test]
    fn a_failure_quotes_the_program() {
        let script = "printf 'no %s' route >&2; exit 3";
        for result in [shell(script).line("ready"), shell(script).output(Duration::ZERO)] {
            assert!(format!("{:#}", result.unwrap_err()).ends_with("exit status: 3 no route"));
        }
    }
}
