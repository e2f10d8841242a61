//! Counts the links that would be cut off with a TAP: the macvlans and ipvlans on it, in any
//! namespace, and the other ports of its bridge.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;

use netlink::{Link, Netlink};

use crate::daemon::environment::Environment;

/// The MAC of the all-hosts group, 224.0.0.1, as procfs prints it.
const ALL_HOSTS: &str = "01005e000001";

/// If the kernel will not tell, there is taken to be one.
pub fn count(tap: u32, Environment { netlink, observer, .. }: &Environment) -> usize {
    let count = || -> netlink::Result<usize> {
        let Some(stack) = observer.stack(netlink, tap)? else { return Ok(0) };
        let (top, local, foreign) = (stack.top(), netlink.links()?, netlink.foreign_children()?);
        let devices: BTreeSet<_> = stack.links().map(|link| link.index).collect();
        let rides_on_it =
            |link: &&Link| link.parent.is_some_and(|parent| devices.contains(&parent));
        let children: Vec<_> = local.iter().chain(&foreign).filter(rides_on_it).collect();
        // A macvlan that is up shows here even from a namespace that cannot be listed.
        let mut macs: BTreeSet<_> = netlink.secondary_macs(top.index)?.into_iter().collect();
        children.iter().for_each(|link| _ = macs.remove(&link.mac));
        let riders = (children.len() + macs.len()).max(listeners_above(top, netlink)?);
        let is_bridged = stack.masters.iter().any(|master| master.kind.is_switch());
        let ports = local.iter().filter(|link| is_bridged && link.master == Some(top.index));
        // One of the bridge's ports is the interface itself, or its bond.
        Ok(riders + ports.count().saturating_sub(1))
    };
    count().unwrap_or(1)
}

/// Spares the look into every namespace where a macvlan is up, as on most hosts with guests.
pub fn exist(tap: u32, environment: &Environment) -> bool {
    let has_macvlan = environment.netlink.secondary_macs(tap).is_ok_and(|macs| !macs.is_empty());
    has_macvlan || count(tap, environment) > 0
}

/// An ipvlan has no MAC of its own, and may be in a namespace that cannot be listed. But each link
/// that is up adds a user to the all-hosts entry in the multicast filter of the device below it.
fn listeners_above(link: &Link, netlink: &Netlink) -> netlink::Result<usize> {
    let filters = fs::read_to_string("/proc/thread-self/net/dev_mcast").unwrap_or_default();
    let index = link.index.to_string();
    let users =
        filters.lines().find_map(|line| match *line.split_whitespace().collect::<Vec<_>>() {
            [device, _, users, _, ALL_HOSTS] if device == index => users.parse::<usize>().ok(),
            _ => None,
        });
    // So does each of the device's own groups that has that MAC (RFC 1112, 6.4).
    let has_that_mac = |(_, group): &&(u32, IpAddr)| matches!(group, IpAddr::V4(ip) if ip.to_bits() & 0x7f_ffff == 1);
    let own = netlink.memberships(&[link.index].into())?.groups.iter().filter(has_that_mac).count();
    Ok(users.unwrap_or(0).saturating_sub(own))
}
