//! Follows a namespace by its events, at a cost that does not grow with its number of interfaces.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use crate::address::AddressHeader;
use crate::link::LinkHeader;
use crate::message::Message;
use crate::monitor::{RTM_DELMULTICAST, RTM_NEWMULTICAST};
use crate::topology::{Entry, Topology};
use crate::{Changes, Device, KernelIpoib, Monitor, Netlink, Result, Stack, groups};

/// The events of one [`Observer::read`].
const BATCH: usize = 4096;
const NETCONFA_IFINDEX: u16 = 1;

/// What has happened since the last [`Observer::read`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct News {
    /// Which interfaces went down, were deleted or moved, and whether events were lost.
    pub changes: Changes,
    /// The interfaces whose settings, addresses or children may differ.
    pub touched: BTreeSet<u32>,
    /// Each join (`true`) and leave of a group by an interface, oldest first.
    pub memberships: Vec<(u32, IpAddr, bool)>,
    /// Whether [`Observer::kernel_ipoib`] may differ, or one of those interfaces went down.
    pub kernel_ipoib: bool,
    /// Whether more events are waiting.
    pub is_partial: bool,
}

impl News {
    /// Whether anything about this interface may differ.
    pub fn touches(&self, index: u32) -> bool {
        self.changes.overflowed || self.touched.contains(&index)
    }
}

/// A [`Monitor`] that says which interfaces have changed, and remembers how they are stacked.
#[derive(Debug)]
pub struct Observer {
    monitor: Monitor,
    topology: Topology,
    /// Whether events were lost, and no dump has made up for them yet.
    is_behind: bool,
}

impl Observer {
    /// Starts to listen in the calling thread's network namespace, which must be `netlink`'s.
    pub fn open(netlink: &Netlink) -> Result<Self> {
        let monitor = Monitor::open()?;
        Ok(Self { monitor, topology: Topology::dump(netlink)?, is_behind: false })
    }

    /// Whether this kernel announces joins and leaves. If not, poll [`Netlink::memberships`].
    pub fn has_group_events(&self) -> bool {
        self.monitor.has_group_events()
    }

    /// Takes a batch of events. Call it again after an error, or if the news is partial.
    pub fn read(&mut self, netlink: &Netlink) -> Result<News> {
        let mut news = News::default();
        let was_behind = std::mem::replace(&mut self.is_behind, true);
        let topology = &mut self.topology;
        let (changes, is_partial) = self.monitor.read(BATCH, |event| news.note(event, topology))?;
        (news.changes, news.is_partial) = (changes, is_partial);
        if was_behind || news.changes.overflowed {
            // The events that are still queued are older than the lost ones.
            self.monitor.drain()?;
            self.topology = Topology::dump(netlink)?;
            (news.changes.overflowed, news.kernel_ipoib) = (true, true);
            news.memberships.clear();
        }
        self.is_behind = false;
        Ok(news)
    }

    /// The interface and what is above it; `None` if it is gone. `unchanged` may give a branch
    /// of an earlier stack that no news has touched, which is then not read again.
    pub fn stack(
        &self,
        netlink: &Netlink,
        index: u32,
        unchanged: impl FnMut(u32) -> Option<Device>,
    ) -> Result<Option<Stack>> {
        Stack::read(netlink, &self.topology, index, unchanged)
    }

    /// The kernel's own IPoIB interfaces in this namespace.
    pub fn kernel_ipoib(&self) -> impl Iterator<Item = &KernelIpoib> {
        self.topology.kernel_ipoib.values()
    }
}

impl AsFd for Observer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.monitor.as_fd()
    }
}

impl News {
    fn note(&mut self, event: Message<'_>, topology: &mut Topology) {
        let address_of = || event.split::<AddressHeader>().map(|(header, _)| header.index);
        match event.kind {
            libc::RTM_NEWLINK | libc::RTM_DELLINK => self.note_link(event, topology),
            libc::RTM_NEWADDR | libc::RTM_DELADDR => self.touched.extend(address_of()),
            // The fixed part is one byte and its padding.
            libc::RTM_NEWNETCONF => self.touched.extend(
                event.split::<u32>().and_then(|(_, fields)| fields.get::<u32>(NETCONFA_IFINDEX)),
            ),
            RTM_NEWMULTICAST | RTM_DELMULTICAST => {
                if let Some((index, group)) = address_of().zip(groups::parse(event)) {
                    self.memberships.push((index, group, event.kind == RTM_NEWMULTICAST));
                }
            }
            _ => {}
        }
    }

    fn note_link(&mut self, event: Message<'_>, topology: &mut Topology) {
        let Some((header, _)) = event.split::<LinkHeader>() else { return };
        self.touched.insert(header.index);
        // Bridges and IPv6 report on interfaces in their own families, and only in part.
        if !header.is_whole() {
            return;
        }
        self.kernel_ipoib |= header.hardware == libc::ARPHRD_INFINIBAND;
        match Entry::parse(event).filter(|_| event.kind == libc::RTM_NEWLINK) {
            Some(entry) => {
                self.touched.extend(entry.parent);
                topology.insert(entry);
            }
            None => topology.remove(header.index),
        }
    }
}
