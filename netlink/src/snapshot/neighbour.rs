//! A neighbour with a link-layer address of any length.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::error::empty_on;
use crate::message::{Message, Request, family_of};
use crate::neighbour::NeighbourHeader;
use crate::{Error, Netlink, Result};

/// The unit of an entry's ages is `USER_HZ`.
const TICKS_PER_SECOND: u32 = 100;

/// An entry of an interface's ARP or neighbour discovery cache.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SavedNeighbour {
    /// Its IP address.
    pub ip: IpAddr,
    /// Its link-layer address, which a proxy entry lacks.
    pub address: Vec<u8>,
    /// Where the entry is from.
    pub kind: NeighbourKind,
    /// Whether it has said that it routes IPv6.
    pub is_router: bool,
}

/// Where a neighbour's entry is from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum NeighbourKind {
    /// The link has told the host.
    Learned {
        /// How many seconds ago the entry was last confirmed or changed.
        age: u32,
        /// Whether the neighbour has lately shown that it hears the host.
        is_reachable: bool,
    },
    /// An administrator has entered it.
    Permanent,
    /// The host answers for this address.
    Proxy,
}

impl SavedNeighbour {
    /// The unicast neighbours of an interface that have an address, and its proxy entries.
    pub fn list(netlink: &Netlink, index: u32) -> Result<Vec<Self>> {
        let mut all = Vec::new();
        for flags in [0, libc::NTF_PROXY] {
            let request =
                Request::new(libc::RTM_GETNEIGH, NeighbourHeader { flags, ..Default::default() })
                    .with(libc::NDA_IFINDEX, &index);
            let found = netlink.channel().dump(request, |message| Self::parse(message, index));
            all.extend(
                found.map_err(Error::during(format_args!("list the neighbours of {index}")))?,
            );
        }
        Ok(all)
    }

    fn parse(message: Message<'_>, index: u32) -> Option<Self> {
        let (header, attributes) = message.split::<NeighbourHeader>()?;
        let address = attributes.bytes(libc::NDA_LLADDR).unwrap_or_default().to_vec();
        let kind = if header.flags & libc::NTF_PROXY != 0 {
            NeighbourKind::Proxy
        } else if address.is_empty() || header.state == libc::NUD_NOARP {
            // The entries of broadcast and multicast addresses need no resolution.
            return None;
        } else if header.state == libc::NUD_PERMANENT {
            NeighbourKind::Permanent
        } else {
            let [confirmed, _, updated, _] = attributes.get::<[u32; 4]>(libc::NDA_CACHEINFO)?;
            let age = confirmed.min(updated) / TICKS_PER_SECOND;
            NeighbourKind::Learned { age, is_reachable: header.state == libc::NUD_REACHABLE }
        };
        let (ip, is_router) = (attributes.ip(libc::NDA_DST)?, header.flags & libc::NTF_ROUTER != 0);
        (header.index == index).then_some(Self { ip, address, kind, is_router })
    }

    /// Enters it on an interface, where it ends a resolution that is under way. A learned one is
    /// stale, so the host uses it and then checks it.
    pub fn give(&self, netlink: &Netlink, index: u32) -> Result<()> {
        let router = if self.is_router { libc::NTF_ROUTER } else { 0 };
        let (state, flags) = match self.kind {
            NeighbourKind::Learned { .. } => (libc::NUD_STALE, router),
            NeighbourKind::Permanent => (libc::NUD_PERMANENT, router),
            NeighbourKind::Proxy => (libc::NUD_PERMANENT, libc::NTF_PROXY),
        };
        let header = NeighbourHeader {
            family: family_of(self.ip),
            index,
            state,
            flags,
            ..Default::default()
        };
        // Without this flag, an address that the host has learned meanwhile stays.
        let replace = if self.kind == NeighbourKind::Permanent { libc::NLM_F_REPLACE } else { 0 };
        let mut request = Request::new(libc::RTM_NEWNEIGH, header)
            .with_ip(libc::NDA_DST, self.ip)
            .flags(libc::NLM_F_CREATE | replace);
        if self.kind != NeighbourKind::Proxy {
            request = request.with(libc::NDA_LLADDR, &self.address[..]);
        }
        // A full cache only costs a resolution.
        empty_on(&[libc::ENOBUFS], netlink.channel().execute(request))
            .map_err(Error::during(format_args!("add the neighbour {}", self.ip)))
    }
}
