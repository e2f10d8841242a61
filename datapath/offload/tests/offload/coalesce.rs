use offload::{Coalescer, Segmenter};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::packets::Packet;
use crate::{burst, cut, merge, merge_with, seeded};

type Change = fn(&mut Packet);

fn runs(packets: &[Vec<u8>]) -> Vec<Vec<usize>> {
    merge(packets).into_iter().map(|write| write.indices).collect()
}

fn run_lengths(packets: &[Vec<u8>]) -> Vec<usize> {
    runs(packets).iter().map(Vec::len).collect()
}

/// The runs of a burst in segments of 100 bytes, with segment `index` changed.
fn runs_with(burst: &Packet, index: usize, change: Change) -> Vec<Vec<usize>> {
    let mut segments = burst.segments(100);
    change(&mut segments[index]);
    runs(&segments.iter().map(Packet::bytes).collect::<Vec<_>>())
}

fn every_kind(payload_len: usize) -> [Packet; 4] {
    [(false, false), (true, false), (false, true), (true, true)]
        .map(|(ipv6, udp)| Packet::new(ipv6, udp, payload_len))
}

#[test]
fn a_packet_that_differs_in_ip_ends_the_run() {
    let changes: [(&str, Change); 4] = [
        ("DSCP", |packet| packet.traffic_class = 0x20),
        ("ECN", |packet| packet.traffic_class = 3),
        ("hop limit", |packet| packet.hop_limit = 63),
        ("options", |packet| packet.ip_options = 1),
    ];
    for burst in every_kind(300) {
        assert_eq!(runs_with(&burst, 1, |_| ()), [[0, 1, 2]]);
        for (name, change) in changes {
            assert_eq!(runs_with(&burst, 1, change), [[0], [1], [2]], "{name}");
        }
    }
    let [ipv4, ipv6, ..] = every_kind(300);
    assert_eq!(runs_with(&ipv4, 1, |packet| packet.dont_fragment = false), [[0], [1], [2]]);
    assert_eq!(runs_with(&ipv6, 1, |packet| packet.flow_label = 8), [[0], [1], [2]]);
}

#[test]
fn a_packet_that_differs_in_tcp_ends_the_run() {
    let changes: [(&str, Change); 8] = [
        ("sequence", |packet| packet.tcp.sequence_number += 1),
        ("acknowledgment", |packet| packet.tcp.acknowledgment_number += 1),
        ("window", |packet| packet.tcp.window_size += 1),
        ("ECE", |packet| packet.tcp.ece = true),
        ("AE", |packet| packet.tcp.ns = true),
        ("options", |packet| packet.tcp.set_options_raw(&[1; 12]).unwrap()),
        ("no options", |packet| packet.tcp.set_options_raw(&[]).unwrap()),
        ("no payload", |packet| packet.payload.clear()),
    ];
    for burst in &every_kind(300)[..2] {
        for (name, change) in changes {
            assert_eq!(runs_with(burst, 1, change), [[0], [1], [2]], "{name}");
        }
    }
}

#[test]
fn some_packets_never_merge_even_with_their_like() {
    let changes: [(&str, bool, Change); 7] = [
        ("SYN", false, |packet| packet.tcp.syn = true),
        ("RST", false, |packet| packet.tcp.rst = true),
        ("URG", false, |packet| packet.tcp.urg = true),
        ("CWR", false, |packet| packet.tcp.cwr = true),
        ("IP options", false, |packet| packet.ip_options = 1),
        ("to a DHCP server", true, |packet| packet.tcp.destination_port = 67),
        ("to a DHCP client", true, |packet| packet.tcp.destination_port = 68),
    ];
    for (name, udp, change) in changes {
        let mut segments = Packet::new(false, udp, 200).segments(100);
        segments.iter_mut().for_each(change);
        assert_eq!(runs(&[segments[0].bytes(), segments[1].bytes()]), [[0], [1]], "{name}");
    }
}

#[test]
fn fragments_padding_and_unchecked_udp_never_merge() {
    type Edit = fn(&mut Vec<u8>);
    // Each edit keeps both sums as they were, so that only the rule can be the cause.
    let edits: [(&str, Edit); 4] = [
        ("more fragments", |bytes| (bytes[6], bytes[8]) = (bytes[6] + 0x20, bytes[8] - 0x20)),
        ("padding", |bytes| bytes.extend([0xff, 0xfd])),
        ("UDP length", |bytes| (bytes[25], bytes[29]) = (bytes[25] - 1, bytes[29] + 1)),
        ("no checksum", |bytes| bytes[26..30].rotate_left(2)),
    ];
    let datagram = Packet { payload: vec![0; 100], ..Packet::new(false, true, 0) }.bytes();
    for (name, edit) in edits {
        let mut bytes = datagram.clone();
        edit(&mut bytes);
        assert_eq!(runs(&[bytes.clone(), bytes]), [[0], [1]], "{name}");
    }
    assert_eq!(runs(&[datagram.clone(), datagram]), [[0, 1]]);
}

#[test]
fn ids_must_be_consecutive_only_without_df() {
    let mut burst = Packet::new(false, false, 300);
    assert_eq!(runs_with(&burst, 1, |packet| packet.id = 7), [[0, 1, 2]]);
    burst.dont_fragment = false;
    assert_eq!(runs_with(&burst, 1, |packet| packet.id = 7), [[0], [1], [2]]);
}

