//! Changes that no event announces, sharing the port, and cleaning up after a crash.

use std::time::Duration;

use mcast_core::{Config, Event, JoinRequest, Loss};
use wire::ipoib::Partition;
use wire::sa::{JoinState, McMemberRecord, Method};
use wire::{Lid, Mgid, PKey};

use crate::sa::{LINK, Sa, group, link_record};
use crate::sim::{FULL, Fate, QP, Sim, listener, ms};

/// Joins behind the engine's back, as the kernel or an earlier run does.
fn join_directly(sim: &mut Sim, request: JoinRequest, state: u8) {
    let (port_gid, join_state) = (sim.port.gid, JoinState(state));
    sim.sa.join(McMemberRecord { port_gid, join_state, ..request.record }, request.mask).unwrap();
}

#[test]
fn a_silent_deletion_is_repaired_within_a_minute() {
    for seed in 0..100 {
        let mut sim = Sim::with(seed, Config::default());
        let [kept, deleted] = [1, 2].map(|index| sim.listen(listener(index)));
        sim.run(ms(seed * 1000));
        sim.sa.expel(sim.port.gid, group(2));
        sim.run(ms(60_000));
        assert_eq!([sim.story(kept), sim.story(deleted)], ["joined", "joined lost joined"]);
        let stats = sim.engine.stats();
        assert_eq!((stats.repairs, stats.requests), (1, 3 + stats.audits));
    }
}

#[test]
fn a_check_finds_a_deleted_group_at_once_and_takes_one_request_once_tables_have_worked() {
    for has_audited in [false, true] {
        let mut sim = Sim::new();
        (1..=5).for_each(|index| _ = sim.listen(listener(index)));
        while has_audited && sim.engine.stats().audits == 0 {
            sim.run(ms(1000));
        }
        sim.run(ms(100));
        sim.sa.expel(sim.port.gid, group(2));
        let before = sim.engine.stats().requests;
        sim.engine.check_partition(sim.now, LINK.pkey());
        sim.run(ms(500));
        assert_eq!(sim.memberships().len(), 5);
        assert_eq!(sim.engine.stats().requests - before, if has_audited { 1 + 1 } else { 5 });
    }
}

#[test]
fn one_group_can_be_joined_again_but_not_one_that_nobody_wants() {
    let mut sim = Sim::new();
    sim.listen(listener(1));
    sim.sa.expel(sim.port.gid, group(1));
    [1, 2].into_iter().for_each(|index| sim.engine.rejoin_group(sim.now, group(index)));
    sim.run(ms(500));
    assert_eq!(sim.memberships(), [(group(1), JoinState::FULL)]);
}

#[test]
fn an_unanswered_join_does_not_hide_a_silent_deletion() {
    let mut sim = Sim::new();
    sim.listen(crate::sim::sender(1));
    sim.sa.expel(sim.port.gid, group(1));
    sim.fates.push_back(Fate::ReplyLost);
    let passing = sim.join(listener(1));
    sim.release(passing);
    sim.run(ms(1000));
    assert!(sim.memberships()[0].1.contains(JoinState::SEND_ONLY_FULL));
}

#[test]
fn an_audit_follows_a_changed_mlid() {
    let mut sim = Sim::new();
    let handle = sim.listen(listener(1));
    sim.sa.groups.get_mut(&group(1)).unwrap().record.mlid = Lid(0xc777);
    sim.run(ms(60_000));
    assert_eq!(sim.events[&handle][1], Event::Lost(Loss::GroupChanged));
    assert_eq!(sim.record(handle).unwrap().mlid, Lid(0xc777));
    assert_eq!(sim.attached[&(QP, group(1))], Lid(0xc777));
}

