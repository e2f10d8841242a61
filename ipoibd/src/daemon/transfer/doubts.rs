//! What does not follow a name to another link, or may undo the move. The operator is told of each.

use std::collections::BTreeSet;
use std::fs;
use std::net::IpAddr;

use netlink::{Address, IpSocket, Link, NeighbourKind, Netlink, SavedRoute, Snapshot};

use super::{Remarks, listeners};
use crate::diagnosis::Diagnosis;

const DHCP_CLIENT_PORTS: [u16; 2] = [68, 546];

/// `link` is the kernel's interface, and `link_mtu` what the TAP can carry.
pub fn of_takeover(link: &Link, ip: &Snapshot, link_mtu: u32, netlink: &Netlink) -> Vec<Diagnosis> {
    let (Link { name, mtu, .. }, sockets) = (link, IpSocket::list().unwrap_or_default());
    let mut remarks = of_either_way(link, ip, &sockets, netlink);
    // In datagram mode, the kernel keeps the MTU of a working link within the broadcast group's.
    remarks.when(
        link.carrier && *mtu > link_mtu,
        format!("the MTU of {name} drops from {mtu} to {link_mtu}, since connected mode ends"),
        "TCP adapts, and larger datagrams are fragmented",
    );
    let groups = groups_of_programs(ip, netlink);
    remarks.about(
        &groups,
        |all| format!("listeners to {all} go on receiving, though with no filter by source"),
        &format!("restart any program that needs one, or that has chosen {name} for sending"),
    );
    let has_ipv4_group = groups.iter().any(IpAddr::is_ipv4);
    let is_deaf = |own: &&IpSocket| {
        let may_listen = own.local.ip().is_unspecified() || own.local.ip().is_multicast();
        has_ipv4_group && may_listen && !own.is_tcp && own.takes_only_own_groups
    };
    remarks.about(
        sockets.iter().filter(is_deaf).map(|own| own.local),
        |all| format!("the sockets at {all} lose their IPv4 groups, with IP_MULTICAST_ALL off"),
        &format!("restart their programs if they have joined any on {name}"),
    );
    let permanent = ip.neighbours.iter().filter(|own| own.kind == NeighbourKind::Permanent);
    remarks.about(
        permanent.map(|own| own.ip),
        |all| format!("the static neighbours {all} are resolved like any other until a handback"),
        "",
    );
    remarks.0
}

/// `link` is the TAP. The groups of the kernel's interface, which has the index `kernel`, are back.
pub fn of_handback(link: &Link, ip: &Snapshot, kernel: u32, netlink: &Netlink) -> Vec<Diagnosis> {
    let mut remarks = of_either_way(link, ip, &IpSocket::list().unwrap_or_default(), netlink);
    let kept = listeners::groups_of([kernel], netlink).unwrap_or_default();
    remarks.about(
        groups_of_programs(ip, netlink).into_iter().filter(|&ip| !kept.contains(&(kernel, ip))),
        |all| format!("the programs that joined {all} on the TAP no longer receive them"),
        "restart them",
    );
    remarks.about(
        netlink.links_over(link.index).unwrap_or_default(),
        |all| format!("{all} sent through the TAP, which has gone"),
        "make those links again",
    );
    let chains = netlink::chains_tied_to(link).unwrap_or_default();
    remarks.about(
        chains.iter().map(|(table, chain)| format!("{table} {chain}")),
        |all| format!("nftables has the TAP's index in the chains {all}"),
        "load the rules again",
    );
    remarks.0
}

/// What shows only once the link with this `index` has been given `ip`.
pub fn of_outcome(ip: &Snapshot, index: u32, netlink: &Netlink) -> Vec<Diagnosis> {
    let mut remarks = Remarks::default();
    remarks.about(
        ip.outranked(netlink, index).unwrap_or_default(),
        |all| format!("another interface's route now comes before that to {all}"),
        "give the other a higher metric",
    );
    remarks.0
}

