//! The command line. Help, man pages and completions all come from these definitions.

use std::num::NonZeroU64;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum};
use tracing::Level;
use wire::{Mtu, PKey, QKey, Rate};

use crate::config::{DEFAULT_SOCKET, DeviceChoice, Source, value};
use crate::control::GroupName;
use crate::{commands, doctor, logging, output};

/// IP over InfiniBand in userspace
///
/// Gives the host an Ethernet TAP interface that the fabric sees as an ordinary IPoIB node
/// (RFC 4391, datagram mode). Start with `ipoibd doctor`, or without an adapter, `ipoibd demo`.
#[derive(Debug, Parser)]
#[command(name = "ipoibd", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Run interfaces in the foreground, logging to standard error
    Run(RunArgs),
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
    /// Wait until every interface is up
    Wait(WaitArgs),
    /// Say what stops IPoIB from working here, and what to do
    Doctor(DoctorArgs),
    /// Write the IPoIB and subnet administration traffic as pcapng
    Capture(CaptureArgs),
    /// Check a configuration file and print its settings in normal form
    CheckConfig {
        /// The TOML file
        file: PathBuf,
    },
    /// Write the man pages or the shell completions into a directory
    #[command(hide = true)]
    Generate { what: Generated, directory: PathBuf },
}

#[derive(Debug, Args)]
pub struct RunArgs {
    /// The least severe messages to log
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    #[arg(value_parser = PossibleValuesParser::new(["error", "warn", "info", "debug"])
        .try_map(|level| level.parse::<Level>()))]
    pub log_level: Level,
    #[command(flatten)]
    pub source: Source,
}

#[derive(Clone, Debug, Args)]
pub struct DemoArgs {
    /// Run no traffic, and keep the hosts until interrupted
    #[arg(long)]
    pub keep: bool,
    /// How many hosts to make
    #[arg(long, value_name = "N", default_value_t = 2)]
    #[arg(value_parser = clap::value_parser!(u8).range(2..=254))]
    pub hosts: u8,
    /// Name the namespaces P1 to PN
    #[arg(long, value_name = "P", value_parser = value::namespace_prefix)]
    pub prefix: Option<String>,
    /// The broadcast group's MTU
    #[arg(long, value_name = "BYTES", default_value = "2048")]
    #[arg(value_parser = PossibleValuesParser::new(["2048", "4096"])
        .try_map(|bytes| value::ib_mtu(&bytes)))]
    pub ib_mtu: Mtu,
    /// Segment and coalesce TCP in the daemon
    #[arg(long, value_name = "on|off", default_value = "on")]
    #[arg(action = ArgAction::Set, value_parser = value::switch)]
    pub offload: bool,
}

#[derive(Debug, Args)]
pub struct DaemonArgs {
    /// The daemon's control socket
    #[arg(long, value_name = "PATH", default_value = DEFAULT_SOCKET)]
    #[arg(value_parser = value::socket_path)]
    pub socket: PathBuf,
}

#[derive(Debug, Args)]
pub struct ReportArgs {
    /// Print one JSON document
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

#[derive(Debug, Args)]
pub struct StatsArgs {
    /// Show rates every second, or every SECONDS; with --json, print the totals on a line each time
    #[arg(long, value_name = "SECONDS", num_args = 0..=1, default_missing_value = "1")]
    #[arg(value_parser = value::seconds)]
    pub watch: Option<Duration>,
    #[command(flatten)]
    pub report: ReportArgs,
}

#[derive(Debug, Args)]
pub struct JoinArgs {
    /// An MGID, an IP group or `broadcast`; the prefix `mgid:` or `ip:` settles which
    pub group: GroupName,
    /// The interface, if the daemon has several
    #[arg(long, short, value_name = "NAME")]
    pub interface: Option<String>,
    /// Join only to send
    #[arg(long)]
    pub send_only: bool,
    /// Do not attach the interface's queue pair
    #[arg(long)]
    pub no_attach: bool,
    /// Create an MGID or the broadcast group if it is absent, as is always done for an IP
    /// group; the MGID :: has one chosen
    #[arg(long)]
    pub create: bool,
    /// The group's Q_Key [default: the link's]
    #[arg(long, value_name = "KEY", value_parser = value::qkey)]
    pub qkey: Option<QKey>,
    /// The group's MTU, such as 2048 [default: the link's]
    #[arg(long, value_name = "BYTES", value_parser = value::ib_mtu)]
    pub ib_mtu: Option<Mtu>,
    /// The group's service level [default: the link's]
    #[arg(long, value_name = "N", value_parser = value::sl)]
    pub sl: Option<u8>,
    /// The group's rate in Gb/s [default: the link's]
    #[arg(long, value_name = "GBPS", value_parser = value::rate)]
    pub rate: Option<Rate>,
    /// Print each event as a line of JSON
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

#[derive(Debug, Args)]
pub struct WaitArgs {
    /// Give up after this long; 0 looks once
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = value::seconds)]
    pub timeout: Duration,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

#[derive(Debug, Args)]
pub struct DoctorArgs {
    /// The adapter, or a port's GUID [default: those of the daemon, else the first]
    #[arg(long, value_name = "NAME|GUID", value_parser = value::device)]
    pub device: Option<DeviceChoice>,
    /// The adapter's port, from 1
    #[arg(long, value_name = "N", value_parser = value::port)]
    pub port: Option<u8>,
    /// The partition [default: the one at index 0]
    #[arg(long, value_name = "KEY", value_parser = value::pkey)]
    pub pkey: Option<PKey>,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

#[derive(Debug, Args)]
pub struct CaptureArgs {
    /// The file to write, or - for standard output
    #[arg(long, short, value_name = "FILE")]
    pub write: PathBuf,
    /// Stop after this many packets
    #[arg(long, short)]
    pub count: Option<NonZeroU64>,
    /// Only this interface, and its port's subnet administration
    #[arg(long, short, value_name = "NAME")]
    pub interface: Option<String>,
    /// Leave out subnet administration, for readers such as tcpdump that take one link type
    #[arg(long)]
    pub no_sa: bool,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
pub enum Generated {
    Man,
    Completions,
}

/// Runs the program with the process's arguments.
pub fn main() -> ExitCode {
    output::exit_code(execute(Cli::parse().command))
}

fn execute(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Run(args) => {
            logging::init(args.log_level);
            crate::daemon::main(args.source)
        }
        Command::Demo(args) => crate::demo::main(&args),
        Command::Status(args) => commands::status(&args),
        Command::Groups(args) => commands::groups(&args),
        Command::Neighbours(args) => commands::neighbours(&args),
        Command::Stats(args) => commands::stats(&args),
        Command::Join(args) => commands::join(args),
        Command::Wait(args) => commands::wait(&args),
        Command::Doctor(args) => doctor::main(&args),
        Command::Capture(args) => commands::capture(args),
        Command::CheckConfig { file } => commands::check_config(&file),
        Command::Generate { what, directory } => commands::generate(what, &directory),
    }
}
