//! The rules that hold whatever the number of workers.

use std::collections::VecDeque;

use wire::{Lid, Mgid};

use super::{Adapter, OTHER_PARTITION, address, model, open, stage};
use crate::raw::QpState;
use crate::{QpControl, QueuePair, ReceiveRing, SendRing};

fn with_parts(test: fn(&Adapter, &mut QpControl, &mut SendRing, &mut ReceiveRing)) {
    model(move || {
        let adapter = Adapter::new();
        let QueuePair { mut control, mut rings, .. } = open(&adapter, 1);
        let (sends, receives) = &mut rings[0];
        test(&adapter, &mut control, sends, receives);
    });
}

#[test]
fn no_byte_is_lent_again_before_its_send_is_over() {
    with_parts(|adapter, control, sends, receives| {
        let (to, mut random) = (address(control), fastrand::Rng::with_seed(4391));
        let (mut expected, mut stalls) = (VecDeque::new(), 0);
        for _ in 0..2000 {
            let (fill, len) = (random.u8(..), [60, 60, 4096][random.usize(..3)]);
            let has_room = stage(sends, &to, fill, len);
            if has_room {
                expected.push_back(vec![fill; len]);
            }
            if !has_room || random.bool() {
                sends.flush();
            }
            if !has_room {
                stalls += 1;
                for datagram in adapter.transmit(random.usize(..30)) {
                    assert_eq!(Some(datagram), expected.pop_front());
                }
                receives.poll(|_| 0).unwrap();
            }
        }
        assert!((50..1000).contains(&stalls), "the ring must fill and empty: {stalls}");
    });
}

#[test]
fn one_send_in_32_asks_for_a_completion() {
    with_parts(|adapter, control, sends, _| {
        let to = address(control);
        for _ in 0..33 {
            stage(sends, &to, 0, 60);
            sends.flush();
        }
        let signalled: Vec<_> = adapter.view().sends.iter().map(|send| send.signalled).collect();
        assert_eq!(signalled, [&[false; 31][..], &[true, false]].concat());
    });
}

#[test]
fn a_dropped_address_outlives_its_sends_and_no_more() {
    with_parts(|adapter, control, sends, receives| {
        let to = address(control);
        (0..4).for_each(|_| assert!(stage(sends, &to, 0, 4096)));
        sends.flush();
        drop(to);
        control.destroy_unused_addresses();
        assert_eq!(adapter.transmit(4).len(), 4);

        receives.poll(|_| 0).unwrap();
        assert!(sends.space().is_some() && receives.has_unused_addresses());
        control.destroy_unused_addresses();
        assert!(adapter.view().addresses.is_empty() && !receives.has_unused_addresses());
    });
}

#[test]
fn the_addresses_of_a_dropped_ring_outlive_its_sends() {
    model(|| {
        let adapter = Adapter::new();
        let QueuePair { mut control, mut rings, .. } = open(&adapter, 1);
        stage(&mut rings[0].0, &address(&mut control), 0, 60);
        rings[0].0.flush();
        drop(rings);
        control.destroy_unused_addresses();
        assert_eq!(adapter.transmit(1).len(), 1);
    });
}

#[test]
fn a_failed_send_is_counted_and_repaired_while_receiving_goes_on() {
    with_parts(|adapter, control, sends, receives| {
        stage(sends, &address(control), 0, 60);
        sends.flush();
        adapter.fail(QpState::SendError);
        adapter.receive(1);
        assert_eq!(receives.poll(|_| 0).unwrap().failed_sends, 1);
        receives.release();
        assert!(receives.is_damaged() && adapter.view().buffers.len() == 4);
        assert!(control.repair().unwrap() && !receives.is_damaged());
        assert!(!control.repair().unwrap());
    });
}

#[test]
fn a_restart_leaves_a_lent_buffer_alone() {
    with_parts(|adapter, control, _, receives| {
        adapter.receive(1);
        adapter.fail(QpState::Error);
        receives.poll(|_| 0).unwrap();
        assert!(control.repair().unwrap());
        while adapter.receive(2) {}
        assert_eq!(adapter.view().cq.len(), 3);
        assert_eq!(receives.received().unwrap().bytes(0), [1]);
        receives.release();
        assert_eq!(adapter.view().buffers.len(), 1);
    });
}

#[test]
fn a_refused_chain_or_a_repeated_completion_calls_for_a_restart() {
    with_parts(|adapter, control, sends, receives| {
        adapter.view().refuses_sends = true;
        stage(sends, &address(control), 0, 60);
        sends.flush();
        assert!(sends.take_lost() == 1 && control.repair().unwrap());

        adapter.receive(1);
        adapter.repeat_completion();
        receives.poll(|_| 0).unwrap();
        assert_eq!(receives.received().unwrap().completions().len(), 1);
        assert!(control.repair().unwrap());
    });
}

#[test]
fn an_emptied_receive_queue_is_counted_and_a_busy_one_is_not() {
    with_parts(|adapter, _, _, receives| {
        let mut times_empty_after = |datagrams| {
            (0..datagrams).for_each(|_| assert!(adapter.receive(0)));
            [(); 2].map(|()| receives.poll(|_| 0).unwrap().times_empty).iter().sum::<u64>()
        };
        assert_eq!([3, 3, 3, 4, 3].map(&mut times_empty_after), [0, 0, 0, 1, 0]);
    });
}

#[test]
fn a_new_partition_discards_only_what_was_staged_for_the_old_one() {
    with_parts(|adapter, control, sends, _| {
        let to = address(control);
        stage(sends, &to, 0, 1);
        control.set_keys(OTHER_PARTITION).unwrap();
        sends.flush();
        stage(sends, &to, 0, 2);
        sends.flush();
        assert_eq!(sends.take_lost(), 1);
        let sent: Vec<_> = adapter.view().sends.iter().map(|s| (s.parts[0].len, s.qkey)).collect();
        assert_eq!(sent, [(2, OTHER_PARTITION.qkey)]);
    });
}

#[test]
fn a_repeated_attachment_does_not_reach_the_adapter() {
    with_parts(|adapter, control, _, _| {
        let (mgid, mlid) = (Mgid([0xff; 16]), Lid(0xc000));
        (0..2).for_each(|_| control.attach(mgid, mlid).unwrap());
        assert!(control.attachments().eq([(mgid, mlid)]) && adapter.view().attach_calls == 1);
        control.detach(mgid, mlid).unwrap();
        assert_eq!(control.attachments().count(), 0);
    });
}
