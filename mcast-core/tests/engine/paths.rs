//! Path queries.

use mcast_core::{Config, Output, PathError, PortEvent};
use wire::Lid;
use wire::sa::Attribute;

use crate::sa::{LINK, SM_LID, gid};
use crate::sim::{Fate, Sim, listener, ms};

#[test]
fn a_query_survives_a_loss_and_a_reregister() {
    let mut sim = Sim::new();
    sim.fates.extend([Fate::ReplyLost, Fate::RequestLost]);
    let id = sim.resolve(gid(4));
    sim.raise(PortEvent::Reregister);
    sim.run(ms(1000));
    assert_eq!(sim.paths[&id].unwrap().dlid, Lid(4));
}

#[test]
fn each_failure_has_its_cause() {
    let mut sim = Sim::with(1, Config { max_paths: 2, ..Config::default() });
    sim.fates.push_back(Fate::Answered);
    sim.usual_fate = Fate::RequestLost;
    let [unknown, unanswered, excess] = [0, 4, 5].map(|index| sim.resolve(gid(index)));
    sim.run(ms(3000));
    assert!((4..=7).contains(&sim.engine.stats().path_queries));
    let cut_off = sim.resolve(gid(4));
    sim.show_port(false);
    let while_down = sim.resolve(gid(4));
    let errors = [unknown, unanswered, excess, cut_off, while_down].map(|id| sim.paths[&id]);
    use PathError::{NoAnswer, NotFound, PortDown, TooMany};
    assert_eq!(errors, [NotFound, NoAnswer, TooMany, PortDown, PortDown].map(Err));
}

#[test]
fn nothing_follows_a_cancellation() {
    let mut sim = Sim::new();
    sim.fates.push_back(Fate::RequestLost);
    for id in [3, 4, 5].map(|index| sim.resolve(gid(index))) {
        sim.engine.cancel_path(id);
    }
    sim.run(ms(5000));
    sim.show_port(false);
    let failed = sim.engine.resolve_path(sim.now, gid(4), LINK.pkey(), 0);
    sim.engine.cancel_path(failed);
    sim.drain();
    assert_eq!((sim.paths.len(), sim.sent.len()), (0, 2));
}

#[test]
fn paths_and_joins_take_turns() {
    let mut sim = Sim::new();
    for index in 0..100 {
        sim.join(listener(index));
    }
    for index in 1..=100 {
        sim.resolve(gid(index));
    }
    sim.run(ms(100));
    let paths = sim.sent[..100].iter().filter(|s| s.header.attribute == Attribute::PATH_RECORD);
    assert_eq!(paths.count(), 49);
    assert_eq!((sim.paths.len(), sim.memberships().len()), (100, 100));
}

#[test]
fn a_path_to_another_port_or_that_cannot_be_used_is_ignored() {
    let mut sim = Sim::new();
    sim.engine.resolve_path(sim.now, gid(4), LINK.pkey(), 0);
    let Some(Output::SendMad { mad, .. }) = sim.engine.poll_output() else { panic!("no request") };
    let (dgid, dlid, mtu) = (56 + 23, 56 + 40, 56 + 54);
    for (offset, value) in [(dgid, 5), (dlid, 0xc0), (dlid + 1, 0), (mtu, 0x80)] {
        let mut reply = sim.sa.answer(&*mad);
        reply[offset] = value;
        sim.engine.handle_mad(sim.now, SM_LID, &reply);
    }
    assert_eq!((sim.engine.poll_output(), sim.engine.stats().malformed), (None, 4));
}
