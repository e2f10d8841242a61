//! Drives the groups: every change to one goes through [`Engine::update`].

use std::mem;

use tracing::debug;
use wire::sa::{JoinState, McMemberRecord, Status};
use wire::{Gid, Mgid, PKey};

use super::state::Engine;
use crate::group::{Group, GroupOp};
use crate::key::{Key, Priority};
use crate::member::{Context, Member};
use crate::scheduler::{Job, TRIES};
use crate::transaction::{SaReply, SaRequest};
use crate::{Handle, JoinError, Role};

impl Engine {
    /// Changes a group, then brings its members, attachments, timer and request in line.
    pub(super) fn update(&mut self, key: Key, change: impl FnOnce(&mut Group, &mut Context<'_>)) {
        let Some(group) = self.groups.get_mut(&key) else { return };
        let was_joined = group.is_joined();
        let mut context = Context {
            now: self.now,
            port: self.port.as_ref(),
            sender_state: self.sender_state,
            shared: group.pkey(key).is_some_and(|pkey| self.shared.contains(&pkey)),
            rng: &mut self.rng,
            outputs: &mut self.outputs,
        };
        change(group, &mut context);
        group.reconcile(&mut context);

        let priority = group.priority(key);
        let state = group.state();
        if group.logged_state.replace(state) != Some(state) {
            let mlid = group.record.map(|record| tracing::field::display(record.mlid));
            let error = group.error().map(|error| error.to_string());
            debug!(mgid = %key.mgid(), %state, mlid, error, "group changed state");
        }
        if let Some(McMemberRecord { mgid, mlid, .. }) = group.record {
            for qp in group.members.iter().filter(|m| m.is_joined()).flat_map(Member::qps) {
                self.attachments.set_group(qp, mgid, mlid, priority, &mut self.outputs);
            }
        }
        let retry_at = group.members.iter().filter_map(|member| member.retry_at).min();
        let timer = retry_at.map(|at| (priority, at));
        self.retries.replace(key, mem::replace(&mut group.timer, timer), timer);

        let awaited = group.awaits_first_answer();
        let newly_joined = group.is_joined() && !was_joined;
        self.schedule(key);
        if let Key::Unnamed(_) = key {
            self.look_for_orphans();
        }
        if key.is_broadcast() {
            self.link_changed(key, awaited, newly_joined);
        }
    }

    pub(super) fn reconcile(&mut self, key: Key) {
        self.update(key, |_, _| {});
    }

    pub(super) fn keys_where(&self, test: impl Fn(Key, &Group) -> bool) -> Vec<Key> {
        self.groups.iter().filter(|(key, group)| test(**key, group)).map(|(key, _)| *key).collect()
    }

    pub(super) fn keys_by_priority(&self, test: impl Fn(Key, &Group) -> bool) -> Vec<Key> {
        let mut keys = self.keys_where(test);
        keys.sort_by_cached_key(|key| self.priority(*key));
        keys
    }

    pub(super) fn priority(&self, key: Key) -> Priority {
        self.groups.get(&key).map(|group| group.priority(key)).unwrap_or_default()
    }

    pub(super) fn keys_in(&self, pkey: PKey) -> Vec<Key> {
        self.keys_by_priority(|key, group| group.pkey(key) == Some(pkey.full()))
    }

    /// OpenSM creates no IPoIB group before its broadcast group, whose attributes it must have.
    fn link_changed(&mut self, link: Key, awaited: bool, newly_joined: bool) {
        if awaited {
            self.awaited_links.insert(link);
        } else if self.awaited_links.remove(&link) || newly_joined {
            for key in self.keys_where(|key, _| key != link && key.link() == Some(link)) {
                self.update(key, |group, _| {
                    if newly_joined {
                        group.members.iter_mut().for_each(Member::end_back_off);
                    }
                });
            }
        }
    }

    pub(super) fn next_op(&self, key: Key) -> Option<GroupOp> {
        let waits = key.link().is_some_and(|l| l != key && self.awaited_links.contains(&l));
        self.groups.get(&key)?.next_op(self.sender_state, !waits)
    }

    /// Queues a group that has something to ask, and drops one that is finished with.
    fn schedule(&mut self, key: Key) {
        let job = Job::Group(key);
        if self.scheduler.is_in_flight(job) {
            return;
        }
        if let Key::Unnamed(_) = key {
            self.note_orphan(key);
        }
        match self.next_op(key) {
            Some(GroupOp::LearnSenderState) => {
                self.scheduler.cancel(job);
                self.scheduler.enqueue(Job::Capabilities);
            }
            Some(GroupOp::Join(..)) if self.priority(key) == Priority::Essential => {
                self.scheduler.enqueue_essential(job);
            }
            Some(_) => self.scheduler.enqueue(job),
            None => {
                self.scheduler.cancel(job);
                if self.groups.get(&key).is_some_and(|group| group.members.is_empty()) {
                    self.groups.remove(&key);
                }
            }
        }
    }

    pub(super) fn group_request(&mut self, key: Key, port_gid: Gid) -> Option<SaRequest> {
        let op = self.next_op(key)?;
        if let GroupOp::LearnSenderState = op {
            self.scheduler.enqueue(Job::Capabilities);
        }
        self.groups.get_mut(&key)?.begin(op, key, port_gid)
    }

    pub(super) fn group_answered(&mut self, key: Key, reply: &SaReply) {
        let Some(group) = self.groups.get_mut(&key) else { return };
        group.answered_at = Some(self.now);
        let was_refused = group.members.iter().any(|member| member.refusals > 0);
        let op = group.open;
        match (key, reply) {
            (Key::Unnamed(handle), SaReply::Member(record)) => self.name_group(handle, *record),
            (_, SaReply::Member(record)) => self.update(key, |g, cx| g.accepted(*record, cx)),
            (_, SaReply::Refused(status)) => self.group_refused(key, *status),
            _ => {}
        }
        match (op, reply) {
            (Some(GroupOp::Join(..)), SaReply::Member(_)) if was_refused => {
                self.retries.one_succeeded();
                self.retry_refused();
            }
            (Some(GroupOp::Join(..)), SaReply::Refused(Status::NO_RESOURCES)) => {
                self.free_an_mlid_for(key);
            }
            (Some(GroupOp::Leave(_)), SaReply::Member(_)) => self.offer_freed_mlid(),
            _ => {}
        }
        self.check_canary(key);
        self.check_rejoined(key);
    }

    /// Moves a join of MGID 0 to the group that the SA made for it.
    fn name_group(&mut self, handle: Handle, record: McMemberRecord) {
        let unnamed = Key::Unnamed(handle);
        let named = Key::Named(record.mgid);
        let open = self.groups.get_mut(&unnamed).and_then(|group| group.open.take());
        let Some(GroupOp::Join(mut request, state)) = open else { return };
        request.record.mgid = record.mgid;
        self.move_handle(handle, request);
        self.reconcile(unnamed);
        // The SA may reuse an MGID from before its restart, for which other handles still have a
        // request.
        self.scheduler.cancel(Job::Group(named));
        self.groups.entry(named).or_default().answered_at = Some(self.now);
        self.update(named, |group, context| {
            group.unanswered();
            group.open = Some(GroupOp::Join(request, state));
            group.accepted(record, context);
        });
    }

    fn group_refused(&mut self, key: Key, status: Status) {
        let Some(group) = self.groups.get(&key) else { return };
        if let Some(GroupOp::Join(request, _)) = group.open {
            // An SA that has lost a group whose MGID it chose will not create that MGID again, so
            // the handle asks for MGID 0 anew.
            let renamed = group
                .members
                .iter()
                .find(|member| member.any_mgid && member.request == request && !member.is_joined());
            let mut unnamed = request;
            unnamed.record.mgid = Mgid::ZERO;
            if let (Key::Named(_), Some(handle)) = (key, renamed.and_then(|m| m.handles().next()))
                && let Some(unnamed) = self.move_handle(handle, unnamed)
            {
                self.reconcile(unnamed);
            }
            if request.role == Role::Sender && mem::take(&mut self.sender_state_is_old) {
                self.scheduler.enqueue(Job::Capabilities);
            }
        }
        self.update(key, |group, context| group.refused(status, context));
    }

    pub(super) fn capabilities_answered(&mut self, reply: &SaReply) {
        let offered = matches!(reply, SaReply::Capabilities(sa) if sa.offers_send_only_full());
        let state = if offered { JoinState::SEND_ONLY_FULL } else { JoinState::FULL };
        self.sender_state_is_old = false;
        if self.sender_state.replace(state) != Some(state) {
            let waits = |m: &Member| m.request.role == Role::Sender && !m.is_joined();
            for key in self.keys_where(|_, group| group.members.iter().any(waits)) {
                self.update(key, |group, _| {
                    group.members.iter_mut().filter(|m| waits(m)).for_each(Member::end_back_off);
                });
            }
        }
    }

    pub(super) fn group_timed_out(&mut self, key: Key, timeouts: u32) {
        self.update(key, |group, context| {
            group.unanswered();
            if timeouts >= TRIES {
                fail_unanswered(group, context);
            }
        });
    }

    /// Reports the SA's silence to the members whose requests are still queued behind others.
    pub(super) fn report_silence(&mut self) {
        let is_unreported =
            |m: &Member| m.is_ready_to_ask() && !m.has_reported(JoinError::NoAnswer);
        for key in self.keys_where(|_, group| group.members.iter().any(is_unreported)) {
            self.update(key, fail_unanswered);
        }
    }
}

fn fail_unanswered(group: &mut Group, context: &mut Context<'_>) {
    for member in group.members.iter_mut().filter(|member| member.is_ready_to_ask()) {
        member.fail(JoinError::NoAnswer, context);
    }
}
