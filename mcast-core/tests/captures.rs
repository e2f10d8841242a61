//! The engine sends what Linux sent, and understands what OpenSM answered.

// The engine's tests use more of the model than these do.
#[allow(dead_code)]
#[path = "engine/sa.rs"]
mod sa;

use std::time::Instant;

use mcast_core::{Config, Engine, Event, JoinError, JoinRequest, Output, PathError};
use wire::ipoib::Partition;
use wire::sa::{Mad, McMemberRecord, Status};
use wire::{Lid, PKey, QKey};

use crate::sa::{LINK, SM_LID, gid, port};

const TID: std::ops::Range<usize> = 8..16;

struct Replay {
    now: Instant,
    engine: Engine,
}

impl Replay {
    fn on_host(index: u64) -> Self {
        let now = Instant::now();
        let mut engine = Engine::new(now, 1, Config::default());
        let mut port = port(gid(index << 4 | 1));
        port.pkeys.push(PKey(0x8002));
        engine.set_port(now, Some(port));
        Self { now, engine }
    }

    /// Gives the engine's next request the captured reply to the capture's `nth` request.
    /// Returns both requests, under one transaction ID.
    fn answer(&mut self, capture: &str, nth: usize) -> (Mad, Vec<u8>) {
        let Some(Output::SendMad { mut mad, .. }) = self.engine.poll_output() else {
            panic!("the engine has no request")
        };
        let mads = vectors::capture(capture).into_iter().filter(|packet| packet.is_mad());
        let (requests, replies): (Vec<_>, Vec<_>) =
            mads.map(|packet| packet.payload).partition(|mad| mad[3] < 0x80);
        let request = requests[nth].clone();
        let mut reply = replies.into_iter().find(|reply| reply[TID] == request[TID]).unwrap();
        reply[12..16].copy_from_slice(&mad[12..16]);
        self.engine.handle_mad(self.now, SM_LID, &reply);
        mad[TID].copy_from_slice(&request[TID]);
        (*mad, request)
    }

    fn exchange(&mut self, capture: &str, nth: usize) -> Option<Output> {
        let (ours, linux) = self.answer(capture, nth);
        assert_eq!(ours[..], linux, "request {nth} of {capture}");
        self.engine.poll_output()
    }

    fn join(&mut self, request: JoinRequest, capture: &str, nth: usize) -> Event {
        self.engine.join(self.now, request);
        match self.exchange(capture, nth) {
            Some(Output::Event { event, .. }) => event,
            other => panic!("{other:?}"),
        }
    }
}

fn link() -> McMemberRecord {
    match Replay::on_host(1).join(JoinRequest::broadcast(LINK), "join-broadcast", 0) {
        Event::Joined(record) => record,
        other => panic!("{other:?}"),
    }
}

#[test]
fn the_broadcast_join() {
    assert_eq!((link().mlid, link().qkey), (Lid(0xc000), QKey(0xb1b)));
}

#[test]
fn a_listener_joins_and_leaves() {
    let mut host = Replay::on_host(2);
    let request = JoinRequest::listener(LINK.group([239, 1, 2, 3].into()), &link());
    let event = host.join(request, "ipv4-multicast-join", 0);
    assert!(matches!(event, Event::Joined(record) if record.mlid == Lid(0xc005)));

    let handle = host.engine.groups().next().unwrap().handles[0];
    host.engine.release(host.now, handle);
    // Linux also fills in fields that its mask does not name: all but the GIDs and the state.
    let (ours, linux) = host.answer("ipv4-multicast-leave", 0);
    assert_eq!((&ours[..88], ours[104] & 0xf), (&linux[..88], linux[104] & 0xf));
    assert_eq!(host.engine.groups().count(), 0);
}

#[test]
fn a_sender_asks_for_the_capabilities_and_joins_send_only() {
    let mut host = Replay::on_host(2);
    host.engine.join(host.now, JoinRequest::sender(LINK.group([224, 0, 0, 22].into()), &link()));
    let (ours, linux) = host.answer("class-port-info", 0);
    assert_eq!(ours[..], linux);
    let output = host.exchange("ipv4-multicast-join", 1);
    assert!(matches!(output, Some(Output::Event { event: Event::Joined(_), .. })));
}

#[test]
fn refusals() {
    let refusal = |pkey, capture| {
        Replay::on_host(3).join(JoinRequest::broadcast(Partition::new(PKey(pkey))), capture, 0)
    };
    assert_eq!(refusal(2, "join-refused-no-group"), Event::Failed(JoinError::NoSuchGroup));
    let invalid = JoinError::Refused(Status::INVALID_REQUEST);
    assert_eq!(refusal(1, "join-refused-mtu"), Event::Failed(invalid));
}

#[test]
fn a_port_with_no_sa_behind_it_is_no_refusal() {
    let mut host = Replay::on_host(1);
    host.engine.join(host.now, JoinRequest::sender(LINK.broadcast(), &link()));
    host.answer("sa-absent", 0);
    assert_eq!((host.engine.poll_output(), host.engine.stats().busy), (None, 1));
}

#[test]
fn paths() {
    let resolve = |dgid, capture, nth| {
        let mut host = Replay::on_host(1);
        host.engine.resolve_path(host.now, dgid, PKey::DEFAULT, 0);
        match host.exchange(capture, nth) {
            Some(Output::Path { result, .. }) => result.map(|path| path.dlid),
            other => panic!("{other:?}"),
        }
    };
    assert_eq!(resolve(gid(0x21), "arp-path-icmp", 1), Ok(Lid(4)));
    let unknown = "fe80::14:500:0:99".parse().unwrap();
    assert_eq!(resolve(unknown, "path-not-found", 0), Err(PathError::NotFound));
}
