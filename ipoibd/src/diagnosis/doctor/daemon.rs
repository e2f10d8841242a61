//! What a running daemon says of an interface.

use std::path::Path;

use crate::control::client::{ANSWER_TIMEOUT, NoDaemon, Unanswered, query};
use crate::control::protocol::Request;
use crate::diagnosis::findings::{Findings, Stopped};
use crate::diagnosis::{Diagnosis, duplicate_address};
use crate::report::{InterfaceStatus, LinkState, Status};

/// The daemon's interfaces. The host is examined all the same if there is no answer.
pub fn interfaces(socket: &Path, findings: &mut Findings) -> Vec<InterfaceStatus> {
    match query::<Status>(socket, &Request::Status {}, ANSWER_TIMEOUT) {
        Ok(status) => return status.interfaces,
        Err(error) if error.is::<NoDaemon>() => findings.note("daemon", error),
        Err(error) if error.is::<Unanswered>() => {
            findings
                .fault("daemon", &Diagnosis::of(&error).or_cure("read its log, and restart it"));
        }
        Err(error) => findings.warn("daemon", &Diagnosis::of(&error).or_cure("see its log")),
    }
    Vec::new()
}

pub fn examine(own: &InterfaceStatus, findings: &mut Findings) -> Result<(), Stopped> {
    if own.optional && own.device_absent {
        findings.note("daemon", format!("{} is optional, and its device is absent", own.name));
        return Ok(());
    }
    let state = match own.state {
        LinkState::Up => Ok(()),
        LinkState::Down => Err(Diagnosis::new(own.why_down(), "")),
    };
    findings.require("daemon", state)?;
    findings.ok("daemon", format!("{} is up", own.name));
    if let Some(&address) = own.duplicates.first() {
        findings.require("daemon", Err(duplicate_address(address)))?;
    }
    for finding in own.problems.iter().chain(&own.warnings) {
        findings.warn("daemon", &finding.clone().or_cure("see the daemon's log"));
    }
    match own.audit.as_deref() {
        Some("table") => findings.ok("audit", "table: one request lists all the port's groups"),
        Some("rejoin") => findings.note(
            "audit",
            "rejoin: the SA does not list the port's groups, so each audit repeats three joins, \
             and a membership that it drops in silence takes longer to repair",
        ),
        Some("off") => {
            findings.note("audit", "off: a membership that the SA drops in silence is not repaired")
        }
        _ => {}
    }
    Ok(())
}
