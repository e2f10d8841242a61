//! The interface itself is moved into a container, and back.

use std::fs;

use fabric_soft::Subnet;
use ipoibd::report::LinkState;
use serde_json::json;

use crate::support::*;

const ADDRESSES: [&str; 2] = ["10.77.0.21", "fd77::21"];

/// Does what LXD and the `host-device` plugin do, and changes all that they may.
fn move_in(host: &Host) -> Namespace {
    let container = Namespace::new();
    // This link has the TAP's index, so the TAP gets another.
    container.ip(&format!("link add taken index {} type bridge", host.index()));
    host.ip("link set ipoib0 down");
    host.ip(&format!("link set ipoib0 netns {}", container.path()));
    container.ip("link set ipoib0 name eth1 alias ipoib0 mtu 1400 address 02:00:00:00:00:21");
    container.ip("link set eth1 up");
    container.ip(&format!("address add {}/16 dev eth1", ADDRESSES[0]));
    container.ip(&format!("address add {}/64 dev eth1", ADDRESSES[1]));
    let is_followed = || host.status().mac.unwrap().to_string() == "02:00:00:00:00:21";
    wait_for("the container's MAC", is_followed);
    container
}

fn move_out(container: &Namespace, host: &Host) {
    container.ip("link set eth1 down");
    container.ip("link set eth1 name ipoib0 alias gone");
    container.ip(&format!("link set ipoib0 netns {}", host.path()));
}

#[track_caller]
fn await_container(container: &Namespace, peer: &Host) {
    await_reachable((peer, peer.ipv4), (container, ip(ADDRESSES[0])));
    await_reachable((peer, peer.ipv6), (container, ip(ADDRESSES[1])));
}

/// Waits until the host has the interface as its settings give it, and no holder has it.
#[track_caller]
fn await_home(host: &Host, peer: &Host, before: &serde_json::Value) {
    let essence = |link: &serde_json::Value| {
        let entries = link["addr_info"].as_array().into_iter().flatten();
        let mut addresses: Vec<_> = entries.map(|entry| entry["local"].to_string()).collect();
        addresses.sort();
        (addresses, ["address", "mtu", "ifalias", "flags"].map(|key| link[key].clone()))
    };
    eventually(|| essence(&host.link("ipoib0")) == essence(before));
    assert_eq!(essence(&host.link("ipoib0")), essence(before));
    await_traffic(peer, host);
    assert_eq!((host.status().moved, host.records(".tap").len()), (None, 1));
    assert_eq!(host.records(".fds").len(), 0);
}

#[test]
fn it_works_in_a_container_and_on_its_return() {
    let [a, b] = hosts(&Subnet::default());
    let (before, qpn, group) = (a.tap(), a.status().qpn, ip("239.1.2.3"));
    let _listener = Listener::join(&a, group);
    wait_for("the host's group", || a.is_attached(mgid(group)));
    let container = move_in(&a);
    await_container(&container, &b);
    wait_for("the end of the host's group", || !a.is_attached(mgid(group)));
    let (status, moved) = (a.status(), a.status().moved.unwrap());
    assert_eq!((&*status.name, status.ifindex, status.mtu), ("ipoib0", None, Some(1400)));
    assert_eq!((&*moved.name, moved.netnsid.is_some()), ("eth1", true));

    let listener = Listener::bind(&container, ip("239.4.5.6"));
    let own = ADDRESSES[0].parse().unwrap();
    listener.socket.join_multicast_v4(&[239, 4, 5, 6].into(), &own).unwrap();
    listener.await_from(&b);
    a.adapter.pull_cable();
    wait_for("the loss of carrier", || container.link("eth1")["operstate"] == "DOWN");
    a.adapter.plug_cable();
    await_container(&container, &b);
    listener.drain();
    listener.await_from(&b);
    Connection::open(&b, &container, ip(ADDRESSES[1])).exchange(200_000);

    move_out(&container, &a);
    await_home(&a, &b, &before);
    assert_eq!(a.status().qpn, qpn);
    wait_for("the end of the container's group", || !a.is_attached(mgid(ip("239.4.5.6"))));
}

#[test]
fn a_link_that_takes_its_name_index_and_mac_is_left_alone() {
    let [mut a, b] = hosts(&Subnet::default());
    let index = a.index();
    let container = move_in(&a);
    a.ip(&format!("link add ipoib0 index {index} type bridge"));
    a.ip("tuntap add eth1 mode tap");
    a.ip("link set eth1 address 02:00:00:00:00:21");
    let essence = |host: &Host| {
        ["ipoib0", "eth1"].map(|name| {
            let link = host.link(name);
            ["ifindex", "address", "mtu", "ifalias", "flags", "addr_info"]
                .map(|key| link[key].clone())
        })
    };
    let before = essence(&a);
    assert_eq!(a.daemon().reload(a.config.clone()).unwrap().failures, [""; 0]);
    a.kill();
    a.start();
    await_container(&container, &b);
    assert_eq!(essence(&a), before);
    assert!(a.status().moved.is_some());
}

