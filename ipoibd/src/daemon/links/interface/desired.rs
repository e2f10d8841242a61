//! What should hold of an interface, as a pure function of its settings, its port and the host.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use datapath::{LinkConfig, macs};
use fabric::{Keys, PortInfo, PortName, PortState};
use netlink::{Cidr, Route};
use wire::ipoib::{self, Partition};
use wire::{LinkAddr, Mac};

use super::identity::{Identity, on_link};
use super::memberships::Priority;
use super::observed::Observed;
use super::partition::{Attachment, PartitionState};
use super::tap::{HostState, USUAL_MTU, is_mtu_of_a_link};
use crate::config::InterfaceConfig;
use crate::daemon::links::alias::Alias;
use crate::daemon::links::port::KernelUse;
use crate::diagnosis;

/// No report names these groups (RFC 2236, 6; RFC 2710, 5), but every node listens to them.
const ALL_NODES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(224, 0, 0, 1)), IpAddr::V6(ipoib::ALL_NODES)];
/// Where IGMP and MLD say that a group is left (RFC 2236, 3; RFC 3376, 4.2.14; RFC 2710, 4; RFC 3810,
/// 5.2.14). The kernel's count of objects can hide such a leave, since sending it takes one more.
const REPORTS: [IpAddr; 4] = [
    IpAddr::V4(Ipv4Addr::new(224, 0, 0, 2)),
    IpAddr::V4(Ipv4Addr::new(224, 0, 0, 22)),
    IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 2)),
    IpAddr::V6(Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x16)),
];
/// A guest chooses its own groups, so it must not be able to make any number of them essential.
const ESSENTIAL_GUEST_GROUPS: usize = 256;

/// The port that the interface is bound to.
#[derive(Clone, Copy)]
pub struct PortView<'a> {
    pub name: &'a PortName,
    /// `None` while the adapter is gone.
    pub info: Option<&'a PortInfo>,
}

/// A field that is `None` is left as it is, except for `link`.
#[derive(Clone, Debug, PartialEq)]
pub struct Desired {
    pub partition: Option<Partition>,
    /// Whether the interface should have its partition's lock and a queue pair.
    pub uses_adapter: bool,
    /// Whether the settings forbid any leave.
    pub is_shared: bool,
    /// Whether the port should be a member of the link's groups.
    pub is_member: bool,
    pub groups: Option<BTreeMap<IpAddr, Priority>>,
    pub mac: Option<Mac>,
    pub bond_mac: Option<Mac>,
    pub alias: Option<String>,
    pub is_isolated: bool,
    pub link_local: Option<Ipv6Addr>,
    /// In the settings' order, because the first address of a subnet is the host's source for it.
    pub addresses: Vec<Cidr>,
    pub routes: Vec<Route>,
    /// Whether the addresses and routes are for a partition that guests keep the interface from.
    pub postpones_addresses: bool,
    pub host: Option<datapath::Host>,
    pub link: Option<LinkConfig>,
    pub mtu: Option<u32>,
    pub link_mtu: Option<u32>,
    pub mbps: Option<u32>,
    pub has_carrier: bool,
    pub is_muted: bool,
    pub is_held_down: bool,
}

