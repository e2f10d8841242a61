//! Measures ipoibd beside its baselines. `bench/README.md` describes the method.
//!
//! A *link* is two hosts and what joins them, a *test* is traffic over a link, and a *case* is one
//! of each. Every round runs every case once.

mod links;
mod measure;
mod micro;
mod options;
mod probe;
mod process;
mod report;
mod rounds;
mod system;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use options::{Cli, Mode};

fn main() -> ExitCode {
    match run(Cli::parse().mode) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::from(if process::interrupted() { 130 } else { 1 })
        }
    }
}

fn run(mode: Mode) -> Result<()> {
    if !matches!(mode, Mode::Probe(_)) {
        process::catch_signals()?;
    }
    match mode {
        Mode::Host { options, daemon } => links::host::run(&options, &daemon),
        Mode::Lab { options, daemon } => links::lab::run(&options, &daemon),
        Mode::Pair { options, hosts } => links::pair::run(&options, &hosts),
        Mode::Micro { output, filter } => micro::run(&output, filter.as_deref()),
        Mode::Probe(probe) => probe.run(),
    }
}
