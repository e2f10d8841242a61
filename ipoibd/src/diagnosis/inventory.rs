//! The host's interfaces as they are now, and which of them are IPoIB.

use std::net::{IpAddr, Ipv6Addr};

use datapath::macs;
use fabric::PortName;
use netlink::{Address, Cidr, KernelIpoib, Link, Netlink};
use wire::{Guid, PKey};

use crate::daemon::{Alias, Identity, kernel_names};

#[derive(Clone, Debug)]
pub struct HostLink {
    pub link: Link,
    pub addresses: Vec<Address>,
    pub role: Role,
}

#[derive(Clone, Debug)]
pub enum Role {
    Kernel(KernelIpoib),
    /// A TAP of ipoibd's that has the name of this interface of the kernel's, and stands in for it.
    Replacement(KernelIpoib),
    /// Any other TAP of ipoibd's, with its port and partition if it has any.
    Tap(Option<(Guid, PKey)>),
    Other,
}

/// Lists the interfaces of this network namespace. It needs no privilege.
pub fn read(netlink: &Netlink, ports: &[PortName]) -> netlink::Result<Vec<HostLink>> {
    let kernel = netlink.kernel_ipoib()?;
    let describe = |link: Link| {
        let role = Role::of(&link, &kernel, ports);
        Ok(HostLink { addresses: netlink.addresses(link.index)?, link, role })
    };
    netlink.links()?.into_iter().map(describe).collect()
}

impl Role {
    fn of(link: &Link, kernel: &[KernelIpoib], ports: &[PortName]) -> Self {
        if let Some(own) = kernel.iter().find(|own| own.index == link.index) {
            return Self::Kernel(own.clone());
        } else if !Alias::marks(link) {
            return Self::Other;
        }
        // The MAC names the port even if the adapter has been renamed since the alias was written.
        let alias = Alias::of(link).and_then(|alias| alias.place);
        let place = alias.and_then(|(device, number, partition)| {
            let macs = |guid| [None, Some(partition.pkey())].map(|pkey| macs::own(guid, pkey));
            let by_mac = ports.iter().find(|port| macs(port.guid).contains(&link.mac));
            let by_name = ports.iter().find(|port| port.device == device && port.port == number);
            Some((by_mac.or(by_name)?.guid, partition.pkey()))
        });
        let is_replaced = |own: &&KernelIpoib| match place {
            Some(place) => {
                place == (own.guid, own.pkey) && kernel_names::is_replaced_by(own, &link.name)
            }
            None => kernel_names::is_spare(own, &link.name),
        };
        kernel.iter().find(is_replaced).cloned().map_or(Self::Tap(place), Self::Replacement)
    }

    /// The port, and the partition's key with its membership bit set.
    pub fn place(&self) -> Option<(Guid, PKey)> {
        match self {
            Self::Kernel(own) | Self::Replacement(own) => Some((own.guid, own.pkey)),
            Self::Tap(place) => *place,
            Self::Other => None,
        }
    }
}

impl HostLink {
    /// Whether this is a link-local address that an interface gets without being given it.
    pub fn is_generated(&self, address: Cidr) -> bool {
        let of_port = self.role.place().map(|(guid, _)| link_local(guid));
        let own = [of_port, Some(macs::link_local(self.link.mac))];
        address.prefix_len == 64 && own.into_iter().flatten().any(|ip| ip == address.address)
    }
}

/// The link-local address that ib0 and ipoibd make from a port's GUID (RFC 4391, 8).
pub fn link_local(port: Guid) -> Ipv6Addr {
    Identity::Port(port).link_local()
}

pub fn is_link_local(address: IpAddr) -> bool {
    matches!(address, IpAddr::V6(ip) if ip.is_unicast_link_local())
}
