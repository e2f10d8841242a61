//! What the interfaces of one host have to agree on: which port of a bond is active, and which of
//! two that want one port and partition gets it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::Instant;

use super::Interfaces;
use super::interface::{Interface, Siblings};
use super::port::Ports;
use crate::daemon::environment::Environment;
use crate::daemon::host::{RailSurvey, guests};
use crate::daemon::ids::InterfaceId;

/// Tells each interface what follows for it from the state of the others.
pub fn coordinate(
    now: Instant,
    interfaces: &mut Interfaces,
    ports: &Ports,
    rails: &mut RailSurvey,
    environment: &Environment,
) {
    let (active, mut rivals) = (active_ports(interfaces), rivals(interfaces, ports, environment));
    let each = interfaces.values().zip(rails.of_each(interfaces)).map(|(own, rails)| Siblings {
        rails,
        is_spare: balancing_bond(own).is_some_and(|bond| active[&bond] != own.id()),
        guest_groups: guest_groups(own, interfaces),
        rival: rivals.remove(&own.id()),
    });
    let all: Vec<_> = each.collect();
    interfaces.values_mut().zip(all).for_each(|(own, siblings)| own.set_siblings(now, siblings));
}

/// The other ports of the interface's bond or team.
pub fn bond_ports<'a>(
    of: &Interface,
    interfaces: &'a Interfaces,
) -> impl Iterator<Item = &'a Interface> + use<'a> {
    let bond_of = |own: &Interface| own.host().bond.as_ref().map(|bond| bond.index);
    let (id, bond) = (of.id(), bond_of(of));
    let all = bond.into_iter().flat_map(|_| interfaces.values());
    all.filter(move |other| bond_of(other) == bond && other.id() != id)
}

/// Only a bond's active port sees the guests above it, so the others join their groups in advance.
fn guest_groups(of: &Interface, interfaces: &Interfaces) -> BTreeSet<IpAddr> {
    bond_ports(of, interfaces)
        .flat_map(|other| &other.observed().listeners.guests)
        .copied()
        .collect()
}

/// The bond or team that would use all its ports at once, if the interface is in one.
fn balancing_bond(of: &Interface) -> Option<u32> {
    of.host().bond.as_ref().filter(|bond| bond.uses_all_ports).map(|bond| bond.index)
}

/// Each port hears all multicast, so a bond that would use them all is left with one. It keeps
/// that one for as long as its link works.
fn active_ports(interfaces: &Interfaces) -> BTreeMap<u32, InterfaceId> {
    let mut ports: Vec<_> =
        interfaces.values().filter_map(|own| Some((balancing_bond(own)?, own))).collect();
    // The last entry for a bond wins.
    ports.sort_by_key(|(_, own)| {
        (own.is_up(), !own.observed().siblings.is_spare, Reverse(own.id()))
    });
    ports.into_iter().map(|(bond, own)| (bond, own.id())).collect()
}

/// For each interface that must keep out of the partition that it wants, the one that gets it.
///
/// A conflict may show only when an adapter has come or its port is active. An interface that is up
/// in the partition keeps it, and so does one whose guests have used it. Otherwise one that
/// was taken over goes first, and one from the settings before any other added one.
fn rivals(
    interfaces: &Interfaces,
    ports: &Ports,
    environment: &Environment,
) -> HashMap<InterfaceId, String> {
    let mut claims = HashMap::<_, Vec<_>>::new();
    for own in interfaces.values() {
        if let Some(guid) = own.port_guid()
            && let Some(partition) = own.wanted_partition(ports.get(&guid))
        {
            claims.entry((guid, partition)).or_default().push(own);
        }
    }
    let mut rivals = HashMap::new();
    for ((_, partition), mut claimants) in claims.into_iter().filter(|(_, all)| all.len() > 1) {
        let is_up = |own: &Interface| own.is_up() && own.partition() == Some(partition);
        let is_taken = claimants.iter().any(|own| is_up(own));
        claimants.sort_by_cached_key(|own| {
            let has_guests = !is_taken
                && own.has_served(partition)
                && guests::exist(own.host().index, environment);
            (
                !is_up(own),
                !has_guests,
                !own.origin().is_takeover(),
                own.is_added(),
                own.partition() != Some(partition),
            )
        });
        rivals.extend(claimants[1..].iter().map(|loser| (loser.id(), claimants[0].name().into())));
    }
    rivals
}
