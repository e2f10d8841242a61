//! Arguments that several commands share.

use std::path::PathBuf;

use clap::Args;

use crate::config::{DEFAULT_SOCKET, value};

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
