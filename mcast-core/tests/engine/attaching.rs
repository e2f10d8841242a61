//! Attachments, which are counted apart from memberships.

use mcast_core::{AttachState, JoinRequest, QpId};
use wire::Lid;

use crate::sa::{LINK, group, link_record};
use crate::sim::{FULL, QP, Sim, listener, ms};

#[test]
fn each_qp_is_attached_once_and_detached_with_its_last_handle() {
    let mut sim = Sim::new();
    let handles = [sim.join(listener(1)), sim.join(listener(1))];
    sim.run(ms(10));
    assert!(sim.attached.is_empty());
    for (handle, qp) in [(0, QP), (0, QP), (1, QP), (1, QpId(2))] {
        sim.engine.attach(handles[handle], qp);
    }
    sim.drain();
    let listed = sim.engine.group(group(1)).unwrap().attachments;
    assert_eq!(listed.iter().map(|a| (a.qp, a.count)).collect::<Vec<_>>(), [(QP, 2), (QpId(2), 1)]);
    sim.release(handles[1]);
    assert_eq!(Vec::from_iter(sim.attached.keys()), [&(QP, group(1))]);
    sim.engine.detach(handles[0], QP);
    sim.run(ms(10));
    assert_eq!((sim.attached.len(), sim.memberships()), (0, vec![(group(1), FULL)]));
}

#[test]
fn a_full_adapter_is_listed_follows_new_mlids_and_gives_freed_room_to_the_next() {
    let mut sim = Sim::new();
    sim.attach_limit = 2;
    let handles = [1, 2, 3].map(|index| sim.listen(listener(index)));
    sim.restart_sm(&[link_record(LINK)], 0xd000);
    sim.run(ms(400));
    assert_eq!(Vec::from_iter(sim.attached.values()), [&Lid(0xd001), &Lid(0xd002)]);
    let full = AttachState::Failed("the adapter is full".to_owned());
    assert_eq!(sim.engine.group(group(3)).unwrap().attachments[0].state, full);
    sim.release(handles[0]);
    assert_eq!(sim.engine.attachment(QP, group(3)), Some(&AttachState::Attached(Lid(0xd003))));
}

#[test]
fn room_made_before_a_failure_is_reported_is_not_missed() {
    let mut sim = Sim::new();
    sim.attach_limit = 1;
    let first = sim.listen(listener(1));
    sim.slow_adapter = true;
    sim.listen(listener(2));
    sim.release(first);
    sim.slow_adapter = false;
    sim.drain();
    assert_eq!(Vec::from_iter(sim.attached.keys()), [&(QP, group(2))]);
}

#[test]
fn a_new_qp_gets_its_attachments_back_broadcast_first_with_no_request() {
    let mut sim = Sim::new();
    for request in [listener(1), listener(2), JoinRequest::broadcast(LINK)] {
        sim.listen(request);
    }
    sim.sent.clear();
    sim.attach_limit = 2;
    sim.replace_qp(QP);
    assert_eq!(Vec::from_iter(sim.attached.keys()), [&(QP, group(1)), &(QP, LINK.broadcast())]);
    assert!(sim.sent.is_empty());
}
