//! Telling a sender that its packet exceeds the link's MTU (RFC 1191; RFC 4443, 3.2).

use std::net::{Ipv4Addr, Ipv6Addr};

use etherparse::{Ipv6ExtensionSlice, Ipv6ExtensionsSlice};

use crate::ip::{IpFields, V4, V6};
use crate::numbers::protocol;

const HOP_LIMIT: u8 = 64;
const ICMP_HEADER_LEN: usize = 8;
/// An error quotes as much as fits in the size that every node accepts.
const MAX_QUOTE_V4: usize = 576 - V4::HEADER_LEN - ICMP_HEADER_LEN;
const MAX_QUOTE_V6: usize = 1280 - V6::HEADER_LEN - ICMP_HEADER_LEN;

/// Appends "fragmentation needed" or "packet too big" for `packet`, as if from its destination.
///
/// Returns false where IP forbids one (RFC 1812, 4.3.2.7; RFC 4443, 2.4): for ICMP errors, later
/// fragments, a source that is not one host, and IPv4 that is multicast or may be fragmented.
/// Only the caller can recognise a subnet's broadcast, by the frame's destination.
///
/// A group cannot be a source, so the error for IPv6 multicast comes from `unicast_source`.
pub fn too_big(packet: &[u8], mtu: usize, unicast_source: Ipv6Addr, out: &mut Vec<u8>) -> bool {
    if let Some(ip) = V4::parse(packet).ok().filter(may_answer_v4) {
        let [high, low] = u16::try_from(mtu).unwrap_or(u16::MAX).to_be_bytes();
        let quote = &packet[..MAX_QUOTE_V4.min(ip.header.len() + ip.payload.len())];
        let head = [3, 4, 0, 0, 0, 0, high, low];
        ip_fields(ip.destination, ip.source).write(protocol::ICMP, &[&head, quote], out);
        true
    } else if let Some(ip) = V6::parse(packet).ok().filter(may_answer_v6) {
        let source = if is_host_v6(ip.destination) { ip.destination } else { unicast_source };
        let mtu = u32::try_from(mtu).unwrap_or(u32::MAX).to_be_bytes();
        let quote = &packet[..MAX_QUOTE_V6.min(ip.header.len() + ip.payload.len())];
        ip_fields(source, ip.source).write(&[&[2, 0, 0, 0], &mtu, quote], out);
        true
    } else {
        false
    }
}

fn ip_fields<A>(source: A, destination: A) -> IpFields<A> {
    IpFields { source, destination, hop_limit: HOP_LIMIT, options: &[] }
}

fn may_answer_v4(ip: &V4) -> bool {
    // Echo, router discovery, timestamp, information, mask and extended echo. An unknown type may
    // be an error.
    let is_query = matches!(ip.payload, [0 | 8..=10 | 13..=18 | 42 | 43, ..]);
    ip.fragment & (V4::DONT_FRAGMENT | V4::OFFSET_MASK) == V4::DONT_FRAGMENT
        && (ip.protocol != protocol::ICMP || is_query)
        && is_host_v4(ip.source)
        && is_host_v4(ip.destination)
}

fn may_answer_v6(ip: &V6) -> bool {
    let Ok((extensions, upper, message)) =
        Ipv6ExtensionsSlice::from_slice(ip.next_header.into(), ip.payload)
    else {
        return false;
    };
    let is_later_fragment = extensions.into_iter().any(|extension| {
        matches!(extension, Ipv6ExtensionSlice::Fragment(at) if at.fragment_offset().value() != 0)
    });
    let is_error_or_redirect =
        upper.0 == protocol::ICMPV6 && matches!(message, [] | [0..=127 | 137, ..]);
    !is_later_fragment && !is_error_or_redirect && is_host_v6(ip.source)
}

fn is_host_v4(address: Ipv4Addr) -> bool {
    !(address.is_unspecified()
        || address.is_loopback()
        || address.is_multicast()
        || address.is_broadcast())
}

fn is_host_v6(address: Ipv6Addr) -> bool {
    !(address.is_unspecified() || address.is_loopback() || address.is_multicast())
}