#[test]
fn the_interval_can_be_changed_and_zero_turns_audits_off() {
    let mut sim = Sim::with(1, Config { audit_interval: Duration::ZERO, ..Config::default() });
    sim.listen(listener(1));
    assert_eq!(sim.engine.poll_timeout(), None);
    sim.engine.set_audit_interval(sim.now, ms(1000));
    sim.run(ms(100_000));
    assert!((95..=105).contains(&sim.engine.stats().audits));
    sim.engine.set_audit_interval(sim.now, Duration::MAX);
    assert!(sim.engine.poll_timeout() > Some(sim.now + ms(1_000_000)));
}

#[test]
fn a_table_older_than_a_join_does_not_undo_it() {
    let mut sim = Sim::new();
    sim.fates.push_back(Fate::ReplyLate(ms(100)));
    sim.engine.adopt(sim.now, LINK.pkey());
    sim.run(ms(10));
    let handle = sim.listen(listener(1));
    sim.run(ms(200));
    assert_eq!((sim.story(handle).as_str(), sim.engine.stats().audits), ("joined", 1));
}

#[test]
fn adopting_leaves_only_unwanted_ipoib_groups_of_the_partition_and_leaks_no_mlid() {
    let other = Partition::new(PKey(1));
    let private: Mgid = "ff12:1234:ffff::1".parse().unwrap();
    let mut sim = Sim::new();
    sim.sa = Sa::new(&[link_record(LINK), link_record(other)], 0xc000);
    join_directly(&mut sim, JoinRequest::broadcast(other), 1);
    join_directly(&mut sim, JoinRequest::listener(private, &link_record(LINK)), 1);
    for (index, state) in [(1, 9), (2, 8), (3, 11)] {
        join_directly(&mut sim, listener(index), state);
    }
    let wanted = sim.listen(listener(1));
    sim.engine.adopt(sim.now, PKey(0x7fff));
    assert!(!sim.engine.is_idle());
    sim.run(ms(100));
    assert_eq!(sim.memberships(), [(private, FULL), (other.broadcast(), FULL), (group(1), FULL)]);
    assert_eq!((sim.sa.groups.len(), sim.story(wanted).as_str()), (4, "joined"));
    assert!(sim.engine.is_idle());
}

#[test]
fn a_shared_partition_gets_no_leave_even_when_the_sharing_ends() {
    let mut sim = Sim::new();
    join_directly(&mut sim, listener(3), 1);
    let before = sim.listen(listener(1));
    sim.engine.set_shared(sim.now, PKey(0x7fff), true);
    sim.fates.push_back(Fate::ReplyLost);
    let unanswered = sim.join(listener(2));
    sim.release(before);
    sim.release(unanswered);
    sim.engine.adopt(sim.now, LINK.pkey());
    sim.run(ms(1000));
    sim.engine.set_shared(sim.now, LINK.pkey(), false);
    sim.run(ms(100_000));
    assert!(sim.sent.iter().all(|sent| sent.header.method != Method::DELETE));
    assert_eq!((sim.memberships().len(), sim.attached.len()), (3, 0));
    assert_eq!(sim.engine.groups().count(), 0);
}

#[test]
fn a_state_that_someone_else_joined_in_is_not_left() {
    let mut sim = Sim::new();
    join_directly(&mut sim, listener(1), 1);
    let handle = sim.listen(crate::sim::sender(1));
    sim.release(handle);
    sim.run(ms(10));
    assert_eq!(sim.memberships(), [(group(1), FULL)]);
}

#[test]
fn rejoining_a_partition_tells_only_those_whose_group_changed() {
    let mut sim = Sim::new();
    let [link, moved] = [JoinRequest::broadcast(LINK), listener(1)].map(|r| sim.listen(r));
    sim.sa.expel(sim.port.gid, LINK.broadcast());
    sim.sa.expel(sim.port.gid, group(1));
    sim.sa.free_mlids.pop_first();
    sim.engine.rejoin_partition(sim.now, LINK.pkey());
    sim.run(ms(10));
    assert_eq!([sim.story(link), sim.story(moved)], ["joined", "joined lost joined"]);
    assert_eq!(sim.memberships().len(), 2);
}
