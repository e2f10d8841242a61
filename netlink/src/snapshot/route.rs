//! A route with all its attributes.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::error::empty_on;
use crate::message::{Attributes, IPV4, IPV6, Message, Request};
use crate::route::{RTAX_MTU, RTM_F_CLONED, RTPROT_OURS, RouteHeader};
use crate::{Error, Netlink, Prefix, Result, Route};

const RTA_VIA: u16 = 18;
const RTA_PREF: u16 = 20;
const RTA_ENCAP: u16 = 22;
const RTA_EXPIRES: u16 = 23;
const RTA_NH_ID: u16 = 30;
const RTPROT_RA: u8 = 9;
const RTPROT_DHCP: u8 = 16;
/// Those of GateD, MRT, zebra, BIRD, XORP, keepalived, Babel, Open/R, BGP, IS-IS, OSPF, RIP and EIGRP.
const RTPROT_ROUTING_DAEMONS: [u8; 13] = [8, 10, 11, 12, 14, 18, 42, 99, 186, 187, 188, 189, 192];
/// The metric of the routes that IPv6 gives each interface.
const IPV6_LINK_METRIC: u32 = 256;
/// The next hop's interface is down.
const RTNH_F_DEAD: u8 = 1;
/// The one flag of a next hop that a request can set.
const RTNH_F_ONLINK: u8 = 4;
/// The unit of a route's remaining lifetime is `USER_HZ`.
const TICKS_PER_SECOND: i32 = 100;

/// `struct rtnexthop`, which its own attributes follow.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct NextHopHeader {
    len: u16,
    flags: u8,
    weight: u8,
    index: u32,
}

/// A route as the kernel has listed it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedRoute {
    /// The body of its `RTM_NEWROUTE` message.
    body: Vec<u8>,
    /// Whether it came before all others with its table, destination and metric, and so was the one
    /// in use. Two rails in one subnet have such routes.
    is_first: bool,
}

pub(super) fn list(netlink: &Netlink, index: u32) -> Result<Vec<SavedRoute>> {
    let mut routes = Vec::new();
    for family in [IPV4, IPV6] {
        let request =
            Request::new(libc::RTM_GETROUTE, RouteHeader { family, ..Default::default() });
        let last_place = Cell::new(None);
        let parse = |message: Message<'_>| {
            let (header, _) = message.split::<RouteHeader>()?;
            let mut route = SavedRoute { body: message.body().into(), is_first: true };
            route.is_first = last_place.replace(Some(route.place())) != Some(route.place());
            // These come with an address, and their order does not matter.
            let is_local = ![libc::RTN_UNICAST, libc::RTN_BROADCAST].contains(&header.kind)
                && route.is_automatic();
            let is_listed = header.family == family && header.flags & RTM_F_CLONED == 0;
            (is_listed && !is_local && route.interfaces().any(|own| own == index)).then_some(route)
        };
        let found = empty_on(&[libc::EOPNOTSUPP], netlink.channel().dump(request, parse));
        routes.extend(found.map_err(Error::during("list the routes"))?);
    }
    Ok(routes)
}

impl SavedRoute {
    fn parts(&self) -> (RouteHeader, Attributes<'_>) {
        Attributes::after(&self.body).unwrap_or_default()
    }

