//! Measures ipoibd beside its baselines. `bench/README.md` describes the method.
//!
//! A *link* is two hosts and what joins them, a *test* is traffic over a link, and a *case* is one
//! of each. Every round runs every case once.

mod link;
mod measure;
mod micro;
mod modes;
mod options;
mod probe;
mod process;
mod report;
mod rounds;
mod stages;
mod system;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use modes::pair::Hosts;
use options::{Daemon, Options, Output};
use probe::Probe;

/// Measures ipoibd beside its baselines
#[derive(Parser)]
#[command(bin_name = "bench/scripts/run")]
struct Cli {
    #[command(subcommand)]
    mode: Mode,
}

#[derive(Subcommand)]
enum Mode {
    /// On the software fabric, beside veth pairs and socat
    Host {
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// On the lab's emulated adapters, beside Linux's ib_ipoib
    Lab {
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        daemon: Daemon,
    },
    /// Between this host and another, over interfaces that are already up
    Pair {
        #[command(flatten)]
        options: Options,
        #[command(flatten)]
        hosts: Hosts,
    },
    /// The micro-benchmarks of every crate
    Micro {
        #[command(flatten)]
        output: Output,
        /// Only those whose names match this regular expression
        filter: Option<String>,
    },
    #[command(subcommand, hide = true)]
    Probe(Probe),
}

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
        Mode::Host { options, daemon } => modes::host::run(&options, &daemon),
        Mode::Lab { options, daemon } => modes::lab::run(&options, &daemon),
        Mode::Pair { options, hosts } => modes::pair::run(&options, &hosts),
        Mode::Micro { output, filter } => micro::run(&output, filter.as_deref()),
        Mode::Probe(probe) => probe.run(),
    }
}
