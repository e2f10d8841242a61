//! DHCP is translated for those behind the TAP, and left alone where it only passes through.

use translate::ethernet;
use wire::Mac;

use super::rig::*;

const FAR_CLIENT: [u8; 4] = [192, 168, 1, 9];
const FAR_SERVER: [u8; 4] = [192, 168, 1, 2];
const FAR_MAC: [u8; 6] = [2, 0, 0, 0, 1, 9];

/// A renewal as RFC 2131, 2 lays it out. Without a MAC it has the form of RFC 4390, 2.1.
fn renewal(ends: [[u8; 4]; 2], client: [u8; 4], mac: Option<[u8; 6]>) -> Vec<u8> {
    let mut bootp = vec![0; 236];
    bootp[..3].copy_from_slice(if mac.is_some() { &[1, 1, 6] } else { &[1, 32, 0] });
    bootp[12..16].copy_from_slice(&client);
    bootp[28..34].copy_from_slice(&mac.unwrap_or_default());
    bootp.extend([99, 130, 83, 99, 53, 1, 3, 61, 3, 0, 1, 2, 255]);
    udp(ends, [68, 67], &bootp)
}

#[test]
fn only_a_renewal_of_a_station_behind_the_tap_is_translated_on_its_way_out() {
    let mut rig = Rig::new();
    let peer = rig.learn_peer(PEER, PEER_IP);
    rig.host_sends([GUEST_MAC, peer], ethernet::IPV4, &udp([FAR_CLIENT, PEER_IP], [1, 2], b""));
    for (case, sender, source, client, mac, is_untouched) in [
        ("routed by the host", HOST_MAC, FAR_CLIENT, FAR_CLIENT, FAR_MAC, true),
        ("masqueraded by the host", HOST_MAC, HOST_IP, FAR_CLIENT, FAR_MAC, true),
        ("routed by a guest", GUEST_MAC, FAR_CLIENT, FAR_CLIENT, FAR_MAC, true),
        ("the host's own", HOST_MAC, HOST_IP, HOST_IP, HOST_MAC.0, false),
        ("the host's, with an earlier MAC", HOST_MAC, HOST_IP, HOST_IP, FAR_MAC, false),
        ("an unknown guest's", GUEST_MAC, GUEST_IP, GUEST_IP, GUEST_MAC.0, false),
    ] {
        let packet = renewal([source, PEER_IP], client, Some(mac));
        rig.host_sends([sender, peer], ethernet::IPV4, &packet);
        assert_eq!(rig.to_fabric.pop().unwrap().1 == packet, is_untouched, "{case}");
    }
}

#[test]
fn only_a_renewal_for_a_server_behind_the_tap_is_translated_on_its_way_in() {
    let mut rig = Rig::new();
    for (server, to_group, destination, is_untouched) in [
        (FAR_SERVER, false, HOST_MAC, true),
        (HOST_IP, false, HOST_MAC, false),
        ([255; 4], true, Mac::BROADCAST, false),
    ] {
        let packet = renewal([PEER_IP, server], PEER_IP, None);
        let (header, delivered) = rig.peer_sends(PEER, to_group, ethernet::IPV4, &packet).unwrap();
        assert_eq!(
            (header.destination, delivered == packet),
            (destination, is_untouched),
            "{server:?}"
        );
    }
}

/// An ipvlan shares the host's MAC, and gets unicast only for the addresses that it has.
#[test]
fn a_broadcast_reply_stays_a_broadcast_for_the_hosts_mac_alone() {
    for (client, destination) in [(HOST_MAC, Mac::BROADCAST), (GUEST_MAC, GUEST_MAC)] {
        let mut rig = Rig::new();
        let request = renewal([[0; 4], [255; 4]], [0; 4], Some(client.0));
        rig.host_sends([client, Mac::BROADCAST], ethernet::IPV4, &request);
        let mut bootp = rig.to_fabric.pop().unwrap().1.split_off(28);
        bootp[0] = 2;
        let reply = udp([PEER_IP, [255; 4]], [67, 68], &bootp);
        let (header, reply) = rig.peer_sends(PEER, true, ethernet::IPV4, &reply).unwrap();
        assert_eq!((header.destination, &reply[56..62]), (destination, &client.0[..]));
    }
}
