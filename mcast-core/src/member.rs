//! The handles that have made one and the same request of a group.
//!
//! They share one state, so that the work for a join or a release does not grow with their number.
//! All their events are made here, so the order of those is legal.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::time::{Duration, Instant};

use fastrand::Rng;
use wire::Mgid;
use wire::sa::{JoinState, McMemberRecord, Status, member_mask};

use crate::jitter::shortened;
use crate::key::Key;
use crate::{Event, Handle, JoinError, JoinRequest, Loss, Output, Port, QpId, Role};

/// The first wait after a refusal, and where it stops doubling. A whole link waits for its
/// broadcast group.
const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
const BROADCAST_BACK_OFF: (Duration, Duration) =
    (Duration::from_millis(250), Duration::from_millis(2500));
/// After this many refusals the cause is unlikely to be mended soon, and the wait is multiplied.
const LASTING_REFUSALS: u32 = 40;
const LASTING_FACTOR: u32 = 6;

/// What a group needs of the engine.
pub(crate) struct Context<'a> {
    pub now: Instant,
    pub port: Option<&'a Port>,
    /// The state that senders join in, once the SA has said.
    pub sender_state: Option<JoinState>,
    /// Whether someone whom the engine cannot count may hold the group.
    pub shared: bool,
    pub rng: &'a mut Rng,
    pub outputs: &'a mut VecDeque<Output>,
}

/// What is particular to one handle.
#[derive(Debug, Default)]
struct HandleState {
    qps: Vec<QpId>,
    is_essential: bool,
    ever_joined: bool,
    /// The last failure that it was told of.
    reported: Option<JoinError>,
}

#[derive(Debug)]
pub(crate) struct Member {
    pub request: JoinRequest,
    /// Whether it asked for MGID 0. It then has only one handle.
    pub any_mgid: bool,
    handle_states: BTreeMap<Handle, HandleState>,
    /// Handles after this one have not heard of the present `state` or `error`.
    notified_through: Option<Handle>,
    /// How many of the handles want each QP attached.
    qps: BTreeMap<QpId, usize>,
    essential_handles: usize,
    /// The states that it is counted in: none unless it is joined.
    pub state: JoinState,
    pub ever_joined: bool,
    pub error: Option<JoinError>,
    /// Whether asking the SA is pointless for now.
    pub blocked: bool,
    pub refusals: u32,
    pub retry_at: Option<Instant>,
    /// Whether to retry as soon as the port has left the group, since the port's own membership may
    /// be what keeps a conflicting group alive.
    pub retry_after_leave: bool,
}

impl Member {
    pub fn new(handle: Handle, request: JoinRequest) -> Self {
        Self {
            request,
            any_mgid: request.record.mgid == Mgid::ZERO,
            handle_states: BTreeMap::from([(handle, HandleState::default())]),
            notified_through: None,
            qps: BTreeMap::new(),
            essential_handles: 0,
            state: JoinState::NONE,
            ever_joined: false,
            error: None,
            blocked: false,
            refusals: 0,
            retry_at: None,
            retry_after_leave: false,
        }
    }

    /// Oldest first.
    pub fn handles(&self) -> impl ExactSizeIterator<Item = Handle> {
        self.handle_states.keys().copied()
    }

    pub fn has(&self, handle: Handle) -> bool {
        self.handle_states.contains_key(&handle)
    }

    /// Takes a handle newer than all others. An earlier refusal may be out of date, so the SA is
    /// asked again for it.
    pub fn add(&mut self, handle: Handle) {
        self.handle_states.insert(handle, HandleState::default());
        self.retry_at = None;
    }

    /// Drops a handle, and returns the QPs that it wanted attached.
    pub fn remove(&mut self, handle: Handle) -> Vec<QpId> {
        self.set_essential(handle, false);
        let qps = self.handle_states.remove(&handle).unwrap_or_default().qps;
        qps.iter().for_each(|qp| self.uncount(*qp));
        qps
    }

    /// The QPs that one of the handles wants attached.
    pub fn qps(&self) -> impl Iterator<Item = QpId> {
        self.qps.keys().copied()
    }

    /// Returns whether the handle did not want it yet.
    pub fn attach(&mut self, handle: Handle, qp: QpId) -> bool {
        let state = self.handle_states.get_mut(&handle);
        let Some(state) = state.filter(|state| !state.qps.contains(&qp)) else { return false };
        state.qps.push(qp);
        *self.qps.entry(qp).or_default() += 1;
        true
    }

    /// Returns whether the handle wanted it.
    pub fn detach(&mut self, handle: Handle, qp: QpId) -> bool {
        let state = self.handle_states.get_mut(&handle);
        let Some(state) = state.filter(|state| state.qps.contains(&qp)) else { return false };
        state.qps.retain(|wanted| *wanted != qp);
        self.uncount(qp);
        true
    }

    fn uncount(&mut self, qp: QpId) {
        if let Some(count @ 2..) = self.qps.remove(&qp) {
            self.qps.insert(qp, count - 1);
        }
    }

