//! `ipoibd wait`: returns when the interfaces are up.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use clap::Args;

use super::args::DaemonArgs;
use crate::config::value;
use crate::control::client::query;
use crate::control::protocol::Request;
use crate::diagnosis::duplicate_address;
use crate::output::with_causes;
use crate::report::{InterfaceStatus, LinkState, Status};

const INTERVAL: Duration = Duration::from_millis(50);
const SHORTEST_QUERY_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, Args)]
pub struct WaitArgs {
    /// Give up after this long; 0 looks once
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = value::seconds)]
    pub timeout: Duration,
    /// Return as soon as one interface is up
    #[arg(long)]
    pub any: bool,
    /// Wait only for this interface, even if it is optional or does not exist yet; may be repeated
    #[arg(long = "interface", short, value_name = "NAME", value_parser = value::interface_name)]
    pub interfaces: Vec<String>,
    #[command(flatten)]
    pub daemon: DaemonArgs,
}

/// A daemon that is absent may be starting, so every failure is tried again.
pub fn main(args: &WaitArgs) -> Result<()> {
    let start = Instant::now();
    let summary = format!("not up after {} s", args.timeout.as_secs_f64());
    loop {
        let timeout = args.timeout.saturating_sub(start.elapsed()).max(SHORTEST_QUERY_TIMEOUT);
        let status = query(&args.daemon.socket, &Request::Status {}, timeout);
        match status.map(|status| obstacles(args, &status)) {
            Ok(reasons) if reasons.is_empty() => return Ok(()),
            _ if start.elapsed() < args.timeout => std::thread::sleep(INTERVAL),
            outcome => return Err(with_causes(&summary, outcome.context(summary.clone())?)),
        }
    }
}

/// Lists the reasons to go on waiting. A daemon with no required interface gives none.
fn obstacles(args: &WaitArgs, status: &Status) -> Vec<String> {
    let by_name = |name: &String| match status.interfaces.iter().find(|own| own.name == *name) {
        Some(interface) => obstacle(interface),
        None => Some(format!("the daemon has no interface {name}")),
    };
    let each: Vec<_> = if args.interfaces.is_empty() {
        let required = status.interfaces.iter().filter(|own| !(own.optional && own.device_absent));
        required.map(obstacle).collect()
    } else {
        args.interfaces.iter().map(by_name).collect()
    };
    if args.any && each.contains(&None) { Vec::new() } else { each.into_iter().flatten().collect() }
}

/// Says why the interface cannot be used yet. It must be up, and have all its addresses.
fn obstacle(interface: &InterfaceStatus) -> Option<String> {
    if interface.state == LinkState::Down {
        return Some(interface.why_down());
    }
    let reason = match (interface.unresolved.first(), interface.tentative.first()) {
        (Some(name), _) => interface.reason.as_ref().unwrap_or(name).clone(),
        (None, Some(&ip)) if interface.duplicates.contains(&ip) => {
            duplicate_address(ip).to_string()
        }
        (None, tentative) => tentative?.to_string(),
    };
    Some(format!("{} lacks an address: {reason}", interface.name))
}
