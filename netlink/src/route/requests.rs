//! The requests that add, delete, list and look up routes.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::entry::{Prefix, Route};
use crate::error::empty_on;
use crate::message::{Attributes, IPV4, IPV6, Message, Request, family_of};
use crate::{Error, Netlink, Result};

/// Marks the routes that we add. No routing daemon has this number; it is InfiniBand's ARP type.
pub(crate) const RTPROT_OURS: u8 = 32;
pub(crate) const RTAX_MTU: u16 = 2;
/// Marks an entry of the route cache, such as a path's MTU that ICMP has reported.
pub(crate) const RTM_F_CLONED: u32 = 0x200;
/// Asks for the table's own entry, and so fails if there is none.
const RTM_F_FIB_MATCH: u32 = 0x2000;
/// What a missing, an `unreachable`, a `prohibit` and a `blackhole` route give.
const NO_ROUTE: [i32; 4] = [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EACCES, libc::EINVAL];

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

/// Where the host sends a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextHop {
    /// To itself.
    Local,
    /// To all on a link.
    Broadcast,
    /// Out of an interface.
    Link {
        /// The interface.
        index: u32,
        /// The router, unless the destination is on the link.
        gateway: Option<IpAddr>,
    },
}

impl Netlink {
    /// Adds a route unless it exists. Other routes to the same network stay as they are; see
    /// [`Route::key`] for how to replace one.
    pub fn add_route(&self, index: u32, route: Route) -> Result<()> {
        let request =
            change(libc::RTM_NEWROUTE, index, route).flags(libc::NLM_F_CREATE | libc::NLM_F_APPEND);
        empty_on(&[libc::EEXIST], self.channel().execute(request))
            .map_err(Error::during(format_args!("add the route to {route}")))
    }

    /// Removes a route that [`Netlink::add_route`] gave, if it is still there.
    pub fn delete_route(&self, index: u32, route: Route) -> Result<()> {
        let mut request = change(libc::RTM_DELROUTE, index, route).flags(libc::NLM_F_ECHO);
        // IPv6 takes a request without a gateway to mean a route with any gateway.
        if route.to.address.is_ipv6() && route.via.is_none() {
            request = request.with_ip(libc::RTA_GATEWAY, Ipv6Addr::UNSPECIFIED.into());
        }
        let deleted = self.channel().get(request, |echo| parse_own(echo, index)?.pop());
        let deleted = empty_on(&[libc::ESRCH], deleted)
            .map_err(Error::during(format_args!("remove the route to {route}")))?;
        // IPv4 takes the metric 0 to mean any. If the route had gone already, the kernel may
        // therefore have deleted another of ours, which is put back.
        match deleted {
            Some(other) if other.key() != route.key() => self.add_route(index, other),
            _ => Ok(()),
        }
    }

    /// The routes that [`Netlink::add_route`] gave an interface, in this run or another, in every
    /// table. They are as the kernel has them now: IPv6 drops a route's `src` when that address
    /// goes, and moves its `mtu` with the interface's.
    ///
    /// IPv6 joins routes that differ only in their next hop, and then reports the owner, `src` and
    /// `mtu` of the first alone. The later ones are listed without these, whoever added them.
    /// [`Netlink::delete_route`] never removes another's route.
    pub fn own_routes(&self, index: u32) -> Result<Vec<Route>> {
        let mut routes = Vec::new();
        for (family, protocol) in [(IPV4, RTPROT_OURS), (IPV6, libc::RTPROT_UNSPEC)] {
            let header = RouteHeader { family, protocol, ..RouteHeader::default() };
            let request = Request::new(libc::RTM_GETROUTE, header).with(libc::RTA_OIF, &index);
            // A kernel without IPv6 answers with every other family.
            let found = self.channel().dump(request, |message| {
                let (header, _) = message.split::<RouteHeader>()?;
                parse_own(message, index).filter(|own| header.family == family && !own.is_empty())
            });
            let found = empty_on(&[libc::EOPNOTSUPP, libc::ENODEV], found)
                .map_err(Error::during(format_args!("list the routes of interface {index}")))?;
            routes.extend(found.into_iter().flatten());
        }
        Ok(routes)
    }

