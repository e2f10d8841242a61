//! What the interface's IPv6 addresses and DHCP identifier are made from.

use std::net::Ipv6Addr;

use datapath::{ClientId, macs};
use netlink::Cidr;
use wire::{Guid, Mac, ipoib};

use super::tap::HostState;
use crate::config::DhcpClientId;

const LINK_LOCAL_PREFIX: u128 = 0xfe80 << 112;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    /// The port's GUID, as for ib0 (RFC 4391, 8).
    Port(Guid),
    /// Our own MAC, because the kernel uses the GUID on the same link.
    BesideKernel(Mac),
}

impl Identity {
    pub fn link_local(self) -> Ipv6Addr {
        match self {
            Self::Port(guid) => {
                Ipv6Addr::from_bits(LINK_LOCAL_PREFIX | u128::from(ipoib::interface_id(guid)))
            }
            Self::BesideKernel(mac) => macs::link_local(mac),
        }
    }

    /// What DHCP servers know the host as (RFC 4390, 2.1).
    pub fn for_dhcp(self, configured: &DhcpClientId, host: &HostState) -> datapath::Identity {
        let id = match (configured, &host.bond, self) {
            (DhcpClientId::Client, ..) => None,
            (DhcpClientId::Literal(bytes), ..) => {
                return ClientId::new(bytes).map(datapath::Identity::Fixed).unwrap_or_default();
            }
            // A bond must be one client, whichever port it speaks through. If its MAC changes with
            // the port, only the client has an identifier that lasts.
            (_, Some(bond), _) => (!bond.has_changing_mac).then(|| ClientId::of_mac(host.top.mac)),
            (_, None, Self::BesideKernel(mac)) => Some(ClientId::of_mac(mac)),
            (DhcpClientId::Default, None, Self::Port(guid)) => Some(ClientId::mellanox(guid)),
            (DhcpClientId::Guid, None, Self::Port(guid)) => Some(ClientId::of_guid(guid)),
        };
        id.map_or(datapath::Identity::ClientsOwn, datapath::Identity::Preferred)
    }
}

pub fn on_link(link_local: Ipv6Addr) -> Cidr {
    Cidr { address: link_local.into(), prefix_len: 64 }
}

/// The interface identifier of a link-local address, which SLAAC is to use too.
pub fn token(link_local: Ipv6Addr) -> Ipv6Addr {
    Ipv6Addr::from_bits(link_local.to_bits() ^ LINK_LOCAL_PREFIX)
}
