//! `ipoibd diagnose`: why a peer cannot be reached. The daemon asks the link and the SA.

use std::net::{IpAddr, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use clap::Args;

use super::args::ReportArgs;
use crate::config::value;
use crate::control::client::query;
use crate::control::protocol::Request;
use crate::diagnosis::Diagnosis;
use crate::diagnosis::findings::Findings;
use crate::output::print;
use crate::report::{Finding, Reachability, Target, Verdict};

/// The daemon waits for ARP, and then for an SA that may ignore some queries.
const TIMEOUT: Duration = Duration::from_secs(40);

#[derive(Debug, Args)]
pub struct DiagnoseArgs {
    /// An IP address, a host name or a port GUID
    pub target: String,
    /// The interface to ask through [default: the one that the host's routes choose]
    #[arg(long, value_name = "NAME")]
    pub interface: Option<String>,
    #[command(flatten)]
    pub report: ReportArgs,
}

pub fn main(args: &DiagnoseArgs) -> Result<()> {
    // `ping` takes a link-local address with its interface after a percent sign.
    let text = args.target.trim();
    let (text, zone) = text.split_once('%').map_or((text, None), |(ip, zone)| (ip, Some(zone)));
    let interface = args.interface.as_deref().or(zone);
    let ask = |target| {
        let request = Request::Diagnose { target, interface: interface.map(Into::into) };
        query::<Reachability>(&args.report.daemon.socket, &request, TIMEOUT)
    };
    let report = match Target::try_from(text.to_owned()) {
        Ok(target) => ask(target)?,
        Err(why) if text.parse::<IpAddr>().is_ok() || text.starts_with("0x") => bail!(why),
        Err(_) => diagnose_name(text, ask)?,
    };
    // A reader that has left must not turn the verdict into a success.
    let printed = print(if args.report.json { json(&report)? } else { lines(&report) });
    if report.verdict != Verdict::Reachable {
        bail!("{text} cannot be reached: {}", report.verdict);
    }
    Ok(printed?)
}

/// A name may also have addresses on other networks, so the verdict is about the first address
/// that the host routes through ipoibd.
fn diagnose_name(name: &str, ask: impl Fn(Target) -> Result<Reachability>) -> Result<Reachability> {
    let unresolved = || format!("cannot resolve {:?}", value::excerpt(name));
    let cure = "give an IP address, a port GUID, or a name that `getent hosts` knows";
    let addresses = (name, 0).to_socket_addrs();
    let addresses = addresses.map_err(|error| Diagnosis::from(error).or_cure(cure));
    let mut steps = Vec::new();
    let mut verdict = Verdict::NoRoute;
    for address in addresses.with_context(unresolved)?.map(|address| address.ip()) {
        let report = ask(Target::Address(address))?;
        if report.verdict != Verdict::NoRoute {
            steps.clear();
        }
        steps.push(Finding::ok("name", format!("{name} has the address {address}")));
        steps.extend(report.steps);
        verdict = report.verdict;
        if verdict != Verdict::NoRoute {
            break;
        }
    }
    Ok(Reachability { verdict, steps })
}

fn json(report: &Reachability) -> Result<String> {
    Ok(serde_json::to_string_pretty(report)? + "\n")
}

fn lines(report: &Reachability) -> String {
    let mut text = Vec::new();
    let findings = &mut Findings::new(&mut text, false);
    report.steps.iter().for_each(|finding| findings.relay(finding));
    findings.plain(format_args!("verdict: {}", report.verdict));
    String::from_utf8_lossy(&text).into_owned()
}
