//! The moment at which one link takes another's name and belongings. Each function can be repeated
//! after a crash at any point, and goes on after a failure.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use netlink::{Error, Link, Netlink, Snapshot};
use serde::{Deserialize, Serialize};

use crate::diagnosis::Diagnosis;

/// So many fit the record, and are moved in about a second.
const MOST_ENTRIES: usize = 32_768;
/// From Linux 6.16, a parent sets its children up a moment after itself.
const CHILD_PATIENCE: Duration = Duration::from_millis(500);

/// What an interface has besides its name and its driver.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Belongings {
    pub ip: Snapshot,
    /// `None` leaves the receiver's as it is.
    pub mtu: Option<u32>,
    pub vrf: Option<u32>,
    pub group: u32,
    /// The interface identifier with which SLAAC is to renew the addresses, if not the receiver's own.
    pub token: Option<Ipv6Addr>,
}

impl Belongings {
    /// `link` must be no port of anything but a VRF.
    pub fn of(link: &Link, netlink: &Netlink) -> Result<Self> {
        let ip = Snapshot::take(netlink, link)?;
        let cause = format!("{} has more than {MOST_ENTRIES} addresses and routes", link.name);
        let cure = "stop the routing daemon, and start it again afterwards";
        ensure!(ip.addresses.len() + ip.routes.len() <= MOST_ENTRIES, Diagnosis::new(cause, cure));
        Ok(Self { ip, mtu: None, vrf: link.master, group: link.group, token: None })
    }

    /// The addresses that peers may have in their caches.
    pub fn claimed(&self) -> Vec<IpAddr> {
        let all = self.ip.addresses.iter().filter_map(|own| own.summary());
        let usable = all.filter(|own| !own.tentative).map(|own| own.cidr.address);
        usable.filter(|ip| !ip.is_multicast()).collect()
    }
}

#[derive(Clone, Debug)]
pub struct Move {
    pub name: String,
    /// The link that gives the name up, with the one that it gets instead.
    pub from: Option<(u32, String)>,
    pub to: u32,
    pub belongings: Belongings,
}

/// Does what disturbs no traffic. It leaves the receivers down, so [`complete`] must follow at once.
pub fn prepare(moves: &[Move], netlink: &Netlink) -> Vec<Error> {
    let mut failures = Vec::new();
    for Move { name, to, belongings, .. } in moves {
        let settle = |link: Link| {
            if link.name != *name {
                netlink.set_up(*to, false)?;
            }
            if let Some(mtu) = belongings.mtu.filter(|&mtu| mtu != link.mtu) {
                netlink.set_mtu(*to, mtu)?;
            }
            if link.master != belongings.vrf {
                netlink.set_master(*to, belongings.vrf)?;
            }
            netlink.set_group(*to, belongings.group)
        };
        failures.extend(with_link(*to, netlink, settle).err());
        failures.extend(give_sysctls(*to, belongings, netlink));
        // The kernel refuses a token where it does no SLAAC, and there none is needed.
        belongings.token.inspect(|&token| drop(netlink.set_ipv6_token(*to, Some(token))));
    }
    failures
}

/// A parent must come before its children in `moves`. Traffic stands still for as long as this takes.
pub fn complete(moves: &[Move], netlink: &Netlink) -> Vec<Error> {
    let mut outcomes = Vec::new();
    for (from, spare) in moves.iter().rev().filter_map(|own| own.from.as_ref()) {
        outcomes.push(netlink.set_up(*from, false));
        outcomes.push(rename(*from, spare, netlink));
    }
    // A parent sets its children up, and before Linux 6.2 they could then not be renamed.
    outcomes.extend(moves.iter().map(|own| rename(own.to, &own.name, netlink)));
    let raised = moves.iter().filter(|own| own.belongings.ip.was_up);
    outcomes.extend(raised.map(|own| netlink.set_up(own.to, true)));
    let mut failures: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();

    // The host never lacks an IPv4 address, or other links' routes with it as `src` would go.
    for Move { from, to, belongings, .. } in moves {
        failures.extend(belongings.ip.give_addresses(netlink, *to));
        failures.extend(from.as_ref().and_then(|&(from, _)| netlink.flush_addresses(from).err()));
    }
    let indices: BTreeMap<_, _> =
        moves.iter().map(|own| (own.belongings.ip.index, own.to)).collect();
    failures.extend(moves.iter().flat_map(|own| own.belongings.ip.give_routes(netlink, &indices)));
    failures.extend(moves.iter().flat_map(|own| give_neighbours(own, netlink)));
    failures
}

/// Gives what could not be given while the receivers were down.
pub fn finish(moves: &[Move], netlink: &Netlink) -> Vec<Error> {
    moves.iter().flat_map(|own| give_sysctls(own.to, &own.belongings, netlink)).collect()
}

pub fn give_neighbours(Move { to, belongings, .. }: &Move, netlink: &Netlink) -> Vec<Error> {
    belongings.ip.neighbours.iter().filter_map(|own| own.give(netlink, *to).err()).collect()
}

/// Sets the children down again that their parent has just set up with itself.
pub fn lower_children(children: &[u32], netlink: &Netlink) -> Vec<Error> {
    let deadline = Instant::now() + CHILD_PATIENCE;
    let lower = |&child: &u32| {
        // The loop must not see a child up that has a TAP, which would give up its identity for it.
        while netlink.link_by_index(child)?.is_some_and(|link| !link.up)
            && Instant::now() < deadline
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        netlink.set_up(child, false)
    };
    children.iter().map(lower).filter_map(Result::err).collect()
}

fn give_sysctls(index: u32, belongings: &Belongings, netlink: &Netlink) -> Vec<Error> {
    match netlink.link_by_index(index) {
        Ok(link) => link.map(|link| belongings.ip.sysctls.give(&link)).unwrap_or_default(),
        Err(error) => vec![error],
    }
}

fn rename(index: u32, name: &str, netlink: &Netlink) -> netlink::Result<()> {
    with_link(index, netlink, |link| {
        if link.name == name { Ok(()) } else { netlink.set_name(&link, name) }
    })
}

/// A link that has gone makes another step fail.
fn with_link(
    index: u32,
    netlink: &Netlink,
    change: impl FnOnce(Link) -> netlink::Result<()>,
) -> netlink::Result<()> {
    netlink.link_by_index(index)?.map_or(Ok(()), change)
}
