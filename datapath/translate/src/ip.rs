//! What the packet loop needs to know about every IP packet, and the headers of those made here.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use crate::numbers::port::{DHCP_CLIENT, DHCP_SERVER};
use crate::numbers::protocol;
use crate::{Malformed, checksum, ethernet, field, require, to_u8, to_u16, word};

/// Which translation a packet needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// None.
    Data,
    /// ICMPv6 types 133 to 137, for [`crate::ndp`].
    NeighbourDiscovery,
    /// IGMP, or MLD behind a hop-by-hop header, for [`crate::membership`]. Queries count too.
    Membership,
    /// Unfragmented UDP between a DHCP client and a server or relay, for [`crate::dhcp`].
    Dhcp,
}

/// The addresses, length and kind of an IP packet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    /// Who sent it.
    pub source: IpAddr,
    /// Whom it is for.
    pub destination: IpAddr,
    /// Its length with the IP header. The slice holds at least this much; the rest is padding.
    pub len: usize,
    /// Which translation it needs.
    pub kind: Kind,
}

impl Summary {
    /// Reads the headers and verifies no checksum. An EtherType other than IP's is invalid.
    #[inline]
    pub fn parse(ether_type: u16, packet: &[u8]) -> Result<Self, Malformed> {
        match ether_type {
            ethernet::IPV4 => V4::parse(packet).map(|ip| Self {
                source: ip.source.into(),
                destination: ip.destination.into(),
                len: ip.header.len() + ip.payload.len(),
                kind: ip.kind(),
            }),
            ethernet::IPV6 => V6::parse(packet).map(|ip| Self {
                source: ip.source.into(),
                destination: ip.destination.into(),
                len: V6::HEADER_LEN + ip.payload.len(),
                kind: ip.kind(),
            }),
            _ => Err(Malformed::Invalid),
        }
    }
}

/// An IPv4 packet whose lengths hold.
pub(crate) struct V4<'a> {
    pub source: Ipv4Addr,
    pub destination: Ipv4Addr,
    pub protocol: u8,
    /// The flags and the fragment offset.
    pub fragment: u16,
    pub header: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> V4<'a> {
    pub const HEADER_LEN: usize = 20;
    pub const DESTINATION: usize = 16;
    pub const DONT_FRAGMENT: u16 = 0x4000;
    pub const OFFSET_MASK: u16 = 0x1fff;
    pub const MORE_FRAGMENTS: u16 = 0x2000;

    #[inline]
    pub fn parse(packet: &'a [u8]) -> Result<Self, Malformed> {
        let fixed: &[u8; V4::HEADER_LEN] = packet.first_chunk().ok_or(Malformed::Truncated)?;
        require(matches!(fixed[0], 0x45..=0x4f), Malformed::Invalid)?;
        let packet = packet.get(..word(fixed, 2)?.into()).ok_or(Malformed::Truncated)?;
        let header_len = usize::from(fixed[0] & 0x0f) * 4;
        let (header, payload) = packet.split_at_checked(header_len).ok_or(Malformed::Invalid)?;
        Ok(Self {
            source: field(fixed, 12)?.into(),
            destination: field(fixed, Self::DESTINATION)?.into(),
            protocol: fixed[9],
            fragment: word(fixed, 6)?,
            header,
            payload,
        })
    }

    /// Reads a packet that must be of `kind`, and verifies its header's checksum.
    pub fn verified(packet: &'a [u8], kind: Kind) -> Result<Self, Malformed> {
        let ip = Self::parse(packet)?;
        require(ip.kind() == kind, Malformed::Invalid)?;
        checksum::verify(checksum::plain(ip.header))?;
        Ok(ip)
    }

    #[inline]
    fn kind(&self) -> Kind {
        let is_whole = self.fragment & (Self::MORE_FRAGMENTS | Self::OFFSET_MASK) == 0;
        match (self.protocol, self.payload) {
            (protocol::IGMP, _) if is_whole => Kind::Membership,
            (
                protocol::UDP,
                [0, DHCP_CLIENT, 0, DHCP_SERVER, ..] | [0, DHCP_SERVER, 0, DHCP_CLIENT, ..],
            ) if is_whole => Kind::Dhcp,
            _ => Kind::Data,
        }
    }

    /// Sets the total length and the header's checksum of a packet that was built here.
    pub fn finish(packet: &mut [u8]) {
        let len = to_u16(packet.len());
        packet[2..4].copy_from_slice(&len.to_be_bytes());
        packet[10..12].fill(0);
        let sum = checksum::plain(&packet[..usize::from(packet[0] & 0x0f) * 4]);
        packet[10..12].copy_from_slice(&sum);
    }
}

