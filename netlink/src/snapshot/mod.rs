//! All that the IP stack keeps for one interface, in a form that another interface can be given.
//!
//! Addresses and routes are kept as the kernel's own messages, so attributes that this crate has no
//! name for carry over too. Each `give` method goes on after a failure, and returns all of them.

mod address;
mod neighbour;
mod route;
mod sysctls;

use std::collections::{BTreeMap, BTreeSet};

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

pub use self::address::SavedAddress;
pub use self::neighbour::{NeighbourKind, SavedNeighbour};
pub use self::route::SavedRoute;
pub use self::sysctls::Sysctls;
use crate::{Error, Link, Netlink, Result, Route};

/// An interface's IP settings at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The interface that it was taken of.
    pub index: u32,
    /// An interface that is down has no routes, and no IPv6 addresses.
    pub was_up: bool,
    /// In the kernel's order, which decides the host's choice of a source.
    pub addresses: Vec<SavedAddress>,
    /// Those of every table that have a next hop on the interface, less the local ones.
    pub routes: Vec<SavedRoute>,
    /// Those that have a link-layer address, and the addresses that it is a proxy for.
    pub neighbours: Vec<SavedNeighbour>,
    /// Its own, without those of `all`.
    pub sysctls: Sysctls,
    /// When it was taken, in seconds since the boot. Lifetimes count from then.
    taken: u64,
}

impl Snapshot {
    /// Reads the interface, which must be in the calling thread's namespace.
    pub fn take(netlink: &Netlink, link: &Link) -> Result<Self> {
        Ok(Self {
            index: link.index,
            was_up: link.up,
            addresses: address::list(netlink, link.index)?,
            routes: route::list(netlink, link.index)?,
            neighbours: SavedNeighbour::list(netlink, link.index)?,
            sysctls: Sysctls::of_link(link),
            taken: uptime(),
        })
    }

    /// Takes our mark off its addresses and routes, for an interface that we do not manage.
    pub fn disown(&mut self) {
        self.addresses.iter_mut().for_each(SavedAddress::disown);
        self.routes.iter_mut().for_each(SavedRoute::disown);
    }

    /// The kernel would send packets of a route's MTU, even if the link cannot carry them.
    pub fn limit_mtu(&mut self, limit: u32) {
        self.routes.iter_mut().for_each(|route| route.limit_mtu(limit));
    }

    /// The routes that were in use, and that on `index` are now behind another interface's. IPv6 has no
    /// way to put a route first.
    pub fn outranked(&self, netlink: &Netlink, index: u32) -> Result<Vec<Route>> {
        let led: BTreeSet<_> =
            self.routes.iter().filter(|own| own.leads()).map(SavedRoute::place).collect();
        let now = route::list(netlink, index)?;
        let leading: BTreeSet<_> =
            now.iter().filter(|own| own.leads()).map(SavedRoute::place).collect();
        let lost =
            now.iter().filter(|own| led.contains(&own.place()) && !leading.contains(&own.place()));
        Ok(lost.map(SavedRoute::summary).collect())
    }

    /// An address that had passed duplicate address detection can be used at once.
    pub fn give_addresses(&self, netlink: &Netlink, index: u32) -> Vec<Error> {
        // IPv4 puts a new address last, and IPv6 puts it first.
        let (ipv4, ipv6): (Vec<_>, Vec<_>) = self.addresses.iter().partition(|own| own.is_ipv4());
        let in_order = ipv4.into_iter().chain(ipv6.into_iter().rev());
        let added = in_order.map(|own| own.add(netlink, index, self.age()));
        [self.flush_if_relabelled(netlink, index)]
            .into_iter()
            .chain(added)
            .filter_map(Result::err)
            .collect()
    }

    /// Renaming an interface numbers the labels of its addresses, and no request changes a label.
    fn flush_if_relabelled(&self, netlink: &Netlink, index: u32) -> Result<()> {
        let labels: BTreeSet<_> = self.addresses.iter().map(SavedAddress::labelled).collect();
        let is_relabelled = |own: &SavedAddress| own.is_ipv4() && !labels.contains(&own.labelled());
        if address::list(netlink, index)?.iter().any(is_relabelled) {
            netlink.flush_addresses(index)?;
        }
        Ok(())
    }

    /// `moves` has each old index with its new one, since a route may have next hops on several
    /// interfaces. They must be up, and have their addresses.
    pub fn give_routes(&self, netlink: &Netlink, moves: &BTreeMap<u32, u32>) -> Vec<Error> {
        // The kernel refuses a gateway that it has no route to yet.
        let mut routes: Vec<_> = self.routes.iter().collect();
        routes.sort_by_key(|route| route.has_gateway());
        let added = routes.into_iter().map(|route| route.add(netlink, moves, self.age()));
        let mut failures: Vec<_> = added.filter_map(Result::err).collect();
        let index = moves.get(&self.index).copied().unwrap_or(self.index);
        failures.extend(self.delete_other_subnet_routes(netlink, index).err());
        failures
    }

    /// An address brings a route to its subnet, which an administrator may have deleted.
    fn delete_other_subnet_routes(&self, netlink: &Netlink, index: u32) -> Result<()> {
        let kept: BTreeSet<_> = self.routes.iter().map(SavedRoute::place).collect();
        let is_surplus = |route: &&SavedRoute| {
            self.was_up && route.is_subnet_route() && !kept.contains(&route.place())
        };
        route::list(netlink, index)?.iter().filter(is_surplus).try_for_each(|r| r.delete(netlink))
    }

    fn age(&self) -> u32 {
        uptime().saturating_sub(self.taken).try_into().unwrap_or(u32::MAX)
    }
}

impl Netlink {
    /// Removes every address of an interface.
    pub fn flush_addresses(&self, index: u32) -> Result<()> {
        address::list(self, index)?.iter().rev().try_for_each(|own| own.delete(self))
    }

    /// Makes those of `wanted` that another program gave the interface count as
    /// [our own](Netlink::own_routes), so that adding them leaves no second copy.
    pub fn adopt_routes(&self, index: u32, wanted: &BTreeSet<Route>) -> Result<()> {
        let is_wanted = |route: &&SavedRoute| route.plain().is_ok_and(|own| wanted.contains(&own));
        route::list(self, index)?.iter().filter(is_wanted).try_for_each(|route| route.adopt(self))
    }
}

fn uptime() -> u64 {
    clock_gettime(ClockId::Boottime).tv_sec.unsigned_abs()
}
