//! `ipoibd selftest`: tries on one port all that the daemon relies on.
//!
//! A worker process takes the steps, and tells this one of each finding and each join. A call into
//! a driver can hang or crash, and no thread could be ended then. But a process can be killed at
//! any moment: the kernel destroys its QPs, and the supervisor leaves its groups.

mod adapter;
mod memberships;
mod peer;
mod progress;
mod rings;
mod sa;
mod steps;
mod subnet;
mod supervisor;
mod system;
#[cfg(test)]
mod tests;

use anyhow::{Result, bail};
use clap::Args;
use fabric_verbs::Verbs;
use serde::Serialize;
use wire::PKey;

use super::doctor::link::Target;
use super::findings::Findings;
use crate::config::{DeviceChoice, value};
use peer::Peer;
use progress::Progress;
use system::System;

#[derive(Debug, Args)]
pub struct SelftestArgs {
    /// The adapter, or a port's GUID [default: the first InfiniBand port]
    #[arg(long, value_name = "NAME|GUID", value_parser = value::device)]
    device: Option<DeviceChoice>,
    /// The adapter's port, from 1
    #[arg(long, value_name = "N", value_parser = value::port)]
    port: Option<u8>,
    /// The partition [default: the one at index 0]
    #[arg(long, value_name = "KEY", value_parser = value::pkey)]
    pkey: Option<PKey>,
    /// Also resolve and ping the IPoIB node that has this IP address. Add /LENGTH in an IPv4 subnet
    /// that is smaller than /24
    #[arg(long, value_name = "ADDRESS", value_parser = Peer::parse)]
    peer: Option<Peer>,
    /// Print JSON, which holds no host name and no IP address
    #[arg(long)]
    json: bool,
    /// Take the steps for a supervisor that reads standard output
    #[arg(long, hide = true)]
    worker: bool,
}

#[derive(Serialize)]
struct Report {
    system: System,
}

pub fn main(args: &SelftestArgs) -> Result<()> {
    let fabric = Verbs::default();
    if args.worker {
        let target = Target { device: args.device.clone(), port: args.port, pkey: args.pkey };
        steps::take_all(&fabric, &target, args.peer, Progress::to_supervisor());
        return Ok(());
    }
    let mut out = std::io::stdout();
    let mut findings = Findings::new(&mut out, args.json);
    let system = supervisor::run(fabric, &mut findings);
    let fault = findings.first_fault().map(|step| step.finding.clone());
    if fault.is_none() {
        findings.plain("nothing that was tried stops ipoibd from working on this port");
    }
    findings.finish(Report { system });
    match fault {
        Some(fault) => bail!("the step {:?} has failed: {}", fault.step, fault.text),
        None => Ok(()),
    }
}
