//! Packets that exceed the link's MTU.

use etherparse::{Ipv4Header, Ipv4Slice};
use translate::ethernet;

use super::rig::*;

#[test]
fn a_large_packet_is_fragmented_unless_it_forbids_that() {
    let mut rig = Rig::new();
    let (peer, mut packet) =
        (rig.learn_peer(PEER, PEER_IP), udp([HOST_IP, PEER_IP], [1, 2], &[7; 5000]));
    rig.host_sends([HOST_MAC, peer], ethernet::IPV4, &packet);
    assert_eq!((rig.to_fabric.len(), rig.to_host.len(), rig.count("tx_over_mtu")), (0, 1, 1));

    let mut header =
        Ipv4Header { dont_fragment: false, ..Ipv4Header::from_slice(&packet).unwrap().0 };
    header.header_checksum = header.calc_header_checksum();
    packet[..20].copy_from_slice(&header.to_bytes());
    rig.host_sends([HOST_MAC, peer], ethernet::IPV4, &packet);
    let fragments: Vec<_> =
        rig.to_fabric.iter().map(|(_, own)| Ipv4Slice::from_slice(own).unwrap()).collect();
    let payloads: Vec<_> = fragments.iter().map(|own| own.payload().payload).collect();
    assert_eq!((payloads.len(), &payloads.concat()[..]), (3, &packet[20..]));
}
