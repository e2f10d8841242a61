//! `ipoibd takeover` and `handback`. The daemon does the work, so a session that dies changes nothing.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;

use super::args::DaemonArgs;
use super::changes::TIMEOUT;
use crate::config::value;
use crate::control::client::query;
use crate::control::protocol::{Request, Transferred};
use crate::output::{print, printable, warn};

#[derive(Debug, Args)]
pub struct TakeoverArgs {
    /// The kernel's interface, such as ib0
    #[arg(value_parser = value::interface_name)]
    pub name: String,
    /// Put all back if the link and the neighbours have not come after this long
    #[arg(long, value_name = "SECONDS", default_value = "20", value_parser = value::seconds)]
    pub timeout: Duration,
    /// Go on even if that cuts off users of rdma_cm, containers, tunnels or connections
    #[arg(long)]
    pub force: bool,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

#[derive(Debug, Args)]
pub struct HandbackArgs {
    /// The interface that has the kernel's name, such as ib0
    #[arg(value_parser = value::interface_name)]
    pub name: String,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

pub fn takeover(TakeoverArgs { name, timeout, force, daemon }: TakeoverArgs) -> Result<()> {
    let context = format!("cannot take {name} over");
    let request =
        Request::Takeover { name, timeout: Some(timeout.as_secs_f64()), force: Some(force) };
    let outcome = query(&daemon.socket, &request, TIMEOUT + timeout).context(context)?;
    report(&outcome, "runs on ipoibd")
}

pub fn handback(HandbackArgs { name, daemon }: HandbackArgs) -> Result<()> {
    let context = format!("cannot hand {name} back");
    let outcome = query(&daemon.socket, &Request::Handback { name }, TIMEOUT).context(context)?;
    report(&outcome, "is the kernel's again")
}

fn report(Transferred { interfaces, answered, warnings }: &Transferred, state: &str) -> Result<()> {
    warnings.iter().for_each(|warning| warn(warning));
    let states = interfaces.iter().map(|name| format!("{} {state}\n", printable(name)));
    let answers = answered.iter().map(|ip| format!("{ip} answers\n"));
    Ok(print(states.chain(answers).collect::<String>())?)
}
