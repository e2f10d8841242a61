//! The daemon itself stops and starts.

use fabric_soft::Subnet;

use super::Scene;
use crate::support::*;

fn persistent(subnet: &Subnet) -> Scene {
    let scene = Scene::of(hosts_with(subnet, |host| host.settings().persist = true));
    scene.forbid_asking_again();
    scene
}

#[test]
fn a_persistent_interface_is_adopted() {
    let mut scene = persistent(&Subnet::default());
    scene.a.stop();
    assert!(!scene.a.link("ipoib0")["flags"].as_array().unwrap().contains(&"LOWER_UP".into()));
    assert!(scene.a.adapter.memberships().is_empty());
    scene.a.start();
    scene.assert_recovered();
    assert_ne!(scene.a.status().qpn, scene.qpns[0]);
}

#[test]
fn a_peer_that_changed_meanwhile_is_found_again() {
    let mut scene = persistent(&Subnet::default());
    scene.a.stop();
    scene.b.stop();
    scene.b.start();
    scene.b.await_up();
    scene.a.start();
    scene.assert_recovered();
}

#[test]
fn after_a_crash_only_our_partitions_unwanted_groups_are_left() {
    let mut scene = persistent(&subnet_with(two_partitions()));
    let other = ipoibd::config::InterfaceTable {
        name: "storage0".into(),
        pkey: Some(STORAGE),
        ..Default::default()
    };
    scene.a.config.interfaces.push(other);
    scene.a.reload();
    wait_for("the other partition", || scene.a.is_attached(broadcast(STORAGE)));
    let (listener, unwanted) = (Listener::join(&scene.a, ip("239.2.2.2")), mgid(ip("239.2.2.2")));
    scene.a.await_up();
    scene.a.kill();
    drop(listener);
    assert!(!scene.a.membership(unwanted).is_empty());

    scene.a.config.interfaces.pop();
    scene.a.start();
    wait_for("the clean-up", || scene.a.membership(unwanted).is_empty());
    assert!(!scene.a.membership(broadcast(STORAGE)).is_empty());
    let is_foreign = |mgid: &wire::Mgid| mgid.0[4..6] == STORAGE.0.to_be_bytes();
    let foreign = scene.a.adapter.memberships().into_keys().filter(is_foreign);
    foreign.for_each(|mgid| scene.a.adapter.delete_membership(mgid));
    scene.assert_recovered();
}

#[test]
fn on_a_shared_port_nothing_is_cleaned_up() {
    let [mut a, b] = hosts_with(&Subnet::default(), |host| {
        (host.settings().persist, host.settings().shared) = (true, true);
    });
    let listener = Listener::join(&a, ip("239.2.2.2"));
    a.await_up();
    a.stop();
    drop(listener);
    a.start();
    await_traffic(&a, &b);
    Listener::join(&a, ip("239.3.3.3")).await_from(&b);
    assert_eq!(a.sa_count("leave_requests"), 0);
    assert!(!a.membership(mgid(ip("239.2.2.2"))).is_empty());
}
