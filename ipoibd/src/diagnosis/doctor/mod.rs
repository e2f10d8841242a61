//! `ipoibd doctor`: for each port, walks from the adapter to the broadcast group, and stops at the
//! first fault.

mod daemon;
mod host;
pub(super) mod link;
mod sa;
#[cfg(test)]
mod tests;

use anyhow::Result;
use clap::Args;
use fabric::{Fabric, LinkLayer, PortName};
use wire::PKey;

use crate::commands::args::ReportArgs;
use crate::config::{DeviceChoice, HostPort};
use crate::control::client::{ANSWER_TIMEOUT, NoDaemon, query};
use crate::control::protocol::Request;
use crate::diagnosis::findings::{Findings, Stopped};
use crate::diagnosis::{self, Diagnosis};
use crate::report::{InterfaceStatus, Status};
use link::Target;

#[derive(Debug, Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    report: ReportArgs,
}

pub fn main(args: &DoctorArgs) -> Result<()> {
    let mut out = std::io::stdout();
    let mut findings = Findings::new(&mut out, args.report.json);
    let verdict = examine(args, &mut findings);
    findings.finish(());
    verdict
}

fn examine(args: &DoctorArgs, findings: &mut Findings) -> Result<()> {
    let fabric = fabric_verbs::Verbs::default();
    let daemon = query::<Status>(&args.report.daemon.socket, &Request::Status {}, ANSWER_TIMEOUT);
    let interfaces = match daemon {
        Ok(status) => status.interfaces,
        Err(error) if error.is::<NoDaemon>() => {
            findings.note("daemon", error);
            Vec::new()
        }
        Err(error) => {
            findings.note("daemon", Diagnosis::of(&error));
            Vec::new()
        }
    };
    let asked = &args.target;
    let cannot_work =
        |Stopped(fault)| Diagnosis::new(format!("IPoIB cannot work: {}", fault.cause), "");
    if *asked == Target::default() && !interfaces.is_empty() {
        let outcomes: Vec<_> =
            interfaces.iter().map(|own| examine_interface(&fabric, own, findings)).collect();
        describe_unused_ports(&fabric, &interfaces, findings);
        outcomes.into_iter().try_for_each(|outcome| outcome.map_err(cannot_work))?;
    } else if let ports @ [_, _, ..] = &*matching_ports(&fabric, asked) {
        examine_ports(&fabric, ports, asked.pkey, &interfaces, findings)?;
    } else {
        examine_target(&fabric, asked, &interfaces, findings).map_err(cannot_work)?;
    }
    findings.plain("nothing stops IPoIB from working");
    Ok(())
}

/// Fails with the first port's fault, once all have been examined.
fn examine_ports(
    fabric: &dyn Fabric,
    ports: &[PortName],
    pkey: Option<PKey>,
    interfaces: &[InterfaceStatus],
    findings: &mut Findings,
) -> Result<(), Diagnosis> {
    let mut faults = Vec::new();
    for port in ports {
        findings.plain(format_args!("{port}:"));
        findings.about_port(port);
        let device = Some(DeviceChoice::Name(port.device.clone()));
        let target = Target { device, port: Some(port.port), pkey };
        if let Err(Stopped(fault)) = examine_target(fabric, &target, interfaces, findings) {
            faults.push(format!("IPoIB cannot work on {port}: {}", fault.cause));
        }
    }
    let working = ports.len() - faults.len();
    findings.plain(format_args!("{working} of {} ports can carry IPoIB", ports.len()));
    let cure = "if that port is not meant to be used, name those that are with --device and --port";
    let cure = if working > 0 { cure } else { "" };
    faults.first().map_or(Ok(()), |fault| Err(Diagnosis::new(fault, cure)))
}

/// Lists the InfiniBand ports that fit `--device` and `--port`.
fn matching_ports(fabric: &dyn Fabric, asked: &Target) -> Vec<PortName> {
    let mut ports = fabric.ports().unwrap_or_default();
    ports.retain(|port| {
        port.link_layer == LinkLayer::InfiniBand
            && HostPort::locate(port).fits(asked.device.as_ref())
            && asked.port.is_none_or(|number| number == port.port)
    });
    // A device often shares its GUID with one of its ports, and then that port is meant.
    let by_guid = ports.iter().find(|port| asked.device == Some(DeviceChoice::Guid(port.guid)));
    by_guid.cloned().map_or(ports, |port| vec![port])
}

/// Examines the link that was asked for, and then the daemon's interface on it, if it has one.
fn examine_target(
    fabric: &dyn Fabric,
    target: &Target,
    interfaces: &[InterfaceStatus],
    findings: &mut Findings,
) -> Result<(), Stopped> {
    let link = link::examine(fabric, target, findings, host::examine)?;
    host::examine_qkey(&link, findings)?;
    let own = interfaces.iter().find(|own| {
        own.guid == Some(link.guid) && own.pkey.is_some_and(|pkey| pkey.same_partition(link.pkey))
    });
    host::examine_kernel(&link, own.is_some(), findings);
    own.map_or(Ok(()), |own| daemon::examine(own, findings))
}

fn examine_interface(
    fabric: &dyn Fabric,
    own: &InterfaceStatus,
    findings: &mut Findings,
) -> Result<(), Stopped> {
    findings.plain(format_args!("{}:", own.name));
    findings.about_interface(Some(&own.name));
    // Until the daemon has found its port there is none to examine, and its reason says why.
    if let Some(guid) = own.guid.filter(|_| !own.device_absent) {
        let target =
            Target { device: Some(DeviceChoice::Guid(guid)), port: own.port, pkey: own.pkey };
        let link = link::examine(fabric, &target, findings, host::examine)?;
        host::examine_qkey(&link, findings)?;
        host::examine_kernel(&link, true, findings);
    }
    daemon::examine(own, findings)
}

/// A port that the daemon was not told to use is often not even cabled, which is no fault.
fn describe_unused_ports(
    fabric: &dyn Fabric,
    interfaces: &[InterfaceStatus],
    findings: &mut Findings,
) {
    let mut ports = matching_ports(fabric, &Target::default());
    ports.retain(|port| interfaces.iter().all(|own| own.guid != Some(port.guid)));
    for port in ports {
        let info = fabric.open(&port.device, port.port).and_then(|port| port.info());
        let state = info.map_err(Diagnosis::from).and_then(|info| diagnosis::port_active(&info));
        let state = state.map_or_else(|fault| fault.to_string(), |()| "it is active".into());
        findings.about_interface(None);
        findings.about_port(&port);
        findings.note("other port", format!("{port} has no interface; {state}"));
    }
}
