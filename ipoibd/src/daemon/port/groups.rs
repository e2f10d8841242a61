//! What interfaces and clients may ask of a port about multicast groups.

use std::time::{Duration, Instant};

use mcast_core::{AttachState, GroupInfo, Handle, JoinError, JoinRequest, Query};
use wire::ipoib::Partition;
use wire::sa::McMemberRecord;
use wire::{Lid, Mgid, PKey};

use super::state::{Owner, Port};
use crate::daemon::ids::InterfaceId;

impl Port {
    /// Joins for `owner`, with an interface's QP attached if one is given.
    pub fn join(
        &mut self,
        now: Instant,
        request: JoinRequest,
        owner: Owner,
        qp: Option<InterfaceId>,
    ) -> Handle {
        let handle = self.span.in_scope(|| self.engine.join(now, request));
        self.owners.insert(handle, owner);
        if let Some(qp) = qp {
            self.set_attached(handle, qp, true);
        }
        handle
    }

    /// Whether a group can take one more join with attributes of its own.
    pub fn has_room_for(&self, request: &JoinRequest) -> bool {
        self.engine.has_room_for(request)
    }

    pub fn release(&mut self, now: Instant, handle: Handle) {
        self.look_before_leaving(now);
        self.owners.remove(&handle);
        self.span.in_scope(|| self.engine.release(now, handle));
    }

    /// An essential group is joined and attached before the others, and at their cost.
    pub fn set_essential(&mut self, now: Instant, handle: Handle, is_essential: bool) {
        self.span.in_scope(|| self.engine.set_essential(now, handle, is_essential));
    }

    pub fn set_attached(&mut self, handle: Handle, qp: InterfaceId, is_attached: bool) {
        if is_attached {
            self.engine.attach(handle, qp.into());
        } else {
            self.engine.detach(handle, qp.into());
        }
    }

    /// Takes the outcome of a [`Notice::Attach`](super::Notice::Attach).
    pub fn finish_attach(
        &mut self,
        qp: InterfaceId,
        mgid: Mgid,
        mlid: Lid,
        outcome: Result<(), String>,
    ) {
        self.span.in_scope(|| self.engine.handle_attach_result(qp.into(), mgid, mlid, outcome));
    }

    /// Says that the interface has a new QP, with nothing attached.
    pub fn reset_attachments(&mut self, qp: InterfaceId) {
        self.engine.reset_qp(qp.into());
    }

    pub fn retry_attachments(&mut self, qp: InterfaceId) {
        self.engine.retry_attachments(qp.into());
    }

    /// Leaves the groups of the partition that an earlier run joined and nobody wants now.
    pub fn leave_stale_groups(&mut self, now: Instant, pkey: PKey) {
        self.look_before_leaving(now);
        self.span.in_scope(|| self.engine.adopt(now, pkey));
    }

    pub fn set_audit_interval(&mut self, now: Instant, interval: Duration) {
        self.engine.set_audit_interval(now, interval);
    }

    /// Asks for the record of a broadcast group that has refused the port, to learn why.
    pub fn look_up_refused_broadcast(&mut self, now: Instant, partition: Partition) {
        let pkey = partition.pkey();
        self.refused_broadcasts.remove(&pkey);
        if !self.broadcast_queries.values().any(|&pending| pending == pkey) {
            let id = self.engine.query(now, Query::group(partition.broadcast()));
            self.broadcast_queries.insert(id, pkey);
        }
    }

    /// What [`Port::look_up_refused_broadcast`] found.
    pub fn refused_broadcast(&self, pkey: PKey) -> Option<&McMemberRecord> {
        self.refused_broadcasts.get(&pkey)
    }

    pub fn attachment(&self, qp: InterfaceId, mgid: Mgid) -> Option<&AttachState> {
        self.engine.attachment(qp.into(), mgid)
    }

    /// The record of a group that the port is a member of.
    pub fn record(&self, mgid: Mgid) -> Option<McMemberRecord> {
        self.engine.lookup(mgid)
    }

    /// The record to create a group in this partition with.
    pub fn default_record(&self, pkey: PKey) -> Option<McMemberRecord> {
        self.engine.default_record(pkey)
    }

    /// Why the port is not a member. A lost handle is told nothing of a silent SA, but this is.
    pub fn join_error(&self, mgid: Mgid) -> Option<JoinError> {
        self.engine.group(mgid)?.error
    }

    /// Each group, with those who hold it.
    pub fn groups(&self) -> impl Iterator<Item = (GroupInfo, Vec<Owner>)> {
        self.engine.groups().map(|group| {
            let owners = self.owners_of(&group);
            (group, owners)
        })
    }

    pub fn holders(&self, mgid: Mgid) -> Vec<Owner> {
        self.engine.group(mgid).map(|group| self.owners_of(&group)).unwrap_or_default()
    }

    fn owners_of(&self, group: &GroupInfo) -> Vec<Owner> {
        group.handles.iter().filter_map(|handle| self.owners.get(handle)).copied().collect()
    }

    /// Whether no join or leave is under way.
    pub fn is_idle(&self) -> bool {
        self.engine.is_idle()
    }
}
