//! Links over the lab's emulated adapters. Started outside the lab, the program reruns itself in it.

use std::env;
use std::process::Stdio;
use std::time::Duration;

use anyhow::Result;

use crate::link::{End, MeasuredLink};
use crate::measure::Test::{self, Idle, Tcp};
use crate::options::{Daemon, Options};
use crate::process::Process;
use crate::report::{Setting, targets};
use crate::rounds::{self, Plan};
use crate::system::{HOST_CPU_VARIABLE, Machine};

#[derive(Clone, Copy)]
enum Driver {
    Kernel,
    Ipoibd,
    TwoWorkers,
    Previous,
}
use Driver::{Ipoibd, Kernel, Previous, TwoWorkers};

const SETTING: Setting = Setting {
    mode: "lab",
    fabric: "real verbs on an emulated adapter, not hardware",
    baseline: "kernel",
    targets: targets::LAB,
};

const IBLAB: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/lab/iblab");
/// The lab has at most 15 adapters.
const MOST_LINKS: usize = 7;
const DEFAULT_MTU: usize = 2044;
/// The partition whose broadcast group has an MTU of 4096.
const LARGE_PKEY: &str = "0x8001";

pub fn run(options: &Options, daemon: &Daemon) -> Result<()> {
    let previous = daemon.previous();
    let common = [Test::TRAFFIC, Test::APPLICATIONS].concat();
    let compared = [&common[..], &[Idle]].concat();
    let mut plans = vec![
        Plan::new("ipoibd", ([Ipoibd, Ipoibd], 2044), &compared),
        Plan::new("kernel", ([Kernel, Kernel], 2044), &common),
        Plan::new("ipoibd-to-kernel", ([Ipoibd, Kernel], 2044), &[Tcp]),
        Plan::new("kernel-to-ipoibd", ([Kernel, Ipoibd], 2044), &[Tcp]),
        Plan::new("ipoibd@4092", ([Ipoibd, Ipoibd], 4092), &[Tcp]),
        Plan::new("kernel@4092", ([Kernel, Kernel], 4092), &[Tcp]),
        Plan::new("ipoibd-2-workers", ([TwoWorkers, TwoWorkers], 2044), Test::WORKERS),
    ];
    if previous.is_some() {
        plans.insert(1, Plan::new("previous", ([Previous, Previous], 2044), &compared));
    }
    let mut plans = rounds::choose(plans, options)?;
    if plans.len() > MOST_LINKS {
        eprintln!(
            "lab: there are adapters for {MOST_LINKS} links, so ipoibd-2-workers is left out"
        );
        plans.truncate(MOST_LINKS);
    }
    if options.list {
        return rounds::list(&plans);
    }
    if env::var_os(HOST_CPU_VARIABLE).is_none() {
        return enter(options, plans.len());
    }
    let partitions =
        format!("Default=0x7fff,ipoib:ALL=full; Large={LARGE_PKEY},ipoib,mtu=5:ALL=full;");
    call(&format!("sm_partitions <<<'{partitions}' && fabric_up"))?;
    rounds::run(&SETTING, options, &plans, |number, &(drivers, mtu)| {
        // OpenSM has adapter 0, and each link two of its own.
        let adapters = [2 * number + 1, 2 * number + 2];
        let end = |adapter| End::numbered(&format!("host{adapter}"), number, adapter);
        let ends = [end(adapters[0])?, end(adapters[1])?];
        let mut link = MeasuredLink::new(ends.clone(), mtu);
        for ((driver, adapter), end) in drivers.into_iter().zip(adapters).zip(&ends) {
            match (driver, &previous) {
                (Kernel, _) => start_kernel(adapter, end, mtu)?,
                (Previous, Some(daemon)) => {
                    link.keep_forwarder(start_ipoibd(daemon, adapter, end, mtu, "")?)
                }
                (TwoWorkers, _) => {
                    link.keep_forwarder(start_ipoibd(daemon, adapter, end, mtu, "--workers 2")?)
                }
                _ => link.keep_forwarder(start_ipoibd(daemon, adapter, end, mtu, "")?),
            }
        }
        Ok(link)
    })
}

fn enter(options: &Options, links: usize) -> Result<()> {
    let mut command = vec![IBLAB.into(), "run".into(), env::current_exe()?.display().to_string()];
    command.extend(env::args().skip(1));
    let cpu = Machine::describe()?.cpu;
    eprintln!("lab: booting");
    let lab = Process::spawn_with(&command, |command| {
        command.stdout(Stdio::inherit()).stderr(Stdio::inherit());
        command.env(HOST_CPU_VARIABLE, cpu).env("IBLAB_OUT", &options.output.directory);
        // Each step inside has its own time limit.
        command.env("IBLAB_HCAS", (2 * links + 1).to_string()).env("IBLAB_TIMEOUT", "86400");
    })?;
    lab.output(Duration::MAX).map(drop)
}

/// Runs functions of the lab's shell library.
fn call(script: &str) -> Result<()> {
    let command = ["bash".into(), "-c".into(), format!("source \"$IBLAB_LIB\" && {script}")];
    Process::spawn(&command)?.output(Duration::from_secs(120)).map(drop)
}

fn start_kernel(adapter: u8, end: &End, mtu: usize) -> Result<()> {
    let addresses = end.prefixes().collect::<Vec<_>>().join(" ");
    call(&match mtu {
        DEFAULT_MTU => format!("ipoib_up {adapter} {addresses}"),
        _ => format!("ipoib_up {adapter} && ipoib_child {adapter} {LARGE_PKEY} {addresses}"),
    })
}

fn start_ipoibd(
    daemon: &Daemon,
    adapter: u8,
    end: &End,
    mtu: usize,
    more: &str,
) -> Result<Process> {
    call(&format!("host_add {adapter}"))?;
    let mut arguments =
        format!("run --device vib{adapter} --socket /run/ipoibd{adapter}.sock {more}");
    arguments.extend(end.prefixes().map(|prefix| format!(" --address {prefix}")));
    if mtu != DEFAULT_MTU {
        arguments += &format!(" --pkey {LARGE_PKEY}");
    }
    let mut ipoibd = end.host.spawn_words(&daemon.command(&arguments)?)?;
    let has_carrier =
        || end.host.run("ip link show ipoib0").is_ok_and(|link| link.contains("LOWER_UP"));
    ipoibd.wait_until(|_| has_carrier().then_some(()))?;
    Ok(ipoibd)
}
