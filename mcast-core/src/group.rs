//! One group: who wants it, what the SA holds, and the request that brings the two closer.

use std::mem;
use std::time::Instant;

use wire::ipoib::Partition;
use wire::sa::{JoinState, McMemberRecord, Status};
use wire::{Gid, PKey};

use crate::key::{Key, Priority};
use crate::member::{Context, Member};
use crate::request::EVERY_STATE;
use crate::transaction::SaRequest;
use crate::{GroupState, JoinError, JoinRequest, Loss};

/// What a group needs next.
#[derive(Clone, Copy, Debug)]
pub(crate) enum GroupOp {
    Join(JoinRequest, JoinState),
    /// Join again in the states that are held, to make sure of them.
    Confirm(JoinRequest, JoinState),
    Leave(JoinState),
    LearnSenderState,
}

#[derive(Debug, Default)]
pub(crate) struct Group {
    /// Oldest first.
    pub members: Vec<Member>,
    pub record: Option<McMemberRecord>,
    /// The states that the SA confirmed, and that no leave has been sent for.
    pub held: JoinState,
    /// The further states that the SA may hold, because a request's outcome is unknown.
    pub maybe_held: JoinState,
    /// Whether `held` must be confirmed.
    pub needs_confirmation: bool,
    /// The last request, until it is answered.
    pub open: Option<GroupOp>,
    /// The last join that went unanswered.
    pub unanswered_join: Option<(JoinRequest, JoinState)>,
    pub answered_at: Option<Instant>,
    /// Its entry among the engine's timers.
    pub timer: Option<(Priority, Instant)>,
    /// How many other groups were left to find it an MLID, since it last had one.
    pub displaced: u32,
    /// Whether an earlier leave was given up, so that the next is the last.
    pub is_last_leave: bool,
    /// The state that was last logged.
    pub logged_state: Option<GroupState>,
}

impl Group {
    pub fn pkey(&self, key: Key) -> Option<PKey> {
        let of_link = Partition::of(key.mgid()).map(Partition::pkey);
        of_link
            .or_else(|| self.record.map(|record| record.pkey.full()))
            .or_else(|| self.members.iter().find_map(|member| member.request.pkey()))
    }

    pub fn priority(&self, key: Key) -> Priority {
        if key.is_broadcast() {
            Priority::Broadcast
        } else if self.members.iter().any(Member::is_essential) {
            Priority::Essential
        } else {
            Priority::Ordinary
        }
    }

    /// Why the oldest member that has a reason is not joined.
    pub fn error(&self) -> Option<JoinError> {
        self.members.iter().find_map(|member| member.error)
    }

    pub fn state(&self) -> GroupState {
        match self.error() {
            _ if self.members.is_empty() => GroupState::Leaving,
            _ if self.is_joined() => GroupState::Joined,
            Some(_) => GroupState::Failed,
            None if self.members.iter().any(|member| member.ever_joined) => GroupState::Rejoining,
            None => GroupState::Joining,
        }
    }

    /// The states whose count is above zero.
    pub fn counted(&self) -> JoinState {
        self.members.iter().fold(JoinState::NONE, |states, member| states | member.state)
    }

    pub fn is_joined(&self) -> bool {
        self.members.iter().any(Member::is_joined)
    }

    /// Whether a join is wanted, and the SA has said neither yes nor no since the last loss.
    pub fn awaits_first_answer(&self) -> bool {
        !self.is_joined() && self.members.iter().any(|m| m.is_ready_to_ask() && m.refusals == 0)
    }

