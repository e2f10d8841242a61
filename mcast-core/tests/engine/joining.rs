//! Counting, comparing, cancelling and being refused.

use mcast_core::{Config, Field, GroupState, JoinRequest};
use wire::sa::{JoinState, McMemberRecord, Selected, Selector, member_mask};
use wire::{Mgid, Mtu, PKey, QKey, Rate};

use crate::sa::{LINK, Sa, group, link_record};
use crate::sim::{FULL, Fate, Sim, any_mgid, in_state, listener, ms, sender, with_qkey};

#[test]
fn a_covered_join_is_answered_locally_and_the_last_release_leaves() {
    let mut sim = Sim::new();
    let first = sim.listen(listener(1));
    let second = sim.join(listener(1));
    assert_eq!(sim.story(second), "joined");
    assert_eq!(sim.engine.group(group(1)).unwrap().counts, [2, 0, 0, 0]);
    sim.release(first);
    assert_eq!(sim.take_requests(), "+1");
    sim.release(second);
    assert!(!sim.engine.is_idle());
    assert_eq!(sim.engine.lookup(group(1)), None, "a leave counts from its sending");
    assert_eq!(sim.engine.group(group(1)).unwrap().state, GroupState::Leaving);
    sim.run(ms(10));
    assert_eq!((sim.take_requests().as_str(), sim.memberships()), ("-1", vec![]));
    assert!(sim.engine.is_idle() && sim.engine.groups().next().is_none());
}

#[test]
fn a_join_released_in_flight_is_left_whatever_became_of_it() {
    for fate in [Fate::Answered, Fate::ReplyLost, Fate::RequestLost, Fate::ReplyLate(ms(900))] {
        let mut sim = Sim::new();
        sim.fates.push_back(fate);
        let handle = sim.join(listener(1));
        sim.release(handle);
        sim.run(ms(2000));
        assert_eq!((sim.take_requests().as_str(), sim.memberships()), ("+1 -1", vec![]));
    }
}

#[test]
fn a_join_during_a_leave_waits_for_it() {
    let mut sim = Sim::new();
    let old = sim.listen(listener(1));
    sim.release(old);
    let new = sim.join(listener(1));
    assert_eq!((sim.take_requests().as_str(), sim.story(new).as_str()), ("+1 -1", ""));
    sim.run(ms(10));
    assert_eq!(sim.memberships(), [(group(1), FULL)]);
}

#[test]
fn states_are_joined_in_order_and_only_uncounted_ones_are_left() {
    let mut sim = Sim::new();
    let handles = JoinState::EACH.map(|state| sim.join(in_state(state, listener(1))));
    sim.run(ms(10));
    assert_eq!(sim.take_requests(), "+1 +2 +4 +8");
    sim.release(handles[2]);
    sim.release(handles[3]);
    sim.run(ms(10));
    assert_eq!(sim.take_requests(), "-4 -8");
    assert_eq!(sim.memberships(), [(group(1), JoinState(3))]);
}

#[test]
fn a_sender_that_outlasts_the_listener_loses_nothing_and_leaks_no_mlid() {
    let mut sim = Sim::new();
    let (listening, sending) = (sim.listen(listener(1)), sim.join(sender(1)));
    sim.run(ms(10));
    sim.release(listening);
    sim.run(ms(1000));
    assert_eq!((sim.story(sending).as_str(), sim.attached.len()), ("joined", 0));
    sim.release(sending);
    sim.run(ms(10));
    assert_eq!(sim.take_requests(), "+1 +8 -9");
    assert!(!sim.sa.groups.contains_key(&group(1)));
}

#[test]
fn a_non_member_is_lost_with_the_last_full_member_and_back_with_the_next() {
    let mut sim = Sim::new();
    let full = sim.listen(listener(1));
    let guest = sim.listen(in_state(JoinState::NON_MEMBER, listener(1)));
    sim.release(full);
    sim.run(ms(100));
    sim.listen(listener(1));
    assert_eq!(sim.story(guest), "joined lost Refused(invalid request (status 0x0200)) joined");
}

