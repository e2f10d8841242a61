//! `ipoibd stats`: totals, and with `--watch`, rates.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;

use super::args::ReportArgs;
use super::reports::show;
use crate::config::value;
use crate::control::client::{ANSWER_TIMEOUT, query};
use crate::control::protocol::Request;
use crate::output::{Table, or_dash, print};
use crate::report::{Counts, Stats};

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Debug, Args)]
pub struct StatsArgs {
    /// Show rates every second, or every SECONDS; with --json, print the totals on a line each time
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "1")]
    #[arg(value_parser = value::seconds)]
    pub watch: Option<Duration>,
    #[command(flatten)]
    pub report: ReportArgs,
}

pub fn main(args: &StatsArgs) -> Result<()> {
    let Some(interval) = args.watch else {
        return show(&args.report, &Request::Stats {}, totals);
    };
    let separator = if std::io::stdout().is_terminal() { CLEAR_SCREEN } else { "\n" };
    let mut before = Vec::new();
    let mut then = Instant::now();
    loop {
        let stats: Stats = query(&args.report.daemon.socket, &Request::Stats {}, ANSWER_TIMEOUT)?;
        let now = Instant::now();
        let rows = rows(&stats);
        if args.report.json {
            print(serde_json::to_string(&stats)? + "\n")?;
        } else {
            print(format!("{separator}{}", rates(&before, &rows, now - then)))?;
        }
        before = rows;
        then = now;
        std::thread::sleep(interval.max(SHORTEST_INTERVAL));
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Counter,
    /// A counter that is left out while it is zero.
    RareCounter,
    Gauge,
}

struct Row {
    owner: String,
    name: String,
    kind: Kind,
    value: u64,
}

fn rows(stats: &Stats) -> Vec<Row> {
    let mut rows = Vec::new();
    let mut add = |owner: &str, prefix: &str, kind, counts: &Counts| {
        for (name, &value) in counts {
            if value != 0 || kind != Kind::RareCounter {
                rows.push(Row {
                    owner: owner.into(),
                    name: format!("{prefix}{name}"),
                    kind,
                    value,
                });
            }
        }
    };
    for interface in &stats.interfaces {
        add(&interface.name, "", Kind::Counter, &interface.counters);
        add(&interface.name, "drops.", Kind::RareCounter, &interface.drops);
        add(&interface.name, "", Kind::Gauge, &interface.gauges);
    }
    for port in &stats.ports {
        let owner = format!("{}/{}", port.device, port.port);
        add(&owner, "", Kind::Gauge, &port.gauges);
        let lost = port.out_of_buffer.map(|count| ("out_of_buffer".into(), count));
        add(&owner, "", Kind::Counter, &lost.into_iter().collect());
        add(&owner, "sa.", Kind::RareCounter, &port.sa);
        if port.sa_latency.count != 0 {
            let mean = port.sa_latency.sum_seconds / port.sa_latency.count as f64;
            let mean = Duration::try_from_secs_f64(mean).unwrap_or_default().as_micros();
            let latency = [("mean_latency_us".into(), mean.try_into().unwrap_or(u64::MAX))];
            add(&owner, "sa.", Kind::Gauge, &latency.into());
        }
        add(&owner, "joins.", Kind::RareCounter, &port.joins);
        add(&owner, "paths.", Kind::RareCounter, &port.paths);
        add(&owner, "events.", Kind::RareCounter, &port.events);
    }
    let lost = [("log_lines_lost".into(), stats.daemon.log_lines_lost)];
    add("daemon", "", Kind::RareCounter, &lost.into());
    rows
}

fn totals(stats: &Stats) -> String {
    let rows = rows(stats).into_iter().map(|row| [row.owner, row.name, row.value.to_string()]);
    Table::new(["OF", "NAME", "VALUE"], rows).to_string()
}

fn rates(before: &[Row], rows: &[Row], elapsed: Duration) -> Table<4> {
    let rows = rows.iter().map(|row| {
        let rate = or_dash(rate(before, row, elapsed));
        [row.owner.clone(), row.name.clone(), row.value.to_string(), rate]
    });
    Table::new(["OF", "NAME", "VALUE", "RATE"], rows)
}

/// A gauge has no rate, nor has a counter in the first sample or across a restart.
fn rate(before: &[Row], row: &Row, elapsed: Duration) -> Option<String> {
    if before.is_empty() || row.kind == Kind::Gauge {
        return None;
    }
    let old = before.iter().find(|old| old.owner == row.owner && old.name == row.name);
    let growth = row.value.checked_sub(old.map_or(0, |old| old.value))?;
    let per_second = growth as f64 / elapsed.as_secs_f64();
    Some(if row.name.ends_with("_bytes") {
        format!("{:.3} Mbit/s", per_second * 8.0 / 1e6)
    } else {
        format!("{per_second:.1}/s")
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::InterfaceStats;

    fn snapshot(bytes: u64, restarted: u64, drops: u64) -> Vec<Row> {
        let interface = InterfaceStats {
            name: "ib".into(),
            counters: [("rx_bytes".into(), bytes), ("rx_packets".into(), restarted)].into(),
            drops: [("tx_no_path".into(), drops), ("tx_over_mtu".into(), 0)].into(),
            gauges: [("peers".into(), 3)].into(),
        };
        rows(&Stats { interfaces: vec![interface], ..Stats::default() })
    }

    #[test]
    fn rates_are_growth_over_time() {
        let table = rates(&snapshot(1000, 9, 0), &snapshot(501_000, 2, 5), Duration::from_secs(2));
        assert_eq!(
            table.to_string(),
            "OF  NAME              VALUE   RATE\n\
             ib  rx_bytes          501000  2.000 Mbit/s\n\
             ib  rx_packets        2       -\n\
             ib  drops.tx_no_path  5       2.5/s\n\
             ib  peers             3       -\n"
        );
    }
}