    /// Updates each member from the group's state, which takes no request to the SA.
    pub fn reconcile(&mut self, context: &mut Context<'_>) {
        if self.needs_confirmation && !self.is_joined() {
            self.mark_unconfirmed();
        }
        for member in &mut self.members {
            if !self.held.contains(member.state) {
                member.lose(Loss::Dropped, context);
            }
            if let Some(record) = self.record.filter(|_| member.is_joined()) {
                member.report_joined(record, context);
            }
            if !member.is_joined()
                && let Some(record) = self.record
                && let Some(state) = member.wanted_state(context.sender_state)
                && self.held.contains(state)
                && member.obstacle(context.port).is_none()
                && member.request.mismatch(&record).is_none()
            {
                member.join(state, record, context);
            }
        }
        // A record that nobody relies on may be out of date, so the SA decides then.
        let relied_on = self.record.filter(|_| self.is_joined());
        for member in self.members.iter_mut().filter(|member| !member.is_joined()) {
            let mismatch = || Some(JoinError::Mismatch(member.request.mismatch(&relied_on?)?));
            let obstacle = member.obstacle(context.port).or_else(mismatch);
            if mem::replace(&mut member.blocked, obstacle.is_some()) {
                member.error.take_if(|_| obstacle.is_none());
                member.end_back_off();
            }
            if let Some(error) = obstacle {
                member.fail(error, context);
            }
        }
        if context.shared {
            // States that nobody here counts may be the other user's. They are forgotten, and so
            // are not left even when the sharing ends.
            self.held = self.counted();
            self.maybe_held = JoinState::NONE;
        }
    }

    /// Joins go before leaves, so that a state which changes hands is never dropped between.
    pub fn next_op(&self, sender_state: Option<JoinState>, link_is_ready: bool) -> Option<GroupOp> {
        if self.needs_confirmation
            && let Some(member) = self.members.iter().find(|member| member.is_joined())
        {
            return link_is_ready.then(|| GroupOp::Confirm(member.request, self.counted()));
        }
        if let Some(member) = self.members.iter().find(|member| member.is_ready_to_ask()) {
            return link_is_ready.then(|| match member.wanted_state(sender_state) {
                Some(state) => GroupOp::Join(member.request, state),
                None => GroupOp::LearnSenderState,
            });
        }
        self.next_leave().map(GroupOp::Leave)
    }

    /// A leave must never leave the port a send-only full member without full membership. If
    /// nobody else sustains the group, OpenSM then drops the port and leaks the MLID for good.
    fn next_leave(&self) -> Option<JoinState> {
        const SEND_ONLY_FULL: JoinState = JoinState::SEND_ONLY_FULL;
        let counted = self.counted();
        if counted.contains(SEND_ONLY_FULL) && !counted.contains(JoinState::FULL) {
            return None;
        }
        // A whole leave is refused if one of its states is not held, so uncertain ones go singly.
        let uncertain = self.maybe_held.without(self.held);
        let first = [uncertain & SEND_ONLY_FULL, self.held.without(counted)];
        let rest = JoinState::EACH.into_iter().rev().map(|state| state & uncertain);
        first.into_iter().chain(rest).find(|state| !state.is_empty())
    }

    /// The request for `op`, which is about to be sent.
    pub fn begin(&mut self, op: GroupOp, key: Key, port_gid: Gid) -> Option<SaRequest> {
        let request = match op {
            GroupOp::Join(request, state) => SaRequest::join(&request, port_gid, state),
            GroupOp::Confirm(request, state) => {
                self.needs_confirmation = false;
                SaRequest::join(&request, port_gid, state)
            }
            GroupOp::Leave(state) => {
                self.held = self.held.without(state);
                self.maybe_held = self.maybe_held | state;
                SaRequest::leave(key.mgid(), port_gid, state)
            }
            GroupOp::LearnSenderState => return None,
        };
        self.open = Some(op);
        Some(request)
    }

    /// The open request may or may not have been carried out.
    pub fn unanswered(&mut self) {
        // The reply would also have shown which of the other states the SA still has.
        self.needs_confirmation |= self.open.is_some();
        if let Some(GroupOp::Join(request, state)) = self.open {
            self.maybe_held = self.maybe_held | state;
            self.unanswered_join = Some((request, state));
        }
    }

    pub fn accepted(&mut self, reply: McMemberRecord, context: &mut Context<'_>) {
        match self.open.take() {
            Some(GroupOp::Join(request, state)) => {
                self.joined(state, reply, context);
                // A lenient SA lets in a joiner whom the group does not suit.
                if let Some(field) = request.mismatch(&reply) {
                    for member in self.members.iter_mut().filter(|m| m.request == request) {
                        member.fail(JoinError::Mismatch(field), context);
                        member.back_off(context);
                    }
                }
            }
            Some(GroupOp::Confirm(_, state)) => self.joined(state, reply, context),
            Some(GroupOp::Leave(state)) => {
                self.held = self.held & reply.join_state;
                self.maybe_held = self.maybe_held & reply.join_state;
                self.left(state);
            }
            Some(GroupOp::LearnSenderState) | None => {}
        }
    }

