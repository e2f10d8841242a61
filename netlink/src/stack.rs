//! An interface and every link that the host has stacked above it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use crate::topology::Topology;
use crate::{Address, Link, LinkKind, Netlink, News, Result, team};

/// The kernel's `MAX_NEST_DEV`. It ends a walk that races with a rearrangement.
pub(crate) const MAX_MASTERS: usize = 8;

/// An interface and what is above it, in this namespace. A VRF is not one of its links.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stack {
    /// The interface itself.
    pub base: Link,
    /// Its master, that one's master, and so on.
    pub masters: Vec<Link>,
    /// The macvlans and ipvlans on any of those, and all that is above them in turn.
    pub branches: Vec<Link>,
    /// The routing table of the VRF that the interface, or its last master, is a port of.
    pub vrf_table: Option<u32>,
    addresses: BTreeMap<u32, Vec<Address>>,
}

impl Stack {
    /// The interface, and then its masters.
    pub fn trunk(&self) -> impl Iterator<Item = &Link> + Clone {
        std::iter::once(&self.base).chain(&self.masters)
    }

    /// Every link.
    pub fn links(&self) -> impl Iterator<Item = &Link> + Clone {
        self.trunk().chain(&self.branches)
    }

    /// The last master, or else the interface.
    pub fn last(&self) -> &Link {
        self.masters.last().unwrap_or(&self.base)
    }

    /// The link that has the host's MAC and neighbours. That is the last one, unless it is a switch
    /// that is not up, such as the device that all ports of Open vSwitch have as their master.
    pub fn top(&self) -> &Link {
        let is_used = |master: &&Link| master.up || !master.kind.is_switch();
        self.masters.iter().take_while(is_used).last().unwrap_or(&self.base)
    }

    /// The branches that have the host's MAC, as ipvlans do. A macvlan has its own, and so is a
    /// guest.
    pub fn ipvlans(&self) -> impl Iterator<Item = &Link> + Clone {
        let mac = self.top().mac;
        self.branches.iter().filter(move |branch| branch.mac == mac)
    }

    /// Whether a switch above the interface may lead to links that the stack does not show.
    pub fn is_opaque(&self) -> bool {
        self.top().index != self.last().index
    }

    /// The addresses of one of its links.
    pub fn addresses(&self, link: &Link) -> &[Address] {
        self.addresses.get(&link.index).map_or(&[], Vec::as_slice)
    }

    /// Reads the stack above `index`; `None` if that interface is gone. A branch of the `earlier`
    /// stack is copied, unless the news touches it.
    pub(crate) fn read(
        netlink: &Netlink,
        topology: &Topology,
        index: u32,
        earlier: Option<(&Self, &News)>,
    ) -> Result<Option<Self>> {
        let Some(mut stack) = Self::read_trunk(netlink, index)? else { return Ok(None) };
        let mut unchanged = BTreeMap::new();
        if let Some((earlier, news)) = earlier {
            let untouched = earlier.branches.iter().filter(|link| !news.touches(link.index));
            unchanged.extend(untouched.map(|link| (link.index, (link, earlier.addresses(link)))));
        }

        let mut seen: BTreeSet<_> = stack.trunk().map(|link| link.index).collect();
        let mut next: VecDeque<_> = seen.iter().flat_map(|&at| topology.children(at)).collect();
        while let Some(index) = next.pop_front() {
            if !seen.insert(index) {
                continue;
            }
            let found = match unchanged.get(&index) {
                Some(&(link, addresses)) => Some((link.clone(), addresses.to_vec())),
                None => read_link(netlink, index)?,
            };
            if let Some((link, addresses)) = found
                && !matches!(link.kind, LinkKind::Vrf { .. })
            {
                next.extend(topology.children(index).chain(link.master));
                stack.addresses.insert(index, addresses);
                stack.branches.push(link);
            }
        }
        Ok(Some(stack))
    }

    fn read_trunk(netlink: &Netlink, index: u32) -> Result<Option<Self>> {
        let Some((base, addresses)) = read_link(netlink, index)? else { return Ok(None) };
        let mut stack = Self {
            base,
            masters: Vec::new(),
            branches: Vec::new(),
            vrf_table: None,
            addresses: [(index, addresses)].into(),
        };
        while stack.masters.len() < MAX_MASTERS
            && let Some(master) = stack.last().master
            && let Some((mut master, addresses)) = read_link(netlink, master)?
        {
            match &mut master.kind {
                LinkKind::Vrf { table } => {
                    stack.vrf_table = Some(*table);
                    break;
                }
                LinkKind::Team { has_one_active_port } => {
                    let active = team::active_port(&mut netlink.generic_channel(), master.index)?;
                    *has_one_active_port = active.is_some();
                    let port = stack.masters.last_mut().unwrap_or(&mut stack.base);
                    port.standby = active.is_some_and(|active| active != port.index);
                }
                _ => {}
            }
            stack.addresses.insert(master.index, addresses);
            stack.masters.push(master);
        }
        Ok(Some(stack))
    }
}

/// The addresses are read first. If the kernel has just flushed them, the link then shows why.
fn read_link(netlink: &Netlink, index: u32) -> Result<Option<(Link, Vec<Address>)>> {
    let addresses = netlink.addresses(index)?;
    Ok(netlink.link_by_index(index)?.map(|link| (link, addresses)))
}