#[test]
fn psh_fin_and_a_short_segment_are_the_last_of_their_run() {
    let [tcp, _, udp, _] = every_kind(400);
    assert_eq!(runs_with(&tcp, 1, |packet| packet.tcp.psh = true), [[0, 1], [2, 3]]);
    assert_eq!(runs_with(&tcp, 1, |packet| packet.tcp.fin = true), [[0, 1], [2, 3]]);
    assert_eq!(runs_with(&tcp, 0, |packet| packet.tcp.psh = true), [&[0][..], &[1, 2, 3]]);
    assert_eq!(runs_with(&udp, 1, |packet| packet.payload.truncate(99)), [[0, 1], [2, 3]]);
}

#[test]
fn a_longer_segment_starts_another_run() {
    let udp = Packet::new(false, true, 400);
    assert_eq!(runs_with(&udp, 2, |packet| packet.payload.push(0)), [[0, 1], [2, 3]]);
}

#[test]
fn another_flow_does_not_end_the_run() {
    let changes: [Change; 6] = [
        |packet| packet.source = 9,
        |packet| packet.destination = 9,
        |packet| packet.tcp.source_port = 9,
        |packet| packet.tcp.destination_port = 9,
        |packet| packet.udp = false,
        |packet| packet.ipv6 ^= true,
    ];
    for burst in &every_kind(300)[2..] {
        for change in changes {
            assert_eq!(runs_with(burst, 1, change), [&[0, 2][..], &[1]]);
        }
    }
}

#[test]
fn a_run_stops_at_64_packets_and_at_65535_bytes() {
    for burst in every_kind(1300) {
        assert_eq!(run_lengths(&burst.wire(10)), [64, 64, 2]);
    }
    let fits = Packet::new(false, false, 65_535 - 52);
    assert_eq!(run_lengths(&fits.wire(2000)), [33]);
    assert_eq!(run_lengths(&Packet::new(false, false, 65_536 - 52).wire(2000)), [32, 1]);
}

#[test]
fn udp_merges_only_if_the_kernel_takes_it() {
    let mut coalescer = Coalescer::new(1, false);
    let runs = every_kind(300).map(|burst| merge_with(&mut coalescer, &burst.wire(100)).len());
    assert_eq!(runs, [1, 1, 3, 3]);
}

proptest! {
    #![proptest_config(seeded(128))]

    #[test]
    fn coalescing_undoes_segmentation((packet, size) in burst()) {
        prop_assume!(packet.payload.len() > size);
        let (header, bytes) = packet.gso(size);
        let writes = merge(&cut(&Segmenter::new(&header, &bytes).unwrap(), &bytes));
        prop_assert_eq!(writes.len(), 1);
        prop_assert_eq!((writes[0].header, &writes[0].bytes), (header, &bytes));
    }

    #[test]
    fn a_corrupt_segment_never_merges(
        (packet, size) in burst(),
        (victim, byte) in any::<(Index, Index)>(),
        in_headers: bool,
        bit in 0..8_u8,
    ) {
        let mut packets = packet.wire(size);
        let victim = victim.index(packets.len());
        let len = if in_headers { packet.header_len() } else { packets[victim].len() };
        // No checksum covers the first 8 bytes of IPv6.
        let skip = if packet.ipv6 { 8 } else { 0 };
        packets[victim][skip + byte.index(len - skip)] ^= 1 << bit;
        prop_assert!(runs(&packets).contains(&vec![victim]));
    }

    #[test]
    fn interleaved_flows_keep_their_bytes_and_their_order(
        flows in 1..24_usize,
        arrivals in vec((any::<Index>(), 0..20), 1..200),
    ) {
        let flow = |number: usize| {
            let burst = Packet::new(number & 1 == 0, number & 2 == 0, 4000);
            Packet { source: u8::try_from(number).unwrap(), dont_fragment: false, ..burst }.segments(10).into_iter()
        };
        let mut senders: Vec<_> = (0..flows).map(flow).collect();
        let (mut owners, mut packets) = (Vec::new(), Vec::new());
        for (owner, oddity) in arrivals {
            let owner = owner.index(flows);
            let mut packet = senders[owner].nth(usize::from(oddity == 0)).unwrap();
            packet.tcp.psh = oddity == 1;
            packet.ip_options = u8::from(oddity == 2);
            owners.push(owner);
            packets.push(packet.bytes());
        }

        let mut delivered = Vec::new();
        for write in merge(&packets) {
            if write.header.is_gso() {
                let sent: Vec<_> = write.indices.iter().map(|&at| packets[at].clone()).collect();
                let segmenter = Segmenter::new(&write.header, &write.bytes).unwrap();
                prop_assert_eq!(cut(&segmenter, &write.bytes), sent);
            }
            delivered.extend(write.indices);
        }
        let mut arrived: Vec<_> = (0..packets.len()).collect();
        arrived.sort_by_key(|&at| owners[at]);
        delivered.sort_by_key(|&at| owners[at]);
        prop_assert_eq!(delivered, arrived);
    }
}
