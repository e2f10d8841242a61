//! The steps from what holds to what should, as a pure function.
//!
//! A step is listed only when it can be taken, so one step's success may bring up the next.
//! Additions come before removals.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv6Addr};

use datapath::LinkConfig;
use netlink::{Cidr, Route};
use wire::Mac;
use wire::ipoib::Partition;

use super::desired::Desired;
use super::identity::on_link;
use super::observed::{Observed, Priority};

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    LeavePartition,
    LockPartition(Partition),
    EnterPartition(Partition),
    CreateQueuePair,
    SetShared(bool),
    HoldBroadcast,
    ReleaseGroups,
    Listen(IpAddr, Priority),
    StopListening(IpAddr),
    LeaveStaleGroups,
    SetMac(Mac),
    SetBondMac(Mac),
    SetAlias(String),
    SetIsolated(bool),
    SetMtu(u32),
    LowerBondMtu(u32),
    AddLinkLocal(Ipv6Addr),
    AddAddress(Cidr),
    /// Takes an address off and gives it again, which starts duplicate address detection anew.
    RetryAddress(Cidr),
    AddRoute(Route),
    RemoveRoute(Route),
    RemoveAddress(Cidr),
    /// Has a bridge send all multicast to this port, as it cannot see the listeners on the fabric.
    SetMulticastRouter(u32),
    SetGuestsOnly(bool),
    SetHost(datapath::Host),
    SetLink(Option<LinkConfig>),
    SetSpeed(u32),
    SetMuted(bool),
    SetCarrier(bool),
    SetHeldDown(bool),
}

impl Step {
    /// Whether its success changes what is desired, so that the steps after it are out of date.
    pub fn changes_the_plan(&self) -> bool {
        matches!(self, Self::LeavePartition | Self::LockPartition(_) | Self::EnterPartition(_))
    }

    /// Whether the kernel must be asked what it has brought about.
    pub fn changes_the_host(&self) -> bool {
        matches!(
            self,
            Self::SetMac(_)
                | Self::SetBondMac(_)
                | Self::LowerBondMtu(_)
                | Self::RetryAddress(_)
                | Self::SetHeldDown(_)
                | Self::SetIsolated(_)
                | Self::SetMtu(_)
                | Self::AddLinkLocal(_)
                | Self::AddAddress(_)
                | Self::RemoveAddress(_)
                | Self::SetMulticastRouter(_)
        )
    }

    /// Whether the interface stays down for as long as it fails.
    pub fn is_needed_for_carrier(&self) -> bool {
        matches!(
            self,
            Self::LockPartition(_)
                | Self::CreateQueuePair
                | Self::SetIsolated(true)
                | Self::SetLink(_)
                | Self::SetCarrier(true)
        )
    }
}

pub fn steps(desired: &Desired, observed: &Observed) -> Vec<Step> {
    let mut steps = Vec::new();
    partition_steps(desired, observed, &mut steps);
    if observed.host.departure.is_none() {
        tap_steps(desired, observed, &mut steps);
        if !desired.postpones_addresses {
            address_steps(desired, observed, &mut steps);
        }
    }
    listen_steps(desired, observed, Priority::Essential, &mut steps);
    link_steps(desired, observed, &mut steps);
    // There may be thousands of these, and a turn takes only so many steps.
    listen_steps(desired, observed, Priority::Ordinary, &mut steps);
    leave_steps(desired, observed, &mut steps);
    steps
}

/// The wanted value, if there is one and it is not the present one.
fn differing<T: Clone + PartialEq>(wanted: &Option<T>, present: &Option<T>) -> Option<T> {
    wanted.as_ref().filter(|_| wanted != present).cloned()
}

fn partition_steps(desired: &Desired, observed: &Observed, steps: &mut Vec<Step>) {
    let entered = observed.partition();
    if entered.is_some() && entered != desired.partition {
        steps.push(Step::LeavePartition);
    }
    if let Some(partition) = desired.partition.filter(|_| desired.uses_adapter) {
        if observed.lock != Some(partition) {
            steps.push(Step::LockPartition(partition));
        } else if entered.is_none() {
            steps.push(Step::EnterPartition(partition));
        }
    }
    if desired.uses_adapter && observed.thread.qpn.is_none() {
        steps.push(Step::CreateQueuePair);
    }
    let Some(state) = &observed.partition else { return };
    steps.extend(differing(&Some(desired.is_shared), &state.is_shared).map(Step::SetShared));
    if desired.is_member != state.holds_broadcast {
        steps.push(if desired.is_member { Step::HoldBroadcast } else { Step::ReleaseGroups });
    }
}

fn tap_steps(desired: &Desired, observed: &Observed, steps: &mut Vec<Step>) {
    let host = &observed.host;
    steps.extend(differing(&desired.mac, &observed.tap.mac).map(Step::SetMac));
    steps.extend(desired.bond_mac.map(Step::SetBondMac));
    steps.extend(differing(&desired.alias, &observed.tap.alias).map(Step::SetAlias));
    let is_exceeded = |&mtu: &u32| host.bond.as_ref().is_some_and(|bond| bond.mtu > mtu);
    let bond_mtu = desired.link_mtu.filter(is_exceeded);
    steps.extend(bond_mtu.map(Step::LowerBondMtu));
    // Below 1280, an MTU takes IPv6 off the interface, so it goes before all that needs IPv6.
    steps.extend(
        differing(&desired.mtu, &Some(host.mtu)).filter(|_| bond_mtu.is_none()).map(Step::SetMtu),
    );
    if desired.is_isolated && !host.is_isolated() {
        steps.push(Step::SetIsolated(true));
    } else if !desired.is_isolated && observed.ownership.isolation {
        steps.push(Step::SetIsolated(false));
    }
    steps.extend(host.snooped_port.map(Step::SetMulticastRouter));
}

