//! `ipoibd reload`, `add` and `remove`: each returns once the daemon has made the change.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;

use super::args::DaemonArgs;
use crate::config::{self, InterfaceFlags, value};
use crate::control::client::query;
use crate::control::protocol::{Added, Message, Reloaded, Request};
use crate::output::{warn, with_causes};

/// A change may wait for others and for the resolver. systemd gives a reload 90 s.
pub const TIMEOUT: Duration = Duration::from_secs(80);

#[derive(Debug, Args)]
pub struct ReloadArgs {
    /// Also apply what cuts containers or virtual machines off, or moves them to another partition
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub daemon: DaemonArgs,
    /// If that socket does not exist, use the one that this configuration file names
    #[arg(long, value_name = "FILE")]
    pub socket_from: Option<PathBuf>,
}

#[derive(Debug, Args)]
#[command(mut_arg("wait_for_device", |flag| {
    flag.help("Wait for a device that is absent, instead of failing")
}))]
#[command(mut_arg("persist", |flag| {
    flag.help("Accepted as for `run`; an added interface is always kept when the daemon stops")
}))]
pub struct AddArgs {
    #[command(flatten)]
    pub interface: InterfaceFlags,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

#[derive(Debug, Args)]
pub struct RemoveArgs {
    /// The interface's name
    #[arg(value_parser = value::interface_name)]
    pub name: String,
    /// Remove it even if containers or virtual machines use it
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

pub fn reload(ReloadArgs { force, daemon, socket_from }: ReloadArgs) -> Result<()> {
    // The socket is tried first, so that a file with a fault is still reported by the daemon.
    let socket = match socket_from.filter(|_| !daemon.socket.exists()) {
        Some(file) => config::read(&file).context("cannot reload")?.socket,
        None => daemon.socket,
    };
    let request = Request::Reload { force: force.then_some(true) };
    let Reloaded { failures, warnings } =
        query(&socket, &request, TIMEOUT).context("cannot reload")?;
    warnings.iter().for_each(|warning| warn(warning));
    if failures.is_empty() {
        Ok(())
    } else {
        Err(with_causes("some of the settings are not in force", failures))
    }
}

pub fn add(args: AddArgs) -> Result<()> {
    let interface = args.interface.table().clone();
    let context = format!("cannot add {}", interface.name);
    let request = Request::Add { interface: interface.into(), owner: None };
    query::<Added>(&args.daemon.socket, &request, TIMEOUT).map(drop).context(context)
}

pub fn remove(RemoveArgs { name, force, daemon }: RemoveArgs) -> Result<()> {
    let context = format!("cannot remove {name}");
    let request = Request::Remove { name, force: Some(force) };
    query::<Message>(&daemon.socket, &request, TIMEOUT).map(drop).context(context)
}
