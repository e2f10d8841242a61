//! What packet threads rely on: no allocation, no deadlock, and no write after a reset.

#![allow(unsafe_code)]

mod link;

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::{slice, thread};

use fabric::memory::Region;
use fabric::raw::Transition;
use fabric_conformance::is_ready;
use ib_fabric_soft::{Adapter, AdapterConfig, Counter, Subnet};
use link::{BATCH, Node};

fn adapters<const N: usize>() -> [Adapter; N] {
    let subnet = Subnet::default();
    [(); N].map(|()| subnet.add_adapter(AdapterConfig::default()))
}

/// # Safety
/// No adapter may be using the region while the slice lives.
unsafe fn bytes(memory: &mut std::sync::Arc<Region>) -> &mut [u8] {
    let start = memory.pointer(0..memory.size()).unwrap();
    // SAFETY: this is the whole mapping, and the caller vouches that it is idle.
    unsafe { slice::from_raw_parts_mut(start.as_ptr(), memory.size()) }
}

/// Ends other threads' loops, also when the test fails.
struct SetOnDrop<'a>(&'a AtomicBool);

impl Drop for SetOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
fn batch_costs_no_allocation_and_one_notification() {
    let [mut a, mut b] = adapters().each_ref().map(Node::new);
    let batch = a.batch_to(b.address());
    let allocations = allocation_counter::measure(|| {
        for _ in 0..20 {
            b.qp.receives.arm().unwrap();
            a.send(&batch);
            assert!(is_ready(b.qp.receives.notification_fd()));
            b.qp.receives.acknowledge().unwrap();
            assert!(!is_ready(b.qp.receives.notification_fd()));
            assert_eq!((a.drain(), b.drain()), (0, BATCH));
        }
    });
    assert_eq!(allocations.count_total, 0);
}

#[test]
fn crossing_senders_keep_order_and_account_for_every_packet() {
    const ROUNDS: usize = 300;
    let adapters = adapters::<3>();
    let mut nodes = adapters.each_ref().map(Node::new);
    let addresses = nodes.each_ref().map(Node::address);
    let received = thread::scope(|scope| {
        let threads = nodes.each_mut().map(|node| {
            scope.spawn(move || {
                let batches = addresses.map(|to| node.batch_to(to));
                let exchange = |batch: &[_; BATCH]| {
                    node.send(batch);
                    node.drain()
                };
                batches.iter().cycle().take(3 * ROUNDS).map(exchange).sum::<usize>()
            })
        });
        threads.map(|thread| thread.join().unwrap())
    });
    for ((node, adapter), received) in nodes.iter_mut().zip(&adapters).zip(received) {
        let dropped = usize::try_from(adapter.counter(Counter::RxNoBuffer)).unwrap();
        assert_eq!(received + node.drain() + dropped, 3 * ROUNDS * BATCH);
    }
}

#[test]
fn nothing_is_written_after_a_reset_or_a_drop() {
    let adapters = adapters::<2>();
    let mut sender = Node::new(&adapters[0]);
    for round in 0..100 {
        let mut receiver = Node::new(&adapters[1]);
        let mut memory = receiver.memory.clone();
        let batch = sender.batch_to(receiver.address());
        let done = AtomicBool::new(false);
        thread::scope(|scope| {
            let _stop = SetOnDrop(&done);
            scope.spawn(|| {
                while !done.load(SeqCst) {
                    sender.send(&batch);
                    sender.drain();
                    thread::yield_now();
                }
            });
            while receiver.drain() == 0 {
                thread::yield_now();
            }
            if round % 2 == 0 {
                receiver.qp.control.modify(Transition::Reset).unwrap();
            } else {
                drop(receiver);
            }
            // SAFETY: the reset or drop has ended the adapter's use of the memory.
            unsafe { bytes(&mut memory) }.fill(0);
        });
        // SAFETY: as above.
        assert!(*unsafe { bytes(&mut memory) } == *vec![0; sender.memory.size()]);
    }
}

#[test]
fn held_sends_are_read_on_release() {
    let adapters = adapters::<2>();
    let [mut a, mut b] = adapters.each_ref().map(Node::new);
    let batch = a.batch_to(b.address());
    adapters[0].hold_sends();
    a.send(&batch);
    // SAFETY: the adapter is held, and nothing is sent to it.
    unsafe { bytes(&mut a.memory) }.fill(7);
    adapters[0].release_sends();
    assert_eq!(b.drain(), BATCH);
    // SAFETY: nothing more is sent.
    assert_eq!(unsafe { bytes(&mut b.memory) }[40..][..link::PAYLOAD as usize], [7; 2048]);
}
