//! What refers to an interface by its index, and so does not follow its name to another.

mod nftables;
mod sockets;

use zerocopy::{FromBytes, Immutable, IntoBytes};

pub use self::nftables::chains_tied_to;
pub use self::sockets::IpSocket;
use crate::link::{LinkHeader, query};
use crate::message::{Message, Request};
use crate::{Error, Netlink, Result};

const IFLA_VXLAN_LINK: u16 = 3;
const RTM_GETNEXTHOP: u16 = 106;
const NHA_OIF: u16 = 5;

/// `struct tcmsg`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct QdiscHeader {
    family_and_padding: u32,
    index: u32,
    handle: u32,
    parent: u32,
    info: u32,
}

impl Netlink {
    /// The names of the tunnels and other links of this namespace that send through the interface.
    /// An IPoIB child does not, since it has a queue pair of its own.
    pub fn links_over(&self, index: u32) -> Result<Vec<String>> {
        let parse = |message: Message<'_>| {
            let (_, attributes) = message.split::<LinkHeader>()?;
            let info = attributes.nested(libc::IFLA_LINKINFO);
            let lower = match info.text(libc::IFLA_INFO_KIND)?.as_str() {
                "ipoib" => None,
                "vxlan" => info.nested(libc::IFLA_INFO_DATA).get(IFLA_VXLAN_LINK),
                _ => attributes.get(libc::IFLA_LINK),
            };
            let is_here = attributes.bytes(libc::IFLA_LINK_NETNSID).is_none();
            attributes.text(libc::IFLA_IFNAME).filter(|_| is_here && lower == Some(index))
        };
        self.channel().dump(query(0), parse).map_err(Error::during("list the interfaces"))
    }

    /// Whether routes may lead through the interface that no listing shows as its own. With
    /// `nexthop_compat_mode` off, a route that uses a nexthop object has only the object's id.
    pub fn hides_routes(&self, index: u32) -> Result<bool> {
        if !std::fs::read("/proc/sys/net/ipv4/nexthop_compat_mode").is_ok_and(|mode| mode == b"0\n")
        {
            return Ok(false);
        }
        let request = Request::new(RTM_GETNEXTHOP, [0_u8; 8]).with(NHA_OIF, &index);
        let objects = self.channel().dump(request, |_| Some(()));
        Ok(!objects.map_err(Error::during("list the nexthop objects"))?.is_empty())
    }

    /// The kinds of the queueing disciplines that somebody has given the interface.
    pub fn added_qdiscs(&self, index: u32) -> Result<Vec<String>> {
        let parse = |message: Message<'_>| {
            let (header, attributes) = message.split::<QdiscHeader>()?;
            // Those that the kernel gives by default have no handle.
            attributes.text(libc::TCA_KIND).filter(|_| header.index == index && header.handle != 0)
        };
        let request = Request::new(libc::RTM_GETQDISC, QdiscHeader::default());
        self.channel().dump(request, parse).map_err(Error::during("list the queueing disciplines"))
    }
}
