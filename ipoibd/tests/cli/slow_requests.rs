//! Requests that the daemon takes long over, from clients that hang up and from those that stay.

use std::io::Read;
use std::net::Shutdown;

use ipoibd::control::{Added, Call, Change, Reloaded, Reply};
use ipoibd::report::{Reachability, Verdict};
use serde_json::{Value, json};

use crate::mock::*;

const RUNNING: usize = 16;
const QUOTA: usize = 256;

fn diagnose() -> Value {
    json!({"op": "diagnose", "target": "10.0.0.1"})
}

/// Returns once the server has read the request, which the refusal of an empty line before it shows.
fn ask(mock: &Mock, mut request: Value) -> Peer {
    let mut peer = mock.connect();
    request["version"] = 1.into();
    peer.write(format!("\n{request}\n"));
    assert_eq!(peer.receive()["code"], "bad_request");
    peer
}

/// Another test's child may hold a copy of the descriptor for a moment, so closing is not enough.
fn hang_up(peer: Peer) {
    peer.0.get_ref().shutdown(Shutdown::Both).unwrap();
}

fn next_diagnosis(mock: &mut Mock) -> Reply<Reachability> {
    let Call::Diagnose { reply, .. } = mock.next_call() else { panic!("not a diagnosis") };
    reply
}

fn next_reload(mock: &mut Mock) -> Reply<Reloaded> {
    let Call::Change(Change::Reload { reply, .. }) = mock.next_call() else { panic!("no reload") };
    reply
}

fn reachable() -> Reachability {
    Reachability { verdict: Verdict::Reachable, steps: Vec::new() }
}

fn assert_status_is_answered(mock: &mut Mock) {
    let child = mock.spawn("status");
    mock.answer_status(vec![interface_up("ib")]);
    assert_has(&success(child), "ib");
}

#[test]
fn diagnoses_end_with_their_clients_whether_they_run_or_wait() {
    let mut mock = Mock::start();
    let running: Vec<_> =
        (0..RUNNING).map(|_| (ask(&mock, diagnose()), next_diagnosis(&mut mock))).collect();
    for _ in 0..2 * QUOTA {
        hang_up(ask(&mock, diagnose()));
    }
    assert_status_is_answered(&mut mock);

    let mut last = ask(&mock, json!({"op": "diagnose", "target": "10.0.0.2"}));
    for (peer, mut reply) in running {
        hang_up(peer);
        within_deadline(reply.closed());
    }
    let Call::Diagnose { target, reply, .. } = mock.next_call() else { panic!("not a diagnosis") };
    assert_eq!(target.to_string(), "10.0.0.2");
    reply.send(Ok(reachable())).unwrap();
    assert_eq!(last.receive()["verdict"], "reachable");
}

#[test]
fn a_half_closed_client_gets_its_answer_and_its_later_hang_up_is_noticed() {
    let mut mock = Mock::start();
    let [(mut staying, answer), (leaving, mut unwanted)] = [(); 2].map(|()| {
        let peer = ask(&mock, diagnose());
        peer.0.get_ref().shutdown(Shutdown::Write).unwrap();
        (peer, next_diagnosis(&mut mock))
    });
    assert_status_is_answered(&mut mock);
    assert!(!unwanted.is_closed());
    drop(leaving);
    within_deadline(unwanted.closed());
    answer.send(Ok(reachable())).unwrap();
    assert_eq!(staying.receive()["verdict"], "reachable");
}

#[test]
fn a_hang_up_releases_memberships_whatever_the_client_waits_for() {
    for request in [
        diagnose(),
        json!({"op": "status"}),
        json!({"op": "neighbours"}),
        json!({"op": "lookup"}),
        json!({"op": "detach", "id": 1}),
        json!({"op": "cancel", "id": 1}),
        json!({"op": "join", "id": 2, "group": "239.1.2.4"}),
        json!({"op": "reload"}),
    ] {
        let mut mock = Mock::start();
        let mut peer = mock.connect();
        peer.send(json!({"op": "join", "id": 1, "group": "239.1.2.3"}));
        let joined = mock.accept_join();
        assert_eq!(peer.receive()["type"], "ok");
        peer.send(request);
        let _unanswered = mock.next_call();
        hang_up(peer);
        mock.expect_closed(joined.client);
    }
}

#[test]
fn changes_outlast_their_clients_and_count_until_they_are_made() {
    let mut mock = Mock::start();
    // Most of these wait for room in the channel to the daemon when their clients go.
    for number in 0..QUOTA {
        let mut peer = mock.connect();
        peer.send(json!({"op": "add", "interface": {"name": format!("t{number}")}}));
        hang_up(peer);
    }
    let additions: Vec<_> = (0..QUOTA)
        .map(|_| match mock.next_call() {
            Call::Change(Change::Add { interface, reply, .. }) => (interface.name, reply),
            other => panic!("{other:?}"),
        })
        .collect();
    assert_has(&failure(mock.spawn("reload")), "at most 256 requests for a change");
    for (name, reply) in additions {
        reply.send(Ok(Added { name })).unwrap();
    }
    assert_status_is_answered(&mut mock);
    let child = mock.spawn("reload");
    next_reload(&mut mock).send(Ok(Reloaded::default())).unwrap();
    success(child);
}

#[test]
fn clients_that_stay_do_not_keep_status_out() {
    let mut mock = Mock::start();
    let mut waiting: Vec<_> = (0..QUOTA).map(|_| ask(&mock, diagnose())).collect();
    let running: Vec<_> = (0..RUNNING).map(|_| next_diagnosis(&mut mock)).collect();
    let mut surplus = ask(&mock, diagnose());
    assert_eq!(surplus.receive()["code"], "quota");
    assert_eq!(surplus.0.read(&mut [0]).unwrap(), 0);
    let _reloading: Vec<_> =
        (0..QUOTA).map(|_| (ask(&mock, json!({"op": "reload"})), next_reload(&mut mock))).collect();
    assert_status_is_answered(&mut mock);

    running.into_iter().for_each(|reply| reply.send(Ok(reachable())).unwrap());
    (RUNNING..QUOTA).for_each(|_| next_diagnosis(&mut mock).send(Ok(reachable())).unwrap());
    waiting.iter_mut().for_each(|peer| assert_eq!(peer.receive()["verdict"], "reachable"));
}
