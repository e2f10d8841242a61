//! An interface's handles: one for each MGID that it listens or sends to, however many IP groups,
//! guests and senders stand behind that MGID.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

use datapath::{Command, PacketThread};
use mcast_core::{Event, Handle, JoinError, JoinRequest};
use wire::ipoib::{self, Partition};
use wire::sa::McMemberRecord;
use wire::{AddressVector, Mgid};

use crate::daemon::ids::InterfaceId;
use crate::daemon::links::port::{Owner, Port};

/// The SA confirms a join before the SM has programmed the switches, which takes it the longer the
/// busier it is. So a group's first datagrams wait for this long and twice the join's own time.
const ROUTING_DELAY: Duration = Duration::from_millis(200);
const LONGEST_ROUTING_DELAY: Duration = Duration::from_secs(1);

/// Whether a group goes before others at the SA and in the adapter.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Priority {
    Essential,
    Ordinary,
}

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
    /// The priority of each IP group that is listened to. IPv6 groups that differ only in their
    /// scope have one MGID (RFC 4391, 4).
    listeners: Vec<Priority>,
    /// `None` until the SA has answered, then the route if there is one.
    route: Option<Option<AddressVector>>,
    /// Whether the packet thread sends to the group, and so must hear of each new route.
    is_sent_to: bool,
    has_failed: bool,
    asked: Instant,
    /// Whether the route is still kept from the packet thread.
    is_delayed: bool,
}

impl Membership {
    fn new(asked: Instant, handle: Handle, role: Role) -> Self {
        Self {
            handle,
            role,
            listeners: Vec::new(),
            route: None,
            is_sent_to: false,
            has_failed: false,
            asked,
            is_delayed: false,
        }
    }

    fn tell_route(&self, mgid: Mgid, thread: &PacketThread) {
        if let Some(route) = self.route.filter(|_| self.is_sent_to && !self.is_delayed) {
            thread.send(Command::GroupRoute(mgid, route));
        }
    }

    fn tell_priority(&self, now: Instant, port: &mut Port) {
        port.sa_mut().set_essential(
            now,
            self.handle,
            self.listeners.contains(&Priority::Essential),
        );
    }
}

pub struct Memberships {
    interface: InterfaceId,
    partition: Partition,
    /// The broadcast group's record, which every other handle was made from.
    attributes: Option<McMemberRecord>,
    groups: BTreeMap<Mgid, Membership>,
    delayed: BTreeSet<(Instant, Mgid)>,
}

impl Memberships {
    pub fn new(interface: InterfaceId, partition: Partition) -> Self {
        Self {
            interface,
            partition,
            attributes: None,
            groups: BTreeMap::new(),
            delayed: BTreeSet::new(),
        }
    }

    pub fn attributes(&self) -> Option<&McMemberRecord> {
        self.attributes.as_ref()
    }

    pub fn role(&self, mgid: Mgid) -> Option<Role> {
        self.groups.get(&mgid).map(|membership| membership.role)
    }

    pub fn hold_broadcast(&mut self, now: Instant, port: &mut Port) {
        self.join(now, self.partition.broadcast(), Role::Broadcast, port);
    }

    /// Has every group follow the broadcast group's record (RFC 4391, 10).
    pub fn take_attributes(&mut self, now: Instant, record: McMemberRecord, port: &mut Port) {
        let is_same = |old| JoinRequest::listener(record.mgid, &old).mismatch(&record).is_none();
        if !self.attributes.replace(record).is_some_and(is_same) {
            let roles = self.groups.iter().map(|(&mgid, membership)| (mgid, membership.role));
            let others: Vec<_> = roles.filter(|&(_, role)| role != Role::Broadcast).collect();
            others.into_iter().for_each(|(mgid, role)| self.join(now, mgid, role, port));
        }
    }

    pub fn add_listener(
        &mut self,
        now: Instant,
        group: IpAddr,
        priority: Priority,
        port: &mut Port,
    ) {
        let mgid = self.partition.group(group);
        if matches!(self.role(mgid), None | Some(Role::Sender)) {
            self.join(now, mgid, Role::Listener, port);
        }
        if let Some(membership) = self.groups.get_mut(&mgid) {
            membership.listeners.push(priority);
            membership.tell_priority(now, port);
        }
    }

