//! The sockets and the files through which one namespace is asked.

use std::fs::File;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::channel::Channel;
use crate::{Error, Result};

/// Every kernel dumps its IPv6 groups, but older ones list their IPv4 groups only here.
pub(crate) const IGMP: &str = "/proc/thread-self/net/igmp";
const NAMESPACE: &str = "/proc/thread-self/ns/net";

/// A connection to the routing layer of one network namespace.
#[derive(Debug)]
pub struct Netlink {
    channel: Mutex<Channel>,
    generic_channel: Mutex<Channel>,
    /// Opened with the socket, because the path names the namespace of whichever thread opens it.
    /// Only older kernels need it, so a failure waits until then.
    pub(crate) igmp: Mutex<io::Result<File>>,
    pub(crate) namespace: File,
}

impl Netlink {
    /// Connects to the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        let open = |protocol| {
            let channel = Channel::open(protocol);
            channel.map(Mutex::new).map_err(Error::during("open a netlink socket"))
        };
        Ok(Self {
            channel: open(libc::NETLINK_ROUTE)?,
            generic_channel: open(libc::NETLINK_GENERIC)?,
            igmp: Mutex::new(File::open(IGMP)),
            namespace: File::open(NAMESPACE)
                .map_err(Error::during(format_args!("open {NAMESPACE}")))?,
        })
    }

    pub(crate) fn channel(&self) -> MutexGuard<'_, Channel> {
        // Sequence numbers make a half-finished exchange harmless.
        self.channel.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn generic_channel(&self) -> MutexGuard<'_, Channel> {
        self.generic_channel.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
