//! What the kernel says of the TAP, and of every device that is stacked above it.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use netlink::{Cidr, Ipv4Settings, Ipv6Settings, Link, LinkKind, Stack};
use wire::{Mac, ipoib};

/// How an interface left this namespace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Departure {
    Deleted,
    /// It is in another namespace, and works there.
    Moved,
}

/// A bond or a team that the interface is a port of.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Bond {
    pub index: u32,
    pub name: String,
    pub mac: Mac,
    pub mtu: u32,
    /// Whether it would use every port at once, and so take each multicast packet from each.
    pub uses_all_ports: bool,
    /// Whether its MAC may change at a failover.
    pub has_changing_mac: bool,
    /// The kernel does not tell a team's ports which of them is active.
    pub is_team: bool,
}

/// The device at the top of the stack, which is the TAP itself unless the host uses its master.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Top {
    pub index: u32,
    pub mac: Mac,
    /// The MAC of the port through which a bridge reaches the TAP, or else `mac`.
    pub port_mac: Mac,
    pub has_carrier: bool,
    pub ipv4: Ipv4Settings,
    pub forwards_ipv6: bool,
    /// The addresses that the host receives for at `mac`, less those that are not usable yet.
    pub addresses: Vec<IpAddr>,
    /// Those that are on an ipvlan.
    pub ipvlan_addresses: BTreeSet<IpAddr>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostState {
    /// While it is in another namespace, this is a [stand-in](crate::daemon::links::absence).
    pub index: u32,
    pub name: String,
    pub mac: Mac,
    pub mtu: u32,
    pub is_admin_up: bool,
    pub departure: Option<Departure>,
    /// `None` while IPv6 is off.
    pub ipv6: Option<Ipv6Settings>,
    pub ignores_ipv4: bool,
    /// The TAP's own addresses that do not expire.
    pub addresses: BTreeSet<Cidr>,
    /// The IPv4 address that the host sends from in each subnet.
    pub primaries: BTreeMap<Subnet, Cidr>,
    /// Those of its addresses that duplicate address detection has not passed, and those that it has failed.
    pub tentative: BTreeSet<Cidr>,
    pub duplicates: BTreeSet<Cidr>,
    /// The name of the TAP's master. A VRF does not count.
    pub master: Option<String>,
    /// The routing table of the VRF that the TAP, or its last master, is in.
    pub vrf_table: Option<u32>,
    pub bond: Option<Bond>,
    pub is_standby: bool,
    /// Whether a bridge or another switch is above it, so that guests are to be expected.
    pub is_bridged: bool,
    /// Whether the host may use it through links that are not among `devices`.
    pub is_opaque: bool,
    /// A bridge's port that gets only the multicast for which the bridge has seen a listener.
    pub snooped_port: Option<u32>,
    pub top: Top,
    /// Every device of the stack, the TAP included.
    pub devices: BTreeSet<u32>,
    /// The groups without which their IPv6 addresses cannot be resolved (RFC 4861, 7.2.1).
    pub solicited_nodes: BTreeSet<IpAddr>,
}

impl HostState {
    /// A TAP in another namespace, of which no more is known. It counts as up, so that the link is
    /// ready whenever the container sets it so.
    pub fn away(stand_in: u32, name: String, mac: Mac, mtu: u32) -> Self {
        Self {
            index: stand_in,
            name,
            mac,
            mtu,
            is_admin_up: true,
            departure: Some(Departure::Moved),
            is_bridged: true,
            top: Top { index: stand_in, mac, port_mac: mac, ..Top::default() },
            ..Self::default()
        }
    }

    pub fn is_away(&self) -> bool {
        self.departure == Some(Departure::Moved)
    }

    pub fn is_up(&self) -> bool {
        self.departure != Some(Departure::Deleted) && self.is_admin_up
    }

    /// The indices of the TAP and of all that is above it, while it is in this namespace.
    pub fn present_devices(&self) -> impl Iterator<Item = u32> {
        self.devices.iter().copied().filter(|_| self.departure.is_none())
    }

    pub fn is_isolated(&self) -> bool {
        self.ignores_ipv4 && self.ipv6.is_none()
    }

    pub fn has_link_local(&self) -> bool {
        self.addresses.iter().copied().any(is_link_local)
    }
}

/// An IPv4 subnet's number, and the length of its prefix.
pub type Subnet = (u32, u8);