#[test]
fn senders_fall_back_to_full_membership_and_ask_each_sm_once() {
    let mut sim = Sim::new();
    sim.listen(listener(1));
    assert_eq!(sim.engine.stats().requests, 1, "only a sender needs the capabilities");
    sim.join(sender(2));
    sim.join(sender(3));
    sim.run(ms(10));
    assert_eq!((sim.take_requests().as_str(), sim.engine.stats().requests), ("+1 +8 +8", 4));

    // Whether or not an event says that it is another SM.
    for event in [mcast_core::PortEvent::SmChange, mcast_core::PortEvent::Reregister] {
        let mut sim = Sim::new();
        sim.join(sender(1));
        sim.run(ms(10));
        sim.sa = Sa::new(&[link_record(LINK)], 0xc000);
        sim.sa.offers_send_only_full = false;
        sim.raise(event);
        sim.run(ms(400));
        assert_eq!((sim.memberships(), sim.attached.len()), (vec![(group(1), FULL)], 0));
    }
}

#[test]
fn a_mismatch_fails_only_its_joiner_until_the_holders_go() {
    let mut sim = Sim::new();
    let request = JoinRequest::listener("ff12:1234::1".parse().unwrap(), &link_record(LINK));
    let (holder, other) = (sim.join(request), sim.join(with_qkey(7, request)));
    sim.run(ms(5000));
    assert_eq!((sim.story(holder).as_str(), sim.take_requests().as_str()), ("joined", "+1"));
    sim.release(holder);
    sim.run(ms(10));
    assert_eq!(sim.story(other), "Mismatch(QKey) joined");
    assert_eq!(sim.record(other).unwrap().qkey, QKey(7));
}

#[test]
fn selectors_are_evaluated_and_rates_compare_by_speed() {
    let group = link_record(LINK);
    let check = |mask, change: &dyn Fn(&mut McMemberRecord)| {
        let mut request = JoinRequest { mask, ..listener(1) };
        change(&mut request.record);
        request.mismatch(&group)
    };
    let all = member_mask::LINK_ATTRIBUTES;
    let mtu = |selector, value| check(all, &|r| r.mtu = Selected { selector, value });
    assert_eq!(mtu(Selector::Less, Mtu::B4096), None);
    assert_eq!(mtu(Selector::Less, Mtu::B2048), Some(Field::Mtu));
    assert_eq!(mtu(Selector::Greater, Mtu(3)), None);
    assert_eq!(mtu(Selector::Exactly, Mtu(3)), Some(Field::Mtu));
    assert_eq!(mtu(Selector::Best, Mtu(1)), None);
    // Code 5 is 5 Gb/s, and the group's code 3 is 10 Gb/s.
    let rate = |selector| check(all, &|r| r.rate = Selected { selector, value: Rate(5) });
    assert_eq!((rate(Selector::Greater), rate(Selector::Less)), (None, Some(Field::Rate)));
    assert_eq!(check(all, &|r| r.pkey = PKey(0x7fff)), None);
    assert_eq!(check(all, &|r| r.sl = 1), Some(Field::Sl));
    assert_eq!(check(member_mask::JOIN_EXISTING, &|r| r.sl = 1), None);
    assert_eq!(check(member_mask::SCOPE, &|r| r.scope = 2), None, "the MGID has the scope");
}

#[test]
fn a_joiner_whom_a_lenient_sa_lets_in_still_fails_and_is_left() {
    let mut sim = Sim::new();
    let mut request = JoinRequest::listener(LINK.broadcast(), &link_record(LINK));
    request.record.sl = 3;
    let handle = sim.listen(request);
    sim.run(ms(100));
    assert_eq!((sim.story(handle).as_str(), sim.memberships()), ("Mismatch(Sl)", vec![]));
    assert_eq!(sim.take_requests(), "+1 -1");
}

#[test]
fn pending_joins_of_mgid_zero_each_get_a_group_and_another_after_a_restart() {
    let mut sim = Sim::new();
    let handles = [sim.join(any_mgid()), sim.join(any_mgid()), sim.listen(any_mgid())];
    for _ in 0..2 {
        let mut records = handles.map(|handle| sim.record(handle).unwrap());
        let attached = records[2];
        assert_eq!(sim.engine.lookup(attached.mgid), Some(attached));
        assert_eq!(Vec::from_iter(sim.attached.values()), [&attached.mlid]);
        records.sort_by_key(|record| record.mgid);
        assert_eq!(sim.memberships(), records.map(|record| (record.mgid, FULL)));
        sim.restart_sm(&[link_record(LINK)], 0xc100);
        sim.run(ms(1000));
    }
}

#[test]
fn the_group_of_an_unanswered_join_of_mgid_zero_is_found_and_left() {
    let mut sim = Sim::new();
    sim.fates.push_back(Fate::ReplyLost);
    let handle = sim.join(any_mgid());
    sim.run(ms(1000));
    assert_eq!(sim.memberships(), [(sim.record(handle).unwrap().mgid, FULL)]);
    assert_eq!(sim.take_requests(), "+1 +1 -1");
}

