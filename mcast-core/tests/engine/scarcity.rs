//! More groups than the SA has MLIDs or the adapter has room, and very many handles.

use mcast_core::{Config, Handle, JoinRequest};

use crate::sa::{LINK, group, link_record};
use crate::sim::{Fate, QP, Sim, listener, ms, sender, with_qkey};

/// The model SA's 128, less the broadcast group's.
const MLIDS: usize = 127;

fn crowded(seed: u64, groups: u32) -> (Sim, Vec<Handle>) {
    let mut sim = Sim::with(seed, Config::default());
    sim.listen(JoinRequest::broadcast(LINK));
    let handles = (0..groups).map(|index| sim.join(listener(index))).collect();
    sim.run(ms(5000));
    (sim, handles)
}

fn essential(sim: &mut Sim, request: JoinRequest) -> Handle {
    let handle = sim.engine.join(sim.now, request);
    sim.events.insert(handle, Vec::new());
    sim.engine.set_essential(sim.now, handle, true);
    sim.engine.attach(handle, QP);
    handle
}

fn joined(sim: &Sim, handles: &[Handle]) -> usize {
    handles.iter().filter(|handle| sim.record(**handle).is_some()).count()
}

#[test]
fn essential_groups_are_rejoined_first_though_their_first_requests_are_lost() {
    for seed in 0..5 {
        let (mut sim, ordinary) = crowded(seed, 1100);
        // Their MGIDs sort last.
        let needed = [5001, 5002, 5003].map(|index| essential(&mut sim, listener(index)));
        sim.run(ms(5000));
        sim.sent.clear();
        sim.fates.extend([Fate::Answered, Fate::RequestLost, Fate::RequestLost]);
        sim.restart_sm(&[link_record(LINK)], 0xd000);
        sim.run(ms(2000));
        let mlids = needed.map(|handle| sim.record(handle).unwrap().mlid.0);
        assert!(mlids.iter().all(|mlid| *mlid <= 0xd003), "{mlids:x?}");
        assert_eq!(joined(&sim, &ordinary), MLIDS - needed.len());
    }
}

#[test]
fn an_ordinary_group_gives_its_mlid_to_an_essential_listener_but_not_to_a_sender() {
    let (mut sim, ordinary) = crowded(1, 200);
    let asking = essential(&mut sim, sender(5000));
    sim.run(ms(60_000));
    assert_eq!((sim.record(asking), joined(&sim, &ordinary)), (None, MLIDS));
    sim.release(asking);
    let listening = essential(&mut sim, listener(5001));
    sim.run(ms(100));
    assert!(sim.record(listening).is_some());
    sim.run(ms(600_000));
    assert_eq!(joined(&sim, &ordinary), MLIDS - 1);
}

#[test]
fn an_ordinary_group_gives_its_attachment_to_an_essential_one() {
    let mut sim = Sim::new();
    sim.attach_limit = 3;
    for index in 0..5 {
        sim.listen(listener(index));
    }
    essential(&mut sim, listener(9));
    sim.run(ms(10));
    assert!(sim.attached.contains_key(&(QP, group(9))) && sim.attached.len() == 3);
}

#[test]
fn ten_thousand_refused_groups_cost_a_few_requests_a_minute_and_return_with_the_mlids() {
    let (mut sim, handles) = crowded(1, 10_000);
    sim.run(ms(300_000));
    sim.sent.clear();
    sim.run(ms(600_000));
    assert!(sim.sent.len() <= 80, "{} requests in ten minutes", sim.sent.len());
    sim.sa.free_mlids.extend(0xd000..0xf800);
    sim.run(ms(30_000));
    assert_eq!(joined(&sim, &handles), handles.len());
}

#[test]
fn a_group_has_room_for_64_different_requests_and_any_number_of_each() {
    let mut sim = Sim::new();
    for qkey in 0..64 {
        assert!(sim.engine.has_room_for(&with_qkey(qkey, listener(1))));
        sim.engine.join(sim.now, with_qkey(qkey, listener(1)));
    }
    assert!(!sim.engine.has_room_for(&with_qkey(64, listener(1))));
    assert!(sim.engine.has_room_for(&with_qkey(0, listener(1))));
}

/// `benches/engine.rs` shows the time.
#[test]
fn the_handles_of_many_clients_cost_one_join_and_one_leave_for_each_group() {
    let mut sim = Sim::new();
    let requests = (0..250).flat_map(|_| 0..100).map(listener);
    let handles: Vec<_> = requests.map(|request| sim.join(request)).collect();
    sim.run(ms(1000));
    assert_eq!(joined(&sim, &handles), handles.len());
    handles.into_iter().for_each(|handle| sim.release(handle));
    sim.run(ms(1000));
    let stats = sim.engine.stats();
    assert_eq!((stats.joins, stats.leaves, sim.memberships()), (100, 100, vec![]));
}
