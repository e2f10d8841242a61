//! The two kinds of port that are compared.

use std::collections::VecDeque;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use mcast_core::{Config, Engine, Event, JoinRequest, Output, PortEvent};
use wire::ipoib::solicited_node;
use wire::sa::{Attribute, Header, JoinState, Mad, McMemberRecord, Message, Method, Status};

use crate::kernel::Kernel;
use crate::sa::{LINK, SM_LID, Sa, gid, link_record, port};

const GROUPS: usize = 4;

/// What an idle dual-stack host joins: broadcast, both all-hosts groups and a solicited-node one.
fn requests(index: usize) -> [JoinRequest; GROUPS] {
    let listener = |group| JoinRequest::listener(LINK.group(group), &link_record(LINK));
    [
        JoinRequest::broadcast(LINK),
        listener([224, 0, 0, 1].into()),
        listener([0xff02, 0, 0, 0, 0, 0, 0, 1].into()),
        listener(solicited_node(Ipv6Addr::from_bits(index as u128)).into()),
    ]
}

pub trait Client {
    const NAME: &str;

    fn joined(now: Instant, index: usize, sa: &mut Sa) -> Self;
    fn reregister(&mut self, now: Instant);
    fn handle_reply(&mut self, now: Instant, reply: &[u8]);
    fn handle_timeout(&mut self, now: Instant);
    fn next_request(&mut self, now: Instant) -> Option<Mad>;
    fn next_timeout(&self) -> Option<Instant>;
    fn is_joined(&self) -> bool;
}

pub struct EngineClient {
    engine: Engine,
    joined: usize,
    kernel: Kernel,
}

impl Client for EngineClient {
    const NAME: &str = "mcast-core";

    fn joined(now: Instant, index: usize, sa: &mut Sa) -> Self {
        let mut engine = Engine::new(now, index as u64, Config::default());
        engine.set_port(now, Some(port(gid(index as u64))));
        for request in requests(index) {
            engine.join(now, request);
        }
        let mut client = Self { engine, joined: 0, kernel: Kernel::default() };
        while let Some(request) = client.next_request(now) {
            client.handle_reply(now, &sa.answer(&request));
        }
        assert!(client.is_joined());
        client
    }

    fn reregister(&mut self, now: Instant) {
        self.engine.handle_event(now, PortEvent::Reregister);
    }

    fn handle_reply(&mut self, now: Instant, reply: &[u8]) {
        if self.kernel.receive(now, reply) {
            self.engine.handle_mad(now, SM_LID, reply);
        }
    }

    fn handle_timeout(&mut self, now: Instant) {
        self.engine.handle_timeout(now);
    }

    fn next_request(&mut self, now: Instant) -> Option<Mad> {
        while let Some(output) = self.engine.poll_output() {
            match output {
                Output::SendMad { mad, timeout } => self.kernel.send(*mad, timeout),
                Output::Event { event: Event::Joined(_), .. } => self.joined += 1,
                Output::Event { event: Event::Lost(_), .. } => self.joined -= 1,
                _ => {}
            }
        }
        self.kernel.transmit(now).map(|(mad, _)| mad)
    }

    fn next_timeout(&self) -> Option<Instant> {
        self.engine.poll_timeout().into_iter().chain(self.kernel.next_place()).min()
    }

    fn is_joined(&self) -> bool {
        self.joined == GROUPS
    }
}

/// Linux's schedule: broadcast first, then the rest at once. A join is sent 11 times, 300 ms
/// apart, and a reply to any of them counts. Then it waits 2, 4, 8, 16, 16... s and starts anew.
/// The leaves that Linux also sends after a reregister are left out, in its favour. It never has
/// more than three transactions open, so the kernel's limit does not touch it.
pub struct LinuxClient {
    index: usize,
    joins: [LinuxJoin; GROUPS],
    outbox: VecDeque<Mad>,
}

#[derive(Clone, Copy, Default)]
struct LinuxJoin {
    joined: bool,
    failures: u32,
    attempts: u32,
    due: Option<Instant>,
}

impl LinuxJoin {
    const SENDINGS: u32 = 11;
    const INTERVAL: Duration = Duration::from_millis(300);

    fn tid(&self, group: usize) -> u64 {
        u64::from(self.failures) * GROUPS as u64 + group as u64
    }
}

impl LinuxClient {
    fn send(&mut self, now: Instant, group: usize) {
        let join = &mut self.joins[group];
        join.attempts += 1;
        join.due = Some(now + LinuxJoin::INTERVAL);
        let JoinRequest { record, mask, .. } = requests(self.index)[group];
        let port_gid = gid(self.index as u64);
        let record = McMemberRecord { port_gid, join_state: JoinState::FULL, ..record };
        let (method, attribute) = (Method::SET, Attribute::MC_MEMBER_RECORD);
        let header = Header { method, status: Status::OK, tid: join.tid(group), attribute, mask };
        self.outbox.push_back(header.with_record(&record.to_bytes()));
    }
}

impl Client for LinuxClient {
    const NAME: &str = "Linux";

    fn joined(_: Instant, index: usize, _: &mut Sa) -> Self {
        let joins = [LinuxJoin { joined: true, ..LinuxJoin::default() }; GROUPS];
        Self { index, joins, outbox: VecDeque::new() }
    }

    fn reregister(&mut self, now: Instant) {
        self.joins = Default::default();
        self.send(now, 0);
    }

    fn handle_reply(&mut self, now: Instant, reply: &[u8]) {
        let header = Message::parse(reply).expect("the model's reply").header;
        assert_eq!(header.status, Status::OK);
        let tid = header.tid & 0xffff_ffff;
        let group = usize::try_from(tid).expect("32 bits") % GROUPS;
        let join = &mut self.joins[group];
        if !join.joined && join.tid(group) == tid {
            join.joined = true;
            join.due = None;
            if group == 0 {
                (1..GROUPS).for_each(|group| self.send(now, group));
            }
        }
    }

    fn handle_timeout(&mut self, now: Instant) {
        for group in 0..GROUPS {
            let join = &mut self.joins[group];
            if join.due.is_none_or(|due| due > now) {
                continue;
            }
            if join.attempts < LinuxJoin::SENDINGS {
                self.send(now, group);
            } else {
                join.failures += 1;
                join.attempts = 0;
                join.due = Some(now + Duration::from_secs(1 << join.failures.min(4)));
            }
        }
    }

    fn next_request(&mut self, _: Instant) -> Option<Mad> {
        self.outbox.pop_front()
    }

    fn next_timeout(&self) -> Option<Instant> {
        self.joins.iter().filter_map(|join| join.due).min()
    }

    fn is_joined(&self) -> bool {
        self.joins.iter().all(|join| join.joined)
    }
}
