//! What is known of the TAP, and which of its settings are ours, as plain values.

use std::collections::{BTreeMap, BTreeSet};

use netlink::{Cidr, Route};
use wire::Mac;

use super::host_state::HostState;
use crate::config::InterfaceConfig;
use crate::daemon::links::absence::Absence;

#[derive(Clone, Debug, Default)]
pub struct TapState {
    pub host: HostState,
    pub ownership: Ownership,
    pub duplicates: Duplicates,
    /// The MAC and the alias are given once, and are then an administrator's to change.
    pub mac: Option<Mac>,
    pub alias: Option<String>,
    pub mbps: Option<u32>,
    /// Whether the link works. The host is shown that unless the interface is muted.
    pub has_carrier: bool,
    pub carrier_changes: u64,
    pub is_muted: bool,
    /// Before Linux 5.0 a TAP always has carrier, so only setting it down tells a bond.
    pub lacks_carrier_control: bool,
    pub is_held_down: bool,
    /// The MAC that the TAP has while its port is unknown.
    pub placeholder: Mac,
    /// From its leaving for another namespace until it has been restored here.
    pub absence: Option<Absence>,
    /// Whether whoever has moved it back may still have to rename it, for which it must be down.
    pub is_arriving: bool,
    /// The stand-in under which the holder has its descriptors.
    pub held_as: Option<u32>,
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
    /// Ours that an administrator has deleted, and that are therefore not given again.
    pub deleted_addresses: BTreeSet<Cidr>,
    /// Our routes, and whether each is known to be there. The kernel drops routes with no event.
    pub routes: BTreeMap<Route, bool>,
    /// The settings' limit, or the one that someone has set on the TAP since.
    pub mtu_limit: Option<u32>,
    /// The limit of the present settings, and that of earlier ones while the TAP still has it.
    pub mtus: BTreeSet<u32>,
    /// Whether we isolated the host from this interface, for `guests_only`.
    pub isolation: bool,
}

impl Ownership {
    /// Takes the settings of a start or a reload. They undo an administrator's changes to what they
    /// name, and end the limit that earlier settings put on the MTU.
    pub fn renew(&mut self, config: &InterfaceConfig) {
        self.addresses.extend(&config.addresses);
        self.deleted_addresses.clear();
        self.routes.values_mut().for_each(|is_there| *is_there = false);
        let configured = config.mtu.map(u32::from);
        self.mtu_limit = configured.or(self.mtu_limit.filter(|mtu| !self.mtus.contains(mtu)));
        self.mtus.extend(configured);
    }

    /// Takes the kernel's list of our routes. Any other that we have added is to be added again.
    pub fn set_routes(&mut self, present: Vec<Route>) {
        let keys: BTreeSet<_> = present.iter().copied().map(Route::key).collect();
        self.routes.retain(|route, _| !keys.contains(&route.key()));
        self.routes.values_mut().for_each(|is_there| *is_there = false);
        self.routes.extend(present.into_iter().map(|route| (route, true)));
    }
}

impl TapState {
    /// Takes a new reading of the host, and tells an administrator's changes from the kernel's.
    /// `was_down` says that the TAP may have been down since the last reading.
    pub fn set_host(&mut self, mut host: HostState, was_down: bool, link_mtu: Option<u32>) {
        self.is_held_down &= !host.is_admin_up;
        host.is_admin_up |= self.is_held_down;
        self.duplicates.known.extend(&host.duplicates);
        self.duplicates.known.retain(|cidr| host.tentative.contains(cidr));
        let old = std::mem::replace(&mut self.host, host);
        let (new, ownership) = (&self.host, &mut self.ownership);
        if new.mtu != old.mtu {
            // Raising the MTU to the link's or beyond lifts the limit.
            let is_lowered = link_mtu.is_none_or(|link| new.mtu < link);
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

    /// An address or an MTU that we no longer want, and that the TAP no longer has, is an
    /// administrator's if it comes back.
    pub fn disown_absent(&mut self, addresses: &BTreeSet<Cidr>, mtu: Option<u16>) {
        let (host, ownership) = (&self.host, &mut self.ownership);
        ownership.addresses.retain(|own| addresses.contains(own) || host.addresses.contains(own));
        ownership.mtus.retain(|&own| mtu.map(u32::from) == Some(own) || host.mtu == own);
    }
}
