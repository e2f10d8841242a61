//! The memberships that other programs hold through the control socket.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Instant;

use mcast_core::{Event, Handle, JoinError, JoinRequest, Role};
use wire::ipoib::Partition;
use wire::sa::{JoinState, McMemberRecord, Selected, member_mask};
use wire::{Guid, Mgid, Mtu};

use super::interface::Interface;
use super::port::{Owner, Port, Ports};
use crate::control::{
    ClientId, Code, EventSink, GroupName, JoinSpec, MembershipEvent, MembershipId, Refusal,
};
use crate::daemon::ids::{InterfaceId, MembershipKey};
use crate::diagnosis::Diagnosis;

pub struct Membership {
    pub interface: InterfaceId,
    port: Guid,
    pub pid: Option<u32>,
    spec: JoinSpec,
    attached: bool,
    events: EventSink,
    /// `None` while the request needs attributes that the link does not have yet.
    held: Option<(Handle, JoinRequest)>,
    /// The group, while it is joined.
    joined: Option<Mgid>,
    ever_joined: bool,
}

impl Membership {
    fn release(&mut self, now: Instant, port: &mut Port) {
        if let Some((handle, _)) = self.held.take() {
            port.release(now, handle);
        }
    }

    /// Joins the group that the client's request means on the link as it is now.
    fn follow(&mut self, now: Instant, key: MembershipKey, interface: &Interface, port: &mut Port) {
        let request = request(&self.spec, interface);
        let place = |request: &JoinRequest| (request.record.mgid, request.record.pkey);
        let is_in_place = match (&self.held, &request) {
            (Some((_, old)), Some(new)) => {
                old == new || (self.joined.is_some() && place(old) == place(new))
            }
            _ => false,
        };
        if is_in_place {
            return;
        }
        if self.joined.take().is_some() {
            self.events
                .send(MembershipEvent::Lost { reason: "the interface's partition changed".into() });
        }
        let qp = self.attached.then_some(self.interface);
        let held = request
            .map(|request| (port.sa_mut().join(now, request, Owner::Client(key), qp), request));
        self.release(now, port);
        self.held = held;
        if held.is_none() {
            let reason = "the link is down, so a new group has no attributes to take; see \
                          `ipoibd status`, or give a Q_Key";
            self.events.send(MembershipEvent::Failed { reason: reason.into(), retrying: true });
        }
    }
}

#[derive(Default)]
pub struct Clients {
    memberships: BTreeMap<MembershipKey, Membership>,
    /// The partition and the attributes that each interface's memberships were made for.
    followed: BTreeMap<InterfaceId, (Option<Partition>, Option<McMemberRecord>)>,
}

impl Clients {
    pub fn get(&self, key: MembershipKey) -> Option<&Membership> {
        self.memberships.get(&key)
    }

    pub fn uses(&self, interface: InterfaceId) -> bool {
        self.memberships.values().any(|own| own.interface == interface)
    }

    pub fn join(
        &mut self,
        now: Instant,
        key: MembershipKey,
        (pid, spec, events): (Option<u32>, JoinSpec, EventSink),
        interface: &Interface,
        port: &mut Port,
    ) -> Result<(), Refusal> {
        let mut membership = Membership {
            interface: interface.id(),
            port: port.guid(),
            pid,
            attached: spec.attaches(),
            spec,
            events,
            held: None,
            joined: None,
            ever_joined: false,
        };
        if request(&membership.spec, interface)
            .is_some_and(|join| !port.sa().engine().has_room_for(&join))
        {
            let cause = "this group already has the most joins with different attributes that it \
                         may";
            let cure = "ask for the group's own attributes, or for none";
            return Err(Refusal::new(Code::Quota, Diagnosis::new(cause, cure)));
        }
        membership.follow(now, key, interface, port);
        self.memberships.insert(key, membership);
        Ok(())
    }

    pub fn set_attached(
        &mut self,
        key: MembershipKey,
        attached: bool,
        ports: &mut Ports,
    ) -> Result<(), Refusal> {
        let found =
            self.memberships.get_mut(&key).and_then(|own| Some((ports.get_mut(&own.port)?, own)));
        let ended = Diagnosis::new("the membership has ended", "see its last event");
        let (port, membership) = found.ok_or(Refusal::new(Code::NotFound, ended))?;
        membership.attached = attached;
        if let Some((handle, _)) = membership.held {
            port.sa_mut().set_attached(handle, membership.interface, attached);
        }
        Ok(())
    }

    pub fn release(
        &mut self,
        now: Instant,
        client: ClientId,
        ids: RangeInclusive<MembershipId>,
        ports: &mut Ports,
    ) {
        let range = (client, *ids.start())..=(client, *ids.end());
        for key in self.memberships.range(range).map(|(&key, _)| key).collect::<Vec<_>>() {
            if let Some(mut membership) = self.memberships.remove(&key)
                && let Some(port) = ports.get_mut(&membership.port)
            {
                membership.release(now, port);
            }
        }
    }