    /// As much of it as a [`Route`] can say, [normalized](Route::normalized).
    pub fn summary(&self) -> Route {
        let (header, attributes) = self.parts();
        let any = if header.family == IPV4 {
            Ipv4Addr::UNSPECIFIED.into()
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        Route::from_parts(header, attributes, any)
    }

    /// The same route as a [`Route`], or else what it has that one cannot hold.
    pub fn plain(&self) -> std::result::Result<Route, &'static str> {
        let (header, attributes) = self.parts();
        let usual = [
            libc::RTA_DST,
            libc::RTA_OIF,
            libc::RTA_GATEWAY,
            libc::RTA_PRIORITY,
            libc::RTA_PREFSRC,
            libc::RTA_METRICS,
            libc::RTA_TABLE,
            libc::RTA_CACHEINFO,
            RTA_PREF,
        ];
        let mut options = attributes.nested(libc::RTA_METRICS).all();
        let extras = [
            ("several next hops", attributes.bytes(libc::RTA_MULTIPATH).is_some()),
            ("a nexthop object", self.has_nexthop_object()),
            ("a type other than unicast", header.kind != libc::RTN_UNICAST),
            ("`from` or `tos`", header.source_len != 0 || header.tos != 0),
            ("`onlink`", header.flags & u32::from(RTNH_F_ONLINK) != 0),
            ("`pref`", attributes.get::<u8>(RTA_PREF).is_some_and(|preference| preference != 0)),
            ("an option other than `mtu`", options.any(|(kind, _)| kind != RTAX_MTU)),
            ("a rare attribute", attributes.all().any(|(kind, _)| !usual.contains(&kind))),
        ];
        extras
            .into_iter()
            .find(|&(_, is_there)| is_there)
            .map_or(Ok(self.summary()), |own| Err(own.0))
    }

    /// Whether its [summary](Self::summary) would send the same packets to the same next hop.
    pub fn is_summary_equivalent(&self) -> bool {
        let (header, attributes) = self.parts();
        let other_ways = [libc::RTA_MULTIPATH, RTA_VIA, RTA_ENCAP];
        (header.kind, header.source_len, header.tos) == (libc::RTN_UNICAST, 0, 0)
            && other_ways.into_iter().all(|kind| attributes.bytes(kind).is_none())
    }

    /// Whether it is the route to link-local or to multicast addresses, which every interface gets.
    /// Older kernels do not mark the latter as their own.
    pub fn comes_with_ipv6(&self) -> bool {
        let Route { to, via, metric, .. } = self.summary();
        let IpAddr::V6(ip) = to.address else { return false };
        via.is_none()
            && (self.is_automatic() || metric == Some(IPV6_LINK_METRIC))
            && ((ip.is_multicast() && to.len == 8) || (ip.is_unicast_link_local() && to.len == 64))
    }

    /// Whether it stays until somebody deletes it, and is neither a routing daemon's nor IPv6's own.
    pub fn is_static(&self) -> bool {
        let is_routed = RTPROT_ROUTING_DAEMONS.contains(&self.parts().0.protocol);
        !(is_routed || self.is_learned() || self.comes_with_ipv6())
    }

    /// Whether its destination is a broadcast address.
    pub fn is_broadcast(&self) -> bool {
        self.parts().0.kind == libc::RTN_BROADCAST
    }

    /// Whether the kernel has made it for an address.
    pub fn is_automatic(&self) -> bool {
        self.parts().0.protocol == libc::RTPROT_KERNEL
    }

    /// Whether it comes from a router's advertisement or from a lease, or expires otherwise.
    pub fn is_learned(&self) -> bool {
        [RTPROT_RA, RTPROT_DHCP].contains(&self.parts().0.protocol) || self.lifetime().is_some()
    }

    /// Whether it names its next hop by an id. The copy that is given has the next hop itself.
    pub fn has_nexthop_object(&self) -> bool {
        self.parts().1.bytes(RTA_NH_ID).is_some()
    }

    /// Whether one of its next hops is on an interface that is down. The copy that is given lacks that.
    pub fn has_dead_hop(&self) -> bool {
        self.raw_hops().any(|(hop, _)| hop.flags & RTNH_F_DEAD != 0)
    }

    /// Its gateways on one interface.
    pub fn gateways(&self, index: u32) -> impl Iterator<Item = IpAddr> {
        let own = self.next_hops().filter(move |&(interface, _)| interface == index);
        own.filter_map(|(_, hop)| hop.ip(libc::RTA_GATEWAY))
    }

    fn next_hops(&self) -> impl Iterator<Item = (u32, Attributes<'_>)> {
        let (_, attributes) = self.parts();
        let only = attributes.get(libc::RTA_OIF).map(|index| (index, attributes));
        only.into_iter().chain(attributes.next_hops(libc::RTA_MULTIPATH))
    }

