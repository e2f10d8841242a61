//! The sockets and the files through which one namespace is asked.

use std::fs::File;
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::net::netlink::GENERIC;

use crate::channel::Channel;
use crate::igmp::IgmpTable;
use crate::socket::ROUTE;
use crate::{Error, Result};

const NAMESPACE: &str = "/proc/thread-self/ns/net";

/// A connection to the routing layer of one network namespace. The requests for each kind of
/// kernel object are in that object's module.
#[derive(Debug)]
pub struct Netlink {
    channel: Mutex<Channel>,
    generic_channel: Mutex<Channel>,
    igmp: Mutex<IgmpTable>,
    namespace: File,
}

impl Netlink {
    /// Connects to the calling thread's network namespace.
    pub fn open() -> Result<Self> {
        let open = |protocol| {
            let channel = Channel::open(protocol);
            channel.map(Mutex::new).map_err(Error::during("open a netlink socket"))
        };
        Ok(Self {
            channel: open(ROUTE)?,
            generic_channel: open(Some(GENERIC))?,
            igmp: Mutex::new(IgmpTable::open()),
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

    pub(crate) fn igmp(&self) -> MutexGuard<'_, IgmpTable> {
        self.igmp.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn namespace(&self) -> &File {
        &self.namespace
    }
}
