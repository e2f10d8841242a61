//! The list of commands. Each defines its own arguments, from which help, man pages and
//! completions all come.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::error::{ContextKind, ContextValue};
use clap::{Args, CommandFactory, Parser, Subcommand};
use tracing::Level;

use crate::commands::{
    self, AddArgs, CaptureArgs, CheckConfigArgs, DiagnoseArgs, Generated, JoinArgs, ReloadArgs,
    RemoveArgs, ReportArgs, StatsArgs, WaitArgs,
};
use crate::config::{Source, value};
use crate::demo::DemoArgs;
use crate::diagnosis::doctor::{self, DoctorArgs};
use crate::service::privileges::become_wanted_user;
use crate::{logging, output};

/// IP over InfiniBand in userspace
///
/// Gives the host an Ethernet TAP interface that the fabric sees as an ordinary IPoIB node
/// (RFC 4391, datagram mode). Start with `ipoibd doctor`, or without an adapter, `ipoibd demo`.
#[derive(Debug, Parser)]
#[command(name = "ipoibd", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run interfaces in the foreground, logging to standard error
    Run(Box<RunArgs>),
    /// Show hosts talking over a software fabric; needs no adapter
    Demo(DemoArgs),
    /// Show each interface, and why it is down
    Status(ReportArgs),
    /// Show the multicast groups, and who holds each
    Groups(ReportArgs),
    /// Show each neighbour's IP, MAC, QPN, GID and LID
    #[command(alias = "neighbors")]
    Neighbours(ReportArgs),
    /// Show counters, drops and the subnet administrator's latency
    Stats(StatsArgs),
    /// Hold a multicast membership until interrupted, printing each event
    Join(JoinArgs),
    /// Wait until the interfaces are up
    Wait(WaitArgs),
    /// Have the daemon read its files again, and wait until it has applied them
    Reload(ReloadArgs),
    /// Give the daemon one more interface, which lasts until it is removed or the host reboots
    Add(Box<AddArgs>),
    /// Remove an interface that `add` made
    Remove(RemoveArgs),
    /// Say what stops IPoIB from working here, and what to do
    Doctor(DoctorArgs),
    /// Say why a peer cannot be reached, step by step, and what to do
    Diagnose(DiagnoseArgs),
    /// Write the IPoIB and subnet administration traffic as pcapng
    Capture(CaptureArgs),
    /// Check a configuration file and print its settings in normal form
    CheckConfig(CheckConfigArgs),
    /// Write the man pages or the shell completions into a directory
    #[command(hide = true)]
    Generate { what: Generated, directory: PathBuf },
}

#[derive(Debug, Args)]
struct RunArgs {
    /// The least severe messages to log
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    #[arg(value_parser = PossibleValuesParser::new(["error", "warn", "info", "debug"])
        .try_map(|level| level.parse::<Level>()))]
    log_level: Level,
    #[command(flatten)]
    source: Source,
}

/// Runs the program with the process's arguments.
pub fn main() -> ExitCode {
    if crate::cni::is_invoked() {
        return crate::cni::main();
    }
    execute(Cli::try_parse().unwrap_or_else(|error| shorten(error).exit()).command)
}

/// clap repeats a wrong argument in full, however long it is.
fn shorten(mut error: clap::Error) -> clap::Error {
    for kind in [ContextKind::InvalidValue, ContextKind::InvalidArg, ContextKind::InvalidSubcommand]
    {
        if let Some(ContextValue::String(text)) = error.get(kind) {
            error.insert(kind, ContextValue::String(value::excerpt(text)));
        }
    }
    error
}

fn execute(command: Command) -> ExitCode {
    output::exit_code(match command {
        Command::Run(args) => {
            logging::init(args.log_level);
            return logging::finish(crate::daemon::main(args.source));
        }
        Command::Demo(args) => crate::demo::main(&args),
        Command::Status(args) => commands::status(&args),
        Command::Groups(args) => commands::groups(&args),
        Command::Neighbours(args) => commands::neighbours(&args),
        Command::Stats(args) => commands::stats(&args),
        Command::Join(args) => commands::join(args),
        Command::Wait(args) => become_wanted_user().and_then(|()| commands::wait(&args)),
        Command::Doctor(args) => doctor::main(&args),
        Command::Diagnose(args) => commands::diagnose(&args),
        Command::Capture(args) => commands::capture(args),
        Command::Reload(args) => become_wanted_user().and_then(|()| commands::reload(args)),
        Command::Add(args) => commands::add(*args),
        Command::Remove(args) => commands::remove(args),
        Command::CheckConfig(args) => commands::check_config(&args),
        Command::Generate { what, directory } => {
            commands::generate(Cli::command(), what, &directory)
        }
    })
}