    /// Has an interface's clients follow a change of its partition or attributes.
    pub fn follow(&mut self, now: Instant, interface: &Interface, port: &mut Port) {
        let link = (interface.partition(), interface.link_record().copied());
        if self.followed.insert(interface.id(), link) != Some(link) {
            for (&key, membership) in
                self.memberships.iter_mut().filter(|(_, m)| m.interface == interface.id())
            {
                membership.follow(now, key, interface, port);
            }
        }
    }

    pub fn handle_event(
        &mut self,
        now: Instant,
        key: MembershipKey,
        event: Event,
        port: &mut Port,
    ) {
        let Some(membership) = self.memberships.get_mut(&key) else { return };
        membership.joined = None;
        let event = match event {
            Event::Joined(record) => {
                membership.joined = Some(record.mgid);
                membership.ever_joined = true;
                MembershipEvent::Joined(record.into())
            }
            Event::Failed(error) => {
                // A first request that contradicts the group is a mistake, not a passing fault.
                let is_mistake = matches!(error, JoinError::Mismatch(_) | JoinError::Invalid);
                let retrying = membership.ever_joined || !is_mistake;
                MembershipEvent::Failed { reason: error.to_string(), retrying }
            }
            Event::Lost(loss) => MembershipEvent::Lost { reason: loss.to_string() },
        };
        let has_ended = matches!(event, MembershipEvent::Failed { retrying: false, .. });
        membership.events.send(event);
        if has_ended {
            membership.release(now, port);
            self.memberships.remove(&key);
        }
    }

    pub fn attach_failed(&self, interface: InterfaceId, mgid: Mgid, reason: &str, port: &Port) {
        let Some(group) = port.sa().engine().group(mgid) else { return };
        for holder in port.sa().owners_of(&group) {
            if let Owner::Client(key) = holder
                && let Some(held) = self.memberships.get(&key)
                && (held.interface, held.attached, held.joined) == (interface, true, Some(mgid))
            {
                held.events.send(MembershipEvent::AttachFailed { reason: reason.into() });
            }
        }
    }

    /// Ends an interface's memberships, and tells their clients why.
    pub fn end_all(&mut self, now: Instant, interface: InterfaceId, why: &str, port: &mut Port) {
        self.followed.remove(&interface);
        self.memberships.retain(|_, membership| {
            if membership.interface == interface {
                membership.release(now, port);
                let reason = why.into();
                membership.events.send(MembershipEvent::Failed { reason, retrying: false });
            }
            membership.interface != interface
        });
    }
}

/// The join that a client means. `None` if it would create a group, and lacks a Q_Key for that.
fn request(spec: &JoinSpec, interface: &Interface) -> Option<JoinRequest> {
    let partition = interface.partition()?;
    let mgid = spec.group.mgid(partition);
    // RFC 4391 has any member create an IP group; only the broadcast group must be meant.
    let is_ip_group = matches!(spec.group, GroupName::Ip(_)) && mgid != partition.broadcast();
    let role = match spec.join_state {
        Some(state) => Role::State(state),
        None if spec.send_only => Role::Sender,
        None => Role::State(JoinState::FULL),
    };
    let bare = McMemberRecord { mgid, pkey: partition.pkey(), ..McMemberRecord::default() };
    let (mut record, mut mask) = match (spec.create || is_ip_group, interface.link_record()) {
        (false, _) => (bare, member_mask::JOIN_EXISTING),
        (true, Some(link)) => {
            let inherited = JoinRequest::listener(mgid, link);
            (inherited.record, inherited.mask)
        }
        (true, None) => {
            spec.qkey?;
            // Left to the SA, the MTU would be this port's, and might lock other ports out.
            let record = McMemberRecord { mtu: Selected::exactly(Mtu::B2048), ..bare };
            (record, member_mask::CREATE | member_mask::MTU_SELECTOR | member_mask::MTU)
        }
    };
    let mut given = |bits| mask |= bits;
    record.qkey = spec.qkey.inspect(|_| given(member_mask::QKEY)).unwrap_or(record.qkey);
    record.sl = spec.sl.inspect(|_| given(member_mask::SL)).unwrap_or(record.sl);
    if let Some(mtu) = spec.mtu {
        record.mtu = Selected::exactly(mtu);
        given(member_mask::MTU_SELECTOR | member_mask::MTU);
    }
    if let Some(rate) = spec.rate {
        record.rate = Selected::exactly(rate);
        given(member_mask::RATE_SELECTOR | member_mask::RATE);
    }
    Some(JoinRequest { record, mask, role })
}
