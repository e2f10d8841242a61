//! A route as a value, and when two of them are the same to the kernel.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::Cidr;

/// The metric that the kernel gives an IPv6 route that names none, or names 0.
const IPV6_DEFAULT_METRIC: u32 = 1024;

/// A network, as in `10.1.0.0/16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Prefix {
    /// Its first address.
    pub address: IpAddr,
    /// How many leading bits name it; 0 for a default route.
    pub len: u8,
}

impl Prefix {
    /// The network of this length that `address` is in.
    pub fn of(address: IpAddr, len: u8) -> Self {
        let bits = u32::from(len);
        let address = match address {
            IpAddr::V4(ip) => (ip & Ipv4Addr::from_bits(!u32::MAX.unbounded_shr(bits))).into(),
            IpAddr::V6(ip) => (ip & Ipv6Addr::from_bits(!u128::MAX.unbounded_shr(bits))).into(),
        };
        Self { address, len }
    }

    /// Whether `address` is in the network.
    pub fn contains(self, address: IpAddr) -> bool {
        Self::of(address, self.len) == self
    }
}

/// An entry of a routing table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Route {
    /// The destination.
    pub to: Prefix,
    /// The gateway, unless the destination is on the link.
    pub via: Option<IpAddr>,
    /// The lowest one wins. `None` is the kernel's default.
    pub metric: Option<u32>,
    /// The routing table. This crate takes `None` for the main one.
    pub table: Option<u32>,
    /// The preferred source address, which the host must have.
    pub src: Option<IpAddr>,
    /// The path's MTU, in place of the interface's.
    pub mtu: Option<u32>,
}

impl Route {
    /// The number of the table `main`.
    pub const MAIN_TABLE: u32 = libc::RT_TABLE_MAIN as u32;
    /// The number of the table `default`, which the kernel's rules consult after `main`.
    pub const DEFAULT_TABLE: u32 = libc::RT_TABLE_DEFAULT as u32;
    /// The number of the table `local`, which they consult first.
    pub const LOCAL_TABLE: u32 = libc::RT_TABLE_LOCAL as u32;

    /// The route to a network on the link, with every default.
    pub fn new(to: Prefix) -> Self {
        Self { to, via: None, metric: None, table: None, src: None, mtu: None }
    }

    /// The same route as [`own_routes`](crate::Netlink::own_routes) lists it, with `None` for the
    /// default metric and for the main table.
    pub fn normalized(self) -> Self {
        Self {
            metric: self.metric.filter(|&metric| metric != 0 && metric != self.default_metric()),
            table: self.table.filter(|&table| table != Self::MAIN_TABLE),
            ..self
        }
    }

    /// What identifies the route among those of its interface: all but `src` and `mtu`.
    ///
    /// Delete a route before you add another with the same key. IPv6 would take the new one for a
    /// duplicate, and IPv4 would keep both and go on using the old one.
    pub fn key(self) -> Self {
        Self { src: None, mtu: None, ..self.normalized() }
    }

    /// Whether the kernel would find its gateway, if it has one, on an interface with these
    /// addresses and routes. It looks in the route's own table, and then where the default rules say.
    pub fn has_gateway_on_link(self, addresses: &[Cidr], routes: &[Self]) -> bool {
        let Some(via) = self.via else { return true };
        let is_consulted = |table: Option<u32>| match table {
            None | Some(Self::LOCAL_TABLE) => true,
            Some(Self::DEFAULT_TABLE) if via.is_ipv4() => true,
            table => table == self.table,
        };
        let on_link = routes.iter().filter(|route| route.via.is_none());
        let on_link = on_link.filter(|route| is_consulted(route.normalized().table));
        let mut networks =
            on_link.map(|route| route.to).chain(addresses.iter().map(|a| a.subnet()));
        matches!(via, IpAddr::V6(ip) if ip.is_unicast_link_local())
            || networks.any(|network| network.contains(via))
    }

    pub(super) fn default_metric(self) -> u32 {
        if self.to.address.is_ipv6() { IPV6_DEFAULT_METRIC } else { 0 }
    }
}

impl fmt::Display for Prefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.address, self.len)
    }
}

/// Prints as `ip route` does.
impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.to)?;
        self.via.iter().try_for_each(|via| write!(f, " via {via}"))?;
        self.table.iter().try_for_each(|table| write!(f, " table {table}"))?;
        self.src.iter().try_for_each(|src| write!(f, " src {src}"))?;
        self.metric.iter().try_for_each(|metric| write!(f, " metric {metric}"))?;
        self.mtu.iter().try_for_each(|mtu| write!(f, " mtu {mtu}"))
    }
}
