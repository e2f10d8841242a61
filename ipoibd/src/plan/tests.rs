//! Tables on hosts of every kind, with a simulated clock and resolver.

use std::time::{Duration, Instant};

use fabric::{LinkLayer, PortName};
use serde_json::{Value, json};
use wire::Guid;

use super::expand::Host;
use super::planner::Planner;
use super::record::{Record, RecordFile};
use super::system::choose;
use crate::config::template::HostName;
use crate::config::{HostPort, InterfaceTable, PciAddress};

fn port(device: &str, number: u8, guid: u64, pci: &str) -> HostPort {
    let link_layer =
        if device.starts_with("roce") { LinkLayer::Ethernet } else { LinkLayer::InfiniBand };
    let (device, guid) = (device.into(), Guid(guid));
    let name = PortName { device, port: number, guid, node_guid: guid, link_layer };
    HostPort { name, pci: PciAddress::parse(pci) }
}

fn table(keys: Value) -> InterfaceTable {
    serde_json::from_value(keys).unwrap()
}

fn planner(tables: &[Value], ports: &[HostPort], record: Record) -> Planner {
    let (now, host) = (Instant::now(), Host { name: "node7".into(), ports: ports.into() });
    let mut planner = Planner::new(now, host, record);
    planner.set_tables(now, &tables.iter().cloned().map(table).collect::<Vec<_>>(), None);
    planner.replan(now);
    planner
}

/// Each interface as `name=GUID`.
fn interfaces(planner: &mut Planner) -> String {
    let describe = |own: &super::Planned| {
        let guid = own.numbered.as_ref().map_or(0, |numbered| numbered.port.name.guid.0);
        format!("{}={guid}", own.config.name)
    };
    planner.replan(Instant::now()).interfaces.iter().map(describe).collect::<Vec<_>>().join(" ")
}

fn addresses(planner: &Planner) -> String {
    let config = &planner.plan().interfaces[0].config;
    let routes = config.routes.iter().map(ToString::to_string);
    config.addresses.iter().map(ToString::to_string).chain(routes).collect::<Vec<_>>().join(", ")
}

#[test]
fn ports_are_counted_by_pci_address_else_name_then_port() {
    let ports = [
        port("mlx5_10", 1, 6, ""),
        port("mlx5_2", 1, 5, ""),
        port("mlx5_0", 1, 4, "0001:05:00.0"),
        port("mlx5_1", 2, 3, "0000:af:00.0"),
        port("mlx5_1", 1, 2, "0000:af:00.0"),
        port("hfi1_0", 1, 1, "0000:3b:00.1"),
        port("roce0", 1, 7, "0000:01:00.0"),
        port("mlx5_9", 1, 0, "0000:3b:00.2"),
    ];
    for (keys, expected) in [
        (json!({"device": "*", "name": "i{n}"}), "i0=1 i1=2 i2=3 i3=4 i4=5 i5=6"),
        (json!({"device": "mlx5_?", "port": 1}), "ipoib0=2 ipoib1=4 ipoib2=5"),
        (json!({"device": "AF:*", "name": "{device}p{port}"}), "mlx5_1p1=2 mlx5_1p2=3"),
        (json!({"device": "3b:00.1", "name": "{device}.{n}"}), "hfi1_0.0=1"),
        (json!({"name": "{hostname}-{n}"}), "node7-0=0"),
        (json!({"device": "mlx5_[^01]"}), "ipoib0=5"),
        (json!({"device": "roce*"}), ""),
    ] {
        assert_eq!(interfaces(&mut planner(&[keys], &ports, Record::default())), expected);
    }
}

#[test]
fn an_interface_keeps_its_number_whatever_comes_and_goes() {
    let tables = [json!({"device": "*", "name": "i{n}"})];
    let [low, high] = [port("a", 1, 1, "01:00.0"), port("b", 1, 2, "02:00.0")];
    let mut planner = planner(&tables, &[], Record::default());
    assert!(planner.plan().unplanned[0].is_awaited);
    for (ports, expected) in [
        (vec![high.clone()], "i0=2"),
        (vec![low.clone(), high.clone()], "i0=2 i1=1"),
        (vec![], "i0=2 i1=1"),
        // The first is renamed, and the second is replaced.
        (vec![port("b", 1, 1, "01:00.0"), port("c", 1, 3, "02:00.0")], "i0=3 i1=1"),
        (vec![low.clone(), high.clone()], "i0=2 i1=1"),
    ] {
        planner.host.ports = ports;
        assert_eq!(interfaces(&mut planner), expected);
    }
    let ports = [low, high];
    let mut restarted = self::planner(&tables, &ports, planner.record());
    assert_eq!(interfaces(&mut restarted), "i0=2 i1=1");
    let mut renamed =
        self::planner(&[json!({"device": "*", "name": "q{n}"})], &ports[..1], planner.record());
    assert_eq!(interfaces(&mut renamed), "q0=2 q1=1");
    restarted.set_tables(Instant::now(), &[table(json!({"device": "[a]", "name": "i{n}"}))], None);
    assert_eq!(interfaces(&mut restarted), "i1=1");
    assert_eq!(interfaces(&mut self::planner(&tables, &ports, Record::default())), "i0=1 i1=2");
}

