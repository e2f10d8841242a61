//! The command line.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, Parser, Subcommand, value_parser};

use crate::links::pair::Hosts;
use crate::measure::Test;
use crate::probe::Probe;

/// Measures ipoibd beside its baselines
#[derive(Parser)]
#[command(bin_name = "bench/run")]
pub struct Cli {
    #[command(subcommand)]
    pub mode: Mode,
}

#[derive(Subcommand)]
pub enum Mode {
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

#[derive(Args)]
pub struct Options {
    /// Only these tests
    #[arg(short, long, value_delimiter = ',')]
    pub tests: Vec<Test>,
    /// Only these links; --list names them
    #[arg(short, long, value_delimiter = ',')]
    pub links: Vec<String>,
    /// How many times to run each case
    #[arg(short, long, default_value_t = 5, value_parser = value_parser!(u32).range(1..))]
    pub rounds: u32,
    /// The length of each run [default: 2 for the TCP tests and idle, else 1]
    #[arg(short, long, value_parser = value_parser!(u32).range(1..=3600))]
    pub seconds: Option<u32>,
    /// TCP's congestion control [default: the system's]
    #[arg(long, value_name = "ALGORITHM")]
    pub congestion: Option<String>,
    /// Name the chosen links and their tests, and run nothing
    #[arg(long)]
    pub list: bool,
    #[command(flatten)]
    pub output: Output,
}

#[derive(Args)]
pub struct Output {
    /// Where MODE.txt, MODE.json and MODE.svg go
    #[arg(long = "out", default_value = "target/bench")]
    pub directory: PathBuf,
}

#[derive(Args)]
pub struct Daemon {
    /// The ipoibd to measure [default: the one beside this program]
    #[arg(long = "daemon", value_name = "PATH")]
    program: Option<PathBuf>,
    /// One more argument for ipoibd; repeats
    #[arg(long = "daemon-arg", value_name = "ARGUMENT", allow_hyphen_values = true)]
    arguments: Vec<String>,
}

impl Daemon {
    /// The command that runs ipoibd with these space-separated arguments, and the user's.
    pub fn command(&self, arguments: &str) -> Result<Vec<String>> {
        let beside = std::env::current_exe()?.with_file_name("ipoibd");
        let program = self.program.as_ref().unwrap_or(&beside);
        ensure!(program.is_file(), "{} is missing; run `make build`", program.display());
        let mut command = vec![program.display().to_string()];
        command.extend(crate::process::words(arguments));
        command.extend(self.arguments.iter().cloned());
        Ok(command)
    }
}
