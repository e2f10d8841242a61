//! Only the active port of a bond or a team sees the guests above it. The others learn of them here.

use std::collections::BTreeSet;
use std::time::Instant;

use datapath::{Command, Neighbour};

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

    /// Tells a port that has become the active one which guests the others knew.
    pub(super) fn inherit_guests(&self, heir: InterfaceId) {
        for sibling in self.interfaces.get(&heir).into_iter().flat_map(|heir| self.siblings(heir)) {
            let inbox = self.environment.inbox.clone();
            sibling.send(Command::Neighbours(Box::new(move |neighbours| {
                let guests = neighbours.into_iter().filter_map(|neighbour| match neighbour {
                    Neighbour::Guest { ip, mac, is_claimed } => is_claimed.then_some((ip, mac)),
                    Neighbour::Peer { .. } => None,
                });
                inbox.send(Input::InheritedGuests(heir, guests.collect()));
            })));
        }
    }
}