fn of_either_way(link: &Link, ip: &Snapshot, sockets: &[IpSocket], netlink: &Netlink) -> Remarks {
    let (name, mut remarks) = (&link.name, managers(link, ip, sockets));
    let describe =
        |own: &IpSocket| format!("{} {}", if own.is_tcp { "TCP" } else { "UDP" }, own.local);
    let bound =
        sockets.iter().filter(|own| own.interface == Some(link.index) && !is_dhcp_client(own));
    remarks.about(
        bound.map(describe).collect::<BTreeSet<_>>(),
        |all| format!("the sockets {all} are bound to the old index of {name}, and get no packet"),
        "restart their programs",
    );
    remarks.about(
        netlink.added_qdiscs(link.index).into_iter().flatten().collect::<BTreeSet<_>>(),
        |all| format!("traffic control ({all}) has not moved with {name}"),
        "run the `tc` commands again",
    );
    remarks.about(
        ip.routes.iter().filter(|route| route.has_dead_hop()),
        |all| format!("the routes {all} may lose their next hops on interfaces that are down"),
        "add those again once the interfaces are up",
    );
    remarks.when(
        ip.routes.iter().any(SavedRoute::has_nexthop_object),
        format!("the nexthop objects of {name} are gone, and its routes name their gateways"),
        "have the routing daemon install them again",
    );
    remarks
}

/// A group that is an address, with `autojoin`, moves as the other addresses do.
fn groups_of_programs(ip: &Snapshot, netlink: &Netlink) -> BTreeSet<IpAddr> {
    let addresses =
        ip.addresses.iter().filter_map(|own| Some(own.summary()?.cidr.address)).collect();
    let groups = listeners::groups_of([ip.index], netlink).unwrap_or_default();
    &groups.into_iter().map(|(_, group)| group).collect::<BTreeSet<_>>() - &addresses
}

/// Each manager says in /run which links it has configured.
fn managers(Link { name, index, .. }: &Link, ip: &Snapshot, sockets: &[IpSocket]) -> Remarks {
    let mut remarks = Remarks::default();
    for (manager, path, start) in [
        ("NetworkManager", format!("/run/NetworkManager/devices/{index}"), "managed=true"),
        ("systemd-networkd", format!("/run/systemd/netif/links/{index}"), "NETWORK_FILE="),
        ("ifupdown", "/run/network/ifstate".into(), &format!("{name}=")),
    ] {
        let state = fs::read_to_string(path).unwrap_or_default();
        remarks.when(
            state.lines().any(|line| line.starts_with(start)),
            format!("{manager} has configured {name}, and may undo the move"),
            "give it settings for the new interface, and none for the old one",
        );
    }
    let addresses: Vec<_> = ip.addresses.iter().filter_map(|own| own.summary()).collect();
    remarks.when(
        has_dhcp_client(*index, &addresses, sockets),
        format!("a DHCP client is bound to the old index of {name}, and may undo the move"),
        "restart it",
    );
    // The kernel renews by itself what SLAAC has given.
    let is_leased = |Address { permanent, cidr, .. }: &Address| {
        !permanent && (cidr.address.is_ipv4() || cidr.prefix_len == 128)
    };
    remarks.about(
        addresses.into_iter().filter(is_leased).map(|own| own.cidr),
        |all| format!("{all} will expire, unless a DHCP client renews it on the new {name}"),
        "restart the client",
    );
    remarks
}

/// The service cannot see other users' processes, so a client is known by its sockets. One that
/// listens on every interface also has a packet socket on each of its own.
fn has_dhcp_client(index: u32, addresses: &[Address], sockets: &[IpSocket]) -> bool {
    let table = fs::read_to_string("/proc/thread-self/net/packet").unwrap_or_default();
    let has_packet_socket =
        table.lines().any(|line| match *line.split_whitespace().collect::<Vec<_>>() {
            [_, _, _, protocol, interface, ..] => {
                protocol != "0000" && interface.parse() == Ok(index)
            }
            _ => false,
        });
    let is_here = |own: &IpSocket| match own.interface {
        Some(interface) => interface == index,
        None if own.local.ip().is_unspecified() => has_packet_socket,
        None => addresses.iter().any(|address| address.cidr.address == own.local.ip()),
    };
    sockets.iter().any(|own| is_dhcp_client(own) && is_here(own))
}

fn is_dhcp_client(socket: &IpSocket) -> bool {
    !socket.is_tcp && DHCP_CLIENT_PORTS.contains(&socket.local.port())
}