#[test]
fn a_table_from_before_an_unanswered_join_of_mgid_zero_does_not_end_the_search() {
    let mut sim = Sim::new();
    sim.fates.extend([Fate::ReplyLate(ms(5)), Fate::ReplyLost]);
    sim.engine.adopt(sim.now, LINK.pkey());
    let handle = sim.join(any_mgid());
    sim.port.pkeys.reverse();
    sim.show_port(true);
    sim.run(ms(1000));
    assert_eq!(sim.memberships(), [(sim.record(handle).unwrap().mgid, FULL)]);
}

#[test]
fn the_default_record_follows_the_link() {
    let mut sim = Sim::new();
    assert_eq!(sim.engine.default_record(PKey(0x7fff)).unwrap().pkey, PKey::DEFAULT);
    sim.listen(JoinRequest::broadcast(LINK));
    let record = sim.engine.default_record(PKey::DEFAULT).unwrap();
    assert_eq!((record.mgid, record.qkey), (Mgid::ZERO, QKey(0xb1b)));
    sim.show_port(false);
    assert_eq!(sim.engine.default_record(PKey::DEFAULT), None);
}

#[test]
fn a_missing_broadcast_group_is_asked_for_often_and_joined_at_once_when_made_here() {
    let mut sim = Sim::new();
    sim.sa = Sa::new(&[], 0xc000);
    let link = sim.join(JoinRequest::broadcast(LINK));
    let early = sim.join(listener(1));
    sim.run(ms(60_000));
    let asked = sim.sent.iter().filter(|sent| sent.record.mgid == LINK.broadcast());
    let times: Vec<_> = asked.map(|sent| sent.at).chain([sim.now]).collect();
    assert!(times.windows(2).all(|pair| pair[1] - pair[0] < ms(3000)));

    sim.join(JoinRequest::sender(LINK.broadcast(), &link_record(LINK)));
    sim.run(ms(10));
    assert_eq!(sim.story(link), "NoSuchGroup joined");
    assert!(sim.record(early).is_some());
}

#[test]
fn a_refused_group_costs_few_requests_and_one_event_and_harms_no_other() {
    let mut sim = Sim::new();
    sim.sa.free_mlids.retain(|mlid| *mlid == 0xc001);
    let (lucky, refused) = (sim.listen(listener(1)), sim.listen(listener(2)));
    sim.run(ms(120_000));
    assert_eq!(sim.story(refused), "Refused(no resources (status 0x0100))");
    assert!((7..=11).contains(&sim.engine.stats().refusals));
    let listed = sim.engine.group(group(2)).unwrap();
    assert_eq!(listed.state, GroupState::Failed);
    assert!(listed.error.unwrap().to_string().contains("out of multicast LIDs"));
    sim.release(lucky);
    sim.run(ms(30_000));
    assert!(sim.record(refused).is_some());
}

#[test]
fn hopeless_joins_say_why() {
    let mut sim = Sim::new();
    let (mut unicast, mut elsewhere, mut jumbo) = (listener(1), listener(2), listener(3));
    unicast.record.mgid = Mgid(sim.port.gid.0);
    elsewhere.record.pkey = PKey(9);
    jumbo.record.mtu.value = Mtu::B4096;
    let requests = [unicast, in_state(JoinState(0x10), listener(1)), elsewhere, jumbo];
    let handles = requests.map(|request| sim.listen(request));
    let too_large = "MtuTooLarge { asked: Mtu(5), port: Mtu(4) }";
    let expected = ["Invalid", "Invalid", "NotInPartition(0x8009)", too_large];
    assert_eq!(handles.map(|handle| sim.story(handle)), expected);
    assert_eq!(sim.take_requests(), "+1");
}

#[test]
fn groups_go_in_order_under_the_cap_and_a_queued_one_can_be_cancelled() {
    let mut sim = Sim::with(1, Config { max_in_flight: 4, ..Config::default() });
    let handles: Vec<_> = (0..40).rev().map(|index| sim.join(listener(index))).collect();
    sim.release(handles[39]);
    sim.run(ms(100));
    let order: Vec<_> = sim.sent.iter().map(|sent| sent.record.mgid).collect();
    assert_eq!(order, (1..40).rev().map(group).collect::<Vec<_>>());
    let bursts = sim.sent.chunk_by(|a, b| a.at == b.at);
    assert_eq!(bursts.map(<[_]>::len).max(), Some(4));
}
