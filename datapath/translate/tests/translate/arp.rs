use std::net::Ipv4Addr;

use ipoib_translate::Malformed;
use ipoib_translate::arp::{Arp, Operation};
use wire::{LinkAddr, Mac};

use crate::support::{GUID_1, GUID_2, MAC, appended, captured, hex};

const IP_1: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 1);
const IP_2: Ipv4Addr = Ipv4Addr::new(10, 0, 0, 2);
const REQUEST: &str = "0001 0800 06 04 0001 021122334455 0a000001 000000000000 0a000002";

fn request<H>(sender: H) -> Arp<H> {
    Arp { operation: Operation::Request, sender, sender_ip: IP_1, target: None, target_ip: IP_2 }
}

#[test]
fn reads_and_writes_what_linux_sends() {
    let packets = captured("arp-path-icmp");
    let (host_1, host_2) = (packets[0].sender(GUID_1), packets[1].sender(GUID_2));
    let reply = Arp {
        operation: Operation::Reply,
        sender: host_2,
        sender_ip: IP_2,
        target: Some(host_1),
        target_ip: IP_1,
    };
    for (arp, captured) in [request(host_1), reply].into_iter().zip(packets) {
        assert_eq!(Arp::parse(&captured.packet), Ok(arp));
        let mut expected = captured.packet;
        // Linux sets the connected-mode flag, which we never do.
        expected[8] = 0;
        expected[32] = 0;
        assert_eq!(appended(|out| arp.write(out)).1, expected);
    }
}

#[test]
fn ethernet_form_follows_rfc_826_and_may_be_padded() {
    assert_eq!(appended(|out| request(MAC).write(out)).1, hex(REQUEST));
    assert_eq!(Arp::parse(&[hex(REQUEST), vec![0; 18]].concat()), Ok(request(MAC)));
}

#[test]
fn a_requests_target_means_nothing() {
    let mut packet = hex(REQUEST);
    packet[18..24].fill(0xff);
    assert_eq!(Arp::<Mac>::parse(&packet).unwrap().target, None);
    packet[7] = 2;
    assert_eq!(Arp::parse(&packet).unwrap().target, Some(Mac::BROADCAST));
    packet[18..24].fill(0);
    assert_eq!(Arp::<Mac>::parse(&packet).unwrap().target, None);
}

#[test]
fn tells_probes_and_announcements() {
    let kind = |arp: Arp<Mac>| (arp.is_probe(), arp.is_gratuitous());
    assert_eq!(kind(request(MAC)), (false, false));
    assert_eq!(kind(Arp { sender_ip: Ipv4Addr::UNSPECIFIED, ..request(MAC) }), (true, false));
    assert_eq!(kind(Arp { target_ip: IP_1, ..request(MAC) }), (false, true));
}

#[test]
fn refuses_other_links_and_operations_and_short_packets() {
    let packet = hex(REQUEST);
    assert_eq!(Arp::<LinkAddr>::parse(&packet), Err(Malformed::Invalid));
    for at in 0..8 {
        let mut damaged = packet.clone();
        damaged[at] ^= 0x02;
        assert_eq!(Arp::<Mac>::parse(&damaged), Err(Malformed::Invalid), "byte {at}");
    }
    for len in 0..packet.len() {
        assert_eq!(Arp::<Mac>::parse(&packet[..len]), Err(Malformed::Truncated));
    }
}

#[test]
fn a_reverse_request_has_the_layout_of_rfc_903() {
    let (mac, mut packet) = (wire::Mac([0x52, 0x54, 0, 1, 2, 3]), Vec::new());
    ipoib_translate::arp::write_reverse_request(mac, &mut packet);
    assert_eq!(packet, hex("0001 0800 06 04 0003 525400010203 00000000 525400010203 00000000"));
    let senders = [28, 13].map(|len| ipoib_translate::arp::reverse_requester(&packet[..len]));
    assert_eq!(senders, [Some(mac), None]);
}
