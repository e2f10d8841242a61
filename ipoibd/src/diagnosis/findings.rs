//! What `doctor`, `selftest` and `diagnose` find, as lines of text or as one JSON document.

use std::fmt::Display;
use std::io::Write;

use fabric::PortName;
use serde::Serialize;

use super::Diagnosis;
use crate::output::printable;
use crate::report::{Finding, Outcome};

/// A fault has been found, and recorded.
#[derive(Debug)]
pub struct Stopped(pub Diagnosis);

/// Collects findings. As text, each is printed when it is made, because a silent SA takes seconds.
/// As JSON, nothing is printed before [`Findings::finish`].
///
/// A closed pipe is ignored, since it must not change the verdict.
pub struct Findings<'a> {
    out: &'a mut dyn Write,
    is_json: bool,
    is_indented: bool,
    subject: Subject,
    steps: Vec<Step>,
}

/// A finding, and what it is about.
#[derive(Debug, Serialize)]
pub struct Step {
    #[serde(flatten)]
    pub finding: Finding,
    #[serde(flatten)]
    pub subject: Subject,
}

/// Tells apart the steps of one name, on a host with several interfaces or ports.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Subject {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interface: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub port: Option<u8>,
}

impl<'a> Findings<'a> {
    pub fn new(out: &'a mut dyn Write, is_json: bool) -> Self {
        Self { out, is_json, is_indented: true, subject: Subject::default(), steps: Vec::new() }
    }

    /// Keeps the JSON to one line, which stays whole when the output of many hosts is interleaved.
    #[must_use]
    pub fn on_one_line(self) -> Self {
        Self { is_indented: false, ..self }
    }

    /// Starts on another subject: an interface, or with `None`, the host.
    pub fn about_interface(&mut self, name: Option<&str>) {
        self.subject = Subject { interface: name.map(Into::into), ..Subject::default() };
    }

    /// Says on which port the following steps are taken.
    pub fn about_port(&mut self, port: &PortName) {
        (self.subject.device, self.subject.port) = (Some(port.device.clone()), Some(port.port));
    }

    /// Prints a heading or a summary, which JSON leaves out.
    pub fn plain(&mut self, text: impl Display) {
        if !self.is_json {
            writeln!(self.out, "{}", printable(&text.to_string())).ok();
        }
    }

    pub fn ok(&mut self, step: &str, text: impl Display) {
        self.relay(&Finding::ok(step, text.to_string()));
    }

    pub fn note(&mut self, step: &str, text: impl Display) {
        self.relay(&Finding::note(step, text.to_string()));
    }

    /// Records something that lets the link work, though probably not as its operator means it to.
    /// In JSON it is a note that has a cure.
    pub fn warn(&mut self, step: &str, warning: &Diagnosis) {
        let finding = Finding { outcome: Outcome::Note, ..Finding::fault(step, warning.clone()) };
        self.record("WARN", finding);
    }

    pub fn fault(&mut self, step: &str, fault: &Diagnosis) {
        self.relay(&Finding::fault(step, fault.clone()));
    }

    /// Records a finding that was made elsewhere.
    pub fn relay(&mut self, finding: &Finding) {
        let label = match finding.outcome {
            Outcome::Ok => "ok",
            Outcome::Note => "note",
            Outcome::Fault => "FAULT",
        };
        self.record(label, finding.clone());
    }

    /// Passes a step's result on, recording it if it is a fault.
    pub fn require<T>(
        &mut self,
        step: &str,
        outcome: Result<T, impl Into<Diagnosis>>,
    ) -> Result<T, Stopped> {
        outcome
            .map_err(|fault| Stopped(fault.into()))
            .inspect_err(|fault| self.fault(step, &fault.0))
    }

    pub fn steps(&self) -> &[Step] {
        &self.steps
    }

    pub fn first_fault(&self) -> Option<&Step> {
        self.steps().iter().find(|step| step.finding.outcome == Outcome::Fault)
    }

    /// Prints the JSON document, if that was asked for. Its `ok` says that no step is a fault.
    /// `more` is `()`, or a struct or a map whose fields the document also gets.
    pub fn finish(self, more: impl Serialize) {
        #[derive(Serialize)]
        struct Document<'a, T> {
            ok: bool,
            steps: &'a [Step],
            #[serde(flatten)]
            more: T,
        }
        if self.is_json {
            let document = Document { ok: self.first_fault().is_none(), steps: &self.steps, more };
            let print =
                if self.is_indented { serde_json::to_string_pretty } else { serde_json::to_string };
            let text = print(&document).expect("findings are plain data");
            self.out.write_all((text + "\n").as_bytes()).and_then(|()| self.out.flush()).ok();
        }
    }

    fn record(&mut self, label: &str, finding: Finding) {
        self.line(label, &finding.step, &finding.text);
        if let Some(cure) = &finding.cure {
            self.line("", "what to do", cure);
        }
        self.steps.push(Step { finding, subject: self.subject.clone() });
    }

    fn line(&mut self, label: &str, step: &str, text: &str) {
        self.plain(format_args!("{label:<5} {step:<15} {text}"));
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn report(is_json: bool, more: impl Serialize) -> String {
        let mut out = Vec::new();
        let mut findings = Findings::new(&mut out, is_json);
        findings.ok("TAP", "it opens");
        findings.plain("ib0:");
        findings.about_interface(Some("ib0"));
        findings.warn("kernel", &Diagnosis::new("it is up", "set it down"));
        findings.fault("port", &"it is\ndown".into());
        findings.finish(more);
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn text_has_a_line_for_each_finding_and_each_cure() {
        assert_eq!(
            report(false, ()),
            "ok    TAP             it opens\n\
             ib0:\n\
             WARN  kernel          it is up\n      \
             what to do      set it down\n\
             FAULT port            it is\\ndown\n"
        );
    }

    #[test]
    fn json_is_one_document_to_which_the_caller_may_add() {
        let parse = |text: String| serde_json::from_str::<Value>(&text).unwrap();
        let mut expected = json!({"ok": false, "steps": [
            {"step": "TAP", "outcome": "ok", "text": "it opens", "cure": null},
            {"step": "kernel", "outcome": "note", "text": "it is up", "cure": "set it down",
             "interface": "ib0"},
            {"step": "port", "outcome": "fault", "text": "it is\ndown", "cure": null,
             "interface": "ib0"},
        ]});
        assert_eq!(parse(report(true, ())), expected);
        expected["system"] = json!(1);
        assert_eq!(parse(report(true, json!({"system": 1}))), expected);
    }
}
