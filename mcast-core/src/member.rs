//! One handle's part in a group. All its events are made here, so their order is legal.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use fastrand::Rng;
use wire::Mgid;
use wire::sa::{JoinState, McMemberRecord, Status, member_mask};

use crate::group::Key;
use crate::pacing::jitter;
use crate::{Event, Handle, JoinError, JoinRequest, Loss, Output, Port, QpId, Role};

/// The first and the longest wait after a refusal. A whole link waits for its broadcast group.
const BACK_OFF: (Duration, Duration) = (Duration::from_secs(1), Duration::from_secs(30));
const BROADCAST_BACK_OFF: (Duration, Duration) =
    (Duration::from_millis(250), Duration::from_millis(2500));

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

#[derive(Debug)]
pub(crate) struct Member {
    pub handle: Handle,
    pub request: JoinRequest,
    /// Whether it asked for MGID 0.
    pub any_mgid: bool,
    pub qps: Vec<QpId>,
    /// The states that it is counted in: none unless it is joined.
    pub state: JoinState,
    pub ever_joined: bool,
    pub error: Option<JoinError>,
    /// The last failure that it was told of.
    reported: Option<JoinError>,
    /// Whether asking the SA is pointless for now.
    pub blocked: bool,
    pub refusals: u32,
    pub retry_at: Option<Instant>,
    /// Whether the port's own membership may be what keeps a conflicting group alive.
    pub retry_after_leave: bool,
}

impl Member {
    pub fn new(handle: Handle, request: JoinRequest) -> Self {
        Self {
            handle,
            request,
            any_mgid: request.record.mgid == Mgid::ZERO,
            qps: Vec::new(),
            state: JoinState::NONE,
            ever_joined: false,
            error: None,
            reported: None,
            blocked: false,
            refusals: 0,
            retry_at: None,
            retry_after_leave: false,
        }
    }

    pub fn is_joined(&self) -> bool {
        !self.state.is_empty()
    }

    pub fn is_ready_to_ask(&self) -> bool {
        !self.is_joined() && !self.blocked && self.retry_at.is_none()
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
        (self.error, self.reported) = (None, None);
        self.end_back_off();
        self.tell(Event::Joined(record), context);
    }

    pub fn lose(&mut self, loss: Loss, context: &mut Context<'_>) {
        self.end_back_off();
        if self.is_joined() {
            self.state = JoinState::NONE;
            self.tell(Event::Lost(loss), context);
        }
    }

    pub fn fail(&mut self, error: JoinError, context: &mut Context<'_>) {
        self.error = Some(error);
        // One that was joined has been told that it is lost, and silence adds nothing to that.
        let is_news = !(self.ever_joined && error == JoinError::NoAnswer);
        if is_news && self.reported.replace(error) != Some(error) {
            self.tell(Event::Failed(error), context);
        }
    }

    /// What a refusal most likely means for this request.
    pub fn explain(&self, status: Status, port: Option<&Port>) -> JoinError {
        let asked = self.request.record.mtu;
        let too_large = |port: &&Port| {
            self.request.names(member_mask::MTU)
                && asked.value > port.active_mtu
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
        let wait = (first * (1 << self.refusals.min(8))).min(longest);
        self.refusals = self.refusals.saturating_add(1);
        self.retry_at = Some(context.now + jitter(context.rng, wait, 0.75..1.0));
    }

    pub fn end_back_off(&mut self) {
        (self.refusals, self.retry_at, self.retry_after_leave) = (0, None, false);
    }

    fn tell(&self, event: Event, context: &mut Context<'_>) {
        context.outputs.push_back(Output::Event { handle: self.handle, event });
    }
}
