//! `ipoibd doctor`: walks from the adapter to the broadcast group, and stops at the first fault.

mod host;
mod link;
#[cfg(test)]
mod tests;

use std::fmt::Display;
use std::io::Write;

use anyhow::{Result, bail};
use fabric::Fabric;

use crate::cli::DoctorArgs;
use crate::config::DeviceChoice;
use crate::control::client::{NoDaemon, PATIENCE, query};
use crate::control::protocol::Request;
use crate::diagnosis::Diagnosis;
use crate::output::printable;
use crate::report::{InterfaceStatus, LinkState, Status};
use link::Target;

/// A fault has been found, and printed.
#[derive(Debug)]
struct Stopped(Diagnosis);

/// Prints each finding as it is made, because a silent SA takes seconds.
struct Findings<'a>(&'a mut dyn Write);

impl Findings<'_> {
    /// A closed pipe must not change the verdict.
    fn line(&mut self, verdict: &str, step: &str, text: impl Display) {
        writeln!(self.0, "{verdict:<5} {step:<15} {}", printable(&text.to_string())).ok();
    }

    fn ok(&mut self, step: &str, text: impl Display) {
        self.line("ok", step, text);
    }

    fn note(&mut self, step: &str, text: impl Display) {
        self.line("note", step, text);
    }

    /// Passes a step's result on, printing it if it is a fault.
    fn require<T>(
        &mut self,
        step: &str,
        outcome: Result<T, impl Into<Diagnosis>>,
    ) -> Result<T, Stopped> {
        outcome.map_err(|fault| {
            let fault = fault.into();
            self.line("FAULT", step, &fault.cause);
            if !fault.cure.is_empty() {
                self.line("", "what to do", &fault.cure);
            }
            Stopped(fault)
        })
    }
}

pub fn main(args: &DoctorArgs) -> Result<()> {
    let mut out = std::io::stdout();
    let findings = &mut Findings(&mut out);
    let fabric = fabric_verbs::Verbs::default();
    let daemon = query::<Status>(&args.daemon.socket, &Request::Status {}, PATIENCE);
    let interfaces = match daemon {
        Ok(status) => status.interfaces,
        Err(error) if error.is::<NoDaemon>() => {
            findings.note("daemon", error);
            Vec::new()
        }
        Err(error) => {
            findings.note("daemon", format!("{error:#}"));
            Vec::new()
        }
    };
    let asked = Target { device: args.device.clone(), port: args.port, pkey: args.pkey };
    let outcomes: Vec<_> = if asked == Target::default() && !interfaces.is_empty() {
        interfaces.iter().map(|own| examine_interface(&fabric, own, findings)).collect()
    } else {
        vec![examine_target(&fabric, &asked, &interfaces, findings)]
    };
    if let Some(Stopped(fault)) = outcomes.into_iter().find_map(Result::err) {
        bail!(Diagnosis::new(format!("IPoIB cannot work: {}", fault.cause), ""));
    }
    writeln!(findings.0, "nothing stops IPoIB from working").ok();
    Ok(())
}

/// The link that was asked for, and then the daemon's interface on it, if it has one.
fn examine_target(
    fabric: &dyn Fabric,
    target: &Target,
    interfaces: &[InterfaceStatus],
    findings: &mut Findings,
) -> Result<(), Stopped> {
    let link = link::examine(fabric, target, findings, host::examine)?;
    host::examine_on(&link, findings)?;
    let mut on_link = interfaces.iter().filter(|own| {
        own.guid == Some(link.guid) && own.pkey.is_some_and(|pkey| pkey.same_partition(link.pkey))
    });
    on_link.try_for_each(|own| require_up(own, findings))
}

fn examine_interface(
    fabric: &dyn Fabric,
    own: &InterfaceStatus,
    findings: &mut Findings,
) -> Result<(), Stopped> {
    writeln!(findings.0, "{}:", printable(&own.name)).ok();
    // Until the daemon has found the port, only its own reason is about the right one.
    if let Some(guid) = own.guid {
        let target =
            Target { device: Some(DeviceChoice::Guid(guid)), port: own.port, pkey: own.pkey };
        examine_target(fabric, &target, &[], findings)?;
    }
    require_up(own, findings)
}

fn require_up(own: &InterfaceStatus, findings: &mut Findings) -> Result<(), Stopped> {
    let state = match own.state {
        LinkState::Up => Ok(format!("{} is up", own.name)),
        LinkState::Down => Err(Diagnosis::new(own.why_down(), "")),
    };
    findings.require("daemon", state).map(|text| findings.ok("daemon", text))
}
