//! Frames wait for paths, for peers and for room in the send queue.

use ipoib_datapath::{Command, Counter, PathOutcome, Report, macs};
use offload::VnetHeader;
use wire::Mac;

use crate::rig::{HOST_IP, HOST_MAC, Rig, super_packet, udp_frame, udp_to_peer, wait_until};

#[test]
fn frames_wait_for_their_path_in_order_and_within_a_bound() {
    let mut rig = Rig::new();
    let peer = rig.learn_peer();
    for number in 0..70 {
        rig.host_sends(VnetHeader::default(), &udp_to_peer(peer, &[number]));
    }
    rig.await_drops(Counter::TxBacklogFull, 6);
    rig.give_path();
    for number in 0..64 {
        assert_eq!(rig.datagram_for_peer().last(), Some(&number));
    }
}

#[test]
fn a_path_stays_in_use_while_its_refresh_goes_unanswered() {
    let mut rig = Rig::new();
    let peer = rig.connect();
    rig.thread.send(Command::RefreshPaths);
    rig.stats();
    rig.host_sends(VnetHeader::default(), &udp_to_peer(peer, b"during"));
    assert!(rig.datagram_for_peer().ends_with(b"during"));
    rig.await_path_query();
    rig.thread.send(Command::Path(rig.peer, PathOutcome::Unanswered));
    rig.stats();
    rig.host_sends(VnetHeader::default(), &udp_to_peer(peer, b"after"));
    assert!(rig.datagram_for_peer().ends_with(b"after"));
}

#[test]
fn a_refused_path_drops_its_frames_and_makes_the_mac_stale() {
    let rig = Rig::new();
    let peer = rig.learn_peer();
    rig.host_sends(VnetHeader::default(), &udp_to_peer(peer, b"lost"));
    rig.await_path_query();
    rig.thread.send(Command::Path(rig.peer, PathOutcome::Refused));
    rig.await_drops(Counter::TxNoPath, 1);
    rig.report(|report| matches!(report, Report::StaleMacs(macs) if macs == [peer]).then_some(()));
}

#[test]
fn a_frame_for_a_forgotten_peer_is_sent_once_it_is_heard_again() {
    let remembered = Rig::new().learn_peer();
    assert!(macs::is_peer_kind(remembered));
    let mut rig = Rig::new();
    rig.host_sends(VnetHeader::default(), &udp_to_peer(remembered, b"healed"));
    let broadcast = rig.link.partition.broadcast();
    rig.report(|report| {
        matches!(report, Report::NeedGroup(mgid) if mgid == broadcast).then_some(())
    });
    assert_eq!(rig.learn_peer(), remembered);
    rig.await_path_query();
    rig.give_path();
    assert!(rig.datagram_for_peer().ends_with(b"healed"));
}

#[test]
fn the_mgid_comes_from_the_ip_address_and_not_from_the_mac() {
    let rig = Rig::new();
    let macs = [HOST_MAC, Mac([1, 0, 0x5e, 1, 2, 3])];
    rig.host_sends(VnetHeader::default(), &udp_frame(macs, [HOST_IP, [239, 129, 2, 3]], b"group"));
    let mgid =
        rig.report(|report| if let Report::NeedGroup(mgid) = report { Some(mgid) } else { None });
    assert_eq!(mgid.to_string(), "ff12:401b:ffff::f81:203");
    rig.thread.send(Command::GroupRoute(mgid, None));
    rig.await_drops(Counter::TxNoGroup, 1);
}

#[test]
fn a_full_send_queue_holds_frames_back_and_loses_none() {
    let mut rig = Rig::new();
    let peer = rig.connect();
    rig.adapter.hold_sends();
    let (offloads, frame) = super_packet(peer, 100, 100);
    for _ in 0..8 {
        rig.host_sends(offloads, &frame);
    }
    wait_until(|| rig.stats().counters[Counter::TxStalls] > 0);
    rig.adapter.release_sends();
    for _ in 0..8 {
        let payload: Vec<_> =
            (0..100).flat_map(|_| rig.datagram_for_peer().split_off(44)).collect();
        assert_eq!(payload, frame[54..]);
    }
}

#[test]
fn the_queue_pair_comes_back_from_a_send_error_and_from_the_error_state() {
    let mut rig = Rig::new();
    let peer = rig.connect();
    rig.adapter.fail_sends(1);
    rig.host_sends(VnetHeader::default(), &udp_to_peer(peer, b"failed"));
    rig.await_drops(Counter::TxAdapterError, 1);
    rig.adapter.fail_qps();
    wait_until(|| rig.stats().counters[Counter::QpRepairs] == 2);
    assert_eq!(rig.learn_peer(), peer);
    rig.host_sends(VnetHeader::default(), &udp_to_peer(peer, b"repaired"));
    assert!(rig.datagram_for_peer().ends_with(b"repaired"));
}
