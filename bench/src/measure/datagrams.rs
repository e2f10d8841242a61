//! Floods of UDP, counted as they arrive.

use std::time::Duration;

use anyhow::Result;

use super::{Trial, iperf, results};
use crate::link::MeasuredLink;
use crate::process::Process;

pub(super) fn udp(trial: &Trial, size: usize) -> Result<f64> {
    let arguments = format!("--udp --bitrate 0 --length {size}");
    Ok(iperf::start(trial, trial.link.receiver.ipv4.into(), &arguments)?.finish()?.bits_per_second)
}

pub(super) fn multicast(trial: &Trial, size: usize) -> Result<f64> {
    let MeasuredLink { sender, receiver, .. } = trial.link;
    let seconds = trial.seconds;
    let command = format!("multicast-receive {} {size} {seconds}", receiver.ipv4);
    let mut listener = receiver.host.spawn_probe(&command)?;
    let group = listener.line("ready")?;
    let command = format!("multicast-send {} {group} {size} {seconds}", sender.ipv4);
    sender.host.spawn_probe(&command)?.output(trial.time())?;
    let [bits_per_second] = results(listener, Duration::ZERO)?;
    Ok(bits_per_second)
}

/// Returns once datagrams of `size` bytes are on their way.
pub(super) fn start_flood(trial: &Trial, size: usize) -> Result<Flood> {
    let MeasuredLink { sender, receiver, .. } = trial.link;
    let seconds = trial.seconds;
    // Incomplete datagrams would otherwise fill the reassembly memory for the next round too.
    receiver.host.tune(&format!("net.ipv4.ipfrag_time={seconds}"))?;
    let command = format!("flood-receive {} {size} {seconds}", receiver.ipv4);
    let mut sink = receiver.host.spawn_probe(&command)?;
    let command = format!("flood-send {} {size} {seconds}", sink.line("ready")?);
    let mut source = sender.host.spawn_probe(&command)?;
    source.line("flooding")?;
    Ok(Flood { source, sink })
}

pub(super) struct Flood {
    source: Process,
    sink: Process,
}

impl Flood {
    /// Returns the bits of whole datagrams that arrived in each second.
    pub(super) fn finish(mut self) -> Result<f64> {
        let bits_per_second = self.sink.line("received")?.parse()?;
        self.source.stop()?;
        Ok(bits_per_second)
    }
}
