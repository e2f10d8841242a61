//! The standard tools that the demo runs on its hosts.

use std::env;
use std::fs;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

use super::cluster::{Cluster, Host};
use super::interrupt::Interrupt;
use crate::diagnosis::Diagnosis;

/// Each program, and its Debian package.
const NEEDED: [(&str, &str); 2] = [("ping", "iputils-ping"), ("iperf3", "iperf3")];

pub fn require_all() -> Result<()> {
    let path = env::var_os("PATH").unwrap_or_default();
    let is_absent = |program| !env::split_paths(&path).any(|dir| dir.join(program).is_file());
    let (programs, packages): (Vec<_>, Vec<_>) =
        NEEDED.into_iter().filter(|&(program, _)| is_absent(program)).unzip();
    if !programs.is_empty() {
        bail!(Diagnosis::new(
            format!("the demo cannot find {}", programs.join(" or ")),
            format!("run `apt install {}`; `ipoibd demo --keep` needs neither", packages.join(" ")),
        ));
    }
    Ok(())
}

/// A running program. Dropping it ends the program.
pub struct Tool {
    line: String,
    child: Child,
    output: NamedTempFile,
}

impl Tool {
    /// `line` is the program and its arguments, with a space between each.
    pub fn spawn(cluster: &Cluster, host: &Host, line: &str) -> Result<Self> {
        let output = NamedTempFile::new_in(&cluster.directory)?;
        let mut words = line.split(' ');
        let mut command = Command::new(words.next().unwrap_or_default());
        command.args(words).env("LC_ALL", "C").env("TMPDIR", cluster.directory.path());
        command.stdin(Stdio::null()).stdout(output.as_file().try_clone()?);
        command.stderr(output.as_file().try_clone()?);
        let child = host.namespace.inside(|| Ok(command.spawn()?));
        let child = child.with_context(|| format!("cannot run `{line}`"))?;
        Ok(Self { line: line.into(), child, output })
    }

    /// Waits until the program has printed `text` so many times.
    pub fn await_text(&mut self, text: &str, times: usize, interrupt: &Interrupt) -> Result<()> {
        interrupt.wait_for(&format!("`{}`", self.line), || {
            let has_ended = self.child.try_wait()?.is_some();
            let has_printed = self.output()?.matches(text).count() >= times;
            ensure!(has_printed || !has_ended, self.failure()?);
            Ok(has_printed)
        })
    }

    /// Waits for the program to succeed, and returns all that it printed.
    pub fn finish(mut self, interrupt: &Interrupt) -> Result<String> {
        interrupt.wait_for(&format!("`{}`", self.line), || Ok(self.child.try_wait()?.is_some()))?;
        ensure!(self.child.wait()?.success(), self.failure()?);
        self.output()
    }

    fn output(&self) -> Result<String> {
        Ok(fs::read_to_string(&self.output)?)
    }

    fn failure(&self) -> Result<String> {
        let output = self.output()?;
        let lines: Vec<_> = output.lines().map(str::trim).filter(|l| !l.is_empty()).collect();
        Ok(format!("`{}` failed: {}", self.line, lines[lines.len().saturating_sub(2)..].join(" ")))
    }
}

impl Drop for Tool {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
