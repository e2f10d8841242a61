#![no_main]

use etherparse::PacketBuilder;
use libfuzzer_sys::arbitrary::{self, Arbitrary};
use offload::{Coalescer, MAX_RUN, Run, Segmenter};

/// The next packet of one of four flows, perhaps damaged. Random bytes would never merge.
#[derive(Arbitrary, Debug)]
struct Arrival {
    is_v6: bool,
    is_udp: bool,
    payload_len: u8,
    damage: Option<(u8, u8)>,
    cut: Option<u8>,
    repair: bool,
}

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<Arrival>)| {
    let (udp, arrivals) = input;
    let mut sequences = [u32::MAX - 300; 4];
    let packets: Vec<_> = arrivals.iter().map(|arrival| arrival.build(&mut sequences)).collect();
    let mut coalescer = Coalescer::new(16, udp);
    packets.iter().enumerate().for_each(|(index, packet)| coalescer.push(index, 0, packet, false));

    let mut seen: Vec<_> = coalescer.runs().flat_map(|run| check(run, &packets)).collect();
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..packets.len()));
});

impl Arrival {
    fn build(&self, sequences: &mut [u32; 4]) -> Vec<u8> {
        let sequence = &mut sequences[usize::from(self.is_v6) * 2 + usize::from(self.is_udp)];
        let payload = vec![sequence.to_le_bytes()[0]; usize::from(self.payload_len).pow(2) / 16];
        let ip = match self.is_v6 {
            true => PacketBuilder::ipv6([1; 16], [2; 16], 64),
            false => PacketBuilder::ipv4([1; 4], [2; 4], 64),
        };
        let mut packet = Vec::new();
        match self.is_udp {
            true => ip.udp(1, 2).write(&mut packet, &payload),
            false => ip.tcp(1, 2, *sequence, 1000).ack(1).write(&mut packet, &payload),
        }
        .expect("the payload fits");
        *sequence = sequence.wrapping_add(payload.len().try_into().unwrap());

        if let Some((at, value)) = self.damage {
            let at = usize::from(at) % packet.len();
            packet[at] = value;
        }
        packet.truncate(self.cut.map_or(usize::MAX, usize::from));
        if self.repair { ipoibd_fuzz::repaired(&packet) } else { packet }
    }
}

/// Returns the indices of the run's packets.
fn check(run: Run, packets: &[Vec<u8>]) -> Vec<usize> {
    let members: Vec<_> = [run.first()].into_iter().chain(run.rest().map(|rest| rest.0)).collect();
    assert!(members.is_sorted() && members.len() <= MAX_RUN);
    let mut merged = packets[run.first()].clone();
    let header = run.finish(&mut merged);
    if members.len() == 1 {
        assert!(!header.is_gso() && merged == packets[run.first()]);
        return members;
    }
    run.rest().for_each(|(index, payload)| merged.extend(&packets[index][payload]));
    let segmenter = Segmenter::new(&header, &merged).expect("a run is a valid GSO packet");
    assert_eq!(segmenter.count(), members.len());
    let mut headers = vec![0; segmenter.header_len()];
    for (position, &index) in members.iter().enumerate() {
        let payload = segmenter.write_header(position, &mut headers).expect("the segment exists");
        assert_eq!(merged[payload], packets[index][headers.len()..]);
    }
    members
}
