//! The steps from what holds to what should, as a pure function.
//!
//! A step is listed only when it can be taken, so one step's success may bring up the next.
//! Additions come before removals.

use std::collections::{BTreeSet, HashSet};
use std::hash::{Hash, Hasher};
use std::net::{IpAddr, Ipv6Addr};

use datapath::LinkConfig;
use netlink::{Cidr, Route};
use wire::Mac;
use wire::ipoib::Partition;

use self::AbsenceStep::*;
use self::PartitionStep::*;
use self::TapStep::*;
use self::ThreadStep::*;
use super::desired::Desired;
use super::identity::on_link;
use super::memberships::Priority;
use super::observed::Observed;
use super::tap::subnet;

/// Each kind of step is taken by the part of the interface that owns what it changes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Step {
    LeavePartition,
    EnterPartition(Partition),
    CreateQueuePair,
    Absence(AbsenceStep),
    Partition(PartitionStep),
    Tap(TapStep),
    Thread(ThreadStep),
}

/// For a TAP that is moved to another namespace, and back. The numbers are its stand-ins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum AbsenceStep {
    Hold(u32),
    Release(u32),
    Restore,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum PartitionStep {
    Lock,
    SetShared(bool),
    HoldBroadcast,
    ReleaseGroups,
    Listen(IpAddr, Priority),
    StopListening(IpAddr),
    LeaveStaleGroups,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum TapStep {
    SetMac(Mac),
    SetBondMac(Mac),
    SetAlias(String),
    SetIsolated(bool),
    SetMtu(u32),
    LowerBondMtu {
        name: String,
        from: u32,
        to: u32,
    },
    AddLinkLocal(Ipv6Addr),
    AddAddress(Cidr),
    /// Takes an address off and gives it again. That starts duplicate address detection anew, and
    /// puts an IPv4 address behind the others of its subnet.
    AddAddressAgain(Cidr),
    RemoveAddress(Cidr),
    AddRoute(Route),
    RemoveRoute(Route),
    /// Has a bridge send all multicast to this port, as it cannot see the listeners on the fabric.
    SetMulticastRouter(u32),
    SetSpeed(u32),
    SetMuted(bool),
    SetCarrier(bool),
    SetHeldDown(bool),
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::enum_variant_names, reason = "they are the packet thread's commands")]
pub enum ThreadStep {
    SetGuestsOnly(bool),
    SetHost(datapath::Host),
    SetLink(Option<LinkConfig>),
}

/// There is only one of each kind at a time, so the kind is hash enough.
impl Hash for ThreadStep {
    fn hash<H: Hasher>(&self, state: &mut H) {
        std::mem::discriminant(self).hash(state);
    }
}

impl From<AbsenceStep> for Step {
    fn from(step: AbsenceStep) -> Self {
        Self::Absence(step)
    }
}

impl From<PartitionStep> for Step {
    fn from(step: PartitionStep) -> Self {
        Self::Partition(step)
    }
}

impl From<TapStep> for Step {
    fn from(step: TapStep) -> Self {
        Self::Tap(step)
    }
}

impl From<ThreadStep> for Step {
    fn from(step: ThreadStep) -> Self {
        Self::Thread(step)
    }
}

impl Step {
    /// Whether its success changes what is desired, so that the steps after it are out of date.
    pub fn changes_the_plan(&self) -> bool {
        matches!(self, Self::LeavePartition | Self::EnterPartition(_) | Self::Partition(Lock))
    }

    /// Whether the kernel must be asked what it has brought about.
    pub fn changes_the_host(&self) -> bool {
        let Self::Tap(step) = self else { return *self == Self::Absence(Restore) };
        !matches!(
            step,
            SetAlias(_) | AddRoute(_) | RemoveRoute(_) | SetSpeed(_) | SetMuted(_) | SetCarrier(_)
        )
    }

