//! The IPv6 addresses that ib0 would have had. A TAP derives its own from the MAC instead.

use std::net::{IpAddr, Ipv6Addr};

use datapath::macs;
use netlink::{AddrGenMode, Cidr, HostView, Netlink};
use tracing::debug;
use wire::{Guid, ipoib};

use super::HostSide;

const LINK_LOCAL_PREFIX: u128 = 0xfe80 << 112;

/// What the interface's identifiers come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Identity {
    /// The port's GUID, as for ib0.
    Port(Guid),
    /// Our own MAC, because the kernel uses the GUID on the same link.
    BesideKernel(Guid, wire::Mac),
}

impl Identity {
    fn link_local(self) -> Cidr {
        let address = match self {
            Self::Port(guid) => {
                Ipv6Addr::from_bits(LINK_LOCAL_PREFIX | u128::from(ipoib::interface_id(guid)))
            }
            Self::BesideKernel(_, mac) => macs::link_local(mac),
        };
        Cidr { address: address.into(), prefix_len: 64 }
    }

    /// The address that the kernel's interface needs, or one that an earlier identity gave.
    fn displaced(self, earlier: Option<Self>) -> Option<Cidr> {
        match self {
            Self::BesideKernel(guid, _) => Some(Self::Port(guid).link_local()),
            Self::Port(_) => earlier.filter(|&earlier| earlier != self).map(Self::link_local),
        }
    }
}

pub fn is_link_local(cidr: Cidr) -> bool {
    matches!(cidr.address, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

pub fn has_link_local(view: &HostView) -> bool {
    view.addresses.iter().any(|address| is_link_local(address.cidr))
}

impl HostSide {
    pub fn drop_link_local(&mut self, netlink: &Netlink) -> netlink::Result<()> {
        let identity = self.identity.take();
        identity.map_or(Ok(()), |ours| netlink.delete_address(self.index(), ours.link_local()))
    }

    /// Gives the link-local address, the SLAAC token and the configured addresses: at the start,
    /// and when the kernel has dropped them. In between they are the administrator's to change.
    pub fn apply_ipv6(
        &mut self,
        identity: Identity,
        configured: &[Cidr],
        netlink: &Netlink,
    ) -> netlink::Result<()> {
        let link = &self.view.link;
        let is_due = self.needs_ipv6 || self.needs_link_local || self.identity != Some(identity);
        let Some(settings) =
            link.ipv6.filter(|_| is_due && self.is_up() && self.view.masters.is_empty())
        else {
            return Ok(());
        };
        self.needs_link_local = false;
        let configured = if std::mem::take(&mut self.needs_ipv6) { configured } else { &[] };
        let earlier = self.identity.replace(identity).or(match identity {
            // An earlier run may have lived beside the kernel.
            Identity::Port(guid) if self.adopted => Some(Identity::BesideKernel(guid, link.mac)),
            _ => None,
        });
        if let Some(displaced) = identity.displaced(earlier) {
            netlink.delete_address(link.index, displaced)?;
        }
        if settings.addr_gen_mode != Some(AddrGenMode::None) {
            netlink.set_addr_gen_mode(link.index, AddrGenMode::None)?;
        }
        let link_local = identity.link_local();
        if let IpAddr::V6(address) = link_local.address {
            let token = Ipv6Addr::from_bits(address.to_bits() ^ LINK_LOCAL_PREFIX);
            // The kernel refuses a token where it does no SLAAC, and there none is needed.
            if settings.token != Some(token)
                && let Err(error) = netlink.set_ipv6_token(link.index, Some(token))
            {
                debug!("{}: {error}", link.name);
            }
        }
        let configured = configured.iter().copied().filter(|cidr| cidr.address.is_ipv6());
        self.add_addresses(std::iter::once(link_local).chain(configured), netlink)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_link_local_address_is_the_one_that_linux_gives_ib0() {
        let identity = Identity::Port(Guid(0xf452_1403_0028_0581));
        assert_eq!(identity.link_local().to_string(), "fe80::f652:1403:28:581/64");
    }
}
