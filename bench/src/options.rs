//! The options that the modes share.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};

use crate::measure::Test;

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
    /// The length of each run [default: 1 to 4, by test]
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

#[derive(Args, Clone)]
pub struct Daemon {
    /// The ipoibd to measure [default: the one beside this program]
    #[arg(long = "daemon", value_name = "PATH")]
    program: Option<PathBuf>,
    /// One more argument for ipoibd; repeats
    #[arg(long = "daemon-arg", value_name = "ARGUMENT", allow_hyphen_values = true)]
    arguments: Vec<String>,
    /// An earlier build of ipoibd, to measure in the same rounds as the link `previous`
    #[arg(long, value_name = "PATH")]
    previous: Option<PathBuf>,
}

impl Daemon {
    /// The earlier build, which gets none of the user's arguments.
    pub fn previous(&self) -> Option<Self> {
        Some(Self { program: Some(self.previous.clone()?), arguments: Vec::new(), previous: None })
    }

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
