//! The control protocol, as another program sees it.

use std::io::{BufRead, Read};
use std::net::Shutdown;

use ipoibd::control::{Added, Call, Change, MembershipEvent};
use ipoibd::report::{Neighbour, Neighbours};
use serde_json::{Value, json};

use crate::mock::*;

fn lost(reason: impl ToString) -> MembershipEvent {
    MembershipEvent::Lost { reason: reason.to_string() }
}

fn join(mock: &mut Mock, peer: &mut Peer, id: u64) -> Joined {
    peer.send(json!({"op": "join", "id": id, "group": "239.1.2.3"}));
    let joined = mock.accept_join();
    assert_eq!(peer.receive(), json!({"type": "ok"}));
    joined
}

#[test]
fn a_membership_from_join_to_cancel() {
    let mut mock = Mock::start();
    let mut peer = mock.connect();
    let joined = join(&mut mock, &mut peer, 5);
    assert!(joined.spec.attaches());
    joined.events.send(MembershipEvent::Joined(broadcast_record()));
    let expected = json!({
        "type": "event", "id": 5, "event": "joined", "mgid": "ff12:401b:ffff::ffff:ffff",
        "mlid": 0xc000, "qkey": 0xb1b, "pkey": 0xffff, "mtu": 2048, "sl": 0, "rate_mbps": 10000,
        "tclass": 0, "flow_label": 0, "hop_limit": 0, "join_state": "full",
    });
    assert_eq!(peer.receive(), expected);

    for op in ["detach", "attach", "cancel"] {
        peer.send(json!({"op": op, "id": 5}));
        match (op, mock.next_call()) {
            ("detach", Call::SetAttached { id: 5, attached: false, reply, .. })
            | ("attach", Call::SetAttached { id: 5, attached: true, reply, .. })
            | ("cancel", Call::Cancel { id: 5, reply, .. }) => reply.send(Ok(())).unwrap(),
            other => panic!("{other:?}"),
        }
        assert_eq!(peer.receive(), json!({"type": "ok"}));
    }

    // The cancelled membership stays silent, even once its id is in use again.
    joined.events.send(lost("old"));
    let again = join(&mut mock, &mut peer, 5);
    joined.events.send(lost("old"));
    again.events.send(lost("new"));
    assert_eq!(peer.receive(), json!({"type": "event", "id": 5, "event": "lost", "reason": "new"}));
}

