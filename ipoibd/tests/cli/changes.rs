//! `reload`, `add` and `remove`, from the command line to the call that the daemon gets.

use std::io::BufReader;
use std::os::unix::net::UnixListener;

use ipoibd::control::{Added, Call, Change, Code, Refusal, Reloaded};
use ipoibd::diagnosis::Diagnosis;
use serde_json::json;

use crate::mock::*;

fn next_change(mock: &mut Mock) -> Change {
    let Call::Change(change) = mock.next_call() else { panic!("not a change") };
    change
}

#[test]
fn reload_prints_warnings_and_fails_with_every_cause() {
    let mut mock = Mock::start();
    for (failures, code, expected) in [
        (vec![], 0, "warning: 3 guests\n"),
        (
            vec!["a: one; two".into(), "b: three".into()],
            1,
            "warning: 3 guests\nerror: some of the settings are not in force\n\
             cause: a: one; two\ncause: b: three\n",
        ),
    ] {
        let child = mock.spawn("reload");
        let Change::Reload { force: false, reply } = next_change(&mut mock) else {
            panic!("not a reload")
        };
        reply.send(Ok(Reloaded { failures, warnings: vec!["3 guests".into()] })).unwrap();
        let output = child.wait_with_output().unwrap();
        assert_eq!((output.status.code(), &*output.stdout), (Some(code), &b""[..]));
        assert_eq!(String::from_utf8_lossy(&output.stderr), expected);
    }
}

#[test]
fn reload_finds_a_socket_that_the_file_has_moved() {
    let mut mock = Mock::start();
    let [absent, file] =
        ["absent.sock", "ipoibd.toml"].map(|name| mock.directory.path().join(name));
    std::fs::write(&file, format!("socket = {:?}\ninterface = []", mock.socket)).unwrap();
    let mut command = ipoibd("reload --socket");
    let child = command.arg(absent).arg("--socket-from").arg(file).spawn().unwrap();
    let Change::Reload { force: false, reply } = next_change(&mut mock) else {
        panic!("not a reload")
    };
    reply.send(Ok(Reloaded { failures: vec![], warnings: vec![] })).unwrap();
    assert_eq!(success(child), "");
}

/// The daemon of version 0.1.0 refuses a reload that has the field `force`.
#[test]
fn reload_sends_force_only_when_it_is_asked_for() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("control.sock");
    let listener = UnixListener::bind(&socket).unwrap();
    for (words, expected) in [
        ("reload --socket", json!({"version": 1, "op": "reload"})),
        ("reload --force --socket", json!({"version": 1, "op": "reload", "force": true})),
    ] {
        let child = ipoibd(words).arg(&socket).spawn().unwrap();
        let mut client = Peer(BufReader::new(listener.accept().unwrap().0));
        assert_eq!(client.receive(), expected);
        client.write("{\"type\": \"reloaded\", \"failures\": [], \"warnings\": []}\n");
        assert_eq!(success(child), "");
    }
}

#[test]
fn add_and_remove_carry_their_options() {
    let mut mock = Mock::start();
    let child = mock.spawn("add --name t --pkey 0x2 --guests-only --mtu 1500");
    let Change::Add { interface, reply, .. } = next_change(&mut mock) else { panic!("no add") };
    assert!(interface.guests_only);
    assert_eq!((interface.pkey, interface.mtu), (Some(wire::PKey(0x8002)), Some(1500)));
    reply.send(Ok(Added { name: interface.name })).unwrap();
    assert_eq!(success(child), "");

    let child = mock.spawn("remove t --force");
    let Change::Remove { name, force: true, reply } = next_change(&mut mock) else {
        panic!("no forced removal")
    };
    let why = Diagnosis::new(format!("{name} is in a; b.toml"), "edit it; reload");
    reply.send(Err(Refusal::new(Code::Conflict, why))).unwrap();
    assert_eq!(
        failure(child),
        "error: cannot remove t\ncause: t is in a; b.toml\n hint: edit it; reload\n"
    );
}

#[test]
fn a_long_argument_is_not_repeated_in_full() {
    let output = ipoibd("add --name").arg("x".repeat(100_000)).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(output.stderr.len() < 500, "{} bytes", output.stderr.len());
}
