//! Port events, a restarting or silent SA, and replies that are not what they should be.

use std::time::Duration;

use mcast_core::{Config, Event, Handle, JoinRequest, Loss, Output, PortEvent};
use wire::ipoib::Partition;
use wire::sa::{McMemberRecord, Status};
use wire::{Gid, Lid, PKey, QKey};

use crate::sa::{LINK, SM_LID, Sa, group, link_record};
use crate::sim::{FULL, Fate, Sim, listener, ms, with_qkey};

fn link_with_groups(seed: u64, groups: u32) -> (Sim, Vec<Handle>) {
    let mut sim = Sim::with(seed, Config::default());
    sim.sa.free_mlids.extend((0xc001..).take(groups as usize));
    let requests = [JoinRequest::broadcast(LINK)].into_iter().chain((0..groups).map(listener));
    let handles = requests.map(|request| sim.listen(request)).collect();
    sim.sent.clear();
    (sim, handles)
}

#[test]
fn every_event_reaches_every_handle_and_detaches_nothing() {
    use PortEvent::{LidChange, PortError, Reregister, SmChange};
    for event in [PortError, LidChange, SmChange, Reregister] {
        let (mut sim, handles) = link_with_groups(1, 3);
        sim.raise(event);
        sim.run(ms(400));
        for handle in handles {
            assert_eq!(sim.story(handle), "joined lost joined");
            assert_eq!(sim.events[&handle][1], Event::Lost(Loss::Port(event)));
        }
        assert_eq!((sim.attached.len(), sim.detaches), (4, 0));
    }
}

#[test]
fn a_new_gid_or_sm_loses_everything_and_the_same_port_nothing() {
    let (mut sim, handles) = link_with_groups(1, 1);
    sim.show_port(true);
    assert!(sim.sent.is_empty());
    sim.port.sm_lid = Lid(9);
    sim.show_port(true);
    sim.run(ms(400));
    sim.port.gid = Gid::new(0xfec0 << 48, sim.port.gid.guid());
    sim.show_port(true);
    sim.run(ms(400));
    assert_eq!(sim.story(handles[1]), "joined lost joined lost joined");
    assert_eq!(sim.record(handles[1]).unwrap().port_gid, sim.port.gid);
}

#[test]
fn nothing_is_sent_while_the_port_is_down_and_what_was_released_then_is_left_after() {
    let (mut sim, handles) = link_with_groups(1, 1);
    sim.show_port(false);
    sim.release(handles[1]);
    let late = sim.join(listener(5));
    // After a replug, this comes before the port is active.
    sim.raise(PortEvent::Reregister);
    sim.run(ms(100_000));
    assert!(sim.sent.is_empty() && sim.engine.is_idle() && sim.engine.poll_timeout().is_none());
    sim.show_port(true);
    sim.run(ms(10));
    assert_eq!(sim.story(handles[0]), "joined lost PortDown joined");
    assert_eq!(sim.story(late), "PortDown joined");
    assert_eq!(sim.memberships(), [(group(5), FULL), (LINK.broadcast(), FULL)]);
}

#[test]
fn a_cancelled_join_that_was_in_flight_when_the_port_went_down_is_left() {
    let mut sim = Sim::new();
    let cancelled = sim.join(listener(1));
    sim.release(cancelled);
    sim.join(JoinRequest::broadcast(LINK));
    sim.show_port(false);
    sim.show_port(true);
    sim.run(ms(10));
    assert_eq!(sim.memberships(), [(LINK.broadcast(), FULL)]);
}

#[test]
fn a_pkey_change_touches_only_its_partition() {
    let other = Partition::new(PKey(1));
    let mut sim = Sim::new();
    sim.sa = Sa::new(&[link_record(LINK), link_record(other)], 0xc000);
    let [default, touched] = [LINK, other].map(|link| sim.listen(JoinRequest::broadcast(link)));
    for table in [[0xffff, 0x8001, 0x8002], [0xffff, 0, 0x8001], [0xffff, 0, 0], [0xffff, 1, 0]] {
        sim.port.pkeys = table.map(PKey).to_vec();
        sim.show_port(true);
        sim.run(ms(10));
    }
    assert_eq!(sim.story(default), "joined");
    assert_eq!(sim.story(touched), "joined lost joined lost NotInPartition(0x8001) joined");
}

#[test]
fn a_thousand_groups_follow_the_broadcast_group_within_a_second_of_a_restart() {
    let (mut sim, handles) = link_with_groups(1, 1000);
    sim.fates.push_back(Fate::RequestLost);
    sim.restart_sm(&[link_record(LINK)], 0xd000);
    sim.sa.free_mlids.extend(0xd001..=0xd000 + 1000);
    sim.run(ms(1000));
    let first: Vec<_> = sim.sent[..3].iter().map(|sent| sent.record.mgid).collect();
    assert_eq!(first, [LINK.broadcast(), LINK.broadcast(), group(0)]);
    assert!(handles.iter().all(|handle| sim.story(*handle) == "joined lost joined"));
    assert!(sim.attached.values().all(|mlid| mlid.0 >= 0xd000) && sim.attached.len() == 1001);
}