    /// Whether the interface stays down for as long as it fails.
    pub fn is_needed_for_carrier(&self) -> bool {
        matches!(
            self,
            Self::EnterPartition(_)
                | Self::CreateQueuePair
                | Self::Absence(Restore)
                | Self::Partition(Lock)
                | Self::Tap(SetIsolated(true) | SetCarrier(true))
                | Self::Thread(SetLink(_))
        )
    }
}

#[derive(Default)]
struct Steps(Vec<Step>);

impl Steps {
    fn push(&mut self, step: impl Into<Step>) {
        self.0.push(step.into());
    }

    fn extend(&mut self, steps: impl IntoIterator<Item = impl Into<Step>>) {
        self.0.extend(steps.into_iter().map(Into::into));
    }
}

pub fn steps(desired: &Desired, observed: Observed<'_>) -> Vec<Step> {
    let mut steps = Steps::default();
    partition_steps(desired, observed, &mut steps);
    absence_steps(desired, observed, &mut steps);
    if observed.host().departure.is_none() && observed.tap.absence.is_none() {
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
    steps.0
}

/// The wanted value, if there is one and it is not the present one.
fn differing<T: Clone + PartialEq>(wanted: &Option<T>, present: &Option<T>) -> Option<T> {
    wanted.as_ref().filter(|_| wanted != present).cloned()
}

fn partition_steps(desired: &Desired, observed: Observed<'_>, steps: &mut Steps) {
    let entered = observed.entered();
    if entered.is_some() && entered != desired.partition {
        steps.push(Step::LeavePartition);
    }
    if let Some(partition) = desired.partition.filter(|_| desired.uses_adapter) {
        match observed.partition {
            None => steps.push(Step::EnterPartition(partition)),
            Some(state) => steps.extend((!state.is_locked).then_some(Lock)),
        }
    }
    if desired.uses_adapter && observed.thread.qpn.is_none() {
        steps.push(Step::CreateQueuePair);
    }
    let Some(state) = observed.partition else { return };
    steps.extend(differing(&Some(desired.is_shared), &state.is_shared).map(SetShared));
    if desired.is_member != state.holds_broadcast {
        steps.push(if desired.is_member { HoldBroadcast } else { ReleaseGroups });
    }
}

fn absence_steps(desired: &Desired, observed: Observed<'_>, steps: &mut Steps) {
    let (host, tap) = (observed.host(), observed.tap);
    if host.departure.is_none() && tap.absence.is_some() {
        // The host must be shut out before the TAP is set up.
        if desired.is_isolated && !host.is_isolated() {
            steps.push(SetIsolated(true));
        } else if !tap.is_arriving {
            steps.push(Restore);
        }
    }
    match (tap.held_as, host.is_away().then_some(host.index)) {
        (None, Some(wanted)) => steps.push(Hold(wanted)),
        (Some(held), wanted) if Some(held) != wanted => steps.push(Release(held)),
        _ => {}
    }
}

fn tap_steps(desired: &Desired, observed: Observed<'_>, steps: &mut Steps) {
    let host = observed.host();
    steps.extend(differing(&desired.mac, &observed.tap.mac).map(SetMac));
    steps.extend(desired.bond_mac.map(SetBondMac));
    steps.extend(differing(&desired.alias, &observed.tap.alias).map(SetAlias));
    let bond_mtu = host.bond.as_ref().zip(desired.link_mtu).filter(|(bond, link)| bond.mtu > *link);
    steps.extend(bond_mtu.map(|(bond, to)| LowerBondMtu {
        name: bond.name.clone(),
        from: bond.mtu,
        to,
    }));
    // Below 1280, an MTU takes IPv6 off the interface, so it goes before all that needs IPv6.
    steps.extend(
        differing(&desired.mtu, &Some(host.mtu)).filter(|_| bond_mtu.is_none()).map(SetMtu),
    );
    if desired.is_isolated && !host.is_isolated() {
        steps.push(SetIsolated(true));
    } else if !desired.is_isolated && observed.tap.ownership.isolation {
        steps.push(SetIsolated(false));
    }
    steps.extend(host.snooped_port.map(SetMulticastRouter));
}

fn address_steps(desired: &Desired, observed: Observed<'_>, steps: &mut Steps) {
    let (host, ownership) = (observed.host(), &observed.tap.ownership);
    // The addresses and routes of a bond's or a bridge's port belong on its master.
    if host.master.is_none() {
        // The kernel keeps no IPv6 address and no route on an interface that is down.
        let is_missing = |cidr: &Cidr| {
            (host.is_admin_up || cidr.address.is_ipv4())
                && !host.addresses.contains(cidr)
                && !ownership.deleted_addresses.contains(cidr)
        };
        let link_local = desired.link_local.filter(|_| host.ipv6.is_some());
        steps.extend(link_local.filter(|&ip| is_missing(&on_link(ip))).map(AddLinkLocal));
        steps.extend(desired.addresses.iter().copied().filter(is_missing).map(AddAddress));
    }
    route_steps(desired, observed, steps);

    let wanted = desired.all_addresses();
    let failed = observed.tap.duplicates.due.intersection(&host.duplicates);
    steps.extend(failed.filter(|cidr| wanted.contains(cidr)).copied().map(AddAddressAgain));
    let outdated = host.addresses.difference(&wanted);
    steps.extend(
        outdated.filter(|cidr| ownership.addresses.contains(cidr)).copied().map(RemoveAddress),
    );
    // The host's source in a subnet is its oldest address, and must be the first in the settings.
    let mut subnets = HashSet::new();
    for first in desired.addresses.iter().filter(|&&cidr| subnets.insert(subnet(cidr))) {
        let primary = subnet(*first).and_then(|subnet| host.primaries.get(&subnet));
        let is_misplaced = |primary: &&Cidr| *primary != first && wanted.contains(primary);
        let misplaced = primary.filter(is_misplaced).filter(|_| host.addresses.contains(first));
        steps.extend(misplaced.copied().map(AddAddressAgain));
    }
}

fn route_steps(desired: &Desired, observed: Observed<'_>, steps: &mut Steps) {
    let (host, ours) = (observed.host(), &observed.tap.ownership.routes);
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
        steps.extend(missing.copied().filter(is_ready).map(AddRoute));
    }
    steps.extend(outdated.map(RemoveRoute));
}

