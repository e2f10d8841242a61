//! All that is known to hold of an interface, as plain values.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use datapath::{LinkConfig, Rails};
use netlink::{Cidr, Route};
use wire::ipoib::Partition;
use wire::sa::McMemberRecord;
use wire::{Mac, Qpn};

use super::host_state::HostState;
use super::tenancy::Tenancy;
use crate::daemon::port::KernelUse;

#[derive(Clone, Debug, Default)]
pub struct Observed {
    pub host: HostState,
    pub ownership: Ownership,
    pub listeners: Listeners,
    /// The partition whose lock is held.
    pub lock: Option<Partition>,
    pub partition: Option<PartitionState>,
    pub thread: ThreadState,
    pub tap: TapState,
    /// Whether an earlier run may have left memberships behind.
    pub has_stale_groups: bool,
    pub tenancy: Tenancy,
    pub duplicates: Duplicates,
    pub rails: Rails,
    /// Whether another port is to carry the traffic of a bond that would use them all.
    pub is_spare: bool,
}

/// The IPv6 addresses that another node has. The kernel never tries such an address again.
#[derive(Clone, Debug, Default)]
pub struct Duplicates {
    /// Those that have failed duplicate address detection, and have not passed it since.
    pub known: BTreeSet<Cidr>,
    /// Those that are to be tried again now.
    pub due: BTreeSet<Cidr>,
}

/// Which of the TAP's settings are ours to change, and which an administrator has taken over.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Ownership {
    /// The addresses that we may take off again.
    pub addresses: BTreeSet<Cidr>,
    /// Those that an earlier run gave. Settings without any address leave them to someone else.
    pub inherited_addresses: BTreeSet<Cidr>,
    /// Ours that an administrator has deleted, and that are therefore not given again.
    pub deleted_addresses: BTreeSet<Cidr>,
    /// Our routes, and whether each is known to be there. The kernel drops routes with no event.
    pub routes: BTreeMap<Route, bool>,
    /// The settings' limit, or the one that someone has set on the TAP since.
    pub mtu_limit: Option<u32>,
    /// Whether we made the host deaf on this interface.
    pub isolation: bool,
}

/// Who listens to which IP groups.
#[derive(Clone, Debug, Default)]
pub struct Listeners {
    /// Each device of the stack with each of its groups. `None` until they have been listed.
    pub host: Option<BTreeSet<(u32, IpAddr)>>,
    pub guests: BTreeSet<IpAddr>,
    /// The guests that the other ports of a bond have seen.
    pub siblings_guests: BTreeSet<IpAddr>,
}

/// Whether a group goes before others at the SA and in the adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Priority {
    Essential,
    Ordinary,
}

/// The partition that the interface is in, and all that ends when it leaves.
#[derive(Clone, Debug)]
pub struct PartitionState {
    pub partition: Partition,
    pub kernel: KernelUse,
    /// Whether that interface, in another namespace, has the address that the GUID gives.
    pub has_lost_link_local: bool,
    /// Whether the port has been told that the settings forbid any leave.
    pub is_shared: Option<bool>,
    pub holds_broadcast: bool,
    /// The broadcast group's record. It outlasts a lost membership, as the link does, unless the
    /// port went down or the SA refuses the group.
    pub broadcast: Option<McMemberRecord>,
    pub broadcast_attachment: Attachment,
    /// The IP groups that are listened to.
    pub groups: BTreeMap<IpAddr, Priority>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    Absent,
    Changing,
    Attached,
}

/// What the packet thread has been given.
#[derive(Clone, Debug, Default)]
pub struct ThreadState {
    pub qpn: Option<Qpn>,
    /// The sizes of the last queue pair.
    pub rings: Option<fabric::raw::QueueSizes>,
    pub link: Option<LinkConfig>,
    /// Whether the QP has taken the keys of this link, or of one that led to it with no break.
    pub is_link_confirmed: bool,
    /// The MTU of the last link, which holds while there is none.
    pub link_mtu: Option<u32>,
    pub host: Option<datapath::Host>,
    pub is_guests_only: bool,
}

