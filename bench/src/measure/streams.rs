//! Bulk TCP.

use anyhow::{Context, Result};

use super::iperf::{self, Iperf, Received};
use super::{Samples, Trial, results, sample};
use crate::link::{End, MeasuredLink};
use crate::process::GRACE_TIME;
use crate::stages::Stages;
use crate::system::{CpuClock, process_cpu_seconds};

pub(super) fn tcp(trial: &Trial, arguments: &str) -> Result<f64> {
    Ok(iperf::start_tcp(trial, trial.link.receiver.ipv4.into(), arguments)?
        .finish()?
        .bits_per_second)
}

pub(super) fn tcp_ipv6(trial: &Trial) -> Result<f64> {
    let address = trial.link.receiver.ipv6.context("the link has no IPv6 addresses")?;
    Ok(iperf::start_tcp(trial, address.into(), "")?.finish()?.bits_per_second)
}

pub(super) fn tcp_on_busy_host(trial: &Trial) -> Result<f64> {
    let cores = std::thread::available_parallelism()?.get();
    let compute = |_| trial.link.sender.host.spawn("sha256sum /dev/zero");
    let _jobs: Vec<_> = (0..cores).map(compute).collect::<Result<_>>()?;
    tcp(trial, "")
}

pub(super) fn tcp_with_cpu(trial: &Trial) -> Result<Samples> {
    let iperf = iperf::start_tcp(trial, trial.link.receiver.ipv4.into(), "")?;
    let clock = CpuClock::start()?;
    let (received, forwarding) = finish_with_forwarder_time(trial, iperf)?;
    let gigabytes = received.bytes / 1e9;
    let mut samples = vec![
        sample("tcp", "Gbit/s", received.bits_per_second / 1e9),
        sample("tcp-cpu", "CPU s/GB", clock.busy_seconds()? / gigabytes),
    ];
    if !trial.link.forwarders.is_empty() {
        samples.push(sample("tcp-forwarder", "GB/CPU s", gigabytes / forwarding));
    }
    Ok(samples)
}

/// Also returns the CPU seconds that the link's forwarding processes take until then.
fn finish_with_forwarder_time(trial: &Trial, iperf: Iperf) -> Result<(Received, f64)> {
    let forwarders = || trial.link.forwarders.iter().copied();
    let seconds = || forwarders().map(process_cpu_seconds).sum::<Result<f64>>();
    let before = seconds()?;
    Ok((iperf.finish()?, seconds()? - before))
}

pub(super) fn retransmits(trial: &Trial) -> Result<Samples> {
    let iperf = iperf::start(trial, trial.link.receiver.ipv4.into(), "--congestion bbr")?;
    Ok(vec![sample("retransmits", "segments", iperf.finish()?.retransmits)])
}

pub(super) fn stages(trial: &Trial) -> Result<Samples> {
    let iperf = iperf::start_tcp(trial, trial.link.receiver.ipv4.into(), "")?;
    let (received, forwarding) = finish_with_forwarder_time(trial, iperf)?;
    let total = forwarding / (received.bytes / 1e9);
    let stages @ Stages { segment, post, copy, poll, coalesce } = Stages::measure(trial.link.mtu)?;
    let times = [
        ("stage-taps-and-rest", total - (segment + post + copy + poll + coalesce)),
        ("stage-segment", segment),
        ("stage-post", post),
        ("stage-fabric-copy", copy),
        ("stage-poll", poll),
        ("stage-coalesce", coalesce),
    ];
    let mut samples = Vec::from(times.map(|(name, time)| sample(name, "CPU ms/GB", time * 1e3)));
    samples.push(sample("serial-share", "%", stages.serial_share(total) * 1e2));
    let cores = [("projected-4-cores", 4), ("projected-8-cores", 8), ("projected-16-cores", 16)];
    let project = |(name, cores)| sample(name, "Gbit/s", stages.projection(total, cores));
    samples.extend(cores.map(project));
    Ok(samples)
}

pub(super) fn intact(trial: &Trial) -> Result<Samples> {
    let transfer = |from: &End, to: &End| {
        let mut checker = to.host.spawn_probe(&format!("stream-check {}", to.ipv4))?;
        let _sender = from.host.spawn_probe(&format!("stream-send {}", checker.line("ready")?))?;
        results(checker, GRACE_TIME).map(|[bytes]| bytes)
    };
    let MeasuredLink { sender, receiver, .. } = trial.link;
    let bytes = transfer(sender, receiver)? + transfer(receiver, sender)?;
    Ok(vec![sample("intact", "MiB", bytes / f64::from(1 << 20))])
}
