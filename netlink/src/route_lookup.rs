//! Which way the host would send to an address, as `ip route get` shows it.

use std::net::IpAddr;

use crate::error::empty_on;
use crate::message::{Message, Request, family_of};
use crate::route::RouteHeader;
use crate::{Error, Netlink, Result};

/// Asks for the table's own entry, and so fails if there is none.
const RTM_F_FIB_MATCH: u32 = 0x2000;
/// What a missing, an `unreachable`, a `prohibit` and a `blackhole` route give.
const NO_ROUTE: [i32; 4] = [libc::ENETUNREACH, libc::EHOSTUNREACH, libc::EACCES, libc::EINVAL];

/// Where the host sends a packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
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
    /// The next hop to `destination`, among the routes of one interface if `through` names it.
    pub fn next_hop(&self, destination: IpAddr, through: Option<u32>) -> Result<Option<NextHop>> {
        let look_up = |flags| {
            let destination_len = if destination.is_ipv4() { 32 } else { 128 };
            let family = family_of(destination);
            let header = RouteHeader { family, destination_len, flags, ..RouteHeader::default() };
            let request = Request::new(libc::RTM_GETROUTE, header)
                .with_ip(libc::RTA_DST, destination)
                .with(libc::RTA_OIF, &through.unwrap_or(0));
            empty_on(&NO_ROUTE, self.channel().get(request, parse))
                .map_err(Error::during(format_args!("look up the route to {destination}")))
        };
        // Given an interface and no route, IPv4 would assume that the destination is on the link.
        if through.is_some() && look_up(RTM_F_FIB_MATCH)?.is_none() {
            return Ok(None);
        }
        look_up(0)
    }
}

fn parse(message: Message<'_>) -> Option<NextHop> {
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