    fn interfaces(&self) -> impl Iterator<Item = u32> {
        self.next_hops().map(|(index, _)| index)
    }

    pub(super) fn has_gateway(&self) -> bool {
        self.next_hops()
            .any(|(_, hop)| hop.bytes(libc::RTA_GATEWAY).or(hop.bytes(RTA_VIA)).is_some())
    }

    pub(super) fn place(&self) -> (Option<u32>, Prefix, Option<u32>) {
        let Route { table, to, metric, .. } = self.summary();
        (table, to, metric)
    }

    pub(super) fn is_subnet_route(&self) -> bool {
        self.is_automatic() && !self.is_on_every_link()
    }

    /// Every interface with a carrier has the link-local prefix and that of multicast.
    fn is_on_every_link(&self) -> bool {
        let to = self.summary().to.address;
        matches!(to, IpAddr::V6(ip) if ip.is_unicast_link_local() || ip.is_multicast())
    }

    /// In seconds, if it expires.
    fn lifetime(&self) -> Option<u32> {
        let ([_, _, ticks], _) =
            <[i32; 3]>::read_from_prefix(self.parts().1.bytes(libc::RTA_CACHEINFO)?).ok()?;
        (ticks != 0).then(|| (ticks / TICKS_PER_SECOND).try_into().unwrap_or(0))
    }

    /// Whether it is the one in use among the routes that are like it.
    pub(super) fn leads(&self) -> bool {
        self.is_first && !self.is_on_every_link()
    }

    pub(super) fn limit_mtu(&mut self, limit: u32) {
        let (header, attributes) = self.parts();
        let options = attributes.nested(libc::RTA_METRICS);
        if options.get::<u32>(RTAX_MTU).is_some_and(|mtu| mtu > limit) {
            let limited =
                |list: Request| list.with_all(options, &[RTAX_MTU]).with(RTAX_MTU, &limit);
            let others = Request::new(0, header).with_all(attributes, &[libc::RTA_METRICS]);
            self.body = others.nested(libc::RTA_METRICS, limited).into_body();
        }
    }

    fn set_protocol(&mut self, protocol: u8) {
        RouteHeader { protocol, ..self.parts().0 }.write_to_prefix(&mut self.body).ok();
    }

    pub(super) fn disown(&mut self) {
        if self.parts().0.protocol == RTPROT_OURS {
            self.set_protocol(libc::RTPROT_BOOT);
        }
    }

    pub(super) fn adopt(&self, netlink: &Netlink) -> Result<()> {
        if self.is_automatic() || self.parts().0.protocol == RTPROT_OURS {
            return Ok(());
        }
        let mut own = self.clone();
        own.set_protocol(RTPROT_OURS);
        self.delete(netlink).and_then(|()| own.add(netlink, &BTreeMap::new(), 0))
    }

    /// Does nothing if its lifetime has ended within `age` seconds.
    pub(super) fn add(
        &self,
        netlink: &Netlink,
        moves: &BTreeMap<u32, u32>,
        age: u32,
    ) -> Result<()> {
        // The kernel keeps routes that it would no longer accept.
        self.add_as_it_is(netlink, moves, age)
            .or_else(|why| self.acceptable().add_as_it_is(netlink, moves, age).or(Err(why)))
    }

    /// The route without its dead next hops, and with `onlink` for a gateway that has no route.
    fn acceptable(&self) -> Self {
        let (mut header, attributes) = self.parts();
        let mut hops = Vec::<u8>::new();
        for (hop, rest) in self.raw_hops().filter(|(hop, _)| hop.flags & RTNH_F_DEAD == 0) {
            hops.extend(hop.as_bytes().iter().chain(rest));
        }
        if attributes.bytes(libc::RTA_GATEWAY).is_some() {
            header.flags |= u32::from(RTNH_F_ONLINK);
        }
        let mut copy = Request::new(0, header).with_all(attributes, &[libc::RTA_MULTIPATH]);
        if !hops.is_empty() {
            copy = copy.with(libc::RTA_MULTIPATH, &hops[..]);
        }
        Self { body: copy.into_body(), ..*self }
    }

