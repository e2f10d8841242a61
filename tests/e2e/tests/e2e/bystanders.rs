//! A guest keeps its link, and the host its partition, whatever happens to the settings or to us.

use std::fs;

use fabric_soft::AdapterConfig;
use serde_json::{Value, json};

use crate::support::*;

const POD: &str = "10.77.0.21";

/// A container with a link of this kind on `parent`. The link is made there, as CNI plugins do, so
/// the host cannot list that namespace.
fn pod(host: &Host, parent: &str, kind: &str) -> Namespace {
    let pod = Namespace::new();
    host.ip(&format!("link add eth0 link {parent} netns {} type {kind}", pod.path()));
    pod.ip(&format!("address add {POD}/16 dev eth0"));
    pod.ip("link set eth0 up");
    pod
}

/// The first host has a pod, which the second reaches.
fn scene() -> (Host, Host, Namespace) {
    let [a, b] = hosts(&subnet_with(two_partitions()));
    let pod = pod(&a, "ipoib0", "macvlan");
    await_pod(&pod, &b);
    (a, b, pod)
}

#[track_caller]
fn await_pod(pod: &Namespace, peer: &Host) {
    await_reachable((peer, peer.ipv4), (pod, ip(POD)));
}

fn add(host: &Host, table: Value) -> Value {
    host.ask(json!({"op": "add", "interface": table, "owner": "test"}))
}

fn restart(host: &mut Host) {
    host.stop();
    host.start();
}

#[test]
fn a_renamed_table_renames_its_interface_under_a_pod() {
    let (mut a, b, pod) = scene();
    let (index, qpn, addresses) = (a.index(), a.status().qpn, a.addresses("ipoib0"));
    a.settings().name = "first".into();
    assert_eq!(a.daemon().reload(a.config.clone()).unwrap().failures, [""; 0]);
    assert_eq!((a.status().name.as_str(), a.index(), a.status().qpn), ("first", index, qpn));
    assert_eq!(a.addresses("first"), addresses);
    await_pod(&pod, &b);

    // Its old name may go to another link at the same time.
    a.settings().name = "second".into();
    a.config.interfaces.push(table(json!({"name": "first", "pkey": STORAGE.0})));
    restart(&mut a);
    assert_eq!((a.status().name.as_str(), a.index()), ("second", index));
    await_pod(&pod, &b);

    a.config.interfaces[0].name = "first".into();
    a.config.interfaces[1].name = "second".into();
    assert_eq!(a.daemon().reload(a.config.clone()).unwrap().failures, [""; 0]);
    assert_eq!((a.status().name.as_str(), a.index()), ("first", index));
    await_pod(&pod, &b);
}

#[test]
fn a_table_that_is_dropped_before_a_restart_serves_its_pod_until_that_goes() {
    let (mut a, b, pod) = scene();
    a.config.interfaces.clear();
    restart(&mut a);
    await_pod(&pod, &b);
    assert!(!a.addresses("ipoib0").contains(&a.ipv4));
    assert!(a.status().problems[0].cause.contains("only for its guests"));
    assert_refused(a.ask(json!({"op": "remove", "name": "ipoib0"})), "conflict", "has 1 guest");
    pod.ip("link delete eth0");
    wait_for("the removal", || a.link("ipoib0").is_null() && a.records("").is_empty());
}

#[test]
fn an_added_interface_keeps_its_pod_whichever_records_are_damaged_or_lost() {
    let [mut a, b] = hosts(&subnet_with(two_partitions()));
    a.config.interfaces.clear();
    a.reload();
    add(&a, json!({"name": "tenant", "guests_only": true}));
    let pod = pod(&a, "tenant", "macvlan");
    for (suffix, is_lost, owner) in [
        (".interfaces", false, Some("test")),
        (".interfaces", true, Some("test")),
        (".tap", false, Some("test")),
        ("", false, None),
    ] {
        await_pod(&pod, &b);
        a.kill();
        for path in a.records(suffix) {
            if is_lost { fs::remove_file(path) } else { fs::write(path, "{\"vers") }.unwrap();
        }
        a.start();
        let status = a.status();
        assert_eq!(
            (&*status.name, status.owner.as_deref(), status.guests_only),
            ("tenant", owner, true)
        );
        assert_eq!(a.daemon().reload(a.config.clone()).unwrap().failures, [""; 0]);
    }
    await_pod(&pod, &b);
}

#[test]
fn a_link_in_the_host_s_own_namespace_is_a_guest_even_while_it_is_down() {
    let [mut a] = hosts(&subnet_with(two_partitions()));
    a.ip("link add mv0 link ipoib0 type macvlan");
    a.stop();
    assert!(!a.link("mv0").is_null());
    // Without `persist`, nothing of the host's stays.
    assert!(!a.addresses("ipoib0").contains(&a.ipv4));
}