fn address_steps(desired: &Desired, observed: &Observed, steps: &mut Vec<Step>) {
    let (host, ownership) = (&observed.host, &observed.ownership);
    // The addresses and routes of a bond's or a bridge's port belong on its master.
    if host.master.is_none() {
        // The kernel keeps no IPv6 address and no route on an interface that is down.
        let is_missing = |cidr: &Cidr| {
            (host.is_admin_up || cidr.address.is_ipv4())
                && !host.addresses.contains(cidr)
                && !ownership.deleted_addresses.contains(cidr)
        };
        let link_local = desired.link_local.filter(|_| host.ipv6.is_some());
        steps.extend(link_local.filter(|&ip| is_missing(&on_link(ip))).map(Step::AddLinkLocal));
        steps.extend(desired.addresses.iter().copied().filter(is_missing).map(Step::AddAddress));
    }
    route_steps(desired, observed, steps);

    let wanted = desired.all_addresses();
    let failed = observed.duplicates.due.intersection(&host.duplicates);
    steps.extend(failed.filter(|cidr| wanted.contains(cidr)).copied().map(Step::RetryAddress));
    let inherits = !desired.addresses.is_empty() || desired.is_isolated;
    let is_ours = |cidr: &&Cidr| {
        ownership.addresses.contains(cidr)
            || (inherits && ownership.inherited_addresses.contains(cidr))
    };
    let outdated = host.addresses.difference(&wanted).filter(is_ours);
    steps.extend(outdated.copied().map(Step::RemoveAddress));
}

fn route_steps(desired: &Desired, observed: &Observed, steps: &mut Vec<Step>) {
    let (host, ours) = (&observed.host, &observed.ownership.routes);
    let wanted: BTreeSet<_> = desired.routes.iter().collect();
    let outdated = ours.keys().filter(|route| !wanted.contains(route)).copied();
    let mut missing =
        desired.routes.iter().filter(|route| ours.get(route) != Some(&true)).peekable();
    if host.master.is_none() && host.is_admin_up && missing.peek().is_some() {
        // A route whose `src` or `mtu` changes must be deleted before it is added again.
        let taken_keys: BTreeSet<_> = outdated.clone().map(Route::key).collect();
        // The kernel refuses a `src` that the host lacks, or that is still tentative.
        let is_usable =
            |cidr: &Cidr| host.addresses.contains(cidr) && !host.tentative.contains(cidr);
        let unusable = desired.all_addresses().into_iter().filter(|cidr| !is_usable(cidr));
        let awaited: BTreeSet<_> = unusable.map(|cidr| cidr.address).collect();
        let is_ready = |route: &Route| {
            !taken_keys.contains(&route.key())
                && route.src.is_none_or(|src| !awaited.contains(&src))
        };
        steps.extend(missing.copied().filter(is_ready).map(Step::AddRoute));
    }
    steps.extend(outdated.map(Step::RemoveRoute));
}

fn link_steps(desired: &Desired, observed: &Observed, steps: &mut Vec<Step>) {
    let (thread, tap) = (&observed.thread, &observed.tap);
    if desired.is_isolated != thread.is_guests_only {
        steps.push(Step::SetGuestsOnly(desired.is_isolated));
    }
    steps.extend(differing(&desired.host, &thread.host).map(Step::SetHost));
    if desired.link != thread.link {
        steps.push(Step::SetLink(desired.link));
    }
    steps.extend(differing(&desired.mbps, &tap.mbps).map(Step::SetSpeed));
    if desired.is_muted != tap.is_muted {
        steps.push(Step::SetMuted(desired.is_muted));
    }
    if desired.has_carrier != tap.has_carrier {
        steps.push(Step::SetCarrier(desired.has_carrier));
    }
    if desired.is_held_down != tap.is_held_down {
        steps.push(Step::SetHeldDown(desired.is_held_down));
    }
}

fn listen_steps(desired: &Desired, observed: &Observed, priority: Priority, steps: &mut Vec<Step>) {
    let Some((wanted, state)) = desired.groups.as_ref().zip(observed.partition.as_ref()) else {
        return;
    };
    let is_missing = |(group, wanted): &(&IpAddr, &Priority)| {
        **wanted == priority && state.groups.get(group) != Some(&priority)
    };
    steps.extend(wanted.iter().filter(is_missing).map(|(&group, _)| Step::Listen(group, priority)));
}

fn leave_steps(desired: &Desired, observed: &Observed, steps: &mut Vec<Step>) {
    let Some((wanted, state)) = desired.groups.as_ref().zip(observed.partition.as_ref()) else {
        return;
    };
    let unwanted = state.groups.keys().filter(|group| !wanted.contains_key(group));
    steps.extend(unwanted.copied().map(Step::StopListening));
    if observed.has_stale_groups {
        steps.push(Step::LeaveStaleGroups);
    }
}
