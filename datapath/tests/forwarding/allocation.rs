//! Steady-state forwarding does not allocate.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use etherparse::PacketBuilder;
use ipoib_datapath::{Command, Counter};
use offload::VnetHeader;
use translate::ethernet;
use wire::Mac;

use crate::rig::{HOST_IP, PEER_IP, Rig, super_packet, udp_to_peer, wait_until};

const ROUNDS: u64 = 100;
const STARTUP_QUERIES: usize = 4;

thread_local! {
    static ALLOCATIONS: Cell<u64> = const { Cell::new(0) };
}

struct Counting;

// SAFETY: every call goes to the system's allocator unchanged, and counting does not allocate.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Reads the packet thread's count on that thread. The reading itself allocates a fixed amount.
fn allocations(rig: &Rig) -> u64 {
    let count = Arc::new(AtomicU64::new(0));
    let reply = Arc::clone(&count);
    rig.thread
        .send(Command::Stats(Box::new(move |_| reply.store(ALLOCATIONS.get(), Ordering::SeqCst))));
    wait_until(|| count.load(Ordering::SeqCst) > 0);
    count.load(Ordering::SeqCst)
}

fn exchange(rig: &mut Rig, peer: Mac) {
    let (offloads, frame) = super_packet(peer, 32, 2000);
    rig.host_sends(offloads, &frame);
    rig.host_sends(VnetHeader::default(), &udp_to_peer(peer, b"small"));
    for _ in 0..33 {
        rig.datagram_for_peer();
    }

    // Segments pile up while the thread is held, so that it has a batch to coalesce.
    rig.while_paused(|| {
        for segment in 0..8 {
            let mut packet = Vec::new();
            let builder =
                PacketBuilder::ipv4(PEER_IP, HOST_IP, 64).tcp(2, 1, segment * 1000, 512).ack(1);
            builder.write(&mut packet, &[7; 1000]).unwrap();
            rig.peer_sends(ethernet::IPV4, &packet);
        }
    });
    let mut received = 0;
    while received < 8000 {
        received += rig.frame_for_host().1.len() - 40;
    }
}

#[test]
fn forwarding_does_not_allocate() {
    let mut rig = Rig::new();
    let peer = rig.connect();
    exchange(&mut rig, peer);
    // These are the last work that a new link has, apart from forwarding.
    rig.await_queries(STARTUP_QUERIES);
    let mut allocations_during = |work: &mut dyn FnMut(&mut Rig)| {
        let before = allocations(&rig);
        work(&mut rig);
        allocations(&rig) - before
    };
    let one_query = allocations_during(&mut |_| {});
    let all_rounds = allocations_during(&mut |rig| (0..ROUNDS).for_each(|_| exchange(rig, peer)));
    // Each round pauses the worker with one `Command::Stats`.
    assert_eq!(all_rounds, (1 + ROUNDS) * one_query);
    assert!(rig.stats().counters[Counter::RxSuperPackets] >= ROUNDS);
}
