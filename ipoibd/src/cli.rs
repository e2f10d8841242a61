//! The list of commands. Each defines its own arguments, from which help, man pages and
//! completions all come. The rest of its man page is in `ipoibd/man`.

use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::error::{ContextKind, ContextValue};
use clap::{Args, CommandFactory, Parser, Subcommand};
use tracing::Level;

use crate::commands::args::ReportArgs;
use crate::commands::{
    capture, changes, check_config, diagnose, generate, import, join, reports, stats, transfers,
    wait,
};
use crate::config::{Source, value};
use crate::demo::DemoArgs;
use crate::diagnosis::doctor::{self, DoctorArgs};
use crate::diagnosis::selftest::{self, SelftestArgs};
use crate::service::privileges::become_wanted_user;
use crate::{logging, output};

/// IP over InfiniBand in userspace
///
/// Gives the host an Ethernet TAP interface that the fabric sees as an ordinary IPoIB node
/// (RFC 4391, datagram mode). Start with `ipoibd doctor`, or without an adapter, `ipoibd demo`.
#[derive(Debug, Parser)]
#[command(name = "ipoibd", version = env!("IPOIBD_VERSION"))]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run interfaces in the foreground, logging to standard error
    Run(Box<RunArgs>),
    /// Show hosts talking over a software fabric; needs no adapter
    Demo(DemoArgs),
    /// Show each interface with its addresses, and why it is down
    Status(ReportArgs),
    /// Show the multicast groups, and who holds each
    Groups(ReportArgs),
    /// Show each neighbour's IP, MAC, QPN, GID and LID
    #[command(alias = "neighbors")]
    Neighbours(ReportArgs),
    /// Show counters, drops and the subnet administrator's latency
    Stats(stats::StatsArgs),
    /// Hold a multicast membership until interrupted, printing each event
    Join(join::JoinArgs),
    /// Wait until the interfaces are up
    Wait(wait::WaitArgs),
    /// Have the daemon read its files again, and wait until it has applied them
    Reload(changes::ReloadArgs),
    /// Give the daemon one more interface, which lasts until it is removed or the host reboots
    Add(Box<changes::AddArgs>),
    /// Remove an interface that `add` made, or hand back one that was taken over
    Remove(changes::RemoveArgs),
    /// Replace the kernel's interface under its name, and put all back if that fails
    Takeover(transfers::TakeoverArgs),
    /// Give the name and the settings back to the kernel's interface
    Handback(transfers::HandbackArgs),
    /// Say what stops IPoIB from working here, and what to do
    Doctor(DoctorArgs),
    /// Try on an adapter all that the daemon relies on, and disturb nothing that runs there
    Selftest(SelftestArgs),
    /// Say why a peer cannot be reached, step by step, and what to do
    Diagnose(diagnose::DiagnoseArgs),
    /// Write the IPoIB and subnet administration traffic as pcapng
    Capture(capture::CaptureArgs),
    /// Check a configuration file and print its settings in normal form
    CheckConfig(check_config::CheckConfigArgs),
    /// Print a configuration file that stands for the kernel's IPoIB interfaces
    Import(import::ImportArgs),
    /// Write the man pages or the shell completions into a directory
    #[command(hide = true)]
    Generate(generate::GenerateArgs),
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
        Command::Status(args) => reports::status(&args),
        Command::Groups(args) => reports::groups(&args),
        Command::Neighbours(args) => reports::neighbours(&args),
        Command::Stats(args) => stats::main(&args),
        Command::Join(args) => join::main(args),
        Command::Wait(args) => become_wanted_user().and_then(|()| wait::main(&args)),
        Command::Doctor(args) => doctor::main(&args),
        Command::Selftest(args) => selftest::main(&args),
        Command::Diagnose(args) => diagnose::main(&args),
        Command::Capture(args) => capture::main(args),
        Command::Reload(args) => become_wanted_user().and_then(|()| changes::reload(args)),
        Command::Add(args) => changes::add(*args),
        Command::Remove(args) => changes::remove(args),
        Command::Takeover(args) => transfers::takeover(args),
        Command::Handback(args) => transfers::handback(args),
        Command::CheckConfig(args) => check_config::main(&args),
        Command::Import(args) => import::main(&args),
        Command::Generate(args) => generate::main(Cli::command(), &args),
    })
}
