//! The interfaces of the kernel's `ib_ipoib`.

use wire::{Guid, LinkAddr, PKey, Qpn};

use super::state::LinkHeader;
use crate::message::Message;

/// An interface of the kernel's own IPoIB driver.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelIpoib {
    /// Its index.
    pub index: u32,
    /// Its name, such as `ib0`.
    pub name: String,
    /// Whether it is administratively up, and so uses its port's multicast memberships.
    pub up: bool,
    /// Its queue pair.
    pub qpn: Qpn,
    /// Its port.
    pub guid: Guid,
    /// Its partition, with the membership bit set.
    pub pkey: PKey,
    /// For a child interface, the index of its parent. The parent takes its children up and down.
    pub parent: Option<u32>,
    /// Its link-layer address, with the flag of connected mode.
    pub address: [u8; LinkAddr::LEN],
    /// That of its broadcast group.
    pub broadcast: [u8; LinkAddr::LEN],
}

impl KernelIpoib {
    pub(crate) fn parse(message: Message<'_>) -> Option<Self> {
        let (header, attributes) = message.split::<LinkHeader>()?;
        // A bond of IPoIB interfaces copies their type and address, but uses no port itself.
        let kind = attributes.nested(libc::IFLA_LINKINFO).text(libc::IFLA_INFO_KIND);
        if header.hardware != libc::ARPHRD_INFINIBAND || kind.is_some_and(|kind| kind != "ipoib") {
            return None;
        }
        // Both are flags, a QPN and a GID (RFC 4391, 9.1.1). An MGID has its P_Key in bytes 4-5.
        let address: [u8; LinkAddr::LEN] = attributes.get(libc::IFLA_ADDRESS)?;
        let LinkAddr { qpn, gid } = LinkAddr::parse(&address).ok()?;
        let broadcast: [u8; 20] = attributes.get(libc::IFLA_BROADCAST)?;
        Some(Self {
            index: header.index,
            name: attributes.text(libc::IFLA_IFNAME)?,
            up: header.has_flag(libc::IFF_UP),
            qpn,
            address,
            broadcast,
            guid: gid.guid(),
            pkey: PKey(u16::from_be_bytes([broadcast[8], broadcast[9]])).full(),
            parent: attributes.get(libc::IFLA_LINK).filter(|&parent| {
                parent != header.index || attributes.bytes(libc::IFLA_LINK_NETNSID).is_some()
            }),
        })
    }
}
