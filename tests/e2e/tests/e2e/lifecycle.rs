//! What an administrator does to a running daemon and its interface.

use fabric_soft::Subnet;
use ipoibd::config::{DeviceChoice, InterfaceTable};
use wire::PKey;

use crate::support::*;

fn storage_interface(address: &str) -> InterfaceTable {
    InterfaceTable {
        name: "storage0".into(),
        pkey: Some(STORAGE),
        addresses: vec![address.parse().unwrap()],
        ..InterfaceTable::default()
    }
}

#[test]
fn a_stop_leaves_nothing_and_the_next_start_has_the_same_mac() {
    let [mut a, b] = hosts(&Subnet::default());
    await_traffic(&a, &b);
    let mac = a.status().mac;
    a.stop();
    wait_for("the removal", || a.link("ipoib0").is_null());
    assert!(!a.config.socket.exists());
    assert!(a.adapter.memberships().is_empty());
    assert_eq!((a.adapter.live_qps(), a.adapter.live_addresses()), (0, 0));
    a.start();
    a.await_up();
    assert_eq!(a.status().mac, mac);
    await_traffic(&b, &a);
}

#[test]
fn a_reload_adds_and_removes_an_interface_beside_a_busy_one() {
    let [mut a, mut b] = hosts(&subnet_with(two_partitions()));
    let pulse = Pulse::start(&a, &b);
    for (host, address) in [(&mut a, "10.88.0.1/24"), (&mut b, "10.88.0.2/24")] {
        host.config.interfaces.push(storage_interface(address));
        host.reload();
        wait_for("the new interface", || host.is_attached(broadcast(STORAGE)));
    }
    await_reachable((&a, ip("10.88.0.1")), (&b, ip("10.88.0.2")));
    assert_ne!(a.link("storage0")["address"], a.tap()["address"]);

    a.config.interfaces.pop();
    a.reload();
    wait_for("the removal", || a.link("storage0").is_null() && a.adapter.live_qps() == 1);
    a.await_agreement();
    assert!(a.membership(broadcast(STORAGE)).is_empty());
    pulse.assert_none_lost();
}

#[test]
fn a_reload_changes_addresses_and_mtu_in_place() {
    let [mut a, b] = hosts(&Subnet::default());
    let (pulse, qpn) = (Pulse::start(&a, &b), a.status().qpn);
    a.settings().addresses.push("10.77.1.1/16".parse().unwrap());
    a.settings().mtu = Some(1500);
    a.reload();
    wait_for("the MTU", || a.tap()["mtu"] == 1500);
    b.ping("10.77.1.1");

    a.settings().addresses.pop();
    a.settings().mtu = None;
    a.reload();
    wait_for("the link's MTU", || a.tap()["mtu"] == 2044);
    assert!(!a.addresses("ipoib0").contains(&ip("10.77.1.1")));
    assert_eq!(a.status().qpn, qpn);
    pulse.assert_none_lost();
}

#[test]
fn a_reload_that_needs_a_new_qp_keeps_the_interface() {
    let [mut a, mut b] = hosts(&subnet_with(two_partitions()));
    let (connection, index) = (Connection::open(&a, &b, b.ipv4), a.index());
    for offload in [false, true] {
        a.settings().offload = offload;
        a.reload();
        wait_for("the change", || a.status().offload == offload);
        a.await_up();
        await_traffic(&a, &b);
        connection.exchange(1 << 20);
        assert_eq!(a.count("tx_super_packets") > 0, offload);
    }
    for host in [&mut a, &mut b] {
        host.settings().pkey = Some(STORAGE);
        host.reload();
        wait_for("the partition", || host.status().pkey == Some(STORAGE));
        host.await_up();
        assert!(host.membership(broadcast(PKey::DEFAULT)).is_empty());
    }
    await_traffic(&a, &b);
    connection.exchange(1 << 20);
    assert_eq!(a.index(), index);
}

#[test]
fn an_interface_that_a_reload_cannot_start_says_why_and_harms_no_other() {
    let [mut a, b] = hosts(&Subnet::default());
    let pulse = Pulse::start(&a, &b);
    let device = Some(DeviceChoice::Name("absent0".into()));
    a.config.interfaces.push(InterfaceTable { device, ..storage_interface("10.88.0.1/24") });
    a.reload();
    let reason = || a.daemon().status().unwrap().interfaces.pop().unwrap().reason;
    wait_for("the reason", || reason().is_some_and(|reason| reason.contains("absent0")));
    assert!(a.link("storage0").is_null());
    pulse.assert_none_lost();
}

#[test]
fn a_change_that_cannot_start_leaves_the_interface_as_it_was() {
    let [mut a, b] = hosts(&Subnet::default());
    let (connection, before) =
        (Connection::open(&a, &b, b.ipv4), (a.index(), a.addresses("ipoib0")));
    a.settings().addresses.push("10.77.1.1/16".parse().unwrap());
    a.settings().mtu = Some(1500);
    a.settings().cpu = vec![100_000];
    a.reload();
    wait_for("the complaint", || a.log().contains("earlier settings"));
    a.await_up();
    assert_eq!((a.index(), a.addresses("ipoib0")), before);
    assert_eq!(a.tap()["mtu"], 2044);
    connection.exchange(100_000);
}

