//! `diagnose` through the control socket. `tests/lab-suite/diagnose.sh` reaches every verdict.

use std::io::Write;
use std::os::unix::net::UnixStream;

use fabric_soft::{SaQuirk, Subnet};
use serde_json::json;

use crate::support::*;

/// The verdict, or the error's code.
fn diagnose(host: &Host, target: impl ToString, interface: Option<&str>) -> (String, String) {
    let answer =
        host.ask(json!({"op": "diagnose", "target": target.to_string(), "interface": interface}));
    (answer["verdict"].as_str().or(answer["code"].as_str()).unwrap().into(), answer.to_string())
}

#[track_caller]
fn assert_verdict((verdict, line): (String, String), expected: &str, words: &str) {
    assert!(verdict == expected && line.contains(words), "{line}");
}

#[test]
fn the_host_s_routes_choose_whom_to_ask() {
    let [a, b] = hosts(&Subnet::default());
    a.ip("route add 10.99.0.0/16 via 10.77.0.2");
    a.ip("route add blackhole 10.98.0.0/16");
    a.ip("link add other0 up type veth peer name other1");
    a.ip("address add 10.97.0.1/16 dev other0");
    for (target, interface, verdict, words) in [
        ("10.99.0.1", None, "reachable", "behind the gateway 10.77.0.2"),
        ("10.77.0.2", Some("ipoib0"), "reachable", "answers for 10.77.0.2"),
        ("10.98.0.1", None, "no_route", "no route"),
        ("10.97.0.2", None, "no_route", "through other0"),
        ("10.97.0.2", Some("ipoib0"), "no_route", "through ipoib0"),
        ("10.77.0.1", None, "no_route", "own address"),
        ("10.77.255.255", None, "no_route", "broadcast"),
        ("10.77.0.2", Some("ib9"), "not_found", "ipoib0"),
        ("ff02::1", None, "bad_request", "unicast"),
    ] {
        assert_verdict(diagnose(&a, target, interface), verdict, words);
    }
    let guid = b.adapter.guid().0.to_be_bytes().map(|byte| format!("{byte:02x}")).join(":");
    assert_verdict(diagnose(&a, guid, None), "reachable", "soft1");
}

#[test]
fn a_silent_peer_is_explained_from_behind_the_mlx4_proxy() {
    let [a, mut b] = hosts(&Subnet::default());
    a.adapter.set_sa_quirk(SaQuirk::Mlx4Proxy, true);
    await_traffic(&a, &b);
    let neighbours = a.daemon().neighbours().unwrap().neighbours;
    assert_eq!(neighbours[0].node_description.as_deref(), Some("node3 soft1"));
    b.stop();
    assert_verdict(diagnose(&a, b.ipv4, None), "no_answer", "not in the broadcast group");
    b.adapter.pull_cable();
    assert_verdict(diagnose(&a, b.ipv6, None), "port_down", "not on the fabric");
}

#[test]
fn the_work_of_clients_that_hang_up_ends_with_them() {
    let [a, b] = hosts(&Subnet::default());
    let request = json!({"version": 1, "op": "diagnose", "target": "10.77.0.99"});
    for _ in 0..300 {
        let mut stream = UnixStream::connect(&a.config.socket).unwrap();
        writeln!(stream, "{request}").unwrap();
        assert_eq!(a.ask(json!({"op": "status"}))["type"], "status");
    }
    wait_for("a diagnosis", || diagnose(&a, b.ipv4, None).0 == "reachable");
}
