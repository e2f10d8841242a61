//! One engine, a model SA, a kernel and an adapter, joined by queues under a clock that jumps.
//!
//! It checks every output against the rules that always hold, so each test checks them too.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use mcast_core::{
    Config, Engine, Event, Handle, JoinRequest, Output, PathError, PathId, Port, PortEvent, QpId,
    Role,
};
use wire::sa::{Header, JoinState, Mad, McMemberRecord, Message, Method, PathRecord, Status};
use wire::{Gid, Lid, Mgid};

use crate::kernel::Kernel;
use crate::sa::{self, LINK, Sa, link_record};

pub const QP: QpId = QpId(1);
pub const FULL: JoinState = JoinState::FULL;
/// No request is given up sooner.
const SHORTEST_TIMEOUT: Duration = ms(225);

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn listener(index: u32) -> JoinRequest {
    JoinRequest::listener(sa::group(index), &link_record(LINK))
}

pub fn sender(index: u32) -> JoinRequest {
    JoinRequest::sender(sa::group(index), &link_record(LINK))
}

pub fn in_state(state: JoinState, request: JoinRequest) -> JoinRequest {
    JoinRequest { role: Role::State(state), ..request }
}

pub fn with_qkey(qkey: u32, mut request: JoinRequest) -> JoinRequest {
    request.record.qkey = wire::QKey(qkey);
    request
}

pub fn any_mgid() -> JoinRequest {
    JoinRequest::listener(Mgid::ZERO, &link_record(LINK))
}

/// What becomes of one request.
#[derive(Clone, Copy, Debug)]
pub enum Fate {
    Answered,
    RequestLost,
    ReplyLost,
    ReplyLate(Duration),
    ReplyRepeated(Duration),
    Bounced(Status),
}

/// What another subnet manager or adapter makes of OpenSM's reply to a request.
pub type Filter = fn(&Header, Vec<u8>) -> Option<Vec<u8>>;

pub fn opensm(_: &Header, reply: Vec<u8>) -> Option<Vec<u8>> {
    Some(reply)
}

/// A request, as the SA's port saw it.
#[derive(Clone, Copy, Debug)]
pub struct Sent {
    pub at: Instant,
    pub header: Header,
    pub record: McMemberRecord,
}

pub struct Sim {
    pub now: Instant,
    pub engine: Engine,
    pub port: Port,
    pub sa: Sa,
    /// The fates of the next requests, and of those after them.
    pub fates: VecDeque<Fate>,
    pub usual_fate: Fate,
    pub filter: Filter,
    pub sent: Vec<Sent>,
    /// The events of each handle that is held.
    pub events: BTreeMap<Handle, Vec<Event>>,
    pub paths: BTreeMap<PathId, Result<PathRecord, PathError>>,
    pub attached: BTreeMap<(QpId, Mgid), Lid>,
    /// The most groups that one QP can be attached to.
    pub attach_limit: usize,
    pub detaches: usize,
    pub port_reads: usize,
    /// While set, results of attaching wait in `attach_results`.
    pub slow_adapter: bool,
    kernel: Kernel,
    attach_results: VecDeque<(QpId, Mgid, Lid, Result<(), String>)>,
    replies: BTreeSet<(Instant, usize, Vec<u8>)>,
    /// When each group's unanswered request was sent.
    open: BTreeMap<Mgid, Instant>,
}

impl Sim {
    pub fn new() -> Self {
        Self::with(1, Config::default())
    }

    pub fn with(seed: u64, config: Config) -> Self {
        let now = Instant::now();
        let mut sim = Self {
            now,
            engine: Engine::new(now, seed, config),
            port: sa::port(sa::gid(0x11)),
            sa: Sa::new(&[link_record(LINK)], 0xc000),
            fates: VecDeque::new(),
            usual_fate: Fate::Answered,
            filter: opensm,
            sent: Vec::new(),
            events: BTreeMap::new(),
            paths: BTreeMap::new(),
            attached: BTreeMap::new(),
            attach_limit: usize::MAX,
            detaches: 0,
            port_reads: 0,
            slow_adapter: false,
            kernel: Kernel::default(),
            attach_results: VecDeque::new(),
            replies: BTreeSet::new(),
            open: BTreeMap::new(),
        };
        sim.show_port(true);
        sim
    }