pub fn subnet(Cidr { address, prefix_len }: Cidr) -> Option<Subnet> {
    let IpAddr::V4(address) = address else { return None };
    Some((address.to_bits().checked_shr(32 - u32::from(prefix_len)).unwrap_or(0), prefix_len))
}

fn is_link_local(cidr: Cidr) -> bool {
    matches!(cidr.address, IpAddr::V6(ip) if ip.is_unicast_link_local())
}

impl From<&Stack> for HostState {
    fn from(stack: &Stack) -> Self {
        let (link, addresses) = (&stack.base, stack.addresses(&stack.base));
        let mut ports_and_masters = stack.trunk().zip(&stack.masters);
        let bridge_port = ports_and_masters.find(|(_, up)| up.kind == LinkKind::Bridge);
        let solicited_node = |address: &netlink::Address| match address.cidr.address {
            IpAddr::V6(ip) if !ip.is_multicast() => Some(ipoib::solicited_node(ip).into()),
            _ => None,
        };
        let all_addresses = stack.links().flat_map(|link| stack.addresses(link));
        let permanent = |pick: fn(&netlink::Address) -> bool| {
            addresses.iter().filter(|own| own.permanent && pick(own)).map(|own| own.cidr).collect()
        };
        Self {
            index: link.index,
            name: link.name.clone(),
            mac: link.mac,
            mtu: link.mtu,
            is_admin_up: link.up,
            departure: None,
            ipv6: link.ipv6,
            ignores_ipv4: stack.base.ipv4.is_isolated(),
            addresses: permanent(|_| true),
            // The kernel lists a subnet's primary address first, and the last entry for a key wins.
            primaries: (addresses.iter().rev())
                .filter_map(|own| Some((subnet(own.cidr)?, own.cidr)))
                .collect(),
            tentative: permanent(|own| own.tentative || own.dad_failed),
            duplicates: permanent(|own| own.dad_failed),
            master: stack.masters.first().map(|master| master.name.clone()),
            vrf_table: stack.vrf_table,
            bond: stack.masters.iter().find_map(bond),
            is_standby: stack.trunk().any(|device| device.standby),
            is_bridged: stack.masters.iter().any(|master| master.kind.is_switch()),
            is_opaque: stack.is_opaque() || (stack.masters.is_empty() && link.is_promiscuous),
            snooped_port: bridge_port
                .filter(|(port, _)| !port.multicast_router)
                .map(|(port, _)| port.index),
            top: top(stack),
            devices: stack.links().map(|device| device.index).collect(),
            solicited_nodes: all_addresses.filter_map(solicited_node).collect(),
        }
    }
}

fn bond(master: &Link) -> Option<Bond> {
    let (has_changing_mac, has_one_active_port, is_team) = match master.kind {
        LinkKind::Bond { takes_active_mac, has_one_active_port } => {
            (takes_active_mac, has_one_active_port, false)
        }
        // Its `hwaddr_policy` is known only to `teamd`.
        LinkKind::Team { has_one_active_port } => (true, has_one_active_port, true),
        _ => return None,
    };
    let Link { index, name, mac, mtu, .. } = master.clone();
    Some(Bond {
        index,
        name,
        mac,
        mtu,
        uses_all_ports: !has_one_active_port,
        has_changing_mac,
        is_team,
    })
}

fn top(stack: &Stack) -> Top {
    let link = stack.top();
    let of_ipvlans = stack.ipvlans().flat_map(|link| stack.addresses(link));
    let addresses = stack.trunk().chain(stack.ipvlans()).flat_map(|link| stack.addresses(link));
    // A switch takes all that its port receives, so an address that is left there is of no use.
    let usable = addresses.filter(|own| !own.tentative && !own.dad_failed && !stack.is_opaque());
    let bridge_port = stack.trunk().zip(&stack.masters).find(|(_, up)| up.kind == LinkKind::Bridge);
    Top {
        index: link.index,
        mac: link.mac,
        port_mac: bridge_port.map_or(link.mac, |(port, _)| port.mac),
        has_carrier: link.carrier,
        ipv4: link.ipv4,
        forwards_ipv6: link.ipv6.is_some_and(|ipv6| ipv6.forwarding),
        ipvlan_addresses: of_ipvlans.map(|own| own.cidr.address).collect(),
        // `ip address add ... autojoin` makes a group one of the interface's addresses.
        addresses: usable.map(|own| own.cidr.address).filter(|ip| !ip.is_multicast()).collect(),
    }
}