    pub fn set_essential(&mut self, handle: Handle, is_essential: bool) {
        if let Some(handle_state) = self.handle_states.get_mut(&handle) {
            self.essential_handles -= usize::from(handle_state.is_essential);
            self.essential_handles += usize::from(is_essential);
            handle_state.is_essential = is_essential;
        }
    }

    pub fn is_essential(&self) -> bool {
        self.essential_handles > 0
    }

    pub fn is_joined(&self) -> bool {
        !self.state.is_empty()
    }

    pub fn is_ready_to_ask(&self) -> bool {
        !self.is_joined() && !self.blocked && self.retry_at.is_none()
    }

    /// Whether every handle knows of this failure, or need not.
    pub fn has_reported(&self, error: JoinError) -> bool {
        self.error == Some(error)
            && self.handle_states.keys().next_back() <= self.notified_through.as_ref()
    }

    pub fn wanted_state(&self, sender_state: Option<JoinState>) -> Option<JoinState> {
        match self.request.role {
            Role::State(state) => Some(state),
            Role::Sender => sender_state,
        }
    }

    /// What rules the join out, whatever the group is like.
    pub fn obstacle(&self, port: Option<&Port>) -> Option<JoinError> {
        if !self.request.is_valid() {
            return Some(JoinError::Invalid);
        }
        let Some(port) = port else { return Some(JoinError::PortDown) };
        let absent = self.request.pkey().filter(|pkey| pkey.find_in(&port.pkeys).is_none());
        absent.map(JoinError::NotInPartition)
    }

    pub fn join(&mut self, state: JoinState, record: McMemberRecord, context: &mut Context<'_>) {
        self.state = state;
        self.ever_joined = true;
        self.error = None;
        self.notified_through = None;
        self.end_back_off();
        self.report_joined(record, context);
    }

    /// Tells the handles that have come since the member was joined.
    pub fn report_joined(&mut self, record: McMemberRecord, context: &mut Context<'_>) {
        self.notify_new_handles(context, |handle_state| {
            handle_state.ever_joined = true;
            handle_state.reported = None;
            Some(Event::Joined(record))
        });
    }

    pub fn lose(&mut self, loss: Loss, context: &mut Context<'_>) {
        self.end_back_off();
        if self.is_joined() {
            self.state = JoinState::NONE;
            self.notified_through = None;
            self.notify_new_handles(context, |_| Some(Event::Lost(loss)));
        }
    }

    pub fn fail(&mut self, error: JoinError, context: &mut Context<'_>) {
        if self.error.replace(error) != Some(error) {
            self.notified_through = None;
        }
        self.notify_new_handles(context, |handle_state| {
            // A handle that was joined has already had `Lost`, so it need not hear of time-outs.
            let is_news = !(handle_state.ever_joined && error == JoinError::NoAnswer);
            (is_news && handle_state.reported.replace(error) != Some(error))
                .then_some(Event::Failed(error))
        });
    }

    /// What a refusal most likely means for this request.
    pub fn explain(&self, status: Status, port: Option<&Port>) -> JoinError {
        let asked = self.request.record.mtu;
        let too_large = |port: &&Port| {
            self.request.names(member_mask::MTU)
                && asked.value.clamped() > port.active_mtu
                && !asked.selector.accepts(std::cmp::Ordering::Less)
        };
        match (status, port.filter(too_large)) {
            (Status::INSUFFICIENT_COMPONENTS, _) => JoinError::NoSuchGroup,
            (Status::INVALID_REQUEST, Some(port)) => {
                JoinError::MtuTooLarge { asked: asked.value, port: port.active_mtu }
            }
            _ => JoinError::Refused(status),
        }
    }

    pub fn back_off(&mut self, context: &mut Context<'_>) {
        let is_broadcast = Key::Named(self.request.record.mgid).is_broadcast();
        let (first, longest) = if is_broadcast { BROADCAST_BACK_OFF } else { BACK_OFF };
        let wait = match self.refusals {
            LASTING_REFUSALS.. => longest * LASTING_FACTOR,
            refusals => (first * (1 << refusals.min(8))).min(longest),
        };
        self.refusals = self.refusals.saturating_add(1);
        self.retry_at = Some(context.now + shortened(context.rng, wait));
    }

    pub fn end_back_off(&mut self) {
        self.refusals = 0;
        self.retry_at = None;
        self.retry_after_leave = false;
    }

    fn notify_new_handles(
        &mut self,
        context: &mut Context<'_>,
        mut event_for: impl FnMut(&mut HandleState) -> Option<Event>,
    ) {
        let new = (self.notified_through.map_or(Unbounded, Excluded), Unbounded);
        for (&handle, handle_state) in self.handle_states.range_mut(new) {
            context
                .outputs
                .extend(event_for(handle_state).map(|event| Output::Event { handle, event }));
            self.notified_through = Some(handle);
        }
    }
}
