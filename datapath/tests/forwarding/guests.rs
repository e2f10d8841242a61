//! Inbound unicast finds its MAC by its IP destination.

use offload::VnetHeader;
use translate::arp::{Arp, Operation};
use translate::ethernet;
use wire::Mac;

use crate::rig::{HOST_MAC, Rig, udp_from_peer, wait_until};

const GUEST_IP: [u8; 4] = [10, 0, 0, 7];

#[test]
fn a_silent_guest_is_searched_for_while_the_host_gets_its_packet() {
    let rig = Rig::new();
    rig.peer_sends(ethernet::IPV4, &udp_from_peer(GUEST_IP, b"first"));
    assert_eq!(rig.frame_for_host().0.destination, HOST_MAC);
    let search = Arp::<Mac>::parse(&rig.frame_for_host().1).unwrap();
    assert!(!search.is_probe() && search.target_ip.octets() == GUEST_IP);

    let guest = Mac([2, 0, 0, 0, 0, 7]);
    let header =
        ethernet::Header { destination: search.sender, source: guest, ether_type: ethernet::ARP };
    let mut frame = header.to_bytes().to_vec();
    let (sender_ip, target, target_ip) = (search.target_ip, Some(search.sender), search.sender_ip);
    Arp { operation: Operation::Reply, sender: guest, sender_ip, target, target_ip }
        .write(&mut frame);
    rig.host_sends(VnetHeader::default(), &frame);
    wait_until(|| rig.stats().tables.contains(&("guest_addresses", 1)));
    rig.peer_sends(ethernet::IPV4, &udp_from_peer(GUEST_IP, b"second"));
    assert_eq!(rig.frame_for_host().0.destination, guest);
}
