//! What the software fabric alone can carry, in batches of 2048-byte datagrams.

#[path = "../tests/link/mod.rs"]
mod link;

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use divan::Bencher;
use divan::counter::BytesCount;
use ib_fabric_soft::{AdapterConfig, Subnet};
use link::{BATCH, DEPTH, Node, PAYLOAD};

const BATCHES: usize = 256;
const BYTES: usize = BATCHES * BATCH * PAYLOAD as usize;

fn main() {
    divan::main();
}

fn nodes() -> [Node; 2] {
    let subnet = Subnet::default();
    [(); 2].map(|()| Node::new(&subnet.add_adapter(AdapterConfig::default())))
}

#[divan::bench]
fn one_thread(bencher: Bencher) {
    let [mut sender, mut receiver] = nodes();
    let batch = sender.batch_to(receiver.address());
    bencher.counter(BytesCount::new(BYTES)).bench_local(|| {
        for _ in 0..BATCHES {
            sender.send(&batch);
            assert_eq!(sender.drain() + receiver.drain(), BATCH);
        }
    });
}

/// The sender waits for free buffers, so that every byte counted is delivered.
#[divan::bench]
fn two_threads(bencher: Bencher) {
    let [mut sender, mut receiver] = nodes();
    let batch = sender.batch_to(receiver.address());
    let (in_flight, done) = (AtomicUsize::new(0), AtomicBool::new(false));
    thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(SeqCst) {
                in_flight.fetch_sub(receiver.drain(), SeqCst);
                thread::yield_now();
            }
        });
        bencher.counter(BytesCount::new(BYTES)).bench_local(|| {
            for _ in 0..BATCHES {
                while in_flight.load(SeqCst) + BATCH > DEPTH {
                    thread::yield_now();
                }
                in_flight.fetch_add(BATCH, SeqCst);
                sender.send(&batch);
                sender.drain();
            }
        });
        done.store(true, SeqCst);
    });
}
