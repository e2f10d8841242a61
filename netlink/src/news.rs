//! What a batch of netlink events says has changed.

use std::collections::BTreeSet;
use std::net::IpAddr;

use crate::address::AddressHeader;
use crate::groups;
use crate::link::LinkHeader;
use crate::message::Message;
use crate::topology::{Entry, Topology};

const RTM_NEWMULTICAST: u16 = 56;
const RTM_DELMULTICAST: u16 = 57;
const NETCONFA_IFINDEX: u16 = 1;

/// What has happened since the last [`Observer::read`](crate::Observer::read).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct News {
    /// The interfaces whose settings, addresses or children may differ.
    pub touched: BTreeSet<u32>,
    /// The interfaces that were set down, even if they are up again by now.
    pub went_down: BTreeSet<u32>,
    /// The interfaces that were moved to another namespace.
    pub moved: BTreeSet<u32>,
    /// Each join (`true`) and leave of a group by an interface, oldest first.
    pub memberships: Vec<(u32, IpAddr, bool)>,
    /// Whether any link may have appeared, gone or changed.
    pub links: bool,
    /// Whether the kernel's IPoIB interfaces may differ, or one of them went down.
    pub kernel_ipoib: bool,
    /// Whether events were lost, so that the lists above are incomplete.
    pub overflowed: bool,
    /// Whether more events are waiting.
    pub is_partial: bool,
}

impl News {
    /// Whether anything about this interface may differ.
    pub fn touches(&self, index: u32) -> bool {
        self.overflowed || self.touched.contains(&index)
    }

    pub(crate) fn note(&mut self, event: Message<'_>, topology: &mut Topology) {
        let index = || event.split::<AddressHeader>().map(|(header, _)| header.index);
        match event.kind {
            libc::RTM_NEWLINK | libc::RTM_DELLINK => self.note_link(event, topology),
            libc::RTM_NEWADDR | libc::RTM_DELADDR => self.touched.extend(index()),
            // The fixed part is one byte and its padding.
            libc::RTM_NEWNETCONF => self.touched.extend(
                event.split::<u32>().and_then(|(_, fields)| fields.get::<u32>(NETCONFA_IFINDEX)),
            ),
            RTM_NEWMULTICAST | RTM_DELMULTICAST => {
                if let Some((index, group)) = index().zip(groups::parse(event)) {
                    self.memberships.push((index, group, event.kind == RTM_NEWMULTICAST));
                }
            }
            _ => {}
        }
    }

    fn note_link(&mut self, event: Message<'_>, topology: &mut Topology) {
        let Some((header, attributes)) = event.split::<LinkHeader>() else { return };
        self.links = true;
        self.touched.insert(header.index);
        // Bridges and IPv6 report on interfaces in their own families, and only in part. When a
        // bridge "deletes" a port, it has only released it.
        if !header.is_whole() {
            return;
        }
        self.kernel_ipoib |= header.hardware == libc::ARPHRD_INFINIBAND;
        if event.kind == libc::RTM_DELLINK {
            if attributes.bytes(libc::IFLA_NEW_IFINDEX).is_some() {
                self.moved.insert(header.index);
            }
            topology.remove(header.index);
            return;
        }
        // A new interface is down as well, but is announced with every flag as changed.
        let toggled = header.change & libc::IFF_UP as u32 != 0 && header.change != u32::MAX;
        if toggled && !header.has_flag(libc::IFF_UP) {
            self.went_down.insert(header.index);
        }
        if let Some(entry) = Entry::parse(event) {
            self.touched.extend(entry.parent);
            topology.insert(entry);
        }
    }
}
