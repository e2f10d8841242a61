//! `ipoibd doctor`: for each port or interface, walks from the adapter to the broadcast group, and
//! stops at the first fault.

mod daemon;
mod file;
mod host;
pub(super) mod link;
pub(crate) mod sa;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use datapath::PacketOptions;
use fabric::{Fabric, LinkLayer, PortName};
use wire::PKey;

use crate::commands::args::ReportArgs;
use crate::config::{self, DEFAULT_SOCKET, DeviceChoice, HostPort};
use crate::diagnosis::findings::{Findings, Step, Stopped};
use crate::diagnosis::{self, Diagnosis};
use crate::report::InterfaceStatus;
use link::{Examiner, Target};

#[derive(Debug, Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    target: Target,
    /// Examine the interfaces that this file would give the host, without starting them
    #[arg(long, value_name = "FILE", conflicts_with_all = ["device", "port", "pkey"])]
    config: Option<PathBuf>,
    #[command(flatten)]
    report: ReportArgs,
}

/// Every failure is a finding, so that the JSON is always whole and agrees with the exit status.
pub fn main(args: &DoctorArgs) -> Result<()> {
    let mut out = std::io::stdout();
    let mut findings = Findings::new(&mut out, args.report.json).on_one_line();
    let fabric = fabric_verbs::Verbs::default();
    let examiner = &mut Examiner::new(&fabric, host::examine);
    let socket = &args.report.daemon.socket;
    let failure = match &args.config {
        Some(path) => examine_file(examiner, path, socket, &mut findings),
        None => examine_host(examiner, &args.target, socket, &mut findings),
    };
    if failure.is_none() {
        findings.plain("nothing stops IPoIB from working");
    }
    findings.finish(());
    failure.map_or(Ok(()), |why| Err(why.into()))
}

/// Returns the first fault, as the command's error.
fn examine_file(
    examiner: &mut Examiner,
    path: &Path,
    socket: &Path,
    findings: &mut Findings,
) -> Option<Diagnosis> {
    if let Ok(config) = findings.require("file", config::read(path)) {
        let socket = if socket == Path::new(DEFAULT_SOCKET) { &config.socket } else { socket };
        let running = daemon::interfaces(socket, findings);
        file::examine(examiner, &config, &running, findings).ok();
    }
    let Step { finding, subject } = findings.first_fault()?;
    let what = subject.interface.as_deref().unwrap_or("the file");
    Some(format!("{what} cannot work: {}", finding.text).into())
}

/// Returns the first fault, as the command's error.
fn examine_host(
    examiner: &mut Examiner,
    asked: &Target,
    socket: &Path,
    findings: &mut Findings,
) -> Option<Diagnosis> {
    let interfaces = daemon::interfaces(socket, findings);
    if *asked == Target::default() && !interfaces.is_empty() {
        for own in &interfaces {
            examine_interface(examiner, own, findings).ok();
        }
        describe_unused_ports(examiner.fabric(), &interfaces, findings);
    } else if let ports @ [_, _, ..] = &*matching_ports(examiner.fabric(), asked) {
        if let Err(why) = examine_ports(examiner, ports, asked.pkey, &interfaces, findings) {
            return Some(why);
        }
    } else {
        examine_target(examiner, asked, &interfaces, findings).ok();
    }
    Some(format!("IPoIB cannot work: {}", findings.first_fault()?.finding.text).into())
}

/// Fails with the first port's fault, once all have been examined.
fn examine_ports(
    examiner: &mut Examiner,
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
        if let Err(Stopped(fault)) = examine_target(examiner, &target, interfaces, findings) {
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
    examiner: &mut Examiner,
    target: &Target,
    interfaces: &[InterfaceStatus],
    findings: &mut Findings,
) -> Result<(), Stopped> {
    let link = examiner.examine(target, &PacketOptions::default(), None, findings)?;
    host::examine_qkey(&link, findings)?;
    let own = interfaces.iter().find(|own| {
        own.guid == Some(link.guid) && own.pkey.is_some_and(|pkey| pkey.same_partition(link.pkey))
    });
    host::examine_kernel(&link, own.is_some(), findings);
    own.map_or(Ok(()), |own| daemon::examine(own, findings))
}

fn examine_interface(
    examiner: &mut Examiner,
    own: &InterfaceStatus,
    findings: &mut Findings,
) -> Result<(), Stopped> {
    findings.plain(format_args!("{}:", own.name));
    findings.about_interface(Some(&own.name));
    // Until the daemon has found its port there is none to examine, and its reason says why.
    if let Some(guid) = own.guid.filter(|_| !own.device_absent) {
        let target =
            Target { device: Some(DeviceChoice::Guid(guid)), port: own.port, pkey: own.pkey };
        let link = examiner.examine(&target, &PacketOptions::default(), Some(own), findings)?;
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