#[test]
fn the_host_s_own_groups_are_not_taken_for_guests() {
    let [mut a] = hosts(&subnet_with(two_partitions()));
    // This one has the MAC of the all-hosts group.
    let _listener = Listener::join(&a, ip("239.0.0.1"));
    a.stop();
    wait_for("the removal", || a.link("ipoib0").is_null());
}

#[test]
fn another_daemon_s_interface_is_left_alone_while_that_daemon_is_stopped() {
    let [mut a] = hosts_with(&subnet_with(two_partitions()), |host| host.settings().persist = true);
    a.stop();
    let before = a.addresses("ipoib0");
    a.config.socket.set_extension("other");
    for keys in [json!({"name": "trial"}), json!({"name": "storage", "pkey": STORAGE.0})] {
        a.config.interfaces = vec![table(keys)];
        restart(&mut a);
        assert_eq!(a.addresses("ipoib0"), before);
    }
    // The released daemon kept no record either, so its operator must be able to say.
    assert!(a.log().contains("run `ipoibd remove ipoib0`"));
    assert_eq!(a.ask(json!({"op": "remove", "name": "ipoib0"}))["type"], "ok");
    wait_for("the removal", || a.link("ipoib0").is_null());
}

#[test]
fn add_does_not_take_the_host_s_partition_while_the_adapter_is_away() {
    let [mut a, b] =
        hosts_with(&subnet_with(two_partitions()), |host| host.settings().wait_for_device = true);
    let twin = json!({"name": "twin", "device": "soft0", "pkey": 0xffff, "wait_for_device": true});
    a.adapter.unplug();
    a.await_down("is gone");
    assert_refused(add(&a, twin.clone()), "failed", "ipoib0 already runs on soft0");

    // A host that has never had its port cannot tell, so the added interface gives way later.
    restart(&mut a);
    assert_eq!(add(&a, twin)["type"], "added");
    a.adapter.pull_cable();
    a.adapter.plug();
    wait_for("the port", || a.status().guid.is_some());
    a.adapter.plug_cable();
    for _ in 0..2 {
        await_traffic(&a, &b);
        let reason = || a.daemon().status().unwrap().interfaces.remove(1).reason;
        wait_for("the reason", || reason().is_some_and(|why| why.contains("ipoib0 already runs")));
        restart(&mut a);
    }
}

#[test]
fn a_removal_whose_record_cannot_be_written_changes_nothing() {
    let [a] = hosts(&subnet_with(two_partitions()));
    add(&a, json!({"name": "tenant", "pkey": STORAGE.0}));
    let record = a.records(".interfaces").remove(0);
    fs::remove_file(&record).unwrap();
    fs::create_dir(&record).unwrap();
    let remove = || a.ask(json!({"op": "remove", "name": "tenant"}));
    assert_refused(remove(), "failed", "nothing has changed");
    assert!(a.daemon().status().unwrap().interfaces[1].ifindex.is_some());
    fs::remove_dir(&record).unwrap();
    assert_eq!(remove()["type"], "ok");
    wait_for("the removal", || a.link("tenant").is_null());
}

#[test]
fn a_pod_stays_on_its_port_when_a_restart_or_an_addition_gives_the_name_to_another() {
    let (mut a, b, pod) = scene();
    a.more_adapters.push(a.subnet.add_adapter(AdapterConfig::default()));
    let (index, device) = (a.index(), a.more_adapters[0].name().device);
    a.settings().device = table(json!({"device": device})).device;
    restart(&mut a);
    assert_eq!(a.status().guid, Some(a.more_adapters[0].guid()));
    let kept = a.daemon().status().unwrap().interfaces.remove(1);
    assert_eq!((kept.ifindex, kept.guid), (Some(index), Some(a.adapter.guid())));
    await_pod(&pod, &b);
    for elsewhere in [device.as_str(), "soft0"] {
        let request = json!({"name": kept.name, "device": elsewhere, "pkey": STORAGE.0});
        assert_refused(add(&a, request), "failed", "has 1 guest and would leave its");
    }
}

#[test]
fn a_new_table_does_not_take_the_partition_of_a_working_added_interface() {
    let [mut a] = hosts(&subnet_with(two_partitions()));
    add(&a, json!({"name": "tenant", "pkey": STORAGE.0, "addresses": "10.88.0.1/24"}));
    a.await_up();
    a.config
        .interfaces
        .push(table(json!({"name": "late", "pkey": STORAGE.0, "addresses": "10.88.0.2/24"})));
    let failures = a.daemon().reload(a.config.clone()).unwrap().failures;
    assert!(
        matches!(&failures[..], [one] if one.starts_with("late: tenant already runs")),
        "{failures:?}"
    );
    assert!(!a.ip("route show 10.88.0.0/24").contains("late"));
}