#[test]
fn a_renamed_adapter_is_still_meant_by_its_former_pattern_in_the_next_run() {
    let tables = [json!({"device": "mlx5_*", "name": "i{n}"})];
    let [old, new] = ["mlx5_0", "ibp1s0"].map(|name| [port(name, 1, 7, "")]);
    let first = planner(&tables, &old, Record::default());
    for (record, expected) in [(first.record(), "i0=7"), (Record::default(), "")] {
        assert_eq!(interfaces(&mut planner(&tables, &new, record)), expected);
    }
}

#[test]
fn a_name_stays_with_the_interface_that_has_it() {
    let tables = [json!({"device": "*", "name": "i{n}"}), json!({"name": "i1", "pkey": 1})];
    let mut planner = planner(&tables, &[port("a", 1, 1, "")], Record::default());
    planner.host.ports.push(port("b", 1, 2, ""));
    assert_eq!(interfaces(&mut planner), "i0=1 i1=0");
    let loser = &planner.plan().unplanned[0];
    assert_eq!(
        (&*loser.name, &*loser.why.cause),
        ("i1 on b port 1", "two interfaces are named i1")
    );
}

#[test]
fn a_value_that_is_wrong_only_on_this_host_is_named() {
    let ports = [port("ibp175s0f1np1", 1, 1, ""), port("x", 1, 2, "")];
    let keys = json!({
        "device": "*", "name": "ib-{device}", "addresses": ["10.0.{n}.1/24", "{hostname}/1{n}"],
        "routes": {"to": "{port}.{n}.0.0/16"},
    });
    let planner = planner(&[keys], &ports, Record::default());
    assert!(planner.plan().unplanned[0].why.cause.contains("\"ib-ibp175s0f1np1\" is not"));
    assert_eq!(addresses(&planner), "10.0.1.1/24, 1.1.0.0/16");
}

#[test]
fn a_name_is_asked_for_ever_more_slowly_and_its_address_outlasts_the_resolver() {
    let tables = [json!({
        "addresses": ["{hostname}-ib{n}/16", "10.9.0.1/24"],
        "routes": {"to": "10.1.0.0/16", "via": "{hostname}-ib0"},
    })];
    let mut planner = planner(&tables, &[], Record::default());
    assert_eq!(addresses(&planner), "10.9.0.1/24");
    let (start, mut asked) = (Instant::now(), Vec::new());
    for second in 0..100 {
        let now = start + Duration::from_secs(second);
        if let Some(name) = planner.names_mut().poll_lookup(now) {
            asked.push(second);
            planner.names_mut().handle_answer(now, &name, Err("no such name".into()));
        }
    }
    assert_eq!(asked, [0, 1, 3, 7, 15, 31, 61, 91]);
    let now = start + Duration::from_secs(121);
    let waiting = &planner.replan(now).interfaces[0];
    assert_eq!(
        (&*waiting.problems[0].cause, &*waiting.unresolved[0]),
        ("no such name", "node7-ib0")
    );

    let name = planner.names_mut().poll_lookup(now).unwrap();
    planner.names_mut().handle_answer(now, &name, Ok([10, 0, 0, 7].into()));
    assert!(planner.replan(now).interfaces[0].problems.is_empty());
    let expected = "10.0.0.7/16, 10.9.0.1/24, 10.1.0.0/16 via 10.0.0.7";
    assert_eq!(addresses(&planner), expected);
    assert_eq!(planner.names_mut().poll_lookup(now + Duration::from_secs(9999)), None);

    let mut restarted = self::planner(&tables, &[], planner.record());
    assert!(!restarted.names().are_tried());
    let name = restarted.names_mut().poll_lookup(now).unwrap();
    restarted.names_mut().handle_answer(now, &name, Err("no server".into()));
    let problem = &restarted.replan(now).interfaces[0].problems[0];
    assert_eq!(problem.cause, "no server; 10.0.0.7 stays in use meanwhile");
    assert_eq!(addresses(&restarted), expected);
    assert!(restarted.names().are_tried());
}

