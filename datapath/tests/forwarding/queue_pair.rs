//! The calls that sleep, the receive ring, and the watchdog.

use std::sync::{Arc, mpsc};
use std::time::Duration;

use fabric_soft::Counter::RxNoBuffer;
use ipoib_datapath::{Command, RING_SIZES, Report};
use offload::VnetHeader;
use translate::ethernet;
use wire::{Lid, Mgid};

use crate::rig::{HOST_IP, Rig, TIMEOUT, super_packet, udp_from_peer, udp_to_peer, wait_until};

fn attach_groups(rig: &Rig, count: u8) -> Vec<Mgid> {
    let groups: Vec<_> =
        (0..count).map(|n| Mgid([0xff, 0x12, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, n])).collect();
    groups.iter().for_each(|&mgid| rig.thread.send(Command::Attach(mgid, Lid(0xc000))));
    groups
}

#[test]
fn a_new_peer_is_reached_while_attachments_are_still_waiting() {
    let mut rig = Rig::new();
    // Together they would take longer than the rig waits for anything.
    rig.adapter.set_attach_delay(Duration::from_millis(200));
    let groups = attach_groups(&rig, 250);
    rig.connect();
    assert!(rig.adapter.attachments().len() < groups.len());
    rig.adapter.set_attach_delay(Duration::ZERO);
    wait_until(|| rig.adapter.attachments().len() == groups.len());
}

#[test]
fn every_attach_is_answered_in_order_when_its_queue_pair_is_taken_away() {
    let rig = Rig::new();
    rig.adapter.set_attach_delay(Duration::from_millis(200));
    let groups = attach_groups(&rig, 250);
    rig.thread.send(Command::SetQueuePair(None));
    let answer = |_| {
        rig.report(|report| match report {
            Report::Attached(mgid, _, outcome) => Some((mgid, outcome.is_ok())),
            _ => None,
        })
    };
    let (answered, outcomes): (Vec<_>, Vec<_>) = groups.iter().map(answer).unzip();
    assert_eq!((answered, outcomes.last()), (groups, Some(&false)));
    wait_until(|| rig.adapter.live_qps() == 0);
}

#[test]
fn a_backlog_of_commands_does_not_hold_up_a_frame() {
    let mut rig = Rig::new();
    let peer = rig.connect();
    let (reply, answer) = mpsc::channel();
    let sent = || rig.stats().counters[ipoib_datapath::Counter::TxPackets];
    let before = sent();
    rig.while_paused(|| {
        rig.host_sends(VnetHeader::default(), &udp_to_peer(peer, b"urgent"));
        (0..1000).for_each(|_| rig.thread.send(Command::RestoreLocalAddresses(Default::default())));
        rig.thread.send(Command::Stats(Box::new(move |stats| drop(reply.send(stats)))));
    });
    assert_eq!(answer.recv().unwrap().counters[ipoib_datapath::Counter::TxPackets], before + 1);
}

#[test]
fn an_overrun_receive_ring_is_counted_and_one_that_kept_up_is_not() {
    let rig = Rig::new();
    let count = |name| rig.stats().counters.events().find(|(known, _)| *known == name).unwrap().1;
    let (buffers, mut received) = (u64::from(RING_SIZES.queues.receive), 0);
    // The last batch may have come back too late, for all that the thread can tell.
    let fits = buffers - RING_SIZES.poll_batch as u64 - 1;
    for (burst, lost, times_empty) in [(fits, 0, 0), (fits, 0, 0), (buffers + 9, 9, 1)] {
        rig.while_paused(|| {
            (0..burst).for_each(|_| rig.peer_sends(ethernet::IPV4, &udp_from_peer(HOST_IP, b"x")));
        });
        received += burst - lost;
        wait_until(|| count("rx_packets") == received);
        assert_eq!((rig.adapter.counter(RxNoBuffer), count("rx_ring_empty")), (lost, times_empty));
    }
}

#[test]
fn the_heartbeat_stops_only_while_a_thread_is_stuck() {
    let rig = Rig::new();
    let beats = || rig.thread.heartbeat() != rig.thread.heartbeat();
    wait_until(|| (0..100).all(|_| beats()));
    rig.while_paused(|| assert!(!beats()));
    wait_until(beats);

    rig.adapter.set_attach_delay(Duration::from_secs(2));
    attach_groups(&rig, 1);
    wait_until(|| {
        (0..100).all(|_| !beats()) && {
            rig.stats();
            !beats()
        }
    });
    rig.adapter.set_attach_delay(Duration::ZERO);
    rig.report(|report| matches!(report, Report::Attached(..)).then_some(()));
    wait_until(beats);
}

#[test]
fn a_send_queue_that_never_moves_is_reset_once_and_works_again() {
    let mut rig = Rig::new();
    let peer = rig.connect();
    rig.adapter.hold_sends();
    let (offloads, frame) = super_packet(peer, 100, 100);
    (0..5).for_each(|_| rig.host_sends(offloads, &frame));
    // Nothing wakes the thread meanwhile, so this is its own time-out.
    std::thread::sleep(Duration::from_secs(30));
    wait_until(|| rig.adapter.qps()[0].used.send == 100);
    rig.adapter.release_sends();
    rig.host_sends(VnetHeader::default(), &udp_to_peer(peer, b"again"));
    while !rig.datagram_for_peer().ends_with(b"again") {}
    let counted: Vec<_> = rig.stats().counters.events().collect();
    assert!(counted.contains(&("tx_queue_resets", 1)) && counted.contains(&("qp_repairs", 1)));
}

#[test]
fn a_stop_frees_the_tap_at_once_and_reports_when_the_queue_pair_is_destroyed() {
    let rig = Rig::new();
    let groups = attach_groups(&rig, 250);
    wait_until(|| rig.adapter.attachments().len() == groups.len());
    rig.adapter.set_attach_delay(Duration::from_millis(200));
    let (report, ended) = mpsc::channel();
    let adapter = rig.adapter.clone();
    rig.thread.stop(move || report.send(adapter.live_qps()).unwrap());
    assert_eq!((Arc::strong_count(&rig.tap), rig.adapter.live_qps()), (1, 1));
    rig.adapter.set_attach_delay(Duration::ZERO);
    assert_eq!(ended.recv_timeout(TIMEOUT), Ok(0));
}