#[test]
fn all_is_rejoined_soon_after_a_silence_of_any_length() {
    let silences = [(300, 1000), (1000, 1000), (1500, 1000), (10_000, 3000), (100_000, 3000)];
    for (seed, (silence, limit)) in (0..100).flat_map(|seed| silences.map(|case| (seed, case))) {
        let (mut sim, handles) = link_with_groups(seed, 5);
        sim.usual_fate = Fate::RequestLost;
        sim.restart_sm(&[link_record(LINK)], 0xc000);
        sim.run(ms(silence));
        assert!(sim.sent.len() as u64 <= 6 + silence / 1800, "{} requests", sim.sent.len());
        assert_eq!(sim.attached.len(), 6);
        sim.usual_fate = Fate::Answered;
        sim.run(ms(limit));
        assert!(handles.iter().all(|handle| sim.story(*handle) == "joined lost joined"));
    }
}

#[test]
fn silence_is_reported_once_to_each_new_handle_and_makes_the_caller_read_the_port() {
    let busy = [Status::BUSY, Status::BAD_ATTRIBUTE].map(Fate::Bounced);
    for fate in [Fate::RequestLost, busy[0], busy[1]] {
        let mut sim = Sim::new();
        sim.usual_fate = fate;
        let handles: Vec<_> = (0..100).map(|index| sim.join(listener(index))).collect();
        sim.run(ms(2000));
        assert!(handles.iter().all(|handle| sim.story(*handle) == "NoAnswer"));
        sim.run(ms(18_000));
        assert!(sim.sent.len() < 40 && sim.port_reads > 0);
        sim.usual_fate = Fate::Answered;
        sim.run(ms(3000));
        assert!(handles.iter().all(|handle| sim.story(*handle) == "NoAnswer joined"));
    }
}

#[test]
fn an_sa_slower_than_every_time_out_is_still_heard() {
    let mut sim = Sim::with(1, Config { audit_interval: Duration::ZERO, ..Config::default() });
    sim.usual_fate = Fate::ReplyLate(Duration::from_secs(5));
    let first = sim.join(listener(1));
    sim.run(ms(5000));
    assert!(sim.record(first).is_some());
    let retries = sim.engine.stats().retries;
    let second = sim.join(listener(2));
    sim.run(ms(5000));
    assert_eq!(sim.story(second), "joined");
    assert_eq!(sim.engine.stats().retries, retries, "it has learnt to wait");
    assert_eq!(sim.engine.stats().duplicate, retries);

    sim.run(ms(6000));
    sim.usual_fate = Fate::Answered;
    sim.fates.push_back(Fate::RequestLost);
    let third = sim.join(listener(3));
    sim.run(ms(400));
    assert_eq!(sim.story(third), "joined", "it has forgotten that again");
}

#[test]
fn a_reply_from_before_a_reregister_is_late() {
    let mut sim = Sim::new();
    sim.fates.push_back(Fate::ReplyLate(ms(500)));
    let handle = sim.join(listener(1));
    sim.restart_sm(&[link_record(LINK)], 0xd000);
    sim.run(ms(1000));
    assert_eq!((sim.story(handle).as_str(), sim.engine.stats().late), ("joined", 1));
    assert_eq!(sim.record(handle).unwrap().mlid, Lid(0xd001));
}

#[test]
fn only_a_fitting_reply_from_the_sm_counts() {
    let mut sim = Sim::new();
    sim.engine.join(sim.now, listener(1));
    let Some(Output::SendMad { mad, .. }) = sim.engine.poll_output() else { panic!("no request") };
    let reply = sim.sa.answer(&*mad);
    let (class, method, attribute, mgid, mlid, mtu) = (1, 3, 17, 56 + 15, 56 + 36, 56 + 38);
    let damage = [(class, 4), (method, 0x95), (method, 2), (attribute, 0x35)];
    for (offset, value) in damage.into_iter().chain([(mgid, 9), (mlid, 0x40), (mtu, 0x80)]) {
        let mut damaged = reply.clone();
        damaged[offset] = value;
        sim.engine.handle_mad(sim.now, SM_LID, &damaged);
    }
    sim.engine.handle_mad(sim.now, SM_LID, &reply[..100]);
    sim.engine.handle_mad(sim.now, Lid(2), &reply);
    assert_eq!(sim.engine.poll_output(), None);
    for _ in 0..2 {
        sim.engine.handle_mad(sim.now + ms(5), SM_LID, &reply);
    }
    assert!(matches!(sim.engine.poll_output(), Some(Output::Event { .. })));
    let stats = sim.engine.stats();
    assert_eq!((stats.malformed, stats.foreign, stats.duplicate), (8, 1, 1));
    assert_eq!((stats.latency.sum, stats.latency.buckets), (ms(5), [0, 0, 1, 1, 1, 1]));
}

#[test]
fn replacing_a_handle_converges_when_the_link_returns_with_another_qkey() {
    let (mut sim, handles) = link_with_groups(1, 1);
    sim.restart_sm(&[McMemberRecord { qkey: QKey(7), ..link_record(LINK) }], 0xc000);
    sim.run(ms(400));
    assert_eq!(sim.record(handles[0]).unwrap().qkey, QKey(7));
    let new = sim.listen(with_qkey(7, listener(0)));
    sim.release(handles[1]);
    sim.run(ms(10));
    assert_eq!((sim.story(new).as_str(), sim.attached.len(), sim.detaches), ("joined", 2, 0));
}

#[test]
fn replacing_a_handle_sends_no_leave_if_the_sa_agrees_already() {
    let (mut sim, handles) = link_with_groups(1, 1);
    sim.sa.groups.values_mut().for_each(|group| group.record.qkey = QKey(7));
    let new = sim.listen(with_qkey(7, listener(0)));
    sim.release(handles[1]);
    sim.run(ms(10));
    assert_eq!(sim.record(new).unwrap().qkey, QKey(7));
    assert_eq!((sim.take_requests().as_str(), sim.detaches), ("+1", 0));
}