#[test]
fn a_client_that_has_finished_writing_still_gets_its_answer() {
    let mut mock = Mock::start();
    let mut peer = mock.connect();
    peer.write(r#"{"version": 1, "op": "lookup", "group": "broadcast"}"#);
    peer.0.get_ref().shutdown(Shutdown::Write).unwrap();
    let Call::Lookup { group: Some(_), reply, .. } = mock.next_call() else { panic!("no lookup") };
    reply.send(Ok(broadcast_record())).unwrap();
    let record = peer.receive();
    assert_eq!((&record["type"], &record["mlid"]), (&json!("record"), &json!(0xc000)));
}

#[test]
fn a_bad_request_is_refused_and_the_connection_goes_on() {
    let mut mock = Mock::start();
    let mut peer = mock.connect();
    join(&mut mock, &mut peer, 1);
    let nested = [b'['; 4000];
    for (line, code) in [
        (&b"\xff\x00"[..], "bad_request"),
        (b"", "bad_request"),
        (&nested, "bad_request"),
        (br#"{"op": "status"}"#, "version"),
        (br#"{"version": 2, "op": "status"}"#, "version"),
        (br#"{"version": 1, "op": "reboot"}"#, "bad_request"),
        (br#"{"version": 1, "op": "status", "all": true}"#, "bad_request"),
        (br#"{"version": 1, "op": "cancel", "id": 2}"#, "not_found"),
        (br#"{"version": 1, "op": "capture"}"#, "bad_request"),
    ] {
        peer.write([line, b"\n"].concat());
        assert_eq!(peer.receive()["code"], code, "{}", line.escape_ascii());
    }
    for (field, value, message) in [
        ("id", json!(1), "already exists"),
        ("group", json!("10.0.0.1"), "not a multicast group"),
        ("group", json!("::"), "needs `create`"),
        ("sendonly", json!(true), "unknown field `sendonly`"),
        ("join_state", json!("none"), "is empty"),
        ("mtu", json!(1500), "2048 or 4096"),
        ("rate_mbps", json!(0), "cannot be 0"),
        ("sl", json!(16), "above 15"),
    ] {
        let mut request = json!({"op": "join", "id": 2, "group": "239.1.2.3"});
        request[field] = value;
        peer.send(request);
        assert_has(peer.receive()["message"].as_str().unwrap(), message);
    }
    join(&mut mock, &mut peer, 2);
}

#[test]
fn an_overlong_request_closes_the_connection() {
    let mut mock = Mock::start();
    let mut peer = mock.connect();
    let joined = join(&mut mock, &mut peer, 1);
    peer.write([b' '; 5000]);
    assert_eq!(peer.receive()["code"], "quota");
    mock.expect_closed(joined.client);
}

#[test]
fn memberships_have_a_quota() {
    let mut mock = Mock::start();
    let mut peer = mock.connect();
    for id in 0..1024 {
        join(&mut mock, &mut peer, id);
    }
    peer.send(json!({"op": "join", "id": 1024, "group": "239.1.2.3"}));
    assert_eq!(peer.receive()["code"], "quota");
}

#[test]
fn connections_have_a_quota() {
    let mut mock = Mock::start();
    let mut peers: Vec<_> = (0..256).map(|_| mock.connect()).collect();
    for peer in &mut peers {
        join(&mut mock, peer, 1);
    }
    assert_has(&failure(mock.spawn("status")), "at most 256 clients");
}

#[test]
fn unread_events_close_the_client_and_none_is_skipped_before() {
    let mut mock = Mock::start();
    let mut peer = mock.connect();
    let joined = join(&mut mock, &mut peer, 1);
    (0..50_000).for_each(|number| joined.events.send(lost(number)));
    let lines = peer.0.lines().map(|line| serde_json::from_str(&line.unwrap()).unwrap());
    let mut lines: Vec<Value> = lines.collect();
    assert_eq!(lines.pop().unwrap()["code"], "overflow");
    for (number, line) in lines.iter().enumerate() {
        assert_eq!(line["reason"], number.to_string());
    }
    mock.expect_closed(joined.client);
}

#[test]
fn slow_clients_are_closed_and_hold_up_nobody() {
    let mut mock = Mock::start();
    let [mut holder, mut silent, mut halting, mut deaf] = [(); 4].map(|()| mock.connect());
    let held = join(&mut mock, &mut holder, 1);
    let slow = [&mut halting, &mut deaf].map(|peer| join(&mut mock, peer, 1));
    halting.write("{\"version\"");
    (0..100).for_each(|_| slow[1].events.send(lost("x".repeat(100_000))));

    let status = mock.spawn("status");
    mock.answer_status(vec![interface_up("ib")]);
    assert_has(&success(status), "ib");

    assert_eq!(silent.receive()["code"], "timeout");
    assert_eq!(silent.0.read(&mut [0]).unwrap(), 0);
    assert_eq!(halting.receive()["code"], "timeout");
    let mut closed = [(); 2].map(|()| match mock.next_call() {
        Call::Closed(client) => client,
        other => panic!("{other:?}"),
    });
    closed.sort();
    assert_eq!(closed, slow.map(|joined| joined.client));
    held.events.send(lost("still here"));
    assert_eq!(holder.receive()["reason"], "still here");
}

#[test]
fn all_clients_memberships_have_a_total() {
    let mut mock = Mock::start();
    let mut peers = Vec::new();
    for _ in 0..16 {
        let mut peer = mock.connect();
        (0..1024).for_each(|id| drop(join(&mut mock, &mut peer, id)));
        peers.push(peer);
    }
    let mut late = mock.connect();
    late.send(json!({"op": "join", "id": 0, "group": "239.1.2.3"}));
    assert_has(late.receive()["message"].as_str().unwrap(), "at most 16384 memberships in all");

    peers[0].send(json!({"op": "cancel", "id": 0}));
    let Call::Cancel { .. } = mock.next_call() else { panic!("not a cancel") };
    join(&mut mock, &mut late, 0);
}

fn answer_neighbours(mock: &mut Mock, interface: String) {
    let Call::Neighbours(reply) = mock.next_call() else { panic!("not a neighbours call") };
    let neighbours = vec![Neighbour { interface, ..Neighbour::default() }];
    reply.send(Neighbours { neighbours }).unwrap();
}

#[test]
fn waiting_clients_share_one_listing_that_is_newer_than_their_requests() {
    let mut mock = Mock::start();
    let mut first = mock.connect();
    first.send(json!({"op": "neighbours"}));
    let Call::Neighbours(earlier) = mock.next_call() else { panic!("not a neighbours call") };
    let mut others: Vec<_> = (0..100).map(|_| mock.connect()).collect();
    for peer in &mut others {
        // The refusal of the first line shows that the daemon has come to the second.
        peer.write("\n{\"version\": 1, \"op\": \"neighbours\"}\n");
        assert_eq!(peer.receive()["code"], "bad_request");
    }
    earlier.send(Neighbours::default()).unwrap();
    assert_eq!(first.receive()["neighbours"], json!([]));
    answer_neighbours(&mut mock, "later".into());
    for peer in &mut others {
        assert_eq!(peer.receive()["neighbours"][0]["interface"], "later");
    }
}

#[test]
fn the_oldest_unread_listing_makes_room_for_the_newest() {
    let mut mock = Mock::start();
    let [mut oldest, mut newest] = ["a", "b"].map(|letter| {
        let mut peer = mock.connect();
        peer.send(json!({"op": "neighbours"}));
        answer_neighbours(&mut mock, letter.repeat(17 << 20));
        peer.0.fill_buf().unwrap();
        peer
    });
    assert!(read_line(&mut newest.0).ends_with('}'));
    assert!(read_line(&mut oldest.0).ends_with('a'));
}

#[test]
fn an_added_table_is_checked_as_in_a_file() {
    let mut mock = Mock::start();
    let mut peer = mock.connect();
    let table = json!({"name": "t", "pkey": 32769, "mtu": null, "routes": [{"to": "default"}]});
    peer.send(json!({"op": "add", "interface": table, "owner": "me"}));
    let Call::Change(Change::Add { interface, owner, reply }) = mock.next_call() else {
        panic!("not an add")
    };
    assert_eq!((interface.pkey, interface.routes.len()), (Some(wire::PKey(0x8001)), 1));
    assert_eq!(owner.as_deref(), Some("me"));
    reply.send(Ok(Added { name: interface.name })).unwrap();
    assert_eq!(peer.receive(), json!({"type": "added", "name": "t"}));

    for (table, message) in [
        (json!({"pky": 1}), "the nearest known key is `pkey`"),
        (json!({"name": "a\"\npersist = true"}), "is not an interface name"),
    ] {
        peer.send(json!({"op": "add", "interface": table}));
        assert_has(peer.receive()["message"].as_str().unwrap(), message);
    }
}
