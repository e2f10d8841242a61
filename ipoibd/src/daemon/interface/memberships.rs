//! An interface's handles: one for each MGID that it listens or sends to, however many IP groups,
//! guests and senders stand behind that MGID.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use datapath::{Command, PacketThread};
use mcast_core::{Event, Handle, JoinError, JoinRequest};
use wire::ipoib::Partition;
use wire::sa::McMemberRecord;
use wire::{AddressVector, Mgid};

use super::InterfaceId;
use crate::daemon::port::{Owner, Port};

pub const ALL_NODES: [IpAddr; 2] =
    [IpAddr::V4(Ipv4Addr::new(224, 0, 0, 1)), IpAddr::V6(wire::ipoib::ALL_NODES)];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Broadcast,
    /// A listener may send too, with no second membership.
    Listener,
    Sender,
}

struct Membership {
    handle: Handle,
    role: Role,
    /// `None` until the SA has answered, then the route if there is one.
    route: Option<Option<AddressVector>>,
    /// Whether the packet thread sends to the group, and so must hear of each new route.
    is_sent_to: bool,
    has_failed: bool,
}

pub struct Memberships {
    interface: InterfaceId,
    partition: Partition,
    /// The broadcast group's record, which every other handle was made from.
    attributes: Option<McMemberRecord>,
    groups: BTreeMap<Mgid, Membership>,
}

impl Memberships {
    pub fn new(interface: InterfaceId, partition: Partition) -> Self {
        Self { interface, partition, attributes: None, groups: BTreeMap::new() }
    }

    pub fn attributes(&self) -> Option<&McMemberRecord> {
        self.attributes.as_ref()
    }

    pub fn role(&self, mgid: Mgid) -> Option<Role> {
        self.groups.get(&mgid).map(|membership| membership.role)
    }

    pub fn hold_broadcast(&mut self, now: Instant, port: &mut Port) {
        if !self.groups.contains_key(&self.partition.broadcast()) {
            self.join(now, self.partition.broadcast(), Role::Broadcast, port);
        }
    }

    /// Has every group follow the broadcast group's record. Returns whether that has changed.
    pub fn take_attributes(
        &mut self,
        now: Instant,
        record: McMemberRecord,
        port: &mut Port,
    ) -> bool {
        let old = self.attributes.replace(record);
        let changed = old
            .is_none_or(|old| JoinRequest::listener(record.mgid, &old).mismatch(&record).is_some());
        if changed {
            let roles = self.groups.iter().map(|(&mgid, membership)| (mgid, membership.role));
            for (mgid, role) in
                roles.filter(|&(_, role)| role != Role::Broadcast).collect::<Vec<_>>()
            {
                self.join(now, mgid, role, port);
            }
        }
        changed
    }

    /// Listens to exactly these IP groups.
    pub fn listen_to(
        &mut self,
        now: Instant,
        groups: impl Iterator<Item = IpAddr>,
        port: &mut Port,
        thread: &PacketThread,
    ) {
        let wanted: BTreeSet<_> = groups.map(|group| self.partition.group(group)).collect();
        let unwanted = |(mgid, held): (&Mgid, &Membership)| {
            (held.role == Role::Listener && !wanted.contains(mgid)).then_some(*mgid)
        };
        for mgid in self.groups.iter().filter_map(unwanted).collect::<Vec<_>>() {
            if self.release(now, mgid, port).is_some_and(|membership| membership.is_sent_to) {
                thread.send(Command::ForgetGroup(mgid));
            }
        }
        for mgid in wanted {
            if matches!(self.role(mgid), None | Some(Role::Sender)) {
                self.join(now, mgid, Role::Listener, port);
            }
        }
    }

    pub fn start_sending(
        &mut self,
        now: Instant,
        mgid: Mgid,
        port: &mut Port,
        thread: &PacketThread,
    ) {
        if Partition::of(mgid) == Some(self.partition) && !self.groups.contains_key(&mgid) {
            self.join(now, mgid, Role::Sender, port);
        }
        if let Some(membership) = self.groups.get_mut(&mgid) {
            membership.is_sent_to = true;
            if let Some(route) = membership.route {
                thread.send(Command::GroupRoute(mgid, route));
            }
        }
    }

    pub fn stop_sending(&mut self, now: Instant, mgid: Mgid, port: &mut Port) {
        match self.groups.get_mut(&mgid) {
            Some(membership) if membership.role == Role::Sender => {
                self.release(now, mgid, port);
            }
            Some(membership) => membership.is_sent_to = false,
            None => {}
        }
    }

    /// Returns whether this is the group's first refusal since it was last joined.
    pub fn handle_event(&mut self, mgid: Mgid, event: Event, thread: &PacketThread) -> bool {
        let Some(membership) = self.groups.get_mut(&mgid) else { return false };
        let route = match event {
            Event::Joined(record) => Some(record.address_vector()),
            // These say nothing about the group, and its old MLID may well still be forwarded.
            Event::Lost(_)
            | Event::Failed(
                JoinError::NoAnswer | JoinError::PortDown | JoinError::NotInPartition(_),
            ) => return false,
            Event::Failed(_) => None,
        };
        if membership.route.replace(route) != Some(route) && membership.is_sent_to {
            thread.send(Command::GroupRoute(mgid, route));
        }
        !std::mem::replace(&mut membership.has_failed, route.is_none()) && route.is_none()
    }

    pub fn release_all(&mut self, now: Instant, port: &mut Port) {
        for membership in std::mem::take(&mut self.groups).into_values() {
            port.release(now, membership.handle);
        }
    }

    /// Takes a new handle before it gives up any old one, so that the port stays a member.
    fn join(&mut self, now: Instant, mgid: Mgid, role: Role, port: &mut Port) {
        let request = match (role, &self.attributes) {
            (Role::Broadcast, _) => JoinRequest::broadcast(self.partition),
            // A late report from the packet thread must not outlive the link.
            _ if !self.groups.contains_key(&self.partition.broadcast()) => return,
            (Role::Listener, Some(link)) => JoinRequest::listener(mgid, link),
            (Role::Sender, Some(link)) => JoinRequest::sender(mgid, link),
            (_, None) => return,
        };
        let qp = (role != Role::Sender).then_some(self.interface);
        let handle = port.join(now, request, Owner::Interface(self.interface, mgid), qp);
        let fresh = Membership { handle, role, route: None, is_sent_to: false, has_failed: false };
        let old = self.release(now, mgid, port).unwrap_or(fresh);
        self.groups.insert(mgid, Membership { handle, role, ..old });
    }

    fn release(&mut self, now: Instant, mgid: Mgid, port: &mut Port) -> Option<Membership> {
        self.groups.remove(&mgid).inspect(|membership| port.release(now, membership.handle))
    }
}