#[test]
fn a_restart_withdraws_the_addresses_of_earlier_settings_and_no_others() {
    let [mut a] = hosts_with(&Subnet::default(), |host| {
        host.sysctl("ipv4/conf/all/promote_secondaries", "0");
        host.sysctl("ipv4/conf/default/promote_secondaries", "0");
        host.settings().persist = true;
    });
    a.ip("address add 10.77.0.100/16 dev ipoib0");
    let mut expected = a.addresses("ipoib0");
    a.stop();
    a.settings().addresses[0] = "10.77.0.9/16".parse().unwrap();
    a.start();
    a.await_up();
    expected.retain(|&address| address != a.ipv4);
    expected.push(ip("10.77.0.9"));
    expected.sort();
    assert_eq!(a.addresses("ipoib0"), expected);
}

#[test]
fn a_tap_without_ipv6_is_adopted() {
    let [mut a, b] = hosts_with(&Subnet::default(), |host| host.settings().persist = true);
    a.stop();
    a.sysctl("ipv6/conf/ipoib0/disable_ipv6", "1");
    a.start();
    await_reachable((&b, b.ipv4), (&a, a.ipv4));
}

#[test]
fn a_bridges_port_gets_its_mac_when_the_adapter_appears() {
    let [mut a] = hosts_with(&Subnet::default(), |host| host.settings().wait_for_device = true);
    let mac = a.status().mac;
    a.stop();
    a.adapter.unplug();
    a.start();
    a.ip("link add br0 type bridge");
    a.ip("link set ipoib0 master br0");
    a.adapter.plug();
    wait_for("the port's MAC", || a.status().mac == mac);
}

#[test]
fn an_unattended_start_goes_on_without_an_interface_whose_name_is_taken() {
    let [mut a, b] = hosts(&subnet_with(two_partitions()));
    a.stop();
    a.ip("link add storage0 type bridge");
    a.config.interfaces.push(storage_interface("10.88.0.1/24"));
    assert!(format!("{:#}", a.try_start().unwrap_err()).contains("in use"));
    wait_for("the removal", || a.link("ipoib0").is_null());

    a.config.interfaces.iter_mut().for_each(|interface| interface.wait_for_device = true);
    a.start();
    await_traffic(&a, &b);
    let storage = a.daemon().status().unwrap().interfaces.pop().unwrap();
    assert!(storage.reason.unwrap().contains("in use"));
    a.ip("link delete storage0");
    a.reload();
    a.await_up();

    a.stop();
    wait_for("the removal", || a.link("storage0").is_null());
    a.ip("link add storage0 type bridge");
    a.config.interfaces.remove(0);
    assert!(format!("{:#}", a.try_start().unwrap_err()).contains("in use"));
}

#[test]
fn down_leaves_the_groups_and_up_rejoins_under_any_name() {
    let [a, b] = hosts(&Subnet::default());
    let (addresses, qpn) = (a.addresses("ipoib0"), a.status().qpn);
    await_traffic(&a, &b);
    a.ip("link set ipoib0 down");
    a.await_down("administratively down");
    wait_for("the leaves", || a.adapter.memberships().is_empty());
    a.ip("link set ipoib0 name ib9");
    a.ip("link set ib9 up");
    wait_for("the addresses", || a.addresses("ib9") == addresses);
    a.await_up();
    await_traffic(&a, &b);
    assert_eq!((a.status().name.as_str(), a.status().qpn), ("ib9", qpn));
}

#[test]
fn an_administrators_mac_and_mtu_outlast_a_reregister() {
    const MAC: &str = "02:00:00:00:77:01";
    let [a, b] = hosts(&Subnet::default());
    let connection = Connection::open(&a, &b, b.ipv4);
    a.ip(&format!("link set ipoib0 address {MAC} mtu 1400"));
    wait_for("the MAC", || a.status().mac.unwrap().to_string() == MAC);
    a.subnet.start_sm();
    a.await_up();
    await_traffic(&b, &a);
    connection.exchange(100_000);
    assert_eq!((&a.tap()["address"], &a.tap()["mtu"]), (&MAC.into(), &1400.into()));
}

#[test]
fn a_deleted_interface_is_reported_and_a_reload_makes_it_again() {
    let [a, b] = hosts(&Subnet::default());
    a.ip("link delete ipoib0");
    a.await_down("deleted");
    wait_for("the leaves", || a.adapter.memberships().is_empty());
    a.reload();
    a.await_up();
    await_traffic(&a, &b);
}

#[test]
fn an_absent_device_is_an_error_unless_it_is_to_be_awaited() {
    let [mut a, b] = hosts(&Subnet::default());
    let mac = a.status().mac;
    a.stop();
    a.adapter.unplug();
    a.settings().device = Some(DeviceChoice::Name("soft0".into()));
    assert!(format!("{:#}", a.try_start().unwrap_err()).contains("soft0"));
    wait_for("the removal", || a.link("ipoib0").is_null());
    assert!(!a.config.socket.exists());

    a.settings().wait_for_device = true;
    a.start();
    a.await_down("waiting for the device");
    let index = a.index();
    a.adapter.plug();
    a.await_up();
    await_traffic(&a, &b);
    assert_eq!((a.status().mac, a.index()), (mac, index));
}

#[test]
fn another_interfaces_name_is_refused() {
    let mut a = Host::new(&Subnet::default(), 1);
    a.ip("tuntap add ipoib0 mode tap");
    a.ip("link set ipoib0 address 02:00:00:00:77:01");
    let before = a.link("ipoib0");
    assert!(format!("{:#}", a.try_start().unwrap_err()).contains("in use"));
    assert_eq!((a.link("ipoib0"), a.adapter.live_qps()), (before, 0));
}