pub fn desired(
    config: &InterfaceConfig,
    port: Option<PortView<'_>>,
    observed: Observed<'_>,
) -> Desired {
    let host = observed.host();
    let info = port.and_then(|port| port.info);
    let held = observed.tenancy.held();
    let partition = held.or(configured_partition(config, info, observed.entered()));
    let partition = partition.filter(|_| observed.siblings.rival.is_none());
    // Another daemon may have taken the partition while our adapter was away.
    let is_locked = |own: &PartitionState| own.is_locked && Some(own.partition) == partition;
    let may_join = info.is_none() || observed.partition.is_some_and(is_locked);
    let is_member = host.is_up() && may_join;
    let own_mac = port.map(|port| macs::own(port.name.guid, config.pkey));
    let identity = port.zip(own_mac).map(|(port, mac)| {
        let avoids_kernel = config.shared || observed.kernel_needs_guid();
        if avoids_kernel { Identity::BesideKernel(mac) } else { Identity::Port(port.name.guid) }
    });
    let link = info.filter(|_| is_member).and_then(|info| link(info, observed));
    let link_mtu = link.and_then(|link| link.mtu.try_into().ok()).or(observed.thread.link_mtu);
    // A limit that has ended must not stay on the TAP until there is a link.
    let usual_mtu = (!is_mtu_of_a_link(host.mtu)).then_some(USUAL_MTU);
    let serves_host = !config.guests_only;
    // Its routes would draw traffic from the interface that it gives way to.
    let has_addresses = serves_host && observed.siblings.rival.is_none();
    let link_local = identity.filter(|_| serves_host).map(Identity::link_local);
    // A container that has the TAP itself is the guest.
    let is_isolated = config.guests_only && !host.is_away();
    let has_carrier = link.is_some() && is_ready(observed) && (!is_isolated || host.is_isolated());
    let (mac, bond_mac) = macs(own_mac, observed);
    Desired {
        partition,
        uses_adapter: info.is_some(),
        is_shared: config.shared,
        is_member,
        groups: observed.broadcast().filter(|_| is_member).and_then(|_| groups(observed)),
        mac,
        bond_mac,
        alias: port
            .zip(observed.entered())
            .map(|(port, own)| Alias::on(&config.name, port.name, own).to_string()),
        is_isolated,
        link_local,
        addresses: config.addresses.iter().copied().filter(|_| has_addresses).collect(),
        routes: if has_addresses { routes(config, host) } else { Vec::new() },
        postpones_addresses: held.is_some() && config.pkey.is_some(),
        host: identity.map(|identity| datapath::Host {
            mac: host.top.mac,
            port_mac: host.top.port_mac,
            addresses: host.top.addresses.clone(),
            ipvlan_addresses: host.top.ipvlan_addresses.clone(),
            is_router: host.top.forwards_ipv6,
            is_bridged: host.is_bridged,
            is_bonded: host.bond.is_some(),
            is_isolated: host.master.is_none() && host.is_isolated(),
            is_standby: host.is_standby || observed.siblings.is_spare,
            is_muted: observed.siblings.is_spare,
            rails: observed.siblings.rails.clone(),
            dhcp_identity: identity.for_dhcp(&config.dhcp_client_id, host),
        }),
        link,
        mtu: observed.tap.ownership.mtu_limit.into_iter().chain(link_mtu).min().or(usual_mtu),
        link_mtu,
        // The speed is set by the TAP's name, which in this namespace may be another link's.
        mbps: link.and(info).map(|info| info.mbps).filter(|&mbps| mbps != 0 && !host.is_away()),
        has_carrier,
        is_muted: observed.siblings.is_spare,
        is_held_down: observed.tap.lacks_carrier_control
            && host.bond.is_some()
            && host.is_admin_up
            && (!has_carrier || observed.siblings.is_spare),
    }
}

/// The configured routes as the kernel would list them. Of several with one key, the first counts.
fn routes(config: &InterfaceConfig, host: &HostState) -> Vec<Route> {
    let place = |&route: &Route| {
        // The kernel would send packets of the route's MTU, even if the link cannot carry them.
        let mtu = route.mtu.map(|mtu| mtu.min(host.mtu));
        Route { table: route.table.or(host.vrf_table), mtu, ..route }.normalized()
    };
    let mut keys = BTreeSet::new();
    config.routes.iter().map(place).filter(|route| keys.insert(route.key())).collect()
}

/// The groups that carry IGMP and MLD reports. We listen to them while the kernel's interface shares
/// the partition, to hear when it leaves a group that we need too.
pub fn report_groups(observed: Observed<'_>) -> impl Iterator<Item = IpAddr> {
    REPORTS.into_iter().filter(move |_| *observed.kernel() != KernelUse::None)
}