    pub fn join(&mut self, request: JoinRequest) -> Handle {
        let handle = self.engine.join(self.now, request);
        self.events.insert(handle, Vec::new());
        self.drain();
        handle
    }

    /// Joins, attaches and waits for the answer.
    pub fn listen(&mut self, request: JoinRequest) -> Handle {
        let handle = self.join(request);
        self.engine.attach(handle, QP);
        self.run(ms(10));
        handle
    }

    pub fn release(&mut self, handle: Handle) {
        self.engine.release(self.now, handle);
        self.events.remove(&handle);
        self.drain();
    }

    pub fn resolve(&mut self, dgid: Gid) -> PathId {
        let id = self.engine.resolve_path(self.now, dgid, LINK.pkey(), 0);
        self.drain();
        id
    }

    pub fn show_port(&mut self, active: bool) {
        self.engine.set_port(self.now, active.then(|| self.port.clone()));
        self.open.clear();
        self.drain();
    }

    pub fn raise(&mut self, event: PortEvent) {
        self.engine.handle_event(self.now, event);
        self.open.clear();
        self.drain();
    }

    /// The SA forgets everything, and hands out MLIDs from `mlid` on.
    pub fn restart_sm(&mut self, links: &[McMemberRecord], mlid: u16) {
        self.sa = Sa::new(links, mlid);
        self.raise(PortEvent::Reregister);
    }

    pub fn replace_qp(&mut self, qp: QpId) {
        self.attached.retain(|(attached, _), _| *attached != qp);
        self.attach_results.retain(|(asked, ..)| *asked != qp);
        self.engine.reset_qp(qp);
        self.drain();
    }

    pub fn run(&mut self, duration: Duration) {
        let end = self.now + duration;
        loop {
            self.drain();
            let arrival = self.replies.first().map(|(at, ..)| *at);
            let deadlines = [arrival, self.engine.poll_timeout(), self.kernel.next_place()];
            let next = deadlines.into_iter().flatten().min();
            let Some(next) = next.filter(|next| *next <= end) else { break };
            self.now = self.now.max(next);
            if arrival == Some(next) {
                let (.., reply) = self.replies.pop_first().expect("one arrives");
                self.deliver(&reply);
            } else {
                self.engine.handle_timeout(self.now);
                self.drain();
                assert!(self.engine.poll_timeout().is_none_or(|next| next > self.now), "it spins");
            }
        }
        self.now = end;
    }

    fn deliver(&mut self, reply: &[u8]) {
        self.kernel.receive(self.now, reply);
        let before = self.engine.stats().latency.count;
        self.engine.handle_mad(self.now, self.port.sm_lid, reply);
        if self.engine.stats().latency.count > before {
            let message = Message::parse(reply).expect("the model's reply");
            if message.header.method == Method::GET_TABLE.response() {
                return;
            }
            self.open.remove(&McMemberRecord::parse(message.data).expect("a whole MAD").mgid);
        }
    }

    pub fn drain(&mut self) {
        loop {
            if let Some(output) = self.engine.poll_output() {
                self.carry_out(output);
            } else if let Some((mad, timeout)) = self.kernel.transmit(self.now) {
                self.transmit(&mad, timeout);
            } else if !self.slow_adapter
                && let Some((qp, mgid, mlid, result)) = self.attach_results.pop_front()
            {
                self.engine.handle_attach_result(qp, mgid, mlid, result);
            } else {
                return;
            }
        }
    }