    pub fn refused(&mut self, status: Status, context: &mut Context<'_>) {
        match self.open.take() {
            Some(GroupOp::Join(request, _)) => self.join_refused(&request, status, context),
            Some(GroupOp::Confirm(..)) => self.lose(Loss::Dropped, context),
            Some(GroupOp::Leave(state)) => {
                // The SA did not hold all that we thought, or this was a repeat.
                self.needs_confirmation = true;
                if JoinState::EACH.contains(&state) {
                    self.left(state);
                }
            }
            Some(GroupOp::LearnSenderState) | None => {}
        }
    }

    /// Takes the open leave as done. Returns its states, unless this leave was already a repeat.
    pub fn abandon_leave(&mut self) -> JoinState {
        let Some(GroupOp::Leave(state)) = self.open.take() else { return JoinState::NONE };
        self.needs_confirmation = true;
        self.left(state);
        if self.is_last_leave { JoinState::NONE } else { state }
    }

    /// Presumes the membership gone, while knowing that the SA may have kept it.
    pub fn lose(&mut self, loss: Loss, context: &mut Context<'_>) {
        self.unanswered();
        self.open = None;
        self.mark_unconfirmed();
        self.members.iter_mut().for_each(|member| member.lose(loss, context));
    }

    /// Stores the group's attributes from the SA, and returns whether they changed.
    pub fn learn(&mut self, record: McMemberRecord, context: &mut Context<'_>) -> bool {
        let essentials = |r: &McMemberRecord| (r.address_vector(), r.qkey, r.mtu.value, r.pkey);
        let changed =
            self.record.replace(record).is_some_and(|old| essentials(&old) != essentials(&record));
        if changed {
            for member in self.members.iter_mut().filter(|member| member.is_joined()) {
                member.lose(Loss::GroupChanged, context);
            }
        }
        changed
    }

    /// Treats whatever the SA holds for the port as ours, so that the states nobody wants are left.
    pub fn adopt(&mut self) {
        match self.record.filter(|_| !self.held.is_empty()) {
            Some(record) => {
                self.maybe_held = self.maybe_held | record.join_state.without(self.held)
            }
            None => self.maybe_held = EVERY_STATE,
        }
    }

    fn mark_unconfirmed(&mut self) {
        self.maybe_held = self.maybe_held | mem::take(&mut self.held);
        self.needs_confirmation = false;
    }

    fn joined(&mut self, state: JoinState, reply: McMemberRecord, context: &mut Context<'_>) {
        if self.held.is_empty() && reply.join_state.sustains_group() {
            // Those who were refused for want of the group can have it now.
            let absent = |member: &&mut Member| member.error == Some(JoinError::NoSuchGroup);
            let unable = |member: &&mut Member| {
                member.wanted_state(context.sender_state).is_some_and(|s| !s.sustains_group())
            };
            let waiting = self.members.iter_mut().filter(|m| absent(m) || unable(m));
            waiting.filter(|m| m.request.mismatch(&reply).is_none()).for_each(Member::end_back_off);
        }
        // The reply shows all the port's states. Those that we never asked for are not ours.
        self.held = state | (reply.join_state & (self.held | mem::take(&mut self.maybe_held)));
        self.displaced = 0;
        self.is_last_leave = false;
        self.learn(reply, context);
    }

    fn join_refused(&mut self, request: &JoinRequest, status: Status, context: &mut Context<'_>) {
        let blocked_by_own_membership = !self.held.is_empty() && !self.is_joined();
        for member in self.members.iter_mut().filter(|m| m.request == *request && !m.is_joined()) {
            member.back_off(context);
            member.retry_after_leave = !(self.held | self.maybe_held).is_empty();
            if !blocked_by_own_membership {
                member.fail(member.explain(status, context.port), context);
            }
        }
    }

    fn left(&mut self, state: JoinState) {
        self.maybe_held = self.maybe_held.without(state);
        if let Some(record) = &mut self.record {
            record.join_state = record.join_state.without(state);
        }
        if (self.held | self.maybe_held).is_empty() {
            for member in &mut self.members {
                if mem::take(&mut member.retry_after_leave) {
                    member.retry_at = None;
                }
            }
        }
    }
}
