//! Runs the divan benchmarks of every crate, and reads their medians into a report.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::options::Output;
use crate::process::{Process, words};
use crate::report::{self, Report, Setting};

const SETTING: Setting = Setting {
    mode: "micro",
    fabric: "no fabric: one thread, in cache",
    baseline: "",
    targets: &[],
};
/// Each round is a whole run of divan, which gives one median.
const ROUNDS: u32 = 5;

pub fn run(output: &Output, filter: Option<&str>) -> Result<()> {
    let mut command = words("cargo bench --quiet --workspace --bench * -- --color never");
    command.extend(filter.map(String::from));
    let mut report = Report::new(&SETTING, &output.directory)?;
    for round in 1..=ROUNDS {
        eprintln!("micro: round {round}/{ROUNDS}");
        let cargo = Process::spawn_with(&command, |command| {
            command.current_dir(env!("CARGO_MANIFEST_DIR")).stderr(Stdio::inherit());
        })?;
        let medians = medians(&cargo.output(Duration::MAX)?);
        ensure!(!medians.is_empty(), "no micro-benchmark matches");
        for (path, nanoseconds) in medians {
            report.add(&path[0], "ns", &path[1..].join(" "), nanoseconds);
        }
    }
    report::publish(report)
}

/// The path and median of each row in divan's trees.
fn medians(output: &str) -> Vec<(Vec<String>, f64)> {
    let mut path = Vec::new();
    let mut rows = Vec::new();
    for line in output.lines() {
        let (depth, row) = match line.split_once("─ ") {
            Some((indent, row)) => (indent.chars().count() / 3 + 1, row),
            None if line.contains("fastest") => (0, line),
            None => continue,
        };
        path.truncate(depth);
        path.push(row.split("  ").next().unwrap_or_default().to_owned());
        if let Some(median) = row.split('│').nth(2).and_then(nanoseconds) {
            rows.push((path.clone(), median));
        }
    }
    rows
}

fn nanoseconds(cell: &str) -> Option<f64> {
    let (number, unit) = cell.trim().split_once(' ')?;
    let (power, _) = (-1..).zip(["ps", "ns", "µs", "ms", "s"]).find(|(_, known)| *known == unit)?;
    Some(number.parse::<f64>().ok()? * 1000_f64.powi(power))
}

#[cfg(test)]
mod tests {
    #[test]
    fn medians_come_with_their_paths() {
        let output = "\
offload      fastest       │ slowest       │ median        │ mean          │ samples │ iters
├─ checksum                │               │               │               │         │
│  ╰─ 64     2.5 ns        │ 9 ns          │ 3.5 ns        │ 4 ns          │ 100     │ 102400
│            25 GB/s       │ 7 GB/s        │ 18 GB/s       │ 16 GB/s       │         │
╰─ segment   1.25 µs       │ 3 µs          │ 1.5 µs        │ 2 µs          │ 100     │ 400";
        let rows = super::medians(output);
        let rows: Vec<_> = rows.iter().map(|(path, median)| (path.join("/"), *median)).collect();
        assert_eq!(rows, [("offload/checksum/64".into(), 3.5), ("offload/segment".into(), 1500.0)]);
    }
}
