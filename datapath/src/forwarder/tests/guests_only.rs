//! The guests may have the partition to themselves.

use translate::ethernet;
use wire::Mac;

use super::rig::*;
use crate::Host;

fn tenants(is_isolated: bool) -> Rig {
    let mut rig = Rig::new();
    rig.set_host(Host { is_isolated, ..Host::default() });
    rig.forwarder.set_guests_only(true);
    rig.add_guest(guest(7), GUEST_IP);
    rig.add_guest(guest(8), [10, 0, 0, 8]);
    rig
}

/// The MACs that get a peer's multicast.
fn receivers(rig: &mut Rig, ips: [[u8; 4]; 2], ports: [u16; 2]) -> Vec<Mac> {
    let packet = udp(ips, ports, b"");
    let whole = rig.peer_sends(PEER, true, ethernet::IPV4, &packet);
    rig.advance(0);
    rig.take_receivers(&packet).into_iter().chain(whole.map(|(to, _)| to.destination)).collect()
}

#[test]
fn nothing_leaves_the_host_and_no_unicast_reaches_it() {
    let mut rig = tenants(true);
    assert_eq!([HOST_IP, GUEST_IP].map(|ip| rig.receiver(OWN, ip)), [None, None]);
    let packet = udp([GUEST_IP, HOST_IP], [1, 2], b"");
    for macs in [[HOST_MAC, Mac::BROADCAST], [HOST_MAC, guest(7)], [guest(7), HOST_MAC]] {
        rig.host_sends(macs, ethernet::IPV4, &packet);
    }
    assert_eq!((rig.to_fabric.len(), rig.to_host.len()), (0, 0));
    assert_eq!((rig.count("rx_guests_only"), rig.count("tx_guests_only")), (2, 2));
}

#[test]
fn multicast_that_the_host_would_accept_is_copied_to_each_guest() {
    let mut rig = tenants(true);
    for ips in [[[0; 4], [255; 4]], [[0, 1, 2, 3], [255; 4]], [[0; 4], [224, 0, 0, 1]]] {
        assert_eq!(receivers(&mut rig, ips, [1, 2]), [guest(7), guest(8)], "{ips:?}");
    }
    assert_eq!(receivers(&mut rig, [PEER_IP, [255; 4]], [1, 2]), [Mac::BROADCAST]);
}

#[test]
fn a_host_that_does_not_filter_is_shown_no_multicast_at_all() {
    let (mut rig, group) = (tenants(false), [239, 1, 2, 3]);
    let report = igmp_v3(GUEST_IP, group);
    rig.host_sends([guest(7), Mac::of_group(group.into())], ethernet::IPV4, &report);
    assert_eq!(receivers(&mut rig, [PEER_IP, [255; 4]], [1, 2]), [guest(7), guest(8)]);
    assert_eq!(receivers(&mut rig, [PEER_IP, group], [1, 2]), [guest(7)]);

    let to_subnet = udp([PEER_IP, [10, 0, 0, 255]], [1, 2], b"");
    assert_eq!(rig.peer_sends(PEER, true, ethernet::IPV4, &to_subnet), None);
    rig.advance(0);
    assert_eq!(rig.take_receivers(&with_one_hop(&to_subnet)), [guest(7), guest(8)]);
}

#[test]
fn the_copies_that_wait_are_bounded() {
    let mut rig = tenants(true);
    for _ in 0..10_000 {
        rig.peer_sends(PEER, true, ethernet::IPV4, &udp([[0; 4], [255; 4]], [1, 2], b""));
    }
    assert_eq!(rig.count("rx_copies_full"), 10_000 - 8192);
}
