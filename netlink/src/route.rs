//! Unicast routes through one interface, in the main table (`linux/rtnetlink.h`).

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::empty_on;
use crate::message::{IPV4, IPV6, Message, Request, family_of};
use crate::{Error, Netlink, Result};

/// Marks the routes that we add. No routing daemon has this number; it is InfiniBand's ARP type.
const RTPROT_OURS: u8 = 32;
/// The metric that the kernel gives an IPv6 route that names none, or names 0.
const IPV6_DEFAULT_METRIC: u32 = 1024;

/// `struct rtmsg`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RouteHeader {
    pub family: u8,
    pub destination_len: u8,
    pub source_len: u8,
    pub tos: u8,
    pub table: u8,
    pub protocol: u8,
    pub scope: u8,
    pub kind: u8,
    pub flags: u32,
}

/// A network, as in `10.1.0.0/16`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Prefix {
    /// Its first address.
    pub address: IpAddr,
    /// How many leading bits name it; 0 for a default route.
    pub len: u8,
}

/// A way to a network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Route {
    /// The destination.
    pub to: Prefix,
    /// The gateway, unless the destination is on the link.
    pub via: Option<IpAddr>,
    /// The lowest one wins. `None` is the kernel's default.
    pub metric: Option<u32>,
}

impl Netlink {
    /// Adds a route unless it exists. Other routes to the same network stay as they are.
    pub fn add_route(&self, index: u32, route: Route) -> Result<()> {
        let request =
            change(libc::RTM_NEWROUTE, index, route).flags(libc::NLM_F_CREATE | libc::NLM_F_APPEND);
        empty_on(&[libc::EEXIST], self.channel().execute(request))
            .map_err(Error::during(format_args!("add the route to {route}")))
    }

    /// Removes a route that [`Netlink::add_route`] gave, if it is still there.
    pub fn delete_route(&self, index: u32, route: Route) -> Result<()> {
        empty_on(&[libc::ESRCH], self.channel().execute(change(libc::RTM_DELROUTE, index, route)))
            .map_err(Error::during(format_args!("remove the route to {route}")))
    }

    /// The routes that [`Netlink::add_route`] gave an interface, in this run or another.
    pub fn own_routes(&self, index: u32) -> Result<Vec<Route>> {
        let mut routes = Vec::new();
        for family in [IPV4, IPV6] {
            let header = RouteHeader { family, protocol: RTPROT_OURS, ..RouteHeader::default() };
            let request = Request::new(libc::RTM_GETROUTE, header).with(libc::RTA_OIF, &index);
            let found = self.channel().dump(request, |message| parse(message, family, index));
            routes
                .extend(empty_on(&[libc::EOPNOTSUPP, libc::ENODEV], found).map_err(
                    Error::during(format_args!("list the routes of interface {index}")),
                )?);
        }
        Ok(routes)
    }
}

impl Route {
    /// The same route as the kernel lists it, in which its default metric is `None`.
    pub fn normalized(self) -> Self {
        let is_default =
            |metric| metric == 0 || (self.to.address.is_ipv6() && metric == IPV6_DEFAULT_METRIC);
        Self { metric: self.metric.filter(|&metric| !is_default(metric)), ..self }
    }
}

fn change(kind: u16, index: u32, Route { to, via, metric }: Route) -> Request {
    let header = RouteHeader {
        family: family_of(to.address),
        destination_len: to.len,
        table: libc::RT_TABLE_MAIN,
        protocol: RTPROT_OURS,
        scope: if via.is_some() { libc::RT_SCOPE_UNIVERSE } else { libc::RT_SCOPE_LINK },
        kind: libc::RTN_UNICAST,
        ..RouteHeader::default()
    };
    let metric = metric.unwrap_or(if to.address.is_ipv6() { IPV6_DEFAULT_METRIC } else { 0 });
    let request = Request::new(kind, header)
        .with_ip(libc::RTA_DST, to.address)
        .with(libc::RTA_OIF, &index)
        .with(libc::RTA_PRIORITY, &metric);
    via.into_iter().fold(request, |request, via| request.with_ip(libc::RTA_GATEWAY, via))
}

/// A kernel before 4.20 ignores a dump's filters, so they are applied here too.
fn parse(message: Message<'_>, family: u8, index: u32) -> Option<Route> {
    let (header, attributes) = message.split::<RouteHeader>()?;
    let is_ours = (header.family, header.table, header.protocol)
        == (family, libc::RT_TABLE_MAIN, RTPROT_OURS)
        && attributes.get(libc::RTA_OIF) == Some(index);
    let any =
        if family == IPV4 { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    let address = attributes.ip(libc::RTA_DST).unwrap_or(any);
    let route = Route {
        to: Prefix { address, len: header.destination_len },
        via: attributes.ip(libc::RTA_GATEWAY),
        metric: attributes.get(libc::RTA_PRIORITY),
    };
    is_ours.then(|| route.normalized())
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
        self.metric.iter().try_for_each(|metric| write!(f, " metric {metric}"))
    }
}
