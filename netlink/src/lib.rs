//! Configures a Linux interface and follows its state, addresses and groups.
//!
//! [`Netlink`] asks and changes; [`Observer`] says what to ask again. Open the observer before
//! you ask, so that no change is missed. Each stays with the network namespace of the thread that
//! opened it, whichever thread uses it later.
//!
//! Requests are synchronous: the kernel answers a routing request within the call that sends it.
//!
//! ```no_run
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let netlink = ipoib_netlink::Netlink::open()?;
//! let link = netlink.link_by_name("ipoib0")?.ok_or("no such interface")?;
//! netlink.add_address(link.index, "10.0.0.1/24".parse()?)?;
//! netlink.set_up(link.index, true)?;
//! println!("{:?}", netlink.memberships(&[link.index].into())?);
//! # Ok(()) }
//! ```

mod address;
mod announce;
mod channel;
mod cidr;
mod connection;
mod error;
mod groups;
mod igmp;
mod link;
mod message;
mod namespaces;
mod neighbour;
mod news;
mod observer;
mod rdma;
mod references;
mod route;
mod rule;
mod snapshot;
mod socket;
mod stack;
mod team;
mod topology;

pub use address::Address;
pub use cidr::{Cidr, CidrError};
pub use connection::Netlink;
pub use error::{Error, Result};
pub use groups::Memberships;
pub use link::{AddrGenMode, Ipv4Settings, Ipv6Settings, KernelIpoib, Link, LinkKind};
pub use namespaces::ForeignLink;
pub use neighbour::Neighbour;
pub use news::News;
pub use observer::Observer;
pub use rdma::{CmId, RdmaDevice};
pub use references::{IpSocket, chains_tied_to};
pub use route::{NextHop, Prefix, Route};
pub use rule::Rule;
pub use snapshot::{NeighbourKind, SavedAddress, SavedNeighbour, SavedRoute, Snapshot, Sysctls};
pub use stack::Stack;
