//! The figures of one run. The table, the JSON and the chart are three views of them.

mod change;
mod chart;
mod figures;
mod table;
pub mod targets;
#[cfg(test)]
mod tests;

use std::fs;

use anyhow::{Context, Result, ensure};
pub use figures::{Report, Setting, figure, quantile};

/// Prints the table and writes the files. A failed case is an error; a missed target is not.
pub fn publish(mut report: Report) -> Result<()> {
    report.compare();
    let table = table::render(&report)?;
    println!("{table}");
    let json = serde_json::to_string_pretty(&report)? + "\n";
    let stem = report.directory.join(report.setting.mode);
    for (extension, text) in [("txt", table), ("json", json), ("svg", chart::render(&report)?)] {
        let path = stem.with_extension(extension);
        fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }
    eprintln!("wrote {}.{{txt,json,svg}}", stem.display());
    ensure!(report.failures.is_empty(), "{} of the links and cases failed", report.failures.len());
    Ok(())
}
