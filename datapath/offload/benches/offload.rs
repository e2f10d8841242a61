//! The speed of each offload, with its input in cache.

#[path = "../tests/offload/packets.rs"]
mod packets;

use std::hint::black_box;

use divan::Bencher;
use divan::counter::BytesCount;
use offload::checksum::{IMPLEMENTATIONS, Sum};
use offload::{Coalescer, Segmenter};
use packets::Packet;

/// TCP's segment size over IPv4, with timestamps, at MTU 2044 and 4092.
const SEGMENT_SIZES: [usize; 2] = [1992, 4040];
const BURST: usize = 63_744;

fn main() {
    divan::main();
}

#[divan::bench(args = [20, 64, 128, 512, 2044, 4092])]
fn checksum(bencher: Bencher, len: usize) {
    let bytes = vec![0xa5; len];
    bencher.counter(BytesCount::new(len)).bench(|| Sum::of(black_box(&bytes)).checksum());
}

fn supported() -> impl Iterator<Item = &'static str> {
    IMPLEMENTATIONS.iter().filter(|(_, sum)| sum(&[]).is_some()).map(|(name, _)| *name)
}

#[divan::bench(args = supported())]
fn checksum_of_2044_bytes(bencher: Bencher, name: &str) {
    let (_, sum) = IMPLEMENTATIONS.iter().find(|(known, _)| *known == name).unwrap();
    let bytes = vec![0xa5; 2044];
    bencher.counter(BytesCount::of_slice(&bytes)).bench(|| sum(black_box(&bytes)));
}

#[divan::bench(args = SEGMENT_SIZES)]
fn segment(bencher: Bencher, size: usize) {
    let (header, packet) = Packet::new(false, false, BURST).gso(size);
    let mut out = [0; 128];
    bencher.counter(BytesCount::new(BURST)).bench_local(|| {
        let segmenter = Segmenter::new(&header, black_box(&packet)).unwrap();
        for index in 0..segmenter.count() {
            black_box(segmenter.write_header(index, black_box(&mut out)));
        }
    });
}

#[divan::bench(args = SEGMENT_SIZES)]
fn coalesce(bencher: Bencher, size: usize) {
    coalesce_batch(bencher, &Packet::new(false, false, BURST).wire(size));
}

#[divan::bench(args = [1, 8, 64])]
fn coalesce_small_udp_flows(bencher: Bencher, flows: u8) {
    let datagram = |at| Packet { source: at % flows, ..Packet::new(false, true, 64) }.bytes();
    coalesce_batch(bencher, &(0..64).map(datagram).collect::<Vec<_>>());
}

fn coalesce_batch(bencher: Bencher, packets: &[Vec<u8>]) {
    let mut coalescer = Coalescer::new(packets.len(), true);
    let mut first = packets[0].clone();
    let bytes = BytesCount::new(packets.iter().map(Vec::len).sum::<usize>());
    bencher.counter(bytes).counter(packets.len()).bench_local(|| {
        coalescer.clear();
        for (index, packet) in packets.iter().enumerate() {
            coalescer.push(index, 0, black_box(packet), false);
        }
        for run in coalescer.runs() {
            black_box((run.finish(&mut first), run.rest().last()));
        }
    });
}
