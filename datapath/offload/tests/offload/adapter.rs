use etherparse::{NetHeaders, PacketHeaders, TransportHeader};
use offload::{AdapterChecksums, Coalescer, Probe, Segmenter, VnetHeader};
use proptest::prelude::*;

use crate::packets::Packet;
use crate::{burst, cut, seeded};

/// What an honest adapter makes of a packet, by etherparse's sums.
fn filled(packet: &[u8]) -> Vec<u8> {
    let headers = PacketHeaders::from_ip_slice(packet).unwrap();
    let (net, mut transport) = (headers.net.unwrap(), headers.transport.unwrap());
    let payload = headers.payload.slice();
    match &net {
        NetHeaders::Ipv4(ip, _) => {
            assert_eq!(ip.header_checksum, ip.calc_header_checksum());
            transport.update_checksum_ipv4(ip, payload).unwrap();
        }
        net => transport.update_checksum_ipv6(net.ipv6_ref().unwrap().0, payload).unwrap(),
    }
    let mut bytes = packet[..net.header_len()].to_vec();
    transport.write(&mut bytes).unwrap();
    [&bytes, payload].concat()
}

fn verdict_on(adapter: impl Fn(Vec<u8>) -> Option<Vec<u8>>) -> AdapterChecksums {
    let probes = Probe::all();
    let back: Vec<_> = probes.iter().filter_map(|probe| adapter(probe.parts().concat())).collect();
    AdapterChecksums::proven_by(&probes, |wanted| back.iter().any(|packet| packet == wanted))
}

fn honest() -> AdapterChecksums {
    verdict_on(|packet| Some(filled(&packet)))
}

fn ipv4_only() -> AdapterChecksums {
    verdict_on(|packet| Some(if packet[0] >> 4 == 4 { filled(&packet) } else { packet }))
}

#[test]
fn only_the_kinds_that_come_back_right_are_proven() {
    let names = |verdict: AdapterChecksums| verdict.names().collect::<Vec<_>>().join(" ");
    assert_eq!(names(honest()), "tcp4 udp4 tcp6 udp6");
    assert_eq!(names(ipv4_only()), "tcp4 udp4");
    assert_eq!(names(verdict_on(Some)), "");
    assert_eq!(names(verdict_on(|_| None)), "");

    let sends_zero_as_zero = |packet: Vec<u8>| {
        let mut packet = filled(&packet);
        let headers = PacketHeaders::from_ip_slice(&packet).unwrap();
        let field = headers.net.unwrap().header_len() + 6;
        if matches!(headers.transport, Some(TransportHeader::Udp(udp)) if udp.checksum == 0xffff) {
            packet[field..field + 2].fill(0);
        }
        Some(packet)
    };
    assert_eq!(names(verdict_on(sends_zero_as_zero)), "tcp4 tcp6");
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn segments_are_left_unfinished_only_for_an_adapter_that_can_finish_them(
        (mut packet, size) in burst(),
        ip_options in 0..=1_u8,
    ) {
        packet.ip_options = ip_options;
        let (header, bytes) = packet.gso(size);
        let segmenter = Segmenter::new(&header, &bytes).unwrap().for_adapter(ipv4_only());
        prop_assert_eq!(segmenter.leaves_checksums(), !packet.ipv6 && ip_options == 0);
        let expected = match segmenter.leaves_checksums() {
            true => packet.segments(size).iter().map(|own| own.unfinished().1).collect(),
            false => packet.wire(size),
        };
        prop_assert_eq!(cut(&segmenter, &bytes), expected);
    }
}

#[test]
fn a_lone_packet_is_left_only_if_it_has_the_shape_of_a_probe() {
    type Change = fn(&mut VnetHeader, &mut Vec<u8>);
    let can_finish = |adapter: AdapterChecksums, packet: &Packet, change: Change| {
        let (mut header, mut bytes) = packet.unfinished();
        change(&mut header, &mut bytes);
        adapter.can_finish(&header, &bytes)
    };
    for (ipv6, udp) in [(false, false), (true, false), (false, true), (true, true)] {
        let packet = Packet::new(ipv6, udp, 999);
        assert!(can_finish(honest(), &packet, |_, _| ()));
        assert_eq!(can_finish(ipv4_only(), &packet, |_, _| ()), !ipv6);
        assert!(!can_finish(honest(), &Packet { ip_options: 1, ..packet }, |_, _| ()));
    }
    let changes: [(&str, Change); 8] = [
        ("finished already", |header, _| header.flags = 0),
        ("a tunnel", |header, _| header.csum_start += 50),
        ("another field", |header, _| header.csum_offset = 16),
        ("no pseudo-header", |_, bytes| bytes[26..28].fill(0)),
        ("a fragment", |_, bytes| bytes[6] |= 0x20),
        ("a short UDP length", |_, bytes| bytes[25] -= 1),
        ("padded", |_, bytes| bytes.push(1)),
        ("cut off", |_, bytes| bytes.truncate(25)),
    ];
    for (name, change) in changes {
        assert!(!can_finish(honest(), &Packet::new(false, true, 999), change), "{name}");
    }
}

#[test]
fn only_a_packet_that_the_adapter_has_verified_merges_unchecked() {
    let mut packets = Packet::new(false, false, 300).wire(100);
    packets.iter_mut().for_each(|packet| packet[99] ^= 1);
    let run_lengths = |verified: [bool; 3]| {
        let mut coalescer = Coalescer::new(3, true);
        for (index, packet) in packets.iter().enumerate() {
            coalescer.push(index, 0, packet, verified[index]);
        }
        coalescer.runs().map(|run| run.packets()).collect::<Vec<_>>()
    };
    assert_eq!(run_lengths([true, true, true]), [3]);
    assert_eq!(run_lengths([true, true, false]), [2, 1]);
    assert_eq!(run_lengths([false, true, true]), [1, 2]);
}
