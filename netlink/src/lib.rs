//! Configures a Linux interface and follows its state, addresses and groups.
//!
//! [`Netlink`] asks and changes; [`Monitor`] says when to ask again. Open the monitor first, so
//! that no change falls between the two. Each stays with the network namespace of the thread that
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
//! println!("{:?}", netlink.groups(&[link.index])?);
//! # Ok(()) }
//! ```

mod address;
mod channel;
mod cidr;
mod error;
mod groups;
mod host;
mod link;
mod message;
mod monitor;
mod neighbour;
mod settings;
mod socket;

use std::fs::File;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

pub use address::Address;
pub use cidr::{Cidr, CidrError};
pub use error::{Error, Result};
pub use host::HostView;
pub use link::{AddrGenMode, Ipv6Settings, KernelIpoib, Link, LinkKind};
pub use monitor::{Changes, Monitor};
pub use neighbour::Neighbour;

/// A connection to the routing layer of one network namespace.
#[derive(Debug)]
pub struct Netlink {
    channel: Mutex<channel::Channel>,
    /// Opened with the socket, because the path names the namespace of whichever thread opens it.
    /// Only older kernels need it, so a failure waits until then.
    igmp: Mutex<io::Result<File>>,
}

impl Netlink {
    /// Connects to the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        let channel = channel::Channel::open().map_err(Error::during("open a netlink socket"))?;
        Ok(Self { channel: Mutex::new(channel), igmp: Mutex::new(File::open(groups::IGMP)) })
    }

    fn channel(&self) -> MutexGuard<'_, channel::Channel> {
        // Sequence numbers make a half-finished exchange harmless.
        self.channel.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
