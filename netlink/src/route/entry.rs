//! A route as a value, and when two of them are the same to the kernel.

use std::fmt;
use std::net::IpAddr;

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
