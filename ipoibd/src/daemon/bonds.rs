//! Only a bond's active slave sees the guests above the bond. Its siblings learn of them here.

use std::collections::BTreeSet;

use datapath::{Command, Neighbour};

use super::inbox::Input;
use super::{Daemon, Interface, InterfaceId};

impl Daemon {
    fn siblings(&self, of: &Interface) -> impl Iterator<Item = &Interface> {
        let (id, bond) = (of.id, of.bond());
        self.interfaces.values().filter(move |i| bond.is_some() && i.bond() == bond && i.id != id)
    }

    /// Has each slave join in advance what the others' guests listen to.
    pub(super) fn share_guest_groups(&mut self) {
        let gather = |interface| -> BTreeSet<_> {
            self.siblings(interface).flat_map(Interface::guest_groups).copied().collect()
        };
        let groups: Vec<_> = self.interfaces.values().map(gather).collect();
        for (interface, groups) in self.interfaces.values_mut().zip(groups) {
            interface.set_siblings_groups(groups);
        }
    }

    /// Tells a slave that has become active which guests the others knew.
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