    /// The next hop to `destination`, as `ip route get` shows it. With `through`, only the routes
    /// of that interface count.
    pub fn next_hop(&self, destination: IpAddr, through: Option<u32>) -> Result<Option<NextHop>> {
        let look_up = |flags| {
            let destination_len = if destination.is_ipv4() { 32 } else { 128 };
            let family = family_of(destination);
            let header = RouteHeader { family, destination_len, flags, ..RouteHeader::default() };
            let request = Request::new(libc::RTM_GETROUTE, header)
                .with_ip(libc::RTA_DST, destination)
                .with(libc::RTA_OIF, &through.unwrap_or(0));
            empty_on(&NO_ROUTE, self.channel().get(request, parse_next_hop))
                .map_err(Error::during(format_args!("look up the route to {destination}")))
        };
        // Given an interface and no route, IPv4 would assume that the destination is on the link.
        if through.is_some() && look_up(RTM_F_FIB_MATCH)?.is_none() {
            return Ok(None);
        }
        look_up(0)
    }
}

fn change(kind: u16, index: u32, route: Route) -> Request {
    let Route { to, via, metric, table, src, mtu } = route.normalized();
    let header = RouteHeader {
        family: family_of(to.address),
        destination_len: to.len,
        protocol: RTPROT_OURS,
        scope: if via.is_some() { libc::RT_SCOPE_UNIVERSE } else { libc::RT_SCOPE_LINK },
        kind: libc::RTN_UNICAST,
        ..RouteHeader::default()
    };
    // `RTA_TABLE` overrides the header's field, which is too small for a table above 255.
    let mut request = Request::new(kind, header)
        .with_ip(libc::RTA_DST, to.address)
        .with(libc::RTA_OIF, &index)
        .with(libc::RTA_TABLE, &table.unwrap_or(Route::MAIN_TABLE))
        .with(libc::RTA_PRIORITY, &metric.unwrap_or(route.default_metric()));
    if let Some(via) = via {
        request = request.with_ip(libc::RTA_GATEWAY, via);
    }
    if let Some(src) = src {
        request = request.with_ip(libc::RTA_PREFSRC, src);
    }
    if let Some(mtu) = mtu {
        request = request.nested(libc::RTA_METRICS, |metrics| metrics.with(RTAX_MTU, &mtu));
    }
    request
}

impl Route {
    /// `any` is the unspecified address of the route's family.
    pub(crate) fn from_parts(header: RouteHeader, attributes: Attributes<'_>, any: IpAddr) -> Self {
        let address = attributes.ip(libc::RTA_DST).unwrap_or(any);
        Self {
            to: Prefix { address, len: header.destination_len },
            via: attributes.ip(libc::RTA_GATEWAY),
            metric: attributes.get(libc::RTA_PRIORITY),
            table: Some(attributes.get(libc::RTA_TABLE).unwrap_or(header.table.into())),
            src: attributes.ip(libc::RTA_PREFSRC),
            mtu: attributes.nested(libc::RTA_METRICS).get(RTAX_MTU),
        }
        .normalized()
    }
}

/// Our routes through `index` in one message. A kernel before 4.20 ignores a dump's filters, so
/// they are applied here too.
fn parse_own(message: Message<'_>, index: u32) -> Option<Vec<Route>> {
    let (header, attributes) = message.split::<RouteHeader>()?;
    let any = match header.family {
        _ if header.flags & RTM_F_CLONED != 0 => return None,
        IPV4 => Ipv4Addr::UNSPECIFIED.into(),
        IPV6 => Ipv6Addr::UNSPECIFIED.into(),
        _ => return None,
    };
    let route = Route::from_parts(header, attributes, any);
    let is_ours = header.protocol == RTPROT_OURS;
    if let Some(interface) = attributes.get::<u32>(libc::RTA_OIF) {
        return (is_ours && interface == index).then(|| vec![route]);
    }
    let mut routes = Vec::new();
    for (place, (interface, hop)) in attributes.next_hops(libc::RTA_MULTIPATH).enumerate() {
        let is_first = place == 0;
        if header.family == IPV6 && interface == index && (is_ours || !is_first) {
            let shared = if is_first { route } else { route.key() };
            routes.push(Route { via: hop.ip(libc::RTA_GATEWAY), ..shared });
        }
    }
    Some(routes)
}

fn parse_next_hop(message: Message<'_>) -> Option<NextHop> {
    let (header, attributes) = message.split::<RouteHeader>()?;
    match header.kind {
        libc::RTN_LOCAL | libc::RTN_ANYCAST => Some(NextHop::Local),
        libc::RTN_BROADCAST | libc::RTN_MULTICAST => Some(NextHop::Broadcast),
        libc::RTN_UNICAST => Some(NextHop::Link {
            index: attributes.get(libc::RTA_OIF).unwrap_or(0),
            gateway: attributes.ip(libc::RTA_GATEWAY),
        }),
        _ => None,
    }
}
