//! Races between workers, and between a worker and the QP's control.

use loom::thread;

use super::{Adapter, OTHER_PARTITION, address, model, open, stage};
use crate::raw::QpState;
use crate::{QueuePair, ReceiveRing};

/// Polls once, and returns the datagrams that it got and the workers to wake.
pub fn poll(ring: &mut ReceiveRing) -> (Vec<u8>, Vec<usize>) {
    let polled = ring.poll(|datagram| datagram[0].into()).unwrap();
    let bytes = ring.received().map(|batch| {
        (0..batch.completions().len()).map(|index| batch.bytes(index)[0]).collect::<Vec<_>>()
    });
    (bytes.unwrap_or_default(), polled.wake.collect())
}

#[test]
fn each_flow_reaches_one_worker_in_order_whoever_polls() {
    model(|| {
        let adapter = Adapter::new();
        let QueuePair { rings, .. } = open(&adapter, 2);
        let threads = [[0, 1], [3, 2]].into_iter().zip(rings).map(|(arrivals, (_, mut ring))| {
            let adapter = adapter.clone();
            thread::spawn(move || {
                assert_eq!(arrivals.map(|byte| adapter.receive(byte)), [true; 2]);
                (poll(&mut ring), ring, arrivals)
            })
        });
        let threads: Vec<_> = threads.collect();
        let mut ends: Vec<_> = threads.into_iter().map(|thread| thread.join().unwrap()).collect();
        let mut first_arrived = Vec::new();
        for worker in 0..2 {
            // A worker polls again only if it was woken.
            let was_woken = ends[1 - worker].0.1.contains(&worker);
            let ((got, _), ring, _) = &mut ends[worker];
            got.extend(if was_woken { poll(ring).0 } else { Vec::new() });
            assert!(got.len() == 2 && got.iter().all(|byte| usize::from(byte % 2) == worker));
            first_arrived.push(got[0]);
            ring.release();
        }
        assert!(matches!(first_arrived[..], [0, 1] | [2, 3]), "{first_arrived:?}");
        assert_eq!(adapter.view().buffers.len(), 4);
    });
}

#[test]
fn chains_are_numbered_in_the_order_that_the_adapter_has_them() {
    model(|| {
        let adapter = Adapter::new();
        let QueuePair { mut control, rings, .. } = open(&adapter, 2);
        let to = address(&mut control);
        let threads = (1..).zip(rings).map(|(fill, (mut ring, _))| {
            let to = to.clone();
            thread::spawn(move || {
                (1..3).for_each(|len| assert!(stage(&mut ring, &to, fill, len)));
                ring.flush();
            })
        });
        threads.collect::<Vec<_>>().into_iter().for_each(|thread| thread.join().unwrap());
        assert!(adapter.view().sends.iter().is_sorted_by(|one, next| one.id + 1 == next.id));
        let sent = adapter.transmit(4).concat();
        assert!(sent == [1, 1, 1, 2, 2, 2] || sent == [2, 2, 2, 1, 1, 1], "{sent:?}");
    });
}

#[test]
fn a_worker_that_finds_no_room_is_woken_when_there_is_some() {
    model(|| {
        let adapter = Adapter::new();
        let QueuePair { mut control, mut rings, .. } = open(&adapter, 2);
        let (to, (mut sends, _)) = (address(&mut control), rings.remove(1));
        (0..7).for_each(|_| assert!(stage(&mut sends, &to, 0, 4096)));
        sends.flush();
        adapter.transmit(7);
        let sender = thread::spawn(move || sends.space().is_some());
        let (_, woken) = poll(&mut rings[0].1);
        assert!(sender.join().unwrap() || woken == [1]);
    });
}

#[test]
fn nothing_staged_for_one_partition_is_sent_in_another() {
    model(|| {
        let adapter = Adapter::new();
        let QueuePair { mut control, mut rings, .. } = open(&adapter, 1);
        let (to, (mut sends, _)) = (address(&mut control), rings.remove(0));
        stage(&mut sends, &to, 0, 60);
        let sender = thread::spawn(move || sends.flush());
        control.set_keys(OTHER_PARTITION).unwrap();
        sender.join().unwrap();
        assert!(adapter.view().pkey_index == 1 && adapter.view().sends.is_empty());
    });
}

#[test]
fn a_restart_beside_a_polling_worker_loses_no_buffer_and_posts_none_twice() {
    model(|| {
        let adapter = Adapter::new();
        let QueuePair { mut control, mut rings, .. } = open(&adapter, 1);
        let (_, mut ring) = rings.remove(0);
        adapter.receive(0);
        adapter.fail(QpState::Error);
        let worker = thread::spawn(move || {
            poll(&mut ring);
            ring.release();
            ring
        });
        assert!(control.repair().unwrap());
        let mut ring = worker.join().unwrap();
        poll(&mut ring);
        assert!(!ring.is_damaged() && adapter.view().buffers.len() == 4);
    });
}

#[test]
fn an_address_dropped_during_a_sweep_is_destroyed_by_it_or_announced() {
    model(|| {
        let adapter = Adapter::new();
        let QueuePair { mut control, rings, .. } = open(&adapter, 1);
        let to = address(&mut control);
        let worker = thread::spawn(move || drop(to));
        control.destroy_unused_addresses();
        worker.join().unwrap();
        let is_destroyed = adapter.view().addresses.is_empty();
        assert!(is_destroyed || rings[0].1.has_unused_addresses());
    });
}
