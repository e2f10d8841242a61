//! Round trips, alone or beside other traffic.

use anyhow::{Context, Result, ensure};

use super::iperf::Iperf;
use super::{Samples, Trial, datagrams, results, sample};
use crate::link::MeasuredLink;
use crate::report::quantile;

const FLOOD_PAYLOAD: usize = 30_000;
const PINGS_PER_SECOND: u32 = 50;

pub(super) fn beside(
    trial: &Trial,
    names: [&'static str; 2],
    start_load: impl FnOnce() -> Result<Option<Iperf>>,
) -> Result<Samples> {
    let MeasuredLink { sender, receiver, .. } = trial.link;
    let mut echo = receiver.host.spawn_probe(&format!("echo {}", receiver.ipv4))?;
    let command = format!("round-trips {} {}", echo.line("ready")?, trial.seconds);
    let load = start_load()?;
    let [median, p99] = results(sender.host.spawn_probe(&command)?, trial.time())?;
    load.map(Iperf::finish).transpose()?;
    Ok(vec![sample(names[0], "µs", median * 1e6), sample(names[1], "µs", p99 * 1e6)])
}

/// This uses ping, which keeps its pace when an answer is lost.
pub(super) fn beside_flood(trial: &Trial) -> Result<Samples> {
    let MeasuredLink { sender, receiver, .. } = trial.link;
    let count = trial.seconds * PINGS_PER_SECOND;
    let pause = 1.0 / f64::from(PINGS_PER_SECOND);
    let command = format!("env LC_ALL=C ping -n -c {count} -i {pause} -W 1 {}", receiver.ipv4);
    let flood = datagrams::start_flood(trial, FLOOD_PAYLOAD)?;
    let pings = Pings::parse(&sender.host.spawn(&command)?.output(trial.time())?)?;
    Ok(vec![
        sample("rtt-flooded", "µs", pings.median_milliseconds * 1e3),
        sample("rtt-flooded-loss", "%", pings.lost_share * 1e2),
        sample("udp-30k", "Gbit/s", flood.finish()? / 1e9),
    ])
}

#[derive(Debug, PartialEq)]
struct Pings {
    /// The median of those that were answered.
    median_milliseconds: f64,
    lost_share: f64,
}

impl Pings {
    fn parse(output: &str) -> Result<Self> {
        // The line of a duplicate goes on after the unit.
        let times =
            output.lines().filter_map(|line| line.split_once(" time=")?.1.strip_suffix(" ms"));
        let times: Vec<f64> = times.map(str::parse).collect::<Result<_, _>>()?;
        ensure!(!times.is_empty(), "no ping was answered");
        let summary = output.lines().find_map(|line| line.split_once(" packets transmitted"));
        let sent: f64 = summary.context("ping printed no summary")?.0.parse()?;
        let lost_share = (sent - times.len() as f64) / sent;
        Ok(Self { median_milliseconds: quantile(&times, 0.5), lost_share })
    }
}

#[cfg(test)]
mod tests {
    use super::Pings;

    const ONE_LOST: &str = "\
PING 127.0.0.1 (127.0.0.1) 56(84) bytes of data.
64 bytes from 127.0.0.1: icmp_seq=1 ttl=64 time=0.016 ms
64 bytes from 127.0.0.1: icmp_seq=3 ttl=64 time=0.028 ms
64 bytes from 127.0.0.1: icmp_seq=4 ttl=64 time=0.032 ms

--- 127.0.0.1 ping statistics ---
4 packets transmitted, 3 received, 25% packet loss, time 1260ms
rtt min/avg/max/mdev = 0.016/0.025/0.032/0.006 ms
";

    #[test]
    fn a_lost_ping_counts_as_loss_and_not_as_time() {
        let expected = Pings { median_milliseconds: 0.028, lost_share: 0.25 };
        assert_eq!(Pings::parse(ONE_LOST).unwrap(), expected);
    }

    #[test]
    fn no_answer_is_not_a_figure() {
        assert!(
            Pings::parse("1 packets transmitted, 0 received, 100% packet loss, time 0ms").is_err()
        );
    }
}
