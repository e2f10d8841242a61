//! The cable, the queue pair and the adapter fail.

use std::thread;

use fabric::raw::QpState;
use fabric_soft::{Counter, Subnet};

use super::Scene;
use crate::support::*;

/// No buffer is missing from the receive ring, and the send queue can be filled again.
#[track_caller]
fn assert_no_slot_leaked(scene: &Scene, buffers: usize) {
    let qp = || scene.a.adapter.qps()[0];
    wait_for("every receive buffer", || qp().empty_buffers >= buffers);
    wait_for("every buffer of the guests", || scene.srq().empty_buffers >= buffers);
    assert_eq!(qp().state, QpState::Rts);
    scene.connections[0].exchange(4 << 20);
}

fn receive_buffers(scene: &Scene) -> usize {
    scene.a.adapter.qps()[0].used.receive as usize
}

#[test]
fn carrier_follows_the_cable() {
    let scene = Scene::new();
    scene.assert_survives(|| {
        scene.a.adapter.pull_cable();
        scene.a.await_down("cable");
        scene.a.adapter.plug_cable();
    });
    // Too brief for the daemon to see the port down, but the SA has forgotten it.
    scene.assert_survives(|| {
        scene.a.adapter.pull_cable();
        scene.a.adapter.plug_cable();
    });
}

#[test]
fn send_errors_and_qp_errors_are_repaired_in_place() {
    let scene = Scene::new();
    let (adapter, buffers) = (&scene.a.adapter, receive_buffers(&scene));
    scene.assert_survives(|| {
        for round in 0..10 {
            let repairs = scene.a.count("qp_repairs");
            if round % 2 == 0 {
                adapter.fail_sends(1)
            } else {
                adapter.fail_qps()
            }
            wait_for("the repair", || scene.a.count("qp_repairs") > repairs);
            await_traffic(&scene.a, &scene.b);
        }
    });
    assert!(scene.a.count("tx_adapter_error") >= 5);
    assert_no_slot_leaked(&scene, buffers);
}

#[test]
fn the_host_does_not_notice_the_failure_of_a_guests_qp() {
    let scene = Scene::new();
    scene.assert_seamless(|_| scene.a.adapter.fail_qp(scene.srq().qps[0].qpn));
    assert_eq!(scene.a.count("qp_repairs"), 1);
}

#[test]
fn withheld_completions_give_back_pressure_and_no_loss() {
    /// More than the send queue holds, and less than that and the TAP's queue together.
    const BURST: usize = 700;
    // So small a share fills for at least one of four workers.
    let scene =
        Scene::of(hosts_with(&Subnet::default(), |host| host.settings().tx_buffers = Some(256)));
    let (a, b, buffers) = (&scene.a, &scene.b, receive_buffers(&scene));
    // Many sockets, since each has room for only so many datagrams.
    let pairs: Vec<_> = (0..10).map(|_| (a.udp(a.ipv4), b.udp(b.ipv4))).collect();
    scene.assert_seamless(|_| {
        a.adapter.hold_sends();
        for (number, (from, to)) in pairs.iter().cycle().take(BURST).enumerate() {
            from.send_to(&number.to_be_bytes(), to.local_addr().unwrap()).unwrap();
        }
        wait_for("the send queue to fill", || a.count("tx_stalls") > 0);
        a.adapter.release_sends();
        for (number, (_, to)) in pairs.iter().cycle().take(BURST).enumerate() {
            let mut bytes = [0; size_of::<usize>()];
            wait_for("the next datagram", || to.recv(&mut bytes).is_ok());
            assert_eq!(usize::from_be_bytes(bytes), number);
        }
    });
    assert_eq!(a.adapter.counter(Counter::SqFull), 0);
    assert_no_slot_leaked(&scene, buffers);
}

#[test]
fn tcp_stays_exact_when_the_qp_fails_with_sends_outstanding() {
    let scene = Scene::new();
    let (adapter, buffers) = (&scene.a.adapter, receive_buffers(&scene));
    thread::scope(|scope| {
        adapter.hold_sends();
        scope.spawn(|| scene.connections[0].exchange(2 << 20));
        wait_for("held sends", || adapter.qps()[0].used.send >= 8);
        adapter.fail_qps();
        adapter.release_sends();
    });
    scene.assert_whole();
    assert_no_slot_leaked(&scene, buffers);
}

/// Only an announcement can tell the peer of the QPN: its kernel is made never to ask again.
fn assert_peer_follows_new_qp(fault: impl FnOnce(&Host)) {
    let scene = Scene::new();
    scene.forbid_asking_again();
    let _pulse = Pulse::start(&scene.a, &scene.b);
    fault(&scene.a);
    wait_for("a new QP", || ![None, scene.qpns[0]].contains(&scene.a.status().qpn));
    scene.assert_recovered();
    assert_eq!(scene.b.status().qpn, scene.qpns[1]);
}

#[test]
fn an_adapter_that_vanishes_is_awaited() {
    assert_peer_follows_new_qp(|host| {
        host.adapter.unplug();
        host.await_down("gone");
        wait_for("the QP to be freed", || host.adapter.live_qps() == 0);
        host.adapter.plug();
    });
}

#[test]
fn an_adapter_that_returns_at_once_is_opened_again() {
    assert_peer_follows_new_qp(|host| {
        host.adapter.unplug();
        host.adapter.plug();
    });
}

#[test]
fn a_cq_error_gives_a_new_qp() {
    assert_peer_follows_new_qp(|host| host.adapter.fail_cqs());
}

#[test]
fn an_srq_error_gives_new_qps() {
    assert_peer_follows_new_qp(|host| host.adapter.fail_srqs());
}
