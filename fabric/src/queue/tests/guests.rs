//! Races between a worker and the steps on guests' QPs.

use std::time::Instant;

use loom::thread;
use wire::Qpn;

use super::workers::poll;
use super::{Adapter, OTHER_PARTITION, model, open};
use crate::raw::QpState;
use crate::{Event, QpControl, QueuePair};

/// Takes both steps of a QP's repair or removal.
fn finish(control: &mut QpControl, qpn: Qpn) {
    assert!(control.guests().step(Instant::now()).is_some());
    control.note_event(Event::LastWqeReached(qpn));
    assert!(control.guests().step(Instant::now()).is_some());
}

/// Runs `change` beside a polling worker, with a datagram waiting for each guest. Returns what the
/// worker got meanwhile, and what it got afterwards.
fn race<const N: usize>(
    adapter: &Adapter,
    change: impl FnOnce(&mut QpControl, [Qpn; N]),
) -> [Vec<u8>; 2] {
    let QueuePair { mut control, mut rings, .. } = open(adapter, 1);
    let guests = [(); N].map(|()| control.add_guest().unwrap());
    (0..).zip(guests).for_each(|(byte, qpn)| assert!(adapter.receive_on(qpn, byte)));
    let (_, mut ring) = rings.remove(0);
    let worker = thread::spawn(move || (poll(&mut ring).0, ring));
    change(&mut control, guests);
    let (early, mut ring) = worker.join().unwrap();
    let late = poll(&mut ring).0;
    ring.release();
    assert!(!ring.is_damaged());
    let state = adapter.view();
    assert_eq!([state.buffers.len(), state.srq.len()], [4; 2]);
    drop(state);
    [early, late]
}

#[test]
fn a_removal_loses_no_buffer_and_no_datagram() {
    model(|| {
        let got = race(&Adapter::new(), |control, [removed, _]| {
            control.guests().remove(removed);
            finish(control, removed);
        });
        assert_eq!(got.concat(), [0, 1]);
    });
}

#[test]
fn a_restart_of_the_host_loses_nothing_of_a_guests() {
    model(|| {
        let adapter = Adapter::new();
        let got = race(&adapter, |control, [_]| {
            adapter.fail(QpState::Error);
            assert!(control.repair().unwrap());
        });
        assert_eq!(got.concat(), [0]);
    });
}

#[test]
fn nothing_of_a_guests_old_partition_is_lent_after_the_change() {
    model(|| {
        let adapter = Adapter::new();
        let [early, late] = race(&adapter, |control, [guest]| {
            control.set_keys(OTHER_PARTITION).unwrap();
            assert!(adapter.receive_on(guest, 7));
            finish(control, guest);
        });
        assert!(!early.contains(&7) && late.is_empty(), "{early:?} {late:?}");
    });
}

#[test]
fn a_worker_can_read_its_batch_while_the_srq_is_replaced() {
    model(|| {
        let adapter = Adapter::new();
        let got = race(&adapter, |control, [old]| {
            control.guests().remove(old);
            finish(control, old);
            assert!(adapter.receive_on(control.add_guest().unwrap(), 1));
        });
        assert!(matches!(got.concat()[..], [0, 1] | [1]), "{got:?}");
    });
}