/// Gives an IPv4 packet for a subnet's broadcast address a time to live of 1, and leaves any other
/// broadcast or multicast alone.
///
/// A router outside that subnet would forward the packet if it came in a unicast frame.
pub fn confine_broadcast(packet: &mut [u8]) {
    let Ok(V4 { destination, header, payload, .. }) = V4::parse(packet) else { return };
    let len = header.len() + payload.len();
    let is_intact = checksum::verify(checksum::plain(header)).is_ok();
    if is_intact && !destination.is_multicast() && !destination.is_broadcast() {
        packet[8] = 1;
        V4::finish(&mut packet[..len]);
    }
}

/// An IPv6 packet whose length holds.
pub(crate) struct V6<'a> {
    pub source: Ipv6Addr,
    pub destination: Ipv6Addr,
    pub next_header: u8,
    pub hop_limit: u8,
    pub header: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> V6<'a> {
    pub const HEADER_LEN: usize = 40;

    #[inline]
    pub fn parse(packet: &'a [u8]) -> Result<Self, Malformed> {
        let (header, rest) =
            packet.split_first_chunk::<{ V6::HEADER_LEN }>().ok_or(Malformed::Truncated)?;
        require(header[0] >> 4 == 6, Malformed::Invalid)?;
        Ok(Self {
            source: field(header, 8)?.into(),
            destination: field(header, 24)?.into(),
            next_header: header[6],
            hop_limit: header[7],
            header,
            payload: rest.get(..word(header, 4)?.into()).ok_or(Malformed::Truncated)?,
        })
    }

    #[inline]
    fn kind(&self) -> Kind {
        match (self.next_header, self.payload) {
            (protocol::ICMPV6, [133..=137, ..]) => Kind::NeighbourDiscovery,
            _ if self.mld().is_some() => Kind::Membership,
            _ => Kind::Data,
        }
    }

    /// The MLD message behind the hop-by-hop header, if there is one.
    #[inline]
    pub fn mld(&self) -> Option<&'a [u8]> {
        let (protocol::HOP_BY_HOP, &[protocol::ICMPV6, units, ..]) =
            (self.next_header, self.payload)
        else {
            return None;
        };
        let message = self.payload.get((usize::from(units) + 1) * 8..)?;
        matches!(message, [130..=132 | 143, ..]).then_some(message)
    }
}

/// The header fields of an ICMP, IGMP or ICMPv6 packet that is made here.
pub(crate) struct IpFields<A> {
    pub source: A,
    pub destination: A,
    pub hop_limit: u8,
    /// IPv4's options, or a whole IPv6 hop-by-hop header. May be empty.
    pub options: &'static [u8],
}

impl IpFields<Ipv4Addr> {
    const INTERNETWORK_CONTROL: u8 = 0xc0;

    /// Appends a packet whose message is `parts`, with zeros at 2 for its checksum.
    pub fn write(&self, protocol: u8, parts: &[&[u8]], out: &mut Vec<u8>) {
        let start = out.len();
        let header_len = V4::HEADER_LEN + self.options.len();
        out.extend([0x40 | to_u8(header_len / 4), Self::INTERNETWORK_CONTROL, 0, 0, 0, 0]);
        out.extend(V4::DONT_FRAGMENT.to_be_bytes());
        out.extend([self.hop_limit, protocol, 0, 0]);
        out.extend(self.source.octets());
        out.extend(self.destination.octets());
        out.extend(self.options);
        out.extend(parts.iter().copied().flatten());
        let message = &mut out[start + header_len..];
        let sum = checksum::plain(message);
        message[2..4].copy_from_slice(&sum);
        V4::finish(&mut out[start..]);
    }
}

impl IpFields<Ipv6Addr> {
    /// Appends a packet whose ICMPv6 message is `parts`.
    pub fn write(&self, parts: &[&[u8]], out: &mut Vec<u8>) {
        let start = out.len();
        let next = if self.options.is_empty() { protocol::ICMPV6 } else { protocol::HOP_BY_HOP };
        out.extend([0x60, 0, 0, 0, 0, 0, next, self.hop_limit]);
        out.extend(self.source.octets());
        out.extend(self.destination.octets());
        out.extend(self.options);
        out.extend(parts.iter().copied().flatten());
        self.finish(&mut out[start..]);
    }

    /// Sets the payload length and the ICMPv6 checksum of a packet that has this envelope.
    pub fn finish(&self, packet: &mut [u8]) {
        let payload_len = to_u16(packet.len() - V6::HEADER_LEN);
        packet[4..6].copy_from_slice(&payload_len.to_be_bytes());
        let message = &mut packet[V6::HEADER_LEN + self.options.len()..];
        message[2..4].fill(0);
        let sum = checksum::icmpv6(self.source, self.destination, message);
        message[2..4].copy_from_slice(&sum);
    }
}
