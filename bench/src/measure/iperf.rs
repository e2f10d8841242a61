//! Runs iperf3, and reads its report.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use super::Trial;
use crate::link::MeasuredLink;
use crate::process::{GRACE_TIME, Process};

pub(super) fn start(trial: &Trial, to: IpAddr, arguments: &str) -> Result<Iperf> {
    let MeasuredLink { sender, receiver, .. } = trial.link;
    let seconds = trial.seconds;
    // Ending ssh does not end its command, so a server must end by itself.
    let limit = (trial.time() + GRACE_TIME).as_secs();
    let command = format!("timeout {limit} iperf3 --server --one-off --forceflush --bind {to}");
    let mut server = receiver.host.spawn(&command)?;
    server.line("Server listening")?;
    let command = format!("iperf3 --client {to} --json --interval 0 --time {seconds} {arguments}");
    Ok(Iperf { client: sender.host.spawn(&command)?, server, time: trial.time() })
}

pub(super) fn start_tcp(trial: &Trial, to: IpAddr, arguments: &str) -> Result<Iperf> {
    match trial.congestion {
        Some(name) => start(trial, to, &format!("{arguments} --congestion {name}")),
        None => start(trial, to, arguments),
    }
}

pub(super) struct Iperf {
    client: Process,
    server: Process,
    time: Duration,
}

impl Iperf {
    pub(super) fn finish(self) -> Result<Received> {
        let received = Received::parse(&self.client.output(self.time)?)?;
        self.server.output(Duration::ZERO)?;
        Ok(received)
    }
}

/// What iperf3's receivers counted in both directions, and what its sender had to send again.
#[derive(Debug, PartialEq)]
pub(super) struct Received {
    pub bytes: f64,
    pub bits_per_second: f64,
    pub retransmits: f64,
}

impl Received {
    fn parse(json: &str) -> Result<Self> {
        let report: Value = serde_json::from_str(json).context("iperf3's report")?;
        ensure!(report["error"].is_null(), "iperf3: {}", report["error"]);
        let total = |field: &str| {
            let sums = ["sum_received", "sum_received_bidir_reverse"];
            sums.iter().filter_map(|sum| report["end"][sum][field].as_f64()).sum()
        };
        let received = Self {
            bytes: total("bytes"),
            bits_per_second: total("bits_per_second"),
            retransmits: report["end"]["sum_sent"]["retransmits"].as_f64().unwrap_or_default(),
        };
        ensure!(received.bytes > 0.0, "iperf3 reports nothing received, or is older than 3.11");
        Ok(received)
    }
}

#[cfg(test)]
mod tests {
    use super::Received;

    #[test]
    fn only_what_was_received_counts() {
        let json = r#"{"end": {
            "sum_sent": {"bytes": 900, "bits_per_second": 7200, "retransmits": 3},
            "sum_received": {"bytes": 10, "bits_per_second": 80.5},
            "sum_received_bidir_reverse": {"bytes": 20, "bits_per_second": 160}}}"#;
        let expected = Received { bytes: 30.0, bits_per_second: 240.5, retransmits: 3.0 };
        assert_eq!(Received::parse(json).unwrap(), expected);
    }

    #[test]
    fn a_failed_run_is_not_a_figure() {
        let error = Received::parse(r#"{"end": {}, "error": "unable to connect"}"#).unwrap_err();
        assert!(error.to_string().contains("unable to connect"));
        assert!(Received::parse(r#"{"end": {"sum": {"bytes": 900}}}"#).is_err());
    }
}
