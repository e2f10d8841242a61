//! Joining, releasing and attaching.

use std::time::Instant;

use wire::{Lid, Mgid, PKey};

use super::state::Engine;
use crate::key::Key;
use crate::member::Member;
use crate::{Handle, JoinRequest, QpId};

const DIFFERENT_REQUESTS: usize = 64;

impl Engine {
    /// Claims a group until [`Engine::release`]. The handle's [`crate::Event`]s say how it goes.
    ///
    /// A join that the port's membership covers is answered with no request. To change a
    /// handle's attributes, join anew, attach, and then release the old handle.
    pub fn join(&mut self, now: Instant, request: JoinRequest) -> Handle {
        self.advance(now);
        let handle = Handle(self.next_id());
        let named = Key::Named(request.record.mgid);
        let mut members = self.groups.get_mut(&named).into_iter().flat_map(|g| &mut g.members);
        let key = match members.find(|member| member.request == request && !member.any_mgid) {
            Some(member) => {
                member.add(handle);
                self.handles.insert(handle, named);
                named
            }
            None => self.add_member(Member::new(handle, request)),
        };
        self.reconcile(key);
        handle
    }

    /// Whether the group has this very request already, or fewer than 64 others. Any number of
    /// handles with one request cost no more than one does, but each different request adds to
    /// the cost of every change to its group. So ask before joining for an untrusted client.
    pub fn has_room_for(&self, request: &JoinRequest) -> bool {
        self.groups.get(&Key::Named(request.record.mgid)).is_none_or(|group| {
            group.members.len() < DIFFERENT_REQUESTS
                || group.members.iter().any(|member| member.request == *request)
        })
    }

    /// Says whether the link cannot work without the handle's group, as without an all-nodes or a
    /// solicited-node group. A broadcast group is essential as it is.
    ///
    /// Essential groups are joined and attached before all others. If one finds no MLID at the SA
    /// or no room in the adapter, an ordinary group gives up its own.
    pub fn set_essential(&mut self, now: Instant, handle: Handle, is_essential: bool) {
        self.advance(now);
        if let Some((key, member)) = self.member_mut(handle) {
            member.set_essential(handle, is_essential);
            self.reconcile(key);
        }
    }

    /// Gives up a handle and its attachments, at any moment. No event follows.
    pub fn release(&mut self, now: Instant, handle: Handle) {
        self.advance(now);
        let Some((key, member)) = self.member_mut(handle) else { return };
        for qp in member.remove(handle) {
            self.attachments.remove(qp, key.mgid(), &mut self.outputs);
        }
        self.handles.remove(&handle);
        self.update(key, |group, _| group.members.retain(|member| member.handles().len() > 0));
    }

    /// Wants `qp` attached to the handle's group from when it is joined. The QP stays attached
    /// while the membership is lost, and follows the MLID. A repeat changes nothing.
    pub fn attach(&mut self, handle: Handle, qp: QpId) {
        let Some((key, member)) = self.member_mut(handle) else { return };
        if member.attach(handle, qp)
            && let Key::Named(mgid) = key
        {
            self.attachments.add(qp, mgid);
            self.reconcile(key);
        }
    }

    /// Undoes [`Engine::attach`]. The QP is detached when no handle wants it attached.
    pub fn detach(&mut self, handle: Handle, qp: QpId) {
        let Some((key, member)) = self.member_mut(handle) else { return };
        if member.detach(handle, qp) {
            self.attachments.remove(qp, key.mgid(), &mut self.outputs);
        }
    }

    /// Takes the outcome of an [`crate::Output::Attach`]. Each one needs it, whenever it comes.
    pub fn handle_attach_result(
        &mut self,
        qp: QpId,
        mgid: Mgid,
        mlid: Lid,
        result: Result<(), String>,
    ) {
        self.attachments.finish(qp, (mgid, mlid), result, &mut self.outputs);
    }

    /// Says that `qp` now names a QP with nothing attached, as after a replug. Report no more
    /// results of the old one.
    pub fn reset_qp(&mut self, qp: QpId) {
        self.attachments.reset(qp, &mut self.outputs);
    }

    /// Tries the QP's failed attachments again, until one fails. Call it every few seconds: other
    /// QPs share the adapter's room, and the engine cannot see them free it.
    pub fn retry_attachments(&mut self, qp: QpId) {
        self.attachments.retry(qp, &mut self.outputs);
    }

    /// Says whether someone whom the engine cannot count, such as the kernel's IPoIB, uses this
    /// partition on the port. While so, a release only detaches, and what it would have left is
    /// forgotten: only [`Engine::adopt`] leaves it later.
    pub fn set_shared(&mut self, now: Instant, pkey: PKey, shared: bool) {
        self.advance(now);
        if !shared {
            self.shared.remove(&pkey.full());
        } else if self.shared.insert(pkey.full()) {
            self.keys_in(pkey).into_iter().for_each(|key| self.reconcile(key));
        }
    }

    /// Sends a partition's joins again, because someone else's leaves may have undone them.
    /// Call it once those have reached the SA. Handles hear only of what turns out to differ.
    pub fn rejoin_partition(&mut self, now: Instant, pkey: PKey) {
        self.advance(now);
        for key in self.keys_in(pkey) {
            self.update(key, |group, _| group.needs_confirmation = true);
        }
    }

    /// The same for one group. It does nothing if no handle wants the group.
    pub fn rejoin_group(&mut self, now: Instant, mgid: Mgid) {
        self.advance(now);
        self.update(Key::Named(mgid), |group, _| group.needs_confirmation = true);
    }

    /// Adds a member of one handle to the group that its request names. The caller must reconcile
    /// that group.
    pub(super) fn add_member(&mut self, member: Member) -> Key {
        let mut key = Key::Named(member.request.record.mgid);
        for handle in member.handles() {
            match member.request.record.mgid {
                Mgid::ZERO => key = Key::Unnamed(handle),
                mgid => member.qps().for_each(|qp| self.attachments.add(qp, mgid)),
            }
            self.handles.insert(handle, key);
        }
        self.groups.entry(key).or_default().members.push(member);
        key
    }

    /// Moves a handle that asked for MGID 0 to the group that `request` names. The caller must
    /// reconcile both groups.
    pub(super) fn move_handle(&mut self, handle: Handle, request: JoinRequest) -> Option<Key> {
        let key = *self.handles.get(&handle)?;
        let members = &mut self.groups.get_mut(&key)?.members;
        let mut member = members.remove(members.iter().position(|member| member.has(handle))?);
        member.qps().for_each(|qp| self.attachments.remove(qp, key.mgid(), &mut self.outputs));
        member.request = request;
        Some(self.add_member(member))
    }

    fn member_mut(&mut self, handle: Handle) -> Option<(Key, &mut Member)> {
        let key = *self.handles.get(&handle)?;
        let members = &mut self.groups.get_mut(&key)?.members;
        Some((key, members.iter_mut().find(|member| member.has(handle))?))
    }
}
