//! What the worker tells the supervisor, as one line of JSON for each message.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::memberships::Membership;
use crate::diagnosis::Diagnosis;
use crate::output::print;
use crate::report::{Finding, Outcome};

/// The cure for whatever only ipoibd's developers can explain.
pub const REPORT_IT: &str = "read the kernel's log, update the adapter's firmware and driver, and \
                             if it still fails, report the output of `ipoibd selftest --json`";

#[derive(Debug, Serialize, Deserialize)]
pub enum Message {
    Port {
        device: String,
        number: u8,
    },
    Firmware(String),
    /// All that is known of the subnet manager so far.
    Manager(String),
    /// The step of this name begins.
    Begin(String),
    Finding(Finding),
    /// A join is about to be sent, so the port may have this membership from now on.
    Joining(Membership),
    Left(Membership),
    /// There are no more steps.
    End,
}

/// Where the worker's messages go.
#[derive(Clone, Copy)]
pub struct Progress<'a>(pub &'a dyn Fn(Message));

impl<'a> Progress<'a> {
    /// Prints each message before it returns, and a panic as a fault. If the supervisor has been
    /// killed, the steps go on to their end, where the groups are left.
    pub fn to_supervisor() -> Self {
        fn write(message: Message) {
            serde_json::to_string(&message).map(|line| print(line + "\n")).ok();
        }
        // The panic's own text could hold an address.
        std::panic::set_hook(Box::new(|panic| {
            let place = panic.location().map(ToString::to_string).unwrap_or_default();
            let cure = "report the output of `ipoibd selftest --json`";
            Progress(&write)
                .begin("selftest")
                .fault(Diagnosis::new(format!("a bug at {place}"), cure));
        }));
        Self(&write)
    }

    pub fn send(self, message: Message) {
        self.0(message);
    }

    /// Gives a fault that has no cure the general one.
    pub fn report(self, mut finding: Finding) {
        if finding.outcome == Outcome::Fault {
            finding.cure.get_or_insert_with(|| REPORT_IT.into());
        }
        self.send(Message::Finding(finding));
    }

    pub fn begin(self, name: &'static str) -> Step<'a> {
        self.send(Message::Begin(name.into()));
        Step { name, progress: self }
    }
}

/// A step that has begun.
#[derive(Clone, Copy)]
pub struct Step<'a> {
    name: &'static str,
    progress: Progress<'a>,
}

impl Step<'_> {
    pub fn ok(self, text: impl Display) {
        self.progress.report(Finding::ok(self.name, text.to_string()));
    }

    /// Reports a lack that the daemon copes with, or something that could not be tried.
    pub fn note(self, text: impl Display) {
        self.progress.report(Finding::note(self.name, text.to_string()));
    }

    /// Reports a note that has a cure.
    pub fn advise(self, advice: Diagnosis) {
        self.progress
            .report(Finding { outcome: Outcome::Note, ..Finding::fault(self.name, advice) });
    }

    pub fn fault(self, fault: Diagnosis) {
        self.progress.report(Finding::fault(self.name, fault));
    }
}
