//! Keeps the multicast of the programs that joined groups on the kernel's interface.
//!
//! A socket's membership stays with the interface's index. But by default a socket receives every
//! group that anyone has joined on the interface where a packet arrives. So we join on the TAP
//! whatever the kernel's interface lists, until the last program leaves it there.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{IpAddr, Ipv4Addr};

use netlink::Netlink;
use socket2::{Domain, InterfaceIndexOrAddress, Socket, Type};
use wire::ipoib;

use crate::diagnosis::Diagnosis;

const MOST_GROUPS: usize = 4096;

#[derive(Default)]
pub struct Listeners {
    /// By the TAP's index and the group. One socket could hold only a few groups.
    sockets: BTreeMap<(u32, IpAddr), Socket>,
}

impl Listeners {
    pub fn is_empty(&self) -> bool {
        self.sockets.is_empty()
    }

    /// `taps` has the index of each kernel interface, with that of its TAP.
    pub fn follow(
        &mut self,
        taps: &BTreeMap<u32, u32>,
        netlink: &Netlink,
    ) -> Result<(), Diagnosis> {
        let listed = if taps.is_empty() {
            BTreeSet::new()
        } else {
            groups_of(taps.keys().copied(), netlink)?
        };
        let wanted: BTreeSet<_> =
            listed.into_iter().map(|(kernel, group)| (taps[&kernel], group)).collect();
        self.sockets.retain(|key, _| wanted.contains(key));
        if wanted.len() > MOST_GROUPS {
            let cause = format!("programs listen to more than {MOST_GROUPS} groups");
            return Err(Diagnosis::new(cause, "stop them, and start them again afterwards"));
        }
        for (tap, group) in wanted {
            if let Entry::Vacant(place) = self.sockets.entry((tap, group)) {
                let failed = |why| Diagnosis::from(why).context(format!("cannot join {group}"));
                place.insert(join(tap, group).map_err(failed)?);
            }
        }
        Ok(())
    }
}

/// The groups of these interfaces, less those that the IP stack joins by itself.
pub fn groups_of(
    indices: impl IntoIterator<Item = u32>,
    netlink: &Netlink,
) -> netlink::Result<BTreeSet<(u32, IpAddr)>> {
    let is_the_stack_s = |group| match group {
        IpAddr::V4(ip) => ip == Ipv4Addr::new(224, 0, 0, 1),
        IpAddr::V6(ip) => {
            matches!(ip.segments(), [0xff02 | 0xff05, 0, 0, 0, 0, 0, 0, 2])
                || [ipoib::ALL_NODES, ipoib::solicited_node(ip)].contains(&ip)
        }
    };
    let mut groups = netlink.memberships(&indices.into_iter().collect())?.groups;
    groups.retain(|&(_, group)| !is_the_stack_s(group));
    Ok(groups)
}

/// The socket has no port, and so receives nothing itself.
fn join(index: u32, group: IpAddr) -> io::Result<Socket> {
    let socket =
        Socket::new(if group.is_ipv4() { Domain::IPV4 } else { Domain::IPV6 }, Type::DGRAM, None)?;
    match group {
        IpAddr::V4(ip) => {
            socket.join_multicast_v4_n(&ip, &InterfaceIndexOrAddress::Index(index))?
        }
        IpAddr::V6(ip) => socket.join_multicast_v6(&ip, index)?,
    }
    Ok(socket)
}