/// What the TAP has been given. Its MAC and alias are given once, and then an administrator's.
#[derive(Clone, Debug, Default)]
pub struct TapState {
    pub mac: Option<Mac>,
    pub alias: Option<String>,
    pub mbps: Option<u32>,
    /// Whether the link works. The host is shown that unless the interface is muted.
    pub has_carrier: bool,
    pub is_muted: bool,
    /// Before Linux 5.0 a TAP always has carrier, so only setting it down tells a bond.
    pub lacks_carrier_control: bool,
    pub is_held_down: bool,
    /// The MAC that the TAP has while its port is unknown.
    pub placeholder: Mac,
}

impl Ownership {
    /// Takes the kernel's list of our routes. Any other that we have added is to be added again.
    pub fn set_routes(&mut self, present: Vec<Route>) {
        let keys: BTreeSet<_> = present.iter().copied().map(Route::key).collect();
        self.routes.retain(|route, _| !keys.contains(&route.key()));
        self.routes.values_mut().for_each(|is_there| *is_there = false);
        self.routes.extend(present.into_iter().map(|route| (route, true)));
    }
}

impl PartitionState {
    pub fn new(partition: Partition) -> Self {
        Self {
            partition,
            kernel: KernelUse::None,
            has_lost_link_local: false,
            is_shared: None,
            holds_broadcast: false,
            broadcast: None,
            broadcast_attachment: Attachment::Absent,
            groups: BTreeMap::new(),
        }
    }
}

impl ThreadState {
    /// Notes that the thread has lost its queue pair, or is about to, and the link with it.
    pub fn forget_queue_pair(&mut self) {
        (self.qpn, self.link, self.is_link_confirmed) = (None, None, false);
    }
}

impl Observed {
    /// Takes a new reading of the host, and tells an administrator's changes from the kernel's.
    /// `was_down` says that the TAP may have been down since the last reading.
    pub fn set_host(&mut self, mut host: HostState, was_down: bool) {
        self.tap.is_held_down &= !host.is_admin_up;
        host.is_admin_up |= self.tap.is_held_down;
        self.duplicates.known.extend(&host.duplicates);
        self.duplicates.known.retain(|cidr| host.tentative.contains(cidr));
        let old = std::mem::replace(&mut self.host, host);
        let (new, ownership) = (&self.host, &mut self.ownership);
        if new.mtu != old.mtu {
            // Raising the MTU to the link's or beyond lifts the limit.
            let is_lowered = self.thread.link_mtu.is_none_or(|link| new.mtu < link);
            ownership.mtu_limit = is_lowered.then_some(new.mtu);
        }

        let vanished = old.addresses.difference(&new.addresses);
        let deleted = vanished.filter(|address| ownership.addresses.contains(address));
        ownership.deleted_addresses.extend(deleted);
        // A move between namespaces costs an interface all its addresses.
        if old.departure.is_some() {
            ownership.deleted_addresses.clear();
        }
        // Switching IPv6 off and on again may fall between two readings.
        let has_lost_ipv6 = was_down
            || (old.has_link_local() && !new.has_link_local())
            || (old.is_admin_up, old.ipv6.is_some(), &old.master, old.vrf_table)
                != (new.is_admin_up, new.ipv6.is_some(), &new.master, new.vrf_table);
        if has_lost_ipv6 {
            ownership.deleted_addresses.retain(|address| address.address.is_ipv4());
        }
    }

    /// An address that we no longer want and the TAP no longer has is anybody's to give it.
    pub fn disown_absent_addresses(&mut self, wanted: &BTreeSet<Cidr>) {
        let is_kept = |cidr: &Cidr| wanted.contains(cidr) || self.host.addresses.contains(cidr);
        self.ownership.addresses.retain(is_kept);
        self.ownership.inherited_addresses.retain(is_kept);
    }

    pub fn partition(&self) -> Option<Partition> {
        self.partition.as_ref().map(|state| state.partition)
    }

    pub fn kernel(&self) -> &KernelUse {
        self.partition.as_ref().map_or(&KernelUse::None, |state| &state.kernel)
    }

    /// Whether the kernel's interface needs the identifiers that the port's GUID gives.
    pub fn yields_identity(&self) -> bool {
        matches!(self.kernel(), KernelUse::Beside(_))
            || self.partition.as_ref().is_some_and(|state| state.has_lost_link_local)
    }

    pub fn broadcast(&self) -> Option<&McMemberRecord> {
        self.partition.as_ref()?.broadcast.as_ref()
    }
}