    fn carry_out(&mut self, output: Output) {
        match output {
            Output::SendMad { mad, timeout } => self.send(&mad, timeout),
            Output::ReadPort => self.port_reads += 1,
            Output::Event { handle, event } => self.note(handle, event),
            Output::Attach { qp, mgid, mlid } => {
                let used = self.attached.range((qp, Mgid::ZERO)..=(qp, Mgid([0xff; 16])));
                let fits = self.attach_limit == usize::MAX || used.count() < self.attach_limit;
                if fits {
                    assert_eq!(self.attached.insert((qp, mgid), mlid), None, "attached twice");
                }
                let result = fits.then_some(()).ok_or_else(|| "the adapter is full".to_owned());
                self.attach_results.push_back((qp, mgid, mlid, result));
            }
            Output::Detach { qp, mgid, mlid } => {
                assert_eq!(self.attached.remove(&(qp, mgid)), Some(mlid), "was not attached");
                self.detaches += 1;
            }
            Output::Path { id, result } => assert_eq!(self.paths.insert(id, result), None),
        }
    }

    fn note(&mut self, handle: Handle, event: Event) {
        let events = self.events.get_mut(&handle).expect("no event follows a release");
        let is_joined = matches!(events.last(), Some(Event::Joined(_)));
        assert_eq!(is_joined, matches!(event, Event::Lost(_)), "{event:?} after {events:?}");
        assert_ne!(events.last(), Some(&event), "repeated");
        events.push(event);
    }

    fn send(&mut self, mad: &Mad, timeout: Duration) {
        let Message { header, data, .. } = Message::parse(mad).expect("a well-formed request");
        let record = McMemberRecord::parse(data).expect("a whole MAD");
        self.sent.push(Sent { at: self.now, header, record });
        if matches!(header.method, Method::SET | Method::DELETE)
            && record.mgid != Mgid::ZERO
            && let Some(earlier) = self.open.insert(record.mgid, self.now)
        {
            assert!(self.now - earlier >= SHORTEST_TIMEOUT, "overlap for {}", record.mgid);
        }
        self.kernel.send(*mad, timeout);
    }

    fn transmit(&mut self, mad: &Mad, timeout: Duration) {
        let Message { header, data, .. } = Message::parse(mad).expect("a well-formed request");
        let record = McMemberRecord::parse(data).expect("a whole MAD");
        let fate = self.fates.pop_front().unwrap_or(self.usual_fate);
        let reply = match fate {
            Fate::RequestLost => return,
            Fate::Bounced(status) => {
                let method = header.method.response();
                Header { method, status, ..header }.with_record(&record.to_bytes()).to_vec()
            }
            _ => self.sa.answer(mad),
        };
        let Some(reply) = (self.filter)(&header, reply) else { return };
        let delays = match fate {
            Fate::ReplyLost => vec![],
            Fate::ReplyLate(delay) => vec![delay],
            Fate::ReplyRepeated(delay) => vec![ms(1), ms(2) + delay],
            _ => vec![ms(1)],
        };
        for delay in delays.into_iter().filter(|delay| *delay <= timeout) {
            self.replies.insert((self.now + delay, self.sent.len(), reply.clone()));
        }
    }

    /// The port's memberships, as the SA has them.
    pub fn memberships(&self) -> Vec<(Mgid, JoinState)> {
        self.sa.states_of(self.port.gid).into_iter().collect()
    }

    /// The handle's record, if it is joined.
    pub fn record(&self, handle: Handle) -> Option<McMemberRecord> {
        match self.events[&handle].last()? {
            Event::Joined(record) => Some(*record),
            _ => None,
        }
    }

    /// The handle's events, in a word each.
    pub fn story(&self, handle: Handle) -> String {
        let word = |event: &Event| match event {
            Event::Joined(_) => "joined".to_owned(),
            Event::Failed(error) => format!("{error:?}"),
            Event::Lost(_) => "lost".to_owned(),
        };
        self.events[&handle].iter().map(word).collect::<Vec<_>>().join(" ")
    }

    /// The joins (+) and leaves (-) since the last call, each with its states.
    pub fn take_requests(&mut self) -> String {
        let words = self.sent.drain(..).filter_map(|sent| match sent.header.method {
            Method::SET => Some(format!("+{}", sent.record.join_state.0)),
            Method::DELETE => Some(format!("-{}", sent.record.join_state.0)),
            _ => None,
        });
        words.collect::<Vec<_>>().join(" ")
    }
}