    pub fn remove_listener(
        &mut self,
        now: Instant,
        group: IpAddr,
        priority: Priority,
        port: &mut Port,
        thread: &PacketThread,
    ) {
        let mgid = self.partition.group(group);
        let Some(membership) = self.groups.get_mut(&mgid) else { return };
        if let Some(index) = membership.listeners.iter().position(|&held| held == priority) {
            membership.listeners.swap_remove(index);
        }
        if !membership.listeners.is_empty() || membership.role != Role::Listener {
            return membership.tell_priority(now, port);
        }
        if self.release(now, mgid, port).is_some_and(|membership| membership.is_sent_to) {
            thread.send(Command::ForgetGroup(mgid));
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
            membership.tell_route(mgid, thread);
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

    /// Returns the error of the group's first refusal since it was last joined.
    pub fn handle_event(
        &mut self,
        now: Instant,
        mgid: Mgid,
        event: Event,
        thread: &PacketThread,
    ) -> Option<JoinError> {
        let membership = self.groups.get_mut(&mgid)?;
        let outcome = match event {
            Event::Joined(record) => Ok(record.address_vector()),
            // These say nothing about the group, and its old MLID may well still be forwarded.
            Event::Lost(_)
            | Event::Failed(
                JoinError::NoAnswer | JoinError::PortDown | JoinError::NotInPartition(_),
            ) => return None,
            Event::Failed(error) => Err(error),
        };
        let route = outcome.ok();
        // ARP and neighbour discovery ask again by themselves, and should not wait.
        let is_repeated =
            membership.role == Role::Broadcast || carries_neighbour_discovery(self.partition, mgid);
        if membership.route.is_none() && route.is_some() && !is_repeated {
            let wait = LONGEST_ROUTING_DELAY.min(ROUTING_DELAY + 2 * (now - membership.asked));
            self.delayed.insert((now + wait, mgid));
            membership.is_delayed = true;
        }
        if membership.route.replace(route) != Some(route) {
            membership.tell_route(mgid, thread);
        }
        let had_failed = std::mem::replace(&mut membership.has_failed, outcome.is_err());
        outcome.err().filter(|_| !had_failed)
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.delayed.first().map(|&(due, _)| due)
    }

    pub fn handle_timeout(&mut self, now: Instant, thread: &PacketThread) {
        while self.deadline().is_some_and(|due| due <= now)
            && let Some((_, mgid)) = self.delayed.pop_first()
        {
            if let Some(membership) = self.groups.get_mut(&mgid).filter(|own| own.is_delayed) {
                membership.is_delayed = false;
                membership.tell_route(mgid, thread);
            }
        }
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
        let handle = port.sa_mut().join(now, request, Owner::Interface(self.interface, mgid), qp);
        let membership =
            self.groups.entry(mgid).or_insert_with(|| Membership::new(now, handle, role));
        let old = std::mem::replace(&mut membership.handle, handle);
        membership.role = role;
        if role == Role::Sender {
            // Neighbour discovery must not queue behind a program's thousands of groups.
            port.sa_mut().set_essential(
                now,
                handle,
                carries_neighbour_discovery(self.partition, mgid),
            );
        } else {
            membership.tell_priority(now, port);
        }
        if old != handle {
            port.release(now, old);
        }
    }

    fn release(&mut self, now: Instant, mgid: Mgid, port: &mut Port) -> Option<Membership> {
        self.groups.remove(&mgid).inspect(|membership| port.release(now, membership.handle))
    }
}

/// An MGID ends with the same bits as its IPv6 group (RFC 4391, 4).
fn carries_neighbour_discovery(partition: Partition, mgid: Mgid) -> bool {
    let solicited_node = ipoib::solicited_node(Ipv6Addr::from(mgid.0));
    [ipoib::ALL_NODES, solicited_node].into_iter().any(|ip| partition.group(ip.into()) == mgid)
}
