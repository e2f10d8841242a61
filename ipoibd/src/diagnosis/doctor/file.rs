//! `doctor --config`: the interfaces of a file that is not running yet.

use rustix::thread::{CpuSet, sched_setaffinity};

use super::host;
use super::link::{Examiner, Target, UsableLink};
use crate::config::{self, Config, DeviceChoice, InterfaceConfig, SMALLEST_IPV6_MTU};
use crate::diagnosis::Diagnosis;
use crate::diagnosis::findings::{Findings, Stopped};
use crate::diagnosis::inventory::{HostLink, Role, is_link_local};
use crate::diagnosis::preflight::{Candidate, Preflight};
use crate::plan::Origin;
use crate::report::{InterfaceAddress, InterfaceStatus};

/// `running` has the interfaces of the daemon that would get the file.
pub fn examine(
    examiner: &mut Examiner,
    config: &Config,
    running: &[InterfaceStatus],
    findings: &mut Findings,
) -> Result<(), Stopped> {
    let preflight = findings.require("file", Preflight::new(config, examiner.fabric()))?;
    let configs = preflight.configs();
    let names: Vec<_> = configs.iter().map(|own| own.name.as_str()).collect();
    let names = if names.is_empty() { "no interface".into() } else { names.join(", ") };
    findings.ok("file", format!("it gives this host {names}"));
    for warning in config::warnings(&configs) {
        findings.warn("file", &Diagnosis::new(warning, "correct the file, unless that is meant"));
    }
    // An interface that only changes its name keeps its addresses.
    let is_kept = |own: &InterfaceAddress| {
        is_link_local(own.address.address)
            || configs.iter().any(|new| new.addresses.contains(&own.address))
    };
    let is_dropped = |old: &&InterfaceStatus| {
        old.source.as_deref() != Some(Origin::ADDED)
            && configs.iter().all(|new| new.name != old.name)
            && !old.addresses.iter().flatten().all(is_kept)
    };
    for old in running.iter().filter(is_dropped) {
        let cause = format!("{} runs now, with addresses, and the file lacks it", old.name);
        findings.warn("file", &Diagnosis::new(cause, "add its table, or a reload removes it"));
    }
    for table in &preflight.unplanned {
        start_on(&table.name, findings);
        if table.is_awaited && table.optional {
            findings.note("adapter", format!("it is optional, and {}", table.why.cause));
        } else {
            findings.fault(if table.is_awaited { "adapter" } else { "file" }, &table.why);
        }
    }
    for own in &preflight.candidates {
        start_on(&own.config().name, findings);
        if let (true, Err(why)) = (own.is_passed_over(), &own.port) {
            let why = Diagnosis::from(why.clone());
            findings.note("adapter", format!("it is optional, and {}", why.cause));
            continue;
        }
        // The file's other faults are worth knowing even if the link has one.
        examine_link(examiner, &preflight, own, findings).ok();
        preflight.obstacles(own).iter().for_each(|(step, why)| findings.fault(step, why));
        preflight.examine(own, findings);
        examine_added(&preflight, own, running, findings);
        examine_cpus(own.config(), findings);
    }
    Ok(())
}

fn start_on(name: &str, findings: &mut Findings) {
    findings.plain(format_args!("{name}:"));
    findings.about_interface(Some(name));
}

fn examine_link(
    examiner: &mut Examiner,
    preflight: &Preflight,
    own: &Candidate,
    findings: &mut Findings,
) -> Result<(), Stopped> {
    let (config, port) = (own.config(), findings.require("adapter", own.port.clone())?);
    let device = Some(DeviceChoice::Name(port.device));
    let target = Target { device, port: Some(port.port), pkey: config.pkey };
    let link = examiner.examine(&target, &config.packet_options(), None, findings)?;
    host::examine_qkey(&link, findings)?;
    // An interface of the kernel's that has the same name is to be replaced, and not joined.
    if !preflight.namesake(own).is_some_and(|old| matches!(old.role, Role::Kernel(_))) {
        host::examine_kernel(&link, config.shared, findings);
    }
    examine_mtu(config, &link, preflight.predecessor(own), findings);
    Ok(())
}

fn examine_mtu(
    config: &InterfaceConfig,
    link: &UsableLink,
    old: Option<&HostLink>,
    findings: &mut Findings,
) {
    let Some(most) = link.mtu else { return };
    let mtu = config.mtu.map_or(most, u32::from);
    if mtu > most {
        let cause = format!("the file has mtu = {mtu}, and the broadcast group allows {most}");
        let cure = "lower or remove `mtu`, or raise the partition's MTU in partitions.conf";
        findings.warn("MTU", &Diagnosis::new(cause, cure));
    }
    let mtu = mtu.min(most);
    if most < SMALLEST_IPV6_MTU.into() && config.addresses.iter().any(|cidr| cidr.address.is_ipv6())
    {
        let cause = format!("the broadcast group allows {most}, which is too small for IPv6");
        let cure = "raise the partition's MTU in partitions.conf";
        return findings.fault("MTU", &Diagnosis::new(cause, cure));
    }
    findings.ok("MTU", format!("the interface gets {mtu}"));
    if let Some(old) = old.map(|old| &old.link).filter(|old| old.carrier && old.mtu < mtu) {
        let cause = format!("{} has the lower MTU {} now", old.name, old.mtu);
        findings.warn("MTU", &Diagnosis::new(cause, format!("to keep it, set mtu = {}", old.mtu)));
    }
    for route in config.routes.iter().filter(|route| route.mtu > Some(mtu)) {
        let cause = format!("the route {route} gets the interface's MTU instead");
        findings.warn("MTU", &Diagnosis::new(cause, "lower or remove the route's `mtu`"));
    }
}

/// What `ipoibd add` has made keeps its name, whereas a takeover gives way to the file.
fn examine_added(
    preflight: &Preflight,
    own: &Candidate,
    running: &[InterfaceStatus],
    findings: &mut Findings,
) {
    let name = &own.config().name;
    let is_added = |other: &InterfaceStatus| other.source.as_deref() == Some(Origin::ADDED);
    if running.iter().any(|other| other.name == *name && is_added(other))
        && preflight.namesake(own).is_some_and(|old| matches!(old.role, Role::Tap(_)))
    {
        let cause = format!("{name} was made by `ipoibd add`, and would keep its name");
        let cure = format!("run `ipoibd remove {name}` first, or choose another `name`");
        findings.fault("name", &Diagnosis::new(cause, cure));
    }
}

/// Tries each CPU as a packet thread would, on a thread that ends at once.
fn examine_cpus(config: &InterfaceConfig, findings: &mut Findings) {
    let is_refused = |&cpu: &usize| {
        let mut set = CpuSet::new();
        set.set(cpu);
        sched_setaffinity(None, &set).is_err()
    };
    let cpus: Vec<_> = config.cpu.iter().copied().take(config.workers).collect();
    let trial = std::thread::Builder::new().spawn(move || cpus.into_iter().find(is_refused));
    if let Some(cpu) = trial.ok().and_then(|thread| thread.join().ok()).flatten() {
        findings.fault("CPU", &Diagnosis::of_error(&datapath::SpawnError::Cpu(cpu)));
    }
}
