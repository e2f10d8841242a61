//! The offloads against plain twins and etherparse.

mod adapter;
mod checksum;
mod coalesce;
mod garbage;
mod packets;
mod segment;

use offload::{Coalescer, Segmenter, VnetHeader};
use packets::Packet;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn seeded(cases: u32) -> ProptestConfig {
    let rng_seed = RngSeed::Fixed(4391);
    ProptestConfig { cases, rng_seed, failure_persistence: None, ..ProptestConfig::default() }
}

prop_compose! {
    /// A burst whose segments can all merge, and its segment size.
    fn burst()(
        (ipv6, udp, dont_fragment, psh, fin) in any::<(bool, bool, bool, bool, bool)>(),
        size in prop_oneof![1..100_usize, 100..=4052_usize],
        hundredths in 100..6400_usize,
        id in prop_oneof![any::<u16>(), 65_500..=u16::MAX],
        sequence in prop_oneof![any::<u32>(), u32::MAX - 5000..=u32::MAX],
        traffic_class: u8,
        option_words in 0..=10_usize,
    ) -> (Packet, usize) {
        let len = (size * hundredths / 100).min(65_400);
        let mut packet = Packet { id, dont_fragment, traffic_class, ..Packet::new(ipv6, udp, len) };
        packet.tcp.sequence_number = sequence;
        packet.tcp.psh = psh;
        packet.tcp.fin = fin;
        packet.tcp.set_options_raw(&vec![1; option_words * 4]).unwrap();
        (packet, size)
    }
}

/// The packets that a sender would put on the wire.
fn cut(segmenter: &Segmenter, packet: &[u8]) -> Vec<Vec<u8>> {
    let segment = |index| {
        let mut bytes = vec![0xa5; segmenter.header_len()];
        let payload = segmenter.write_header(index, &mut bytes).unwrap();
        bytes.extend(&packet[payload]);
        bytes
    };
    (0..segmenter.count()).map(segment).collect()
}

/// What a receiver would write to the TAP for one run.
#[derive(Debug)]
struct Write {
    indices: Vec<usize>,
    header: VnetHeader,
    bytes: Vec<u8>,
}

fn merge_with(coalescer: &mut Coalescer, packets: &[Vec<u8>]) -> Vec<Write> {
    coalescer.clear();
    for (index, packet) in packets.iter().enumerate() {
        coalescer.push(index, 0, packet, false);
    }
    let write = |run: offload::Run| {
        let mut bytes = packets[run.first()].clone();
        let header = run.finish(&mut bytes);
        let mut indices = vec![run.first()];
        for (index, payload) in run.rest() {
            indices.push(index);
            bytes.extend(&packets[index][payload]);
        }
        assert_eq!(indices.len(), run.packets());
        if run.packets() == 1 {
            assert_eq!((header, &bytes), (VnetHeader::default(), &packets[run.first()]));
        }
        Write { indices, header, bytes }
    };
    coalescer.runs().map(write).collect()
}

fn merge(packets: &[Vec<u8>]) -> Vec<Write> {
    merge_with(&mut Coalescer::new(packets.len(), true), packets)
}