#[test]
fn it_stays_in_its_container_and_its_partition_through_restarts_and_reloads() {
    let [mut a, b] = hosts(&subnet_with(two_partitions()));
    let before = a.tap();
    let container = move_in(&a);
    await_container(&container, &b);
    for stop in [Host::kill, Host::stop] {
        stop(&mut a);
        a.start();
        await_container(&container, &b);
        assert!(a.link("ipoib0").is_null());
    }

    let table = a.settings().clone();
    (a.settings().offload, a.settings().rx_buffers) = (false, Some(256));
    let warnings = a.daemon().reload(a.config.clone()).unwrap().warnings;
    assert!(warnings[0].contains("until it is back"), "{warnings:?}");
    assert_eq!((a.status().offload, a.status().rx_buffers), (true, Some(256)));
    await_container(&container, &b);

    a.settings().pkey = Some(STORAGE);
    let refusal = a.daemon().reload(a.config.clone()).unwrap_err().to_string();
    assert!(refusal.contains("would leave its partition"), "{refusal}");
    a.stop();
    a.start();
    await_container(&container, &b);
    a.config.interfaces.clear();
    let refusal = a.daemon().reload(a.config.clone()).unwrap_err().to_string();
    assert!(refusal.contains("would be removed"), "{refusal}");

    a.config.interfaces.push(table);
    a.settings().offload = false;
    a.reload();
    move_out(&container, &a);
    wait_for("the setting that waited", || !a.status().offload && a.status().ifindex.is_some());
    await_home(&a, &b, &before);
}

#[test]
fn it_is_made_again_when_its_namespace_ends() {
    let [mut a, b] = hosts(&Subnet::default());
    let before = a.tap();
    drop(move_in(&a));
    await_home(&a, &b, &before);

    let container = move_in(&a);
    a.kill();
    container.ip("link delete eth1");
    a.start();
    await_home(&a, &b, &before);
}

#[test]
fn it_is_adopted_when_it_comes_back_to_no_daemon() {
    let [mut a, b] = hosts(&Subnet::default());
    let before = a.tap();
    let container = move_in(&a);
    a.kill();
    move_out(&container, &a);
    a.start();
    await_home(&a, &b, &before);
}

#[test]
fn one_that_left_while_no_daemon_ran_is_awaited() {
    let ([mut a, b], container) = (hosts(&Subnet::default()), Namespace::new());
    let before = a.tap();
    a.kill();
    a.ip(&format!("link set ipoib0 netns {}", container.path()));
    container.ip("link set ipoib0 name eth1 alias ipoib0");
    a.start();
    let status = a.status();
    assert_eq!((status.state, &*status.moved.unwrap().name), (LinkState::Down, "eth1"));
    assert!(a.link("ipoib0").is_null());
    move_out(&container, &a);
    await_home(&a, &b, &before);
}

#[test]
fn a_runtime_finds_its_alias_and_can_rename_it_after_its_return() {
    let [a, b] = hosts(&Subnet::default());
    let before = a.tap();
    let container = move_in(&a);
    container.ip("link set eth1 down");
    container.ip(&format!("link set eth1 netns {} name temp_7", a.path()));
    a.await_down("on its way back");
    assert_eq!(a.link("temp_7")["ifalias"], "ipoib0");
    a.ip("link set temp_7 name ipoib0");
    await_home(&a, &b, &before);
}

#[test]
fn with_guests_only_the_container_is_served_and_the_host_is_shut_out_again() {
    let [mut a, b] = hosts(&Subnet::default());
    (a.settings().guests_only, a.settings().addresses) = (true, Vec::new());
    a.reload();
    let container = move_in(&a);
    await_container(&container, &b);
    move_out(&container, &a);
    let is_up = || a.link("ipoib0")["flags"].as_array().unwrap().contains(&"UP".into());
    wait_for("its return", is_up);
    let sysctl = |name| a.inside(|| fs::read_to_string(format!("/proc/sys/net/{name}"))).unwrap();
    let settings = ["ipv6/conf/ipoib0/disable_ipv6", "ipv4/conf/ipoib0/arp_ignore"].map(sysctl);
    assert_eq!(settings, ["1\n", "8\n"]);
    a.await_up();
    assert_eq!(a.addresses("ipoib0").len(), 0);
}

#[test]
fn only_force_takes_an_added_interface_from_its_container() {
    let ([a], container) = (hosts(&subnet_with(two_partitions())), Namespace::new());
    a.ask(json!({"op": "add", "interface": {"name": "tenant", "pkey": STORAGE.0}}));
    a.ip(&format!("link set tenant netns {}", container.path()));
    assert_refused(a.ask(json!({"op": "remove", "name": "tenant"})), "conflict", "has 1 guest");
    assert_eq!(a.ask(json!({"op": "remove", "name": "tenant", "force": true}))["type"], "ok");
    wait_for("the removal", || container.link("tenant").is_null());
    assert_eq!((a.records(".tap").len(), a.records(".fds").len()), (1, 0));
}
