//! What a daemon needs of the machine that it runs on.

use std::path::PathBuf;
use std::sync::Arc;

use fabric::Fabric;
use netlink::{Netlink, Observer};
use tokio::sync::Notify;

use super::inbox::Inbox;
use super::links::records::Records;
use crate::service::holder::Holder;

pub struct Environment {
    pub fabric: Arc<dyn Fabric>,
    /// Where daemons that may share a port take their locks.
    pub lock_directory: Option<PathBuf>,
    pub holder: Holder,
    pub records: Records,
    pub netlink: Arc<Netlink>,
    pub observer: Observer,
    pub inbox: Inbox,
    /// Tells the supervisor that a TAP is back from another namespace, or was deleted there.
    pub absence_ended: Arc<Notify>,
}

impl Environment {
    /// Connects to the calling thread's network namespace.
    pub fn open(
        fabric: Arc<dyn Fabric>,
        lock_directory: Option<PathBuf>,
        holder: Holder,
        records: Records,
        inbox: Inbox,
    ) -> netlink::Result<Self> {
        let netlink = Netlink::open()?;
        Ok(Self {
            fabric,
            lock_directory,
            holder,
            records,
            observer: Observer::open(&netlink)?,
            netlink: Arc::new(netlink),
            inbox,
            absence_ended: Arc::default(),
        })
    }
}