#[test]
fn a_route_waits_for_both_of_its_names_and_asks_for_them_at_once() {
    let route = json!({"to": "default", "via": "gw", "src": "{device}", "table": 300, "mtu": 1500});
    let ports = [port("own", 1, 1, "")];
    let mut planner = planner(&[json!({"routes": route})], &ports, Record::default());
    let now = Instant::now();
    let names: Vec<_> = std::iter::from_fn(|| planner.names_mut().poll_lookup(now)).collect();
    for (name, last_byte) in names.iter().zip(1..) {
        assert_eq!(addresses(&planner), "");
        planner.names_mut().handle_answer(now, name, Ok([10, 0, 0, last_byte].into()));
        planner.replan(now);
    }
    assert_eq!(addresses(&planner), "0.0.0.0/0 via 10.0.0.1 table 300 src 10.0.0.2 mtu 1500");
}

#[test]
fn a_name_must_have_one_usable_address_of_its_family() {
    for (is_ipv6, found, expected) in [
        (false, "fd00::7 10.0.0.7 127.0.1.1 10.0.0.7", "10.0.0.7"),
        (true, "fd00::7 10.0.0.7 ::1", "fd00::7"),
        (false, "127.0.1.1 fd00::7", "has no IPv4 address"),
        (false, "10.0.0.7 192.168.0.7", "several IPv4 addresses"),
    ] {
        let found = found.split(' ').map(|address| address.parse().unwrap());
        let chosen = choose(&HostName { name: "n".into(), is_ipv6 }, found);
        let text = chosen.map_or_else(|fault| fault.cause, |address| address.to_string());
        assert!(text.contains(expected), "{text}");
    }
}

#[test]
fn the_record_outlasts_a_restart_but_not_a_reboot() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("sock");
    let path = directory.path().join("sock.interfaces");
    let load = || RecordFile::beside(&socket).load();
    let ports = [port("a", 1, 1, "3b:00.0")];
    let mut planner = planner(&[json!({"device": "*"})], &ports, Record::default());
    planner.add(table(json!({"name": "t", "pkey": 1, "addresses": "t/64"})), Some("cni".into()));
    let now = Instant::now();
    planner.replan(now);
    let name = planner.names_mut().poll_lookup(now).unwrap();
    planner.names_mut().handle_answer(now, &name, Ok("fd00::7".parse().unwrap()));

    RecordFile::beside(&socket).save(planner.record()).unwrap();
    assert_eq!(load().unwrap(), planner.record());
    let saved: Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let rewrite = |key: &str, value: Value| {
        let mut changed = saved.clone();
        changed[key] = value;
        std::fs::write(&path, changed.to_string()).unwrap();
    };
    rewrite("boot_id", json!("another"));
    assert_eq!(load().unwrap(), Record::default());
    rewrite("version", json!(2));
    assert!(format!("{:#}", load().unwrap_err()).contains("it has version 2"));
    assert!(directory.path().join("sock.interfaces.unreadable").exists());
    assert_eq!(load().unwrap(), Record::default());
}

#[test]
fn the_released_record_opens() {
    let directory = tempfile::tempdir().unwrap();
    let released = json!({
        "version": 1,
        "boot_id": std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap().trim(),
        "added": [{"owner": "cni", "interface": {
            "name": "ibcni0.8001", "device": "0x0002c90300a1b2c3", "port": 1, "pkey": "0x8001",
            "addresses": [], "offload": true, "persist": true, "wait_for_device": false,
            "guests_only": true, "shared": false, "dhcp_client_id": "default", "busy_poll": 100,
        }}],
        "ports": [{
            "interface": "ipoib1", "table": "ipoib{n}", "n": 1, "device": "mlx5_1", "port": 1,
            "guid": "0x0000000000000002", "node_guid": "0x0000000000000002", "pci": "0000:3b:00.1",
        }],
        "names": [{"name": "node7-ib1", "address": "10.0.1.7"}],
    });
    std::fs::write(directory.path().join("sock.interfaces"), released.to_string()).unwrap();
    let record = RecordFile::beside(&directory.path().join("sock")).load().unwrap();
    let (table, owner) = &record.added[0];
    assert_eq!(
        (&*table.name, table.guests_only, owner.as_deref()),
        ("ibcni0.8001", true, Some("cni"))
    );
    assert_eq!(record.ports[0].1.port, port("mlx5_1", 1, 2, "3b:00.1"));
    assert_eq!(record.names[0].1.to_string(), "10.0.1.7");
}
