//! The lines that `doctor` and `diagnose` print.

use std::fmt::Display;
use std::io::Write;

use super::Diagnosis;
use crate::output::printable;
use crate::report::{Finding, Outcome};

/// A fault has been found, and printed.
#[derive(Debug)]
pub struct Stopped(pub Diagnosis);

/// Prints each finding as it is made, because a silent SA takes seconds.
pub struct Findings<'a>(pub &'a mut dyn Write);

impl Findings<'_> {
    /// Prints a line of text. A closed pipe is ignored, since it must not change the verdict.
    pub fn plain(&mut self, text: impl Display) {
        writeln!(self.0, "{}", printable(&text.to_string())).ok();
    }

    pub fn ok(&mut self, step: &str, text: impl Display) {
        self.line("ok", step, text);
    }

    pub fn note(&mut self, step: &str, text: impl Display) {
        self.line("note", step, text);
    }

    /// Prints something that lets the link work, though probably not as its operator means it to.
    pub fn warn(&mut self, step: &str, warning: &Diagnosis) {
        self.with_cure("WARN", step, warning);
    }

    pub fn fault(&mut self, step: &str, fault: &Diagnosis) {
        self.with_cure("FAULT", step, fault);
    }

    /// Prints what the daemon has found.
    pub fn relay(&mut self, Finding { step, outcome, text, cure }: &Finding) {
        match outcome {
            Outcome::Ok => self.ok(step, text),
            Outcome::Note => self.note(step, text),
            Outcome::Fault => {
                self.fault(step, &Diagnosis::new(text, cure.as_deref().unwrap_or_default()));
            }
        }
    }

    /// Passes a step's result on, printing it if it is a fault.
    pub fn require<T>(
        &mut self,
        step: &str,
        outcome: Result<T, impl Into<Diagnosis>>,
    ) -> Result<T, Stopped> {
        outcome
            .map_err(|fault| Stopped(fault.into()))
            .inspect_err(|fault| self.fault(step, &fault.0))
    }

    fn with_cure(&mut self, verdict: &str, step: &str, finding: &Diagnosis) {
        self.line(verdict, step, &finding.cause);
        if !finding.cure.is_empty() {
            self.line("", "what to do", &finding.cure);
        }
    }

    fn line(&mut self, verdict: &str, step: &str, text: impl Display) {
        self.plain(format_args!("{verdict:<5} {step:<15} {text}"));
    }
}