fn link_steps(desired: &Desired, observed: Observed<'_>, steps: &mut Steps) {
    let (thread, tap) = (observed.thread, observed.tap);
    if desired.is_isolated != thread.is_guests_only {
        steps.push(SetGuestsOnly(desired.is_isolated));
    }
    steps.extend(differing(&desired.host, &thread.host).map(SetHost));
    if desired.link != thread.link {
        steps.push(SetLink(desired.link));
    }
    steps.extend(differing(&desired.mbps, &tap.mbps).map(SetSpeed));
    if desired.is_muted != tap.is_muted {
        steps.push(SetMuted(desired.is_muted));
    }
    if desired.has_carrier != tap.has_carrier {
        steps.push(SetCarrier(desired.has_carrier));
    }
    if desired.is_held_down != tap.is_held_down {
        steps.push(SetHeldDown(desired.is_held_down));
    }
}

fn listen_steps(desired: &Desired, observed: Observed<'_>, priority: Priority, steps: &mut Steps) {
    let Some((wanted, state)) = desired.groups.as_ref().zip(observed.partition) else {
        return;
    };
    let is_missing = |(group, wanted): &(&IpAddr, &Priority)| {
        **wanted == priority && state.groups.get(group) != Some(&priority)
    };
    steps.extend(wanted.iter().filter(is_missing).map(|(&group, _)| Listen(group, priority)));
}

fn leave_steps(desired: &Desired, observed: Observed<'_>, steps: &mut Steps) {
    let Some((wanted, state)) = desired.groups.as_ref().zip(observed.partition) else {
        return;
    };
    let unwanted = state.groups.keys().filter(|group| !wanted.contains_key(group));
    steps.extend(unwanted.copied().map(StopListening));
    if state.has_stale_groups {
        steps.push(LeaveStaleGroups);
    }
}
