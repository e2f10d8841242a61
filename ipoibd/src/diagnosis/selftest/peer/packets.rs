//! The datagrams that resolve and ping a peer, each with its IPoIB header.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use etherparse::PacketBuilder;
use translate::arp::{Arp, Operation};
use translate::{ethernet, ndp};
use wire::{LinkAddr, Mac, ipoib};

const HOP_LIMIT: u8 = 64;
const ICMP_HEADER_LEN: usize = 8;

/// From the unspecified address it is a probe, from which the peer learns nothing (RFC 5227, 2.1.1).
pub fn arp_request(sender: LinkAddr, sender_ip: Ipv4Addr, target_ip: Ipv4Addr) -> Vec<u8> {
    let mut datagram = ipoib::header(ethernet::ARP).to_vec();
    let operation = Operation::Request;
    Arp { operation, sender, sender_ip, target: None, target_ip }.write(&mut datagram);
    datagram
}

/// The interface that says in `datagram` that it has `ip`.
pub fn arp_replier(datagram: &[u8], ip: Ipv4Addr) -> Option<LinkAddr> {
    let arp = Arp::<LinkAddr>::parse(packet(datagram, ethernet::ARP)?).ok()?;
    Some(arp.sender).filter(|sender| arp.sender_ip == ip && sender.is_unicast())
}

pub fn solicitation(sender: LinkAddr, source: Ipv6Addr, target: Ipv6Addr) -> Vec<u8> {
    let mut on_ethernet = Vec::new();
    ndp::solicitation(source, target, Mac::default(), &mut on_ethernet);
    let mut datagram = ipoib::header(ethernet::IPV6).to_vec();
    if let Ok(message) = ndp::Message::<Mac>::parse(&on_ethernet, None) {
        message.rewrite(Some(sender), usize::MAX, &mut datagram);
    }
    datagram
}

/// The interface that `datagram` advertises for `target`.
pub fn advertised(datagram: &[u8], target: Ipv6Addr) -> Option<LinkAddr> {
    let message = ndp::Message::<LinkAddr>::parse(packet(datagram, ethernet::IPV6)?, None).ok()?;
    let is_answer =
        (message.kind, message.target) == (ndp::Kind::NeighbourAdvertisement, Some(target));
    message.address.filter(|address| is_answer && address.is_unicast())
}

fn packet(datagram: &[u8], wanted: u16) -> Option<&[u8]> {
    let (ether_type, packet) = ipoib::split_header(datagram).ok()?;
    (ether_type == wanted).then_some(packet)
}

/// One ping, which its random payload tells from all others.
pub struct Echo {
    ends: (IpAddr, IpAddr),
    payload: Vec<u8>,
}

impl Echo {
    /// `len` is that of the IP packet.
    pub fn new(source: IpAddr, target: IpAddr, len: usize) -> Self {
        let header_len = if target.is_ipv4() { 20 } else { 40 };
        let mut payload = vec![0; len - header_len - ICMP_HEADER_LEN];
        fastrand::fill(&mut payload);
        Self { ends: (source, target), payload }
    }

    pub fn request(&self) -> Vec<u8> {
        let mut datagram = Vec::new();
        let id = fastrand::u16(..);
        // Only a payload of 64 KiB could not be written.
        match self.ends {
            (IpAddr::V4(source), IpAddr::V4(target)) => {
                datagram.extend(ipoib::header(ethernet::IPV4));
                let ip = PacketBuilder::ipv4(source.octets(), target.octets(), HOP_LIMIT);
                ip.icmpv4_echo_request(id, 1).write(&mut datagram, &self.payload).ok();
            }
            (IpAddr::V6(source), IpAddr::V6(target)) => {
                datagram.extend(ipoib::header(ethernet::IPV6));
                let ip = PacketBuilder::ipv6(source.octets(), target.octets(), HOP_LIMIT);
                ip.icmpv6_echo_request(id, 1).write(&mut datagram, &self.payload).ok();
            }
            _ => {}
        }
        datagram
    }

    /// A peer whose interface has a lower MTU replies in fragments, and then the first one counts.
    pub fn is_answered_by(&self, datagram: &[u8]) -> bool {
        const IPV6_FRAGMENT: u8 = 44;
        let (icmp, reply_type) = match ipoib::split_header(datagram) {
            Ok((ethernet::IPV4, packet @ [first, ..])) => {
                (packet.get(usize::from(first & 0x0f) * 4..), 0)
            }
            Ok((ethernet::IPV6, packet)) if packet.get(6) == Some(&IPV6_FRAGMENT) => {
                (packet.get(48..), 129)
            }
            Ok((ethernet::IPV6, packet)) => (packet.get(40..), 129),
            _ => return false,
        };
        icmp.and_then(|icmp| icmp.split_at_checked(ICMP_HEADER_LEN)).is_some_and(
            |(header, data)| {
                header[0] == reply_type && data.len() >= 16 && self.payload.starts_with(data)
            },
        )
    }
}
