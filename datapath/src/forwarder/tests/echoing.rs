//! What is echoed comes back as it was sent.

use translate::arp::Arp;
use translate::{FlaggedLinkAddr, ethernet};
use wire::Mac;

use super::rig::*;

/// Where an IPoIB ARP packet has its two link-layer addresses (RFC 4391, 9.2).
const SENDER: std::ops::Range<usize> = 8..28;
const TARGET: std::ops::Range<usize> = 32..52;

#[test]
fn a_reply_names_the_asker_with_all_twenty_bytes_of_its_request() {
    let mut rig = Rig::new();
    for flags in [0x80, 0xc0, 0x00] {
        let request = arp_request(FlaggedLinkAddr { flags, address: PEER }, PEER_IP, HOST_IP);
        let peer = rig.peer_sends(PEER, true, ethernet::ARP, &request).unwrap().0.source;
        rig.host_sends(
            [HOST_MAC, peer],
            ethernet::ARP,
            &arp_reply(HOST_MAC, HOST_IP, peer, PEER_IP),
        );
        let (to, reply) = rig.to_fabric.pop().unwrap();
        assert_eq!((to, &reply[TARGET], reply[TARGET.start]), (PEER, &request[SENDER], flags));
        // We offer no connected mode, whatever the asker does.
        assert_eq!(reply[SENDER.start], 0);
    }
}

#[test]
fn a_reply_reaches_the_station_that_asked_in_whichever_name_it_did() {
    let mut rig = Rig::new();
    for (requester, name) in
        [(HOST_MAC, HOST_IP), (HOST_MAC, [192, 0, 2, 1]), (GUEST_MAC, [0; 4]), (GUEST_MAC, HOST_IP)]
    {
        rig.host_sends(
            [requester, Mac::BROADCAST],
            ethernet::ARP,
            &arp_request(requester, name, PEER_IP),
        );
        let asker = rig.take_arp()[0].1.sender;
        let reply = arp_reply(PEER, PEER_IP, asker, name);
        let (header, reply) = rig.peer_sends_to(PEER, Some(asker), ethernet::ARP, &reply).unwrap();
        let target = Arp::<Mac>::parse(&reply).unwrap().target;
        assert_eq!((header.destination, target), (requester, Some(requester)), "{name:?}");
    }
}
