//! The commands other than `run`, `demo` and `doctor`.

mod capture;
mod join;
mod stats;
mod tables;

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use clap::CommandFactory;
use clap_complete::Shell;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use capture::capture;
pub use join::join;
pub use stats::stats;

use crate::cli::{Cli, Generated, ReportArgs, WaitArgs};
use crate::control::client::{PATIENCE, query};
use crate::control::protocol::Request;
use crate::output::print;
use crate::report::{LinkState, Status};

pub fn status(args: &ReportArgs) -> Result<()> {
    show(args, &Request::Status {}, tables::status)
}

pub fn groups(args: &ReportArgs) -> Result<()> {
    show(args, &Request::Groups {}, tables::groups)
}

pub fn neighbours(args: &ReportArgs) -> Result<()> {
    show(args, &Request::Neighbours {}, tables::neighbours)
}

fn show<T>(args: &ReportArgs, request: &Request, table: fn(&T) -> String) -> Result<()>
where
    T: Serialize + DeserializeOwned,
{
    let report = query(&args.daemon.socket, request, PATIENCE)?;
    let text =
        if args.json { serde_json::to_string_pretty(&report)? + "\n" } else { table(&report) };
    Ok(print(text)?)
}

/// A daemon that is absent may be starting, so every failure is tried again.
pub fn wait(args: &WaitArgs) -> Result<()> {
    const INTERVAL: Duration = Duration::from_millis(50);
    const LEAST_PATIENCE: Duration = Duration::from_secs(1);

    let start = Instant::now();
    loop {
        let patience = args.timeout.saturating_sub(start.elapsed()).max(LEAST_PATIENCE);
        let outcome = query(&args.daemon.socket, &Request::Status {}, patience).and_then(all_up);
        if outcome.is_ok() || start.elapsed() >= args.timeout {
            return outcome.context(format!("not up after {} s", args.timeout.as_secs_f64()));
        }
        std::thread::sleep(INTERVAL);
    }
}

/// Chains the reasons, so that each prints as a cause.
fn all_up(status: Status) -> Result<()> {
    ensure!(!status.interfaces.is_empty(), "the daemon has no interface");
    let down = status.interfaces.iter().filter(|interface| interface.state == LinkState::Down);
    let mut reasons = down.map(|interface| interface.why_down()).rev();
    let Some(last) = reasons.next() else { return Ok(()) };
    Err(reasons.fold(anyhow!(last), anyhow::Error::context))
}

pub fn check_config(file: &Path) -> Result<()> {
    Ok(print(crate::config::read(file)?)?)
}

pub fn generate(what: Generated, directory: &Path) -> Result<()> {
    let write = || {
        std::fs::create_dir_all(directory)?;
        match what {
            Generated::Man => write_man_pages(directory),
            Generated::Completions => {
                [Shell::Bash, Shell::Zsh, Shell::Fish].into_iter().try_for_each(|shell| {
                    clap_complete::generate_to(shell, &mut Cli::command(), "ipoibd", directory)
                        .map(drop)
                })
            }
        }
    };
    write().with_context(|| format!("cannot write to {}", directory.display()))
}

/// A page in section 8 for the program, and one for each command.
fn write_man_pages(directory: &Path) -> std::io::Result<()> {
    let mut program = Cli::command().disable_help_subcommand(true);
    program.build();
    let commands = program.get_subcommands().filter(|command| !command.is_hide_set());
    for command in commands.chain([&program]) {
        let source = concat!("ipoibd ", env!("CARGO_PKG_VERSION"));
        clap_mangen::Man::new(command.clone())
            .section("8")
            .source(source)
            .generate_to(directory)?;
    }
    Ok(())
}
