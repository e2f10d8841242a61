//! Internet checksums (RFC 1071), in wire order.
//!
//! Summing with the checksum field zeroed gives the field's value. Summing a finished packet
//! gives zero.

use std::net::{Ipv4Addr, Ipv6Addr};

use etherparse::checksum::Sum16BitWords;

use crate::numbers::protocol;
use crate::{Malformed, require, to_u16};

/// The checksum of bytes that have no pseudo-header: an IPv4 header, ICMP or IGMP.
pub fn plain(bytes: &[u8]) -> [u8; 2] {
    of(&[bytes])
}

pub fn udp(source: Ipv4Addr, destination: Ipv4Addr, datagram: &[u8]) -> [u8; 2] {
    let len = to_u16(datagram.len()).to_be_bytes();
    of(&[&source.octets(), &destination.octets(), &[0, protocol::UDP], &len, datagram])
}

pub fn icmpv6(source: Ipv6Addr, destination: Ipv6Addr, message: &[u8]) -> [u8; 2] {
    let len = u32::from(to_u16(message.len())).to_be_bytes();
    of(&[&source.octets(), &destination.octets(), &len, &[0, protocol::ICMPV6], message])
}

/// Checks the sum of a finished packet.
pub fn verify(sum: [u8; 2]) -> Result<(), Malformed> {
    require(sum == [0, 0], Malformed::Checksum)
}

/// Only the last part may have an odd length.
fn of(parts: &[&[u8]]) -> [u8; 2] {
    let sum = parts.iter().fold(Sum16BitWords::new(), |sum, part| sum.add_slice(part));
    sum.ones_complement().to_ne_bytes()
}
