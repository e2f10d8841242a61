//! What is kept of a namespace's links, because asking for it would mean listing them all.

use std::collections::{BTreeMap, BTreeSet};

use crate::link::query;
use crate::message::Message;
use crate::{Error, KernelIpoib, Link, Netlink, Result};

/// The lower device of each macvlan and ipvlan, and the kernel's IPoIB interfaces.
#[derive(Debug, Default)]
pub(crate) struct Topology {
    parents: BTreeMap<u32, u32>,
    /// The same pairs, with the parent first.
    children: BTreeSet<(u32, u32)>,
    pub kernel_ipoib: BTreeMap<u32, KernelIpoib>,
}

/// What the topology keeps of one link.
pub(crate) struct Entry {
    pub index: u32,
    pub parent: Option<u32>,
    pub kernel_ipoib: Option<KernelIpoib>,
}

impl Entry {
    pub fn parse(message: Message<'_>) -> Option<Self> {
        let Link { index, parent, .. } = Link::parse(message)?;
        Some(Self { index, parent, kernel_ipoib: KernelIpoib::parse(message) })
    }
}

impl Topology {
    pub fn dump(netlink: &Netlink) -> Result<Self> {
        let entries = netlink.channel().dump(query(0), Entry::parse);
        let mut topology = Self::default();
        for entry in entries.map_err(Error::during("list the interfaces"))? {
            topology.insert(entry);
        }
        Ok(topology)
    }

    pub fn insert(&mut self, Entry { index, parent, kernel_ipoib }: Entry) {
        self.remove(index);
        self.parents.extend(parent.map(|parent| (index, parent)));
        self.children.extend(parent.map(|parent| (parent, index)));
        self.kernel_ipoib.extend(kernel_ipoib.map(|kernel| (index, kernel)));
    }

    pub fn remove(&mut self, index: u32) {
        if let Some(parent) = self.parents.remove(&index) {
            self.children.remove(&(parent, index));
        }
        self.kernel_ipoib.remove(&index);
    }

    pub fn children(&self, parent: u32) -> impl Iterator<Item = u32> {
        self.children.range((parent, 0)..=(parent, u32::MAX)).map(|&(_, child)| child)
    }
}
