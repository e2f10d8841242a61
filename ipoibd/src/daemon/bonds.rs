//! What the ports of one bond or team have to agree on. Only one is active, and only that one sees
//! the guests above it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use datapath::Command;

use super::ids::InterfaceId;
use super::inbox::Input;
use super::interface::Interface;
use super::state::Daemon;

impl Daemon {
    /// The other ports of the interface's bond or team.
    fn siblings(&self, of: &Interface) -> impl Iterator<Item = &Interface> {
        let (id, bond) = (of.id, of.bond());
        let others = bond.into_iter().flat_map(|_| self.interfaces.values());
        others.filter(move |other| other.bond() == bond && other.id != id)
    }

    /// Has each port join in advance what the others' guests listen to.
    pub(super) fn share_guest_groups(&mut self, now: Instant) {
        let gather = |interface| -> BTreeSet<_> {
            self.siblings(interface).flat_map(Interface::guest_groups).copied().collect()
        };
        let groups: Vec<_> = self.interfaces.values().map(gather).collect();
        for (interface, groups) in self.interfaces.values_mut().zip(groups) {
            interface.set_siblings_groups(now, groups);
        }
    }

    /// Each port hears all multicast, so a bond that would use them all is left with one. It keeps
    /// that one for as long as its link works.
    pub(super) fn elect_active_ports(&mut self, now: Instant) {
        let mut best = BTreeMap::new();
        for interface in self.interfaces.values() {
            if let Some(bond) = interface.balancing_bond() {
                let rank = (!interface.is_up(), interface.is_spare(), interface.id);
                best.entry(bond).and_modify(|best| *best = rank.min(*best)).or_insert(rank);
            }
        }
        for interface in self.interfaces.values_mut() {
            let active = interface.balancing_bond().and_then(|bond| best.get(&bond));
            interface.set_spare(now, active.is_some_and(|&(.., id)| id != interface.id));
        }
    }

    /// Tells a port that has become the active one which guests the others knew.
    pub(super) fn inherit_guests(&self, heir: InterfaceId) {
        for sibling in self.interfaces.get(&heir).into_iter().flat_map(|heir| self.siblings(heir)) {
            let inbox = self.environment.inbox.clone();
            sibling.send(Command::LocalAddresses(Box::new(move |residents| {
                inbox.send(Input::Inherited(heir, residents));
            })));
        }
    }
}
