//! Counts the links that would be cut off with a TAP: the macvlans and ipvlans on it, in any
//! namespace, the other ports of its switch, and a container that the TAP itself has been moved into.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::net::IpAddr;

use netlink::{Link, LinkKind, Netlink};

use crate::daemon::environment::Environment;
use crate::daemon::links::absence;

/// The MAC of the all-hosts group, 224.0.0.1, as procfs prints it.
const ALL_HOSTS: &str = "01005e000001";

/// The guests of each of these TAPs, from one look into every namespace. If the kernel will not
/// tell, each is taken to have one.
pub fn count(taps: &[u32], Environment { netlink, observer, .. }: &Environment) -> Vec<usize> {
    let count_all = || {
        let stacks = taps.iter().map(|&tap| observer.stack(netlink, tap));
        let stacks = stacks.collect::<netlink::Result<Vec<_>>>()?;
        let (local, foreign) = (netlink.links()?, netlink.foreign_children()?);
        let tops = stacks.iter().flatten().map(|stack| stack.top().index).collect();
        let listeners = listeners_above(&tops, netlink)?;
        let count = |(&tap, stack): (&u32, Option<netlink::Stack>)| {
            let Some(stack) = stack else { return Ok(absence::is_stand_in(tap).into()) };
            let top = stack.top().index;
            let devices: BTreeSet<_> = stack.links().map(|link| link.index).collect();
            let is_child =
                |link: &&Link| link.parent.is_some_and(|parent| devices.contains(&parent));
            let children: Vec<_> = local.iter().chain(&foreign).filter(is_child).collect();
            // A macvlan that is up shows here even from a namespace that cannot be listed.
            let mut macs: BTreeSet<_> = netlink.secondary_macs(top)?.into_iter().collect();
            children.iter().for_each(|link| _ = macs.remove(&link.mac));
            let uppers =
                (children.len() + macs.len()).max(listeners.get(&top).copied().unwrap_or(0));
            let switch = stack.masters.iter().find(|master| master.kind.is_switch());
            let is_port = |link: &&Link| switch.is_some_and(|own| link.master == Some(own.index));
            // One of the switch's ports is the interface itself, or its bond.
            let ports = local.iter().filter(is_port).count().saturating_sub(1);
            // A switch of a kind that we do not know, or one in userspace, may have ports that do
            // not name it as their master.
            let has_hidden =
                switch.map_or(stack.base.is_promiscuous, |own| own.kind == LinkKind::Other);
            Ok((uppers + ports).max(has_hidden.into()))
        };
        taps.iter().zip(stacks).map(count).collect::<netlink::Result<_>>()
    };
    count_all().unwrap_or_else(|_| vec![1; taps.len()])
}

/// Spares the look into every namespace where a macvlan is up, as on most hosts with guests.
pub fn exist(tap: u32, environment: &Environment) -> bool {
    if absence::is_stand_in(tap) {
        return true;
    }
    let has_macvlan = environment.netlink.secondary_macs(tap).is_ok_and(|macs| !macs.is_empty());
    has_macvlan || count(&[tap], environment) != [0]
}

/// An ipvlan has no MAC of its own, and may be in a namespace that cannot be listed. But each link
/// that is up adds a user to the all-hosts entry in the multicast filter of the device below it.
fn listeners_above(
    devices: &BTreeSet<u32>,
    netlink: &Netlink,
) -> netlink::Result<HashMap<u32, usize>> {
    let filters = fs::read_to_string("/proc/thread-self/net/dev_mcast").unwrap_or_default();
    let entry = |line: &str| match *line.split_whitespace().collect::<Vec<_>>() {
        [device, _, users, _, ALL_HOSTS] => device.parse().ok().zip(users.parse().ok()),
        _ => None,
    };
    let mut users: HashMap<u32, usize> = filters.lines().filter_map(entry).collect();
    // So does each of the device's own groups that has that MAC (RFC 1112, 6.4).
    for (device, group) in netlink.memberships(devices)?.groups {
        if matches!(group, IpAddr::V4(ip) if ip.to_bits() & 0x7f_ffff == 1) {
            users.entry(device).and_modify(|users| *users = users.saturating_sub(1));
        }
    }
    Ok(users)
}