    fn add_as_it_is(&self, netlink: &Netlink, moves: &BTreeMap<u32, u32>, age: u32) -> Result<()> {
        let (header, attributes) = self.parts();
        let lifetime = self.lifetime().map(|seconds| seconds.saturating_sub(age));
        if lifetime == Some(0) {
            return Ok(());
        }
        // The kernel would take the copy for a rival of the route that the next advertisement
        // gives, and drop both. Behind that route, it serves until then.
        let step_back = u32::from(header.protocol == RTPROT_RA && lifetime.is_some());
        let add = |position| {
            let mut request = self.request(libc::RTM_NEWROUTE, moves, step_back);
            if let Some(seconds) = lifetime {
                request = request.with(RTA_EXPIRES, &seconds);
            }
            netlink.channel().execute(request.flags(libc::NLM_F_CREATE | position))
        };
        let outcome = if attributes.bytes(libc::RTA_MULTIPATH).is_some() {
            // The old route is still there if another of its next hops is.
            add(libc::NLM_F_REPLACE)
        } else if header.family == IPV4 && self.is_first {
            // With no flag IPv4 puts a route first, but one that came with an address is last.
            if self.is_automatic() {
                netlink.channel().execute(self.request(libc::RTM_DELROUTE, moves, 0)).ok();
            }
            add(0)
        } else {
            add(libc::NLM_F_APPEND)
        };
        empty_on(&[libc::EEXIST], outcome)
            .map_err(Error::during(format_args!("add the route {self}")))
    }

    pub(super) fn delete(&self, netlink: &Netlink) -> Result<()> {
        let request = self.request(libc::RTM_DELROUTE, &BTreeMap::new(), 0);
        empty_on(&[libc::ESRCH], netlink.channel().execute(request))
            .map_err(Error::during(format_args!("remove the route {self}")))
    }

    /// The route through other interfaces, without what only a listing has.
    fn request(&self, kind: u16, moves: &BTreeMap<u32, u32>, step_back: u32) -> Request {
        let (header, attributes) = self.parts();
        let moved = |index| moves.get(&index).copied().unwrap_or(index);
        let header = RouteHeader { flags: header.flags & u32::from(RTNH_F_ONLINK), ..header };
        let rewritten = [
            libc::RTA_OIF,
            libc::RTA_MULTIPATH,
            libc::RTA_PRIORITY,
            libc::RTA_CACHEINFO,
            RTA_NH_ID,
        ];
        let metric = attributes.get(libc::RTA_PRIORITY).unwrap_or(0_u32).saturating_add(step_back);
        let mut request = Request::new(kind, header)
            .with_all(attributes, &rewritten)
            .with(libc::RTA_PRIORITY, &metric);
        if let Some(index) = attributes.get(libc::RTA_OIF) {
            request = request.with(libc::RTA_OIF, &moved(index));
        }
        let mut hops = Vec::<u8>::new();
        for (hop, rest) in self.raw_hops() {
            let hop =
                NextHopHeader { flags: hop.flags & RTNH_F_ONLINK, index: moved(hop.index), ..hop };
            hops.extend(hop.as_bytes().iter().chain(rest));
        }
        if hops.is_empty() { request } else { request.with(libc::RTA_MULTIPATH, &hops[..]) }
    }

    /// Each of several next hops, with the bytes of its attributes.
    fn raw_hops(&self) -> impl Iterator<Item = (NextHopHeader, &[u8])> {
        let mut rest = self.parts().1.bytes(libc::RTA_MULTIPATH).unwrap_or_default();
        std::iter::from_fn(move || {
            let (hop, _) = NextHopHeader::read_from_prefix(rest).ok()?;
            let own;
            (own, rest) = rest.split_at_checked(usize::from(hop.len).next_multiple_of(4))?;
            Some((hop, own.get(size_of_val(&hop)..)?))
        })
    }
}

impl fmt::Display for SavedRoute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.summary().fmt(f)
    }
}
