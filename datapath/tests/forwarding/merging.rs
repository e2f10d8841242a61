//! Received segments are merged as far as the host allows, and arrive in any case.

use etherparse::PacketBuilder;
use ipoib_datapath::Counter;
use translate::ethernet;

use crate::rig::{HOST_IP, PEER_IP, Rig};

/// Has the node receive eight segments of 1400 bytes in one batch.
fn receive_run(rig: &Rig) -> Vec<Vec<u8>> {
    let segment = |number: u8| {
        let builder =
            PacketBuilder::ipv4(PEER_IP, HOST_IP, 64).tcp(1, 2, 1400 * u32::from(number), 512);
        let mut packet = Vec::new();
        builder.ack(1).write(&mut packet, &[number; 1400]).unwrap();
        packet
    };
    let segments: Vec<_> = (0..8).map(segment).collect();
    rig.while_paused(|| segments.iter().for_each(|packet| rig.peer_sends(ethernet::IPV4, packet)));
    segments
}

#[test]
fn no_merged_packet_is_longer_than_the_host_allows() {
    let rig = Rig::new();
    for (limit, segments) in [(65_536, 8), (6000, 4), (0, 1)] {
        rig.tap.set_merge_limit(limit);
        receive_run(&rig);
        (0..8 / segments)
            .for_each(|_| assert_eq!(rig.frame_for_host().1.len(), 40 + segments * 1400));
    }
}

#[test]
fn the_parts_of_a_refused_packet_are_written_as_they_came() {
    let rig = Rig::new();
    rig.await_queries(4);
    // A socket refuses a datagram that exceeds its buffer, and the kernel doubles this size.
    socket2::SockRef::from(&*rig.tap).set_send_buffer_size(5000).unwrap();
    let segments = receive_run(&rig);
    assert_eq!([(); 2].map(|()| rig.frame_for_host().1), segments[..2]);
    assert_eq!(rig.stats().counters[Counter::RxSuperPackets], 0);
}
