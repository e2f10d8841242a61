//! What a link costs with no traffic.

use std::time::Instant;

use anyhow::{Context, Result};

use super::{Samples, Trial, sample};
use crate::process::sleep;
use crate::system::{process_cpu_seconds, resident_mebibytes};

pub(super) fn cost(trial: &Trial) -> Result<Samples> {
    let &pid = trial.link.forwarders.last().context("no process forwards for this link")?;
    let before = process_cpu_seconds(pid)?;
    let start = Instant::now();
    sleep(trial.time())?;
    let share = (process_cpu_seconds(pid)? - before) / start.elapsed().as_secs_f64();
    Ok(vec![
        sample("idle-cpu", "% of a core", share * 100.0),
        sample("memory", "MiB", resident_mebibytes(pid)?),
    ])
}
