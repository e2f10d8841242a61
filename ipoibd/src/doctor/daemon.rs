//! What a running daemon says of an interface.

use crate::diagnosis::Diagnosis;
use crate::findings::{Findings, Stopped};
use crate::report::{InterfaceStatus, LinkState};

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
    let is_about_duplicate =
        |problem: &&String| own.duplicates.iter().any(|ip| problem.contains(&ip.to_string()));
    let duplicate = own.problems.iter().find(is_about_duplicate);
    findings
        .require("daemon", duplicate.map_or(Ok(()), |problem| Err(Diagnosis::split(problem))))?;
    for message in own.problems.iter().chain(&own.warnings) {
        findings.warn("daemon", &Diagnosis::split(message));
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