/// The MACs for the TAP and for its bond. A MAC that is not of our kind is an administrator's, and
/// stays. A bond sets its ports' MACs, but may have copied the TAP's placeholder as its own.
fn macs(own: Option<Mac>, observed: Observed<'_>) -> (Option<Mac>, Option<Mac>) {
    let (host, placeholder) = (observed.host(), observed.tap.placeholder);
    match &host.bond {
        None => (own.filter(|_| macs::is_own_kind(host.mac)), None),
        Some(bond) if bond.has_changing_mac && !bond.is_team => {
            (own.filter(|_| host.mac == placeholder), None)
        }
        Some(bond) => (None, own.filter(|_| bond.mac == placeholder)),
    }
}

impl Desired {
    /// The link-local address and the configured ones.
    pub fn all_addresses(&self) -> BTreeSet<Cidr> {
        self.addresses.iter().copied().chain(self.link_local.map(on_link)).collect()
    }
}

/// The configured partition, or else the first in the port's table. The table of a port that is
/// not active is only a default, so the `current` partition stands meanwhile.
pub fn configured_partition(
    config: &InterfaceConfig,
    info: Option<&PortInfo>,
    current: Option<Partition>,
) -> Option<Partition> {
    let active = info.filter(|info| info.state == PortState::Active);
    let first = active.and_then(|info| info.pkeys.first().copied()).filter(|pkey| pkey.is_valid());
    config.pkey.or(first).map(Partition::new).or(current)
}

/// The broadcast group gives the link its Q_Key and MTU (RFC 4391, 5 and 7).
fn link(info: &PortInfo, observed: Observed<'_>) -> Option<LinkConfig> {
    let (partition, group) = (observed.entered()?, observed.broadcast()?);
    let (pkey_index, pkey) = diagnosis::usable_pkey(info, Some(partition.pkey())).ok()?;
    Some(LinkConfig {
        address: LinkAddr { qpn: observed.thread.qpn?, gid: info.gid },
        lid: info.lid,
        partition,
        keys: Keys { pkey, pkey_index, qkey: group.qkey },
        mtu: group.mtu.value.clamped().min(info.active_mtu.clamped()).bytes()? - ipoib::HEADER_LEN,
    })
}

/// Whether the QP has the link's keys, and receives its broadcasts.
fn is_ready(observed: Observed<'_>) -> bool {
    let attachment = observed.partition.map(|state| state.broadcast_attachment);
    observed.thread.is_link_confirmed
        && match attachment {
            Some(Attachment::Attached) => true,
            // A move to a new MLID is no reason to drop the carrier.
            Some(Attachment::Changing) => observed.tap.has_carrier,
            Some(Attachment::Absent) | None => false,
        }
}

fn groups(observed: Observed<'_>) -> Option<BTreeMap<IpAddr, Priority>> {
    let listeners = observed.listeners;
    let host = listeners.host.as_ref()?.iter().map(|&(_, group)| group);
    let guests = listeners.guests.union(&observed.siblings.guest_groups).copied();
    let has_guests = observed.host().is_away() || guests.clone().next().is_some();
    let guests_all_nodes = ALL_NODES.into_iter().filter(|_| has_guests);
    let all = host.chain(guests.clone()).chain(guests_all_nodes).chain(report_groups(observed));
    let mut groups: BTreeMap<_, _> = all.map(|group| (group, Priority::Ordinary)).collect();

    let for_guests = guests.filter(|&group| is_solicited_node(group)).take(ESSENTIAL_GUEST_GROUPS);
    let for_host = observed.host().solicited_nodes.iter().copied();
    for essential in ALL_NODES.into_iter().chain(for_host).chain(for_guests) {
        groups.entry(essential).and_modify(|priority| *priority = Priority::Essential);
    }
    Some(groups)
}

fn is_solicited_node(group: IpAddr) -> bool {
    matches!(group, IpAddr::V6(group) if ipoib::solicited_node(group) == group)
}
