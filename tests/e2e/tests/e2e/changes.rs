//! Patterns, reloads and added interfaces, through the control socket.

use fabric_soft::Subnet;
use ipoibd::config::InterfaceTable;
use serde_json::{Value, json};

use crate::support::*;

fn add(host: &Host, table: Value) -> Value {
    host.ask(json!({"op": "add", "interface": table, "owner": "test"}))
}

/// Each interface's name and source.
fn listed(host: &Host) -> String {
    let interfaces = host.daemon().status().unwrap().interfaces.into_iter();
    let each = interfaces.map(|own| format!("{}:{}", own.name, own.source.unwrap()));
    each.collect::<Vec<_>>().join(" ")
}

#[test]
fn an_added_interface_outlasts_a_reload_and_a_restart_and_disturbs_no_other() {
    let [mut a, b] = hosts(&subnet_with(two_partitions()));
    let tenant =
        |address: &str| json!({"name": "tenant", "pkey": STORAGE.0, "addresses": [address]});
    let before = a.status();
    for (host, address) in [(&a, "10.88.0.1/24"), (&a, "10.88.0.1/24"), (&b, "10.88.0.2/24")] {
        assert_eq!(add(host, tenant(address)), json!({"type": "added", "name": "tenant"}));
        assert!(!host.link("tenant").is_null());
    }
    assert_refused(add(&a, tenant("10.88.0.3/24")), "conflict", "other settings");
    a.reload();
    assert_eq!(listed(&a), "ipoib0:flags tenant:add");
    assert_eq!((a.status().qpn, a.count("carrier_changes")), (before.qpn, 1));

    let index = a.link("tenant")["ifindex"].clone();
    a.stop();
    a.start();
    let restored = a.daemon().status().unwrap().interfaces.remove(1);
    assert_eq!((json!(restored.ifindex), restored.owner.as_deref()), (index, Some("test")));
    await_reachable((&b, ip("10.88.0.2")), (&a, ip("10.88.0.1")));

    assert_eq!(a.ask(json!({"op": "remove", "name": "tenant"}))["type"], "ok");
    assert!(a.link("tenant").is_null());
    a.stop();
    a.start();
    assert_eq!(listed(&a), "ipoib0:flags");
}

#[test]
fn a_refused_change_leaves_nothing_behind() {
    let [mut a] = hosts(&subnet_with(two_partitions()));
    for (keys, code, words) in [
        (json!({"pkey": STORAGE.0}), "conflict", "ipoib0 exists, from flags"),
        (
            json!({"name": "ipoib{n}", "pkey": STORAGE.0}),
            "failed",
            "two interfaces are named ipoib0",
        ),
        (json!({"name": "t", "device": "absent0"}), "failed", "no RDMA device named absent0"),
        (json!({"name": "t", "device": "*"}), "bad_request", "name one device"),
        (json!({"name": "lo", "pkey": STORAGE.0}), "failed", "not ours"),
    ] {
        assert_refused(add(&a, keys), code, words);
        assert_eq!(listed(&a), "ipoib0:flags");
    }
    assert_refused(a.ask(json!({"op": "remove", "name": "lo"})), "not_found", "no interface");
    assert_refused(a.ask(json!({"op": "remove", "name": "ipoib0"})), "conflict", "not added");
    a.stop();
    a.start();
    assert_eq!(listed(&a), "ipoib0:flags");
}

#[test]
fn a_bridge_s_other_ports_are_guests() {
    let [a] = hosts(&subnet_with(two_partitions()));
    add(&a, json!({"name": "tenant", "pkey": STORAGE.0, "addresses": "10.88.0.1/24"}));
    for command in [
        "link add br0 type bridge",
        "link set tenant master br0",
        "link add vm0 master br0 type veth peer name vm1",
    ] {
        a.ip(command);
    }
    let problems = || a.daemon().status().unwrap().interfaces.remove(1).problems;
    wait_for("the bridge", || {
        problems().iter().any(|problem| problem.cause.contains("port of br0"))
    });
    assert_refused(a.ask(json!({"op": "remove", "name": "tenant"})), "conflict", "has 1 guest;");
    a.ip("link delete vm0");
    assert_eq!(a.ask(json!({"op": "remove", "name": "tenant"}))["type"], "ok");
}

#[test]
fn a_reload_that_would_move_or_cut_off_a_guest_changes_nothing() {
    let [mut a] = hosts(&subnet_with(two_partitions()));
    a.ip("link add br0 type bridge");
    a.ip("link set ipoib0 master br0");
    a.ip("link add vm0 master br0 type veth peer name vm1");
    wait_for("the bridge", || !a.status().problems.is_empty());
    let (settings, before) = (a.settings().clone(), a.status());
    let elsewhere = table(json!({"device": "absent0", "optional": true}));
    for interfaces in
        [vec![], vec![InterfaceTable { pkey: Some(STORAGE), ..settings }], vec![elsewhere]]
    {
        a.config.interfaces = interfaces;
        a.reload();
        assert_eq!(a.status(), before);
    }
}

#[test]
fn a_reload_reports_each_part_that_is_not_in_force() {
    let [mut a] = hosts(&subnet_with(two_partitions()));
    a.settings().routes = table(json!({"routes": {"to": "default", "via": "10.99.0.1"}})).routes;
    a.config.interfaces.push(table(json!({"name": "lo", "pkey": STORAGE.0})));
    a.config.interfaces.push(table(json!({"name": "o", "device": "absent0", "optional": true})));
    a.reload();
    let answer = a.ask(json!({"op": "reload"}));
    let failures = answer["failures"].as_array().unwrap();
    let starts = ["ipoib0: cannot add the route", "lo is down: cannot start lo"];
    assert_eq!((failures.len(), &answer["warnings"]), (starts.len(), &json!([])), "{answer}");
    for (failure, start) in failures.iter().zip(starts) {
        assert!(failure.as_str().unwrap().starts_with(start), "{failure}");
    }
    assert!(a.daemon().stats().unwrap().daemon.reload_failed);

    a.config.interfaces.clear();
    a.reload();
    assert_eq!((listed(&a), a.daemon().stats().unwrap().daemon.reload_failed), ("".into(), false));
}

#[test]
fn a_pattern_takes_an_adapter_that_comes_later() {
    let mut a = Host::new(&Subnet::default(), 1);
    a.config.interfaces = vec![table(json!({"device": "*", "addresses": "10.77.{n}.1/24"}))];
    a.adapter.unplug();
    a.start();
    assert_eq!((a.status().name.as_str(), a.status().device_absent), ("ipoib{n}", true));
    a.adapter.plug();
    a.await_up();
    let index = a.index();
    assert_eq!(listed(&a), "ipoib0:flags");
    a.adapter.unplug();
    wait_for("the absence", || a.status().device_absent);
    a.reload();
    a.adapter.plug();
    a.await_up();
    assert_eq!(a.index(), index);
}
