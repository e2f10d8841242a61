//! Links between two machines of the user's, over interfaces that the user has set up.

use std::net::Ipv4Addr;

use anyhow::{Context, Result, bail};
use clap::Args;
use serde_json::Value;

use crate::link::{End, Host, MeasuredLink};
use crate::measure::Test;
use crate::options::Options;
use crate::report::Setting;
use crate::rounds::{self, Plan};

const SETTING: Setting = Setting {
    mode: "pair",
    fabric: "the fabric between two hosts",
    baseline: "kernel",
    targets: &[],
};

#[derive(Args)]
pub struct Hosts {
    /// What runs a command on the other host without a password, such as "ssh node2"
    #[arg(long, value_name = "COMMAND")]
    peer_shell: String,
    /// Where ipoibd-bench is on the other host [default: where it is here]
    #[arg(long, value_name = "PATH")]
    peer_program: Option<String>,
    /// The addresses of the ipoibd interfaces: LOCAL,PEER or LOCAL,PEER,LOCAL_IPV6,PEER_IPV6
    #[arg(long, value_name = "ADDRESSES")]
    ipoibd: String,
    /// The same for the kernel's interfaces, in other subnets
    #[arg(long, value_name = "ADDRESSES")]
    kernel: Option<String>,
}

pub fn run(options: &Options, hosts: &Hosts) -> Result<()> {
    let mut plans = Vec::new();
    for (name, addresses) in [("ipoibd", Some(&hosts.ipoibd)), ("kernel", hosts.kernel.as_ref())] {
        let Some(addresses) = addresses else { continue };
        let ends = hosts.ends(addresses).with_context(|| format!("--{name} {addresses}"))?;
        let mut tests = [&[Test::Intact], Test::TRAFFIC].concat();
        // These start servers that the user's hosts may lack.
        tests.extend(Test::APPLICATIONS.iter().filter(|test| options.tests.contains(test)));
        tests.retain(|&test| test != Test::TcpIpv6 || ends[0].ipv6.is_some());
        plans.push(Plan::new(name, ends, &tests));
    }
    let plans = rounds::choose(plans, options)?;
    if options.list {
        return rounds::list(&plans);
    }
    rounds::run(&SETTING, options, &plans, |_, ends| {
        Ok(MeasuredLink::new(ends.clone(), mtu(&ends[0])?.min(mtu(&ends[1])?)))
    })
}

impl Hosts {
    fn ends(&self, addresses: &str) -> Result<[End; 2]> {
        let (local, peer, ipv6) = match addresses.split(',').collect::<Vec<_>>()[..] {
            [local, peer] => (local, peer, [None, None]),
            [local, peer, here, there] => {
                (local, peer, [Some(here.parse()?), Some(there.parse()?)])
            }
            _ => bail!("give two IPv4 addresses, and optionally two IPv6 addresses"),
        };
        let mut peer_host = Host::with_prefix(&self.peer_shell)?;
        if let Some(program) = &self.peer_program {
            peer_host.program.clone_from(program);
        }
        Ok([
            End { host: Host::with_prefix("")?, ipv4: local.parse()?, ipv6: ipv6[0] },
            End { host: peer_host, ipv4: peer.parse()?, ipv6: ipv6[1] },
        ])
    }
}

/// The MTU of the interface that has this end's address. Finding it also shows that the address
/// is the host's own, before any traffic goes to it.
fn mtu(end: &End) -> Result<usize> {
    let interfaces = serde_json::from_str(&end.host.run("ip -json address show")?)?;
    mtu_of(&interfaces, end.ipv4).with_context(|| format!("its host has no address {}", end.ipv4))
}

fn mtu_of(interfaces: &Value, address: Ipv4Addr) -> Option<usize> {
    let has_address = |interface: &&Value| {
        let mut entries = interface["addr_info"].as_array().into_iter().flatten();
        entries.any(|entry| entry["local"] == address.to_string())
    };
    interfaces.as_array()?.iter().find(has_address)?["mtu"].as_u64()?.try_into().ok()
}
