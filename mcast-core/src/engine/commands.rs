//! Joining, releasing and attaching.

use std::time::Instant;

use wire::{Lid, Mgid, PKey};

use super::Engine;
use crate::group::Key;
use crate::member::Member;
use crate::{Handle, JoinRequest, QpId};

impl Engine {
    /// Claims a group until [`Engine::release`]. The handle's [`crate::Event`]s say how it goes.
    ///
    /// A join that the port's membership covers is answered with no request. To change a
    /// handle's attributes, join anew, attach, and then release the old handle.
    pub fn join(&mut self, now: Instant, request: JoinRequest) -> Handle {
        self.advance(now);
        let handle = Handle(self.next_id());
        let key = self.add_member(Member::new(handle, request));
        self.settle(key);
        handle
    }

    /// Gives up a handle and its attachments, at any moment. No event follows.
    pub fn release(&mut self, now: Instant, handle: Handle) {
        self.advance(now);
        if let Some((key, _)) = self.remove_member(handle) {
            self.settle(key);
        }
    }

    /// Wants `qp` attached to the handle's group from when it is joined. The QP stays attached
    /// while the membership is lost, and follows the MLID. A repeat changes nothing.
    pub fn attach(&mut self, handle: Handle, qp: QpId) {
        let Some((key, member)) = self.member_mut(handle) else { return };
        if !member.qps.contains(&qp) {
            member.qps.push(qp);
            if let Key::Named(mgid) = key {
                self.attachments.add(qp, mgid);
                self.settle(key);
            }
        }
    }

    /// Undoes [`Engine::attach`]. The QP is detached when no handle wants it attached.
    pub fn detach(&mut self, handle: Handle, qp: QpId) {
        let Some((key, member)) = self.member_mut(handle) else { return };
        if let Some(index) = member.qps.iter().position(|attached| *attached == qp) {
            member.qps.remove(index);
            if let Key::Named(mgid) = key {
                self.attachments.remove(qp, mgid, &mut self.outputs);
            }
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
            self.keys_in(pkey).into_iter().for_each(|key| self.settle(key));
        }
    }

    /// Sends a partition's joins again, because someone else's leaves may have undone them.
    /// Call it once those have reached the SA. Handles hear only of what turns out to differ.
    pub fn rejoin_partition(&mut self, now: Instant, pkey: PKey) {
        self.advance(now);
        for key in self.keys_in(pkey) {
            self.update(key, |group, _| group.doubted = true);
        }
    }

    /// Files a member under the group that its request names. The caller settles that group.
    pub(super) fn add_member(&mut self, member: Member) -> Key {
        let key = match member.request.record.mgid {
            Mgid::ZERO => Key::Unnamed(member.handle),
            mgid => {
                member.qps.iter().for_each(|qp| self.attachments.add(*qp, mgid));
                Key::Named(mgid)
            }
        };
        self.handles.insert(member.handle, key);
        self.groups.entry(key).or_default().members.push(member);
        key
    }

    /// The caller settles the group that it was in.
    pub(super) fn remove_member(&mut self, handle: Handle) -> Option<(Key, Member)> {
        let key = self.handles.remove(&handle)?;
        let members = &mut self.groups.get_mut(&key)?.members;
        let member = members.remove(members.iter().position(|member| member.handle == handle)?);
        if let Key::Named(mgid) = key {
            member.qps.iter().for_each(|qp| self.attachments.remove(*qp, mgid, &mut self.outputs));
        }
        Some((key, member))
    }

    fn member_mut(&mut self, handle: Handle) -> Option<(Key, &mut Member)> {
        let key = *self.handles.get(&handle)?;
        let members = &mut self.groups.get_mut(&key)?.members;
        Some((key, members.iter_mut().find(|member| member.handle == handle)?))
    }
}
