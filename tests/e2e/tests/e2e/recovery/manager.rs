//! The subnet manager restarts, moves, falls silent or changes its mind.

use std::time::Duration;

use fabric::Event;
use fabric_soft::{Announce, Direction, Partition, SaMode, Subnet};
use wire::sa::JoinState;
use wire::{Gid, Lid, Mtu, PKey, QKey};

use super::Scene;
use crate::support::*;

#[test]
fn a_restart_loses_no_unicast() {
    let scene = Scene::new();
    let mlid = || scene.subnet().group(broadcast(PKey::DEFAULT)).unwrap().mlid;
    let old = mlid();
    scene.assert_seamless(|pulse| {
        scene.subnet().stop_sm();
        pulse.run_for(20);
        scene.subnet().start_sm();
    });
    assert_ne!(mlid(), old);
}

#[test]
fn a_failover_loses_no_unicast_with_or_without_its_event() {
    let scene = Scene::new();
    for (lid, announce) in [(Lid(100), Announce::Everything), (Lid(101), Announce::ReregisterOnly)]
    {
        scene.assert_seamless(|_| scene.subnet().move_sm(lid, announce));
        assert_eq!(scene.a.status().sm_lid, Some(lid));
    }
}

#[test]
fn ten_silent_seconds_after_a_reregister_lose_no_unicast() {
    let scene = Scene::new();
    let attached = scene.a.adapter.attachments();
    scene.assert_seamless(|pulse| {
        scene.subnet().set_sa_mode(SaMode::Silent);
        scene.subnet().start_sm();
        (0..10).for_each(|_| pulse.run_for(Pulse::PER_SECOND));
        assert_eq!(scene.a.adapter.attachments(), attached);
        scene.subnet().set_sa_mode(SaMode::Answer);
    });
}

#[test]
fn an_sa_that_is_silent_after_a_replug_is_the_reason() {
    let [a] = hosts(&Subnet::default());
    a.adapter.pull_cable();
    a.subnet.set_sa_mode(SaMode::Silent);
    a.adapter.plug_cable();
    a.await_down("does not answer");
    a.subnet.set_sa_mode(SaMode::Answer);
    a.await_up();
}

#[test]
fn a_busy_sa_and_lost_mads_lose_no_unicast() {
    let scene = Scene::new();
    scene.assert_seamless(|_| {
        scene.subnet().set_sa_mode(SaMode::Busy);
        scene.a.adapter.raise(Event::ClientReregister);
        wait_for("a busy reply", || scene.a.sa_count("busy_replies") > 0);
        scene.a.adapter.drop_sa(Direction::Tx, 1);
        scene.a.adapter.drop_sa(Direction::Rx, 1);
        scene.subnet().set_sa_mode(SaMode::Answer);
    });
}

#[test]
fn failed_writes_and_reads_of_mads_are_counted_and_lose_no_join() {
    let scene = Scene::new();
    let failures = [
        (Direction::Tx, "mad_send_errors", "239.2.2.2"),
        (Direction::Rx, "mad_receive_errors", "239.2.2.3"),
    ];
    for (direction, counter, group) in failures {
        scene.a.adapter.fail_sa(direction, 2);
        Listener::join(&scene.a, ip(group)).await_from(&scene.b);
        assert_eq!(scene.a.sa_count(counter), 2, "{counter}");
    }
}

#[test]
fn a_time_out_finds_a_manager_that_moved_in_silence() {
    let scene = Scene::new();
    scene.assert_seamless(|_| {
        scene.subnet().move_sm(Lid(100), Announce::Nothing);
        Listener::join(&scene.a, ip("239.2.2.2")).await_from(&scene.b);
    });
    assert_eq!(scene.a.status().sm_lid, Some(Lid(100)));
}

#[test]
fn the_audit_repairs_memberships_that_were_deleted_in_silence() {
    let audit_often = |host: &mut Host| host.config.audit_interval = Some(Duration::from_secs(1));
    let scene = Scene::of(hosts_with(&Subnet::default(), audit_often));
    scene.assert_seamless(|_| {
        for group in [broadcast(PKey::DEFAULT), mgid(ip(Scene::GROUP))] {
            scene.a.adapter.delete_membership(group);
            wait_for("the repair", || scene.a.membership(group).contains(JoinState::FULL));
        }
    });
}

#[test]
fn everything_follows_the_broadcast_groups_new_attributes() {
    let scene = Scene::new();
    for (qkey, mtu, sl) in [(QKey(0x1234), Mtu::B4096, 3), (QKey(0x8000_0001), Mtu::B2048, 0)] {
        let link = Partition { qkey, mtu, sl, ..Partition::ipoib(PKey::DEFAULT) };
        scene.assert_survives(|| {
            scene.subnet().set_partitions(vec![link]);
            scene.subnet().start_sm();
        });
        let ip_mtu = mtu.bytes().unwrap() - 4;
        for host in scene.hosts() {
            assert_eq!((host.adapter.qps()[0].qkey, host.status().sl), (qkey, Some(sl)));
            assert_eq!(host.tap()["mtu"], ip_mtu);
        }
        for group in scene.subnet().groups() {
            assert_eq!((group.qkey, group.mtu.value, group.sl), (qkey, mtu, sl), "{}", group.mgid);
        }
        scene.a.ping(&format!("-M do -s {} {}", ip_mtu - 28, scene.b.ipv4));
    }
}

#[test]
fn traffic_follows_a_new_lid() {
    let scene = Scene::new();
    scene.assert_survives(|| scene.a.adapter.set_lid(Lid(50)));
    assert_eq!(scene.a.status().lid, Some(Lid(50)));
    // Now each old path leads to a port, but to the wrong one.
    scene.assert_survives(|| {
        let taken = scene.b.adapter.info().lid;
        scene.b.adapter.set_lid(Lid(51));
        scene.a.adapter.set_lid(taken);
        scene.b.adapter.set_lid(Lid(50));
    });
}

#[test]
fn a_new_subnet_prefix_is_announced() {
    const PREFIX: u64 = 0xfec0_0000_0000_0077;
    let scene = Scene::new();
    scene.assert_survives(|| scene.subnet().set_prefix(PREFIX));
    let gid = Some(Gid::new(PREFIX, scene.a.adapter.guid()));
    assert_eq!(scene.a.status().gid, gid);
    let peers = || scene.b.daemon().neighbours().unwrap().neighbours;
    wait_for("the peer to learn the GID", || peers().iter().any(|peer| peer.gid == gid));
}

#[test]
fn a_start_without_a_manager_waits_with_its_qp_made() {
    let subnet = Subnet::default();
    subnet.stop_sm();
    let [a, b] = [1, 2].map(|number| {
        let mut host = Host::new(&subnet, number);
        host.start();
        host.await_down("no subnet manager");
        host
    });
    let qpn = a.status().qpn.unwrap();
    wait_for("the log", || a.log().contains("no subnet manager"));
    subnet.start_sm();
    a.await_up();
    b.await_up();
    await_traffic(&a, &b);
    assert_eq!(a.status().qpn, Some(qpn));
    assert_eq!(a.log().matches("no subnet manager").count(), 1);
}
