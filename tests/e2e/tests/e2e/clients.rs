//! Other programs, which hold groups through the control socket. They speak raw JSON here.

use std::collections::VecDeque;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use fabric_soft::{Partition, Subnet};
use serde_json::{Value, json};
use wire::sa::JoinState;
use wire::{Mgid, QKey};

use crate::support::*;

const GROUP: &str = "239.9.9.9";

struct Client {
    stream: BufReader<UnixStream>,
    events: VecDeque<Value>,
}

impl Client {
    fn connect(host: &Host) -> Self {
        let stream = UnixStream::connect(&host.config.socket).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        Self { stream: BufReader::new(stream), events: VecDeque::new() }
    }

    fn read(&mut self) -> Value {
        let mut line = String::new();
        self.stream.read_line(&mut line).expect("the daemon says nothing");
        serde_json::from_str(&line).unwrap()
    }

    fn ask(&mut self, mut request: Value) -> Value {
        request["version"] = 1.into();
        writeln!(self.stream.get_mut(), "{request}").unwrap();
        loop {
            match self.read() {
                event if event["type"] == "event" => self.events.push_back(event),
                answer => return answer,
            }
        }
    }

    #[track_caller]
    fn command(&mut self, request: Value) {
        assert_eq!(self.ask(request), json!({"type": "ok"}));
    }

    /// The next event, which must be of this kind.
    #[track_caller]
    fn expect(&mut self, kind: &str) -> Value {
        let event = self.events.pop_front().unwrap_or_else(|| self.read());
        assert_eq!(event["event"], kind, "{event}");
        event
    }

    /// Connects, and asks for membership number 1.
    #[track_caller]
    fn join(host: &Host, mut request: Value) -> Self {
        (request["op"], request["id"]) = ("join".into(), 1.into());
        let mut client = Self::connect(host);
        client.command(request);
        client
    }
}

fn mgid_of(event: &Value) -> Mgid {
    event["mgid"].as_str().unwrap().parse().unwrap()
}

#[test]
fn a_client_joins_attaches_detaches_and_cancels() {
    let ([a], group) = (hosts(&Subnet::default()), mgid(ip(GROUP)));
    let mut client = Client::join(&a, json!({"group": GROUP, "create": true, "attach": false}));
    let joined = client.expect("joined");
    assert_eq!(mgid_of(&joined), group);
    assert_eq!((a.membership(group), a.is_attached(group)), (JoinState::FULL, false));
    assert_eq!(client.ask(json!({"op": "lookup", "group": GROUP}))["mlid"], joined["mlid"]);

    client.command(json!({"op": "attach", "id": 1}));
    wait_for("the attachment", || a.is_attached(group));
    client.command(json!({"op": "detach", "id": 1}));
    wait_for("the detachment", || !a.is_attached(group));
    assert_eq!(a.membership(group), JoinState::FULL);
    client.command(json!({"op": "cancel", "id": 1}));
    wait_for("the leave", || a.membership(group).is_empty());
    assert_eq!(client.ask(json!({"op": "lookup", "group": GROUP}))["code"], "not_found");
}

#[test]
fn clients_and_the_host_share_one_membership() {
    let ([a, b], group) = (hosts(&Subnet::default()), mgid(ip(GROUP)));
    let listener = Listener::join(&b, ip(GROUP));
    b.await_up();
    let [first, last] = [(); 2].map(|()| {
        let mut client = Client::join(&b, json!({"group": GROUP}));
        client.expect("joined");
        client
    });
    let await_holders = |n| wait_for("the release", || b.group(group).unwrap().holders.len() == n);
    drop(first);
    await_holders(2);
    listener.await_from(&a);
    drop(listener);
    await_holders(1);
    assert_eq!((b.membership(group), b.is_attached(group)), (JoinState::FULL, true));
    drop(last);
    wait_for("the leave", || b.membership(group).is_empty() && !b.is_attached(group));
}

#[test]
fn a_client_hears_of_each_loss_and_rejoin() {
    let ([a], group) = (hosts(&Subnet::default()), mgid(ip(GROUP)));
    let mut client = Client::join(&a, json!({"group": GROUP, "create": true}));
    client.expect("joined");
    a.subnet.start_sm();
    client.expect("lost");
    client.expect("joined");
    assert_eq!(a.membership(group), JoinState::FULL);
    a.await_agreement();
}

#[test]
fn a_mismatch_fails_only_its_own_joiner() {
    let ([a], group) = (hosts(&Subnet::default()), mgid(ip(GROUP)));
    let mut first = Client::join(&a, json!({"group": GROUP, "create": true}));
    first.expect("joined");
    Client::join(&a, json!({"group": GROUP, "sl": 7})).expect("failed");
    assert_eq!(first.ask(json!({"op": "lookup", "group": GROUP}))["sl"], 0);
    assert!(first.events.is_empty());
    assert_eq!(a.membership(group), JoinState::FULL);
}

#[test]
fn the_sa_chooses_an_mgid_for_each_who_asks() {
    let [a] = hosts(&Subnet::default());
    let mut clients = [(); 2].map(|()| Client::join(&a, json!({"group": "::", "create": true})));
    let groups = clients.each_mut().map(|client| mgid_of(&client.expect("joined")));
    assert_ne!(groups[0], groups[1]);
    assert_eq!(groups.map(|group| a.membership(group)), [JoinState::FULL; 2]);
    drop(clients);
    wait_for("the groups to go", || groups.iter().all(|&group| a.subnet.group(group).is_none()));
}

#[test]
fn creating_the_broadcast_group_brings_waiting_interfaces_up() {
    let mut partitions = two_partitions();
    partitions[1] = Partition { ipoib: false, ..Partition::ipoib(STORAGE) };
    let subnet = subnet_with(partitions);
    let [a, b] = [1, 2].map(|number| {
        let mut host = Host::new(&subnet, number);
        host.settings().pkey = Some(STORAGE);
        host.start();
        host.await_down("no broadcast group");
        host
    });
    let request =
        json!({"group": "broadcast", "create": true, "attach": false, "qkey": 0x77, "mtu": 4096});
    let mut client = Client::join(&a, request);
    assert_eq!(mgid_of(&client.expect("joined")), broadcast(STORAGE));
    for host in [&a, &b] {
        host.await_up();
        assert_eq!((host.status().qkey, host.status().mtu), (Some(QKey(0x77)), Some(4092)));
    }
    await_traffic(&a, &b);
}

#[test]
fn a_garbled_or_silent_client_holds_up_nobody() {
    let [a] = hosts(&Subnet::default());
    let [mut silent, mut garbled] = [(); 2].map(|()| Client::connect(&a));
    silent.stream.get_mut().write_all(b"{\"version\": 1, \"op\": ").unwrap();
    garbled.stream.get_mut().write_all(b"\xff\x00 no JSON\n").unwrap();
    assert_eq!(garbled.read()["code"], "bad_request");
    let status = Client::connect(&a).ask(json!({"op": "status"}));
    assert_eq!(status["interfaces"][0]["state"], "up");
}
