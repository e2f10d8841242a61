#![no_main]

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use mcast_core::{Config, Engine, Handle, JoinRequest, Output, Port, PortEvent, QpId};
use wire::ipoib::Partition;
use wire::sa::{Attribute, Header, Mad, McMemberRecord, Message, Method, PathRecord, Selected};
use wire::{Gid, Guid, Lid, Mgid, Mtu, PKey};

const SM: Lid = Lid(1);
const LINK: Partition = Partition::new(PKey::DEFAULT);
/// Far more than any one step can cause.
const MAX_OUTPUTS: usize = 100_000;

#[derive(Arbitrary, Debug)]
enum Input<'a> {
    /// Answers a recent request, with some bytes overwritten and perhaps cut off.
    Reply {
        age: u8,
        damage: Vec<(u8, u8)>,
        cut: Option<u8>,
    },
    Noise(&'a [u8]),
    JoinBroadcast,
    Join {
        group: Option<u8>,
        send_only: bool,
    },
    Release(u8),
    Path(u8),
    Adopt,
    Reregister,
    Wait {
        tenths: u8,
    },
}

struct Harness {
    engine: Engine,
    now: Instant,
    requests: Vec<Mad>,
    handles: Vec<Handle>,
}

libfuzzer_sys::fuzz_target!(|inputs: Vec<Input>| {
    let now = Instant::now();
    let mut engine = Engine::new(now, 1, Config::default());
    let port = Port { gid: gid(1), sm_lid: SM, active_mtu: Mtu::B4096, pkeys: vec![LINK.pkey()] };
    engine.set_port(now, Some(port));
    let mut harness = Harness { engine, now, requests: Vec::new(), handles: Vec::new() };
    for input in inputs {
        harness.take(input);
        harness.drain();
    }
});

impl Harness {
    fn take(&mut self, input: Input) {
        let Self { engine, now, .. } = self;
        match input {
            Input::Reply { age, damage, cut } => {
                let Some(request) = self.requests.iter().nth_back(age.into()) else { return };
                let mut reply = answer(request);
                damage.into_iter().for_each(|(at, value)| reply[usize::from(at)] = value);
                engine.handle_mad(*now, SM, &reply[..cut.map_or(reply.len(), usize::from)]);
            }
            Input::Noise(bytes) => engine.handle_mad(*now, SM, bytes),
            Input::JoinBroadcast => self.join(JoinRequest::broadcast(LINK)),
            Input::Join { group, send_only } => {
                let named = |group| LINK.group(Ipv4Addr::new(239, 0, 0, group % 4).into());
                let link = engine.default_record(LINK.pkey()).expect("the port is up");
                let request = if send_only { JoinRequest::sender } else { JoinRequest::listener };
                self.join(request(group.map_or(Mgid::ZERO, named), &link));
            }
            Input::Release(index) => {
                if let Some(&handle) = self.handles.get(usize::from(index)) {
                    engine.release(*now, handle);
                }
            }
            Input::Path(peer) => _ = engine.resolve_path(*now, gid(peer), LINK.pkey(), 0),
            Input::Adopt => engine.adopt(*now, LINK.pkey()),
            Input::Reregister => engine.handle_event(*now, PortEvent::Reregister),
            Input::Wait { tenths } => {
                *now += Duration::from_millis(100) * u32::from(tenths);
                engine.handle_timeout(*now);
            }
        }
    }

    fn join(&mut self, request: JoinRequest) {
        let handle = self.engine.join(self.now, request);
        self.engine.attach(handle, QpId(0));
        self.handles.push(handle);
    }

    fn drain(&mut self) {
        for _ in 0..MAX_OUTPUTS {
            match self.engine.poll_output() {
                Some(Output::SendMad { mad, .. }) => self.requests.push(*mad),
                Some(Output::Attach { qp, mgid, mlid }) => {
                    assert!(mlid.is_multicast(), "told to attach to LID {mlid}");
                    self.engine.handle_attach_result(qp, mgid, mlid, Ok(()));
                }
                Some(_) => {}
                None if self.engine.poll_timeout().is_some_and(|at| at <= self.now) => {
                    self.engine.handle_timeout(self.now);
                }
                None => return,
            }
        }
        panic!("the engine does not go quiet");
    }
}

fn gid(guid: u8) -> Gid {
    Gid::new(Gid::DEFAULT_PREFIX, Guid(guid.into()))
}

/// What a willing SA would say: the request, with the fields that an SA fills in.
fn answer(request: &Mad) -> Mad {
    let Message { header: asked, data, .. } = Message::parse(request).expect("a valid request");
    let header = Header { method: asked.method.response(), ..asked };
    let mtu = Selected::exactly(Mtu::B2048);
    match asked.attribute {
        Attribute::MC_MEMBER_RECORD => {
            let mut record = McMemberRecord::parse(data).expect("a whole record");
            if record.mgid == Mgid::ZERO && asked.method != Method::DELETE {
                record.mgid = LINK.group(Ipv4Addr::new(239, 0, 0, 0).into());
            }
            let mlid = Lid::FIRST_MULTICAST;
            header.with_record(&McMemberRecord { mlid, mtu, ..record }.to_bytes())
        }
        Attribute::PATH_RECORD => {
            let record = PathRecord::parse(data).expect("a whole record");
            header.with_record(&PathRecord { dlid: Lid(3), slid: Lid(2), mtu, ..record }.to_bytes())
        }
        _ => header.with_record(&[]),
    }
}
