//! A guest stays in the partition that it was put in, whatever the SM or the settings come to say.

use std::collections::BTreeSet;

use netlink::Netlink;
use wire::ipoib::Partition;

use super::host_state::HostState;

#[derive(Clone, Copy, Debug, Default)]
pub struct Tenancy {
    /// The partition that the TAP was last in, in this run or an earlier one.
    pub home: Option<Partition>,
    /// Whether guests keep it from going to another.
    pub is_held: bool,
}

impl Tenancy {
    /// Looks for guests, if the interface would otherwise leave its home for `wanted`.
    pub fn review(&mut self, wanted: Option<Partition>, host: &HostState, netlink: &Netlink) {
        let would_move = self.home.zip(wanted).is_some_and(|(home, wanted)| home != wanted);
        // This spares a look into every namespace, and is enough on most hosts.
        let has_macvlan =
            || netlink.secondary_macs(host.top.index).is_ok_and(|macs| !macs.is_empty());
        self.is_held = would_move && (has_macvlan() || count_guests(host, netlink) > 0);
    }

    /// The partition that the interface is kept in.
    pub fn held(self) -> Option<Partition> {
        self.home.filter(|_| self.is_held)
    }
}

/// The macvlans and ipvlans of containers, in any namespace, and the other ports of a bridge.
/// If the kernel will not tell, there is taken to be one.
pub fn count_guests(host: &HostState, netlink: &Netlink) -> usize {
    let count = || -> netlink::Result<usize> {
        // A macvlan that is up shows here even from a namespace that cannot be listed.
        let mut macs: BTreeSet<_> = netlink.secondary_macs(host.top.index)?.into_iter().collect();
        let mut children = netlink.foreign_children()?;
        children.retain(|link| link.parent.is_some_and(|parent| host.devices.contains(&parent)));
        children.iter().for_each(|link| _ = macs.remove(&link.mac));
        let links = if host.is_bridged { netlink.links()? } else { Vec::new() };
        let ports = links.iter().filter(|link| link.master == Some(host.top.index));
        // One of the bridge's ports is the interface itself, or its bond.
        Ok(macs.len() + children.len() + ports.count().saturating_sub(1))
    };
    if host.departure.is_some() { 0 } else { count().unwrap_or(1) }
}
