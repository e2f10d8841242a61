//! An interface as the host uses it: alone, in a bond, in a bridge, or in a bond in a bridge.

use wire::Mac;

use crate::topology::Topology;
use crate::{Address, Link, LinkKind, Netlink, Result, Stack};

/// An interface, and the bonds and bridges that speak through it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostView {
    /// The interface itself.
    pub link: Link,
    /// Its master, that one's master, and so on.
    pub masters: Vec<Link>,
    /// The macvlans and ipvlans that the host itself has on any of those.
    pub children: Vec<u32>,
    /// The addresses of the interface and of all its masters.
    pub addresses: Vec<Address>,
}

impl HostView {
    /// The interface at the top, which has the host's addresses and neighbours.
    pub fn host(&self) -> &Link {
        self.masters.last().unwrap_or(&self.link)
    }

    /// The MAC at which the host takes unicast.
    pub fn host_mac(&self) -> Mac {
        self.host().mac
    }

    /// The index of [`host`](Self::host).
    pub fn host_index(&self) -> u32 {
        self.host().index
    }

    /// The indices of the interface, its masters and their children, for [`Netlink::groups`].
    /// keepalived hides the reports of its macvlans, so only their lists show their groups.
    pub fn indices(&self) -> Vec<u32> {
        self.chain().map(|link| link.index).chain(self.children.iter().copied()).collect()
    }

    /// The bridge's port, which is the interface or a bond above it.
    pub fn bridge_port(&self) -> Option<&Link> {
        let mut steps = self.chain().zip(&self.masters);
        steps.find(|(_, master)| master.kind == LinkKind::Bridge).map(|(port, _)| port)
    }

    /// The bond above the interface.
    pub fn bond(&self) -> Option<&Link> {
        self.masters.iter().find(|master| master.kind == LinkKind::Bond)
    }

    /// Whether other hosts may sit behind the interface.
    pub fn is_bridged(&self) -> bool {
        self.bridge_port().is_some()
    }

    /// Whether a bond is using another slave instead.
    pub fn is_standby(&self) -> bool {
        self.chain().any(|link| link.standby)
    }

    fn chain(&self) -> impl Iterator<Item = &Link> {
        std::iter::once(&self.link).chain(&self.masters)
    }
}

impl Netlink {
    /// The interface and what is above it; `None` if it is gone. Each call lists every interface,
    /// which [`Observer::stack`](crate::Observer::stack) avoids.
    pub fn host_view(&self, index: u32) -> Result<Option<HostView>> {
        let stack = Stack::read(self, &Topology::dump(self)?, index, |_| None)?;
        Ok(stack.map(|stack| HostView {
            addresses: stack.trunk().flat_map(|device| device.addresses.clone()).collect(),
            children: stack.branches.iter().map(|device| device.link.index).collect(),
            masters: stack.masters.into_iter().map(|device| device.link).collect(),
            link: stack.base.link,
        }))
    }
}
