//! Where the fields of a TCP or UDP packet are (RFC 791, 8200, 9293 and 768).

use std::ops::Range;

use crate::checksum::Sum;

pub mod ipv4 {
    pub const LEN: usize = 20;
    pub const TOTAL_LENGTH: usize = 2;
    pub const ID: usize = 4;
    pub const FRAGMENT: usize = 6;
    pub const PROTOCOL: usize = 9;
    pub const CHECKSUM: usize = 10;
    pub const ADDRESSES: usize = 12;
    pub const DONT_FRAGMENT: u16 = 0x4000;
    pub const MORE_FRAGMENTS_AND_OFFSET: u16 = 0x3fff;
}

pub mod ipv6 {
    pub const LEN: usize = 40;
    pub const PAYLOAD_LENGTH: usize = 4;
    pub const NEXT_HEADER: usize = 6;
    pub const ADDRESSES: usize = 8;
    /// Hop-by-hop options, routing and destination options: those that each segment repeats.
    pub const EXTENSIONS: [u8; 3] = [0, 43, 60];
}

pub mod tcp {
    pub const LEN: usize = 20;
    pub const SEQUENCE: usize = 4;
    pub const ACKNOWLEDGMENT: usize = 8;
    pub const DATA_OFFSET: usize = 12;
    pub const FLAGS: usize = 13;
    pub const WINDOW: usize = 14;
    pub const CHECKSUM: usize = 16;
    pub const URGENT_POINTER: usize = 18;
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const PSH: u8 = 0x08;
    pub const ACK: u8 = 0x10;
    pub const URG: u8 = 0x20;
    pub const CWR: u8 = 0x80;
    /// The flags that only the last segment of a burst has.
    pub const LAST_ONLY: u8 = FIN | PSH;
}

pub mod udp {
    pub const LEN: usize = 8;
    pub const DESTINATION_PORT: usize = 2;
    pub const LENGTH: usize = 4;
    pub const CHECKSUM: usize = 6;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Version {
    V4,
    V6,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Transport {
    Tcp = 6,
    Udp = 17,
}

impl Transport {
    pub fn checksum_offset(self) -> usize {
        match self {
            Self::Tcp => tcp::CHECKSUM,
            Self::Udp => udp::CHECKSUM,
        }
    }
}

/// The shape of a packet's headers. Its methods take bytes that hold at least those headers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub version: Version,
    pub transport: Transport,
    pub transport_start: usize,
    pub payload_start: usize,
}

impl Layout {
    /// The layout and IP length of a whole, unfragmented TCP or UDP packet.
    #[inline]
    pub fn parse(packet: &[u8]) -> Option<(Self, usize)> {
        let (version, (protocol, transport_start, len)) = match packet.first()? >> 4 {
            4 => (Version::V4, parse_ipv4(packet)?),
            6 => (Version::V6, parse_ipv6(packet)?),
            _ => return None,
        };
        let segment = packet.get(transport_start..len)?;
        let (transport, header_len) = if protocol == Transport::Tcp as u8 {
            let header_len = usize::from(segment.get(tcp::DATA_OFFSET)? >> 4) * 4;
            (header_len >= tcp::LEN).then_some((Transport::Tcp, header_len))?
        } else {
            (protocol == Transport::Udp as u8).then_some((Transport::Udp, udp::LEN))?
        };
        let payload_start = transport_start + header_len;
        (payload_start <= len)
            .then_some((Self { version, transport, transport_start, payload_start }, len))
    }

    /// Where the source and destination addresses are.
    #[inline]
    pub fn addresses(&self) -> Range<usize> {
        match self.version {
            Version::V4 => ipv4::ADDRESSES..ipv4::LEN,
            Version::V6 => ipv6::ADDRESSES..ipv6::LEN,
        }
    }

    /// Whether there are IPv4 options or IPv6 extension headers.
    #[inline]
    pub fn has_ip_options(&self) -> bool {
        self.transport_start != self.addresses().end
    }

    /// Where the transport checksum is.
    #[inline]
    pub fn checksum_field(&self) -> usize {
        self.transport_start + self.transport.checksum_offset()
    }

    /// The sum of the pseudo-header without its length.
    #[inline]
    pub fn pseudo_header(&self, headers: &[u8]) -> Sum {
        Sum::of(&headers[self.addresses()]) + Sum::word(self.transport as u16)
    }

    /// The pseudo-header's length, for a packet of `len` bytes.
    #[inline]
    pub fn pseudo_length(&self, len: usize) -> Sum {
        Sum::word(low16(len - self.transport_start))
    }

    /// What the checksum field holds while it is unfinished, in a packet of `len` bytes.
    #[inline]
    pub fn partial_checksum(&self, headers: &[u8], len: usize) -> u16 {
        (self.pseudo_header(headers) + self.pseudo_length(len)).fold()
    }

    /// Makes the length fields say `len`, and renews the IPv4 header checksum.
    #[inline]
    pub fn set_length(&self, headers: &mut [u8], len: usize) {
        match self.version {
            Version::V4 => {
                put16(headers, ipv4::TOTAL_LENGTH, low16(len));
                put16(headers, ipv4::CHECKSUM, 0);
                let checksum = Sum::of(&headers[..self.transport_start]).checksum();
                put16(headers, ipv4::CHECKSUM, checksum);
            }
            Version::V6 => put16(headers, ipv6::PAYLOAD_LENGTH, low16(len - ipv6::LEN)),
        }
        if self.transport == Transport::Udp {
            put16(headers, self.transport_start + udp::LENGTH, low16(len - self.transport_start));
        }
    }
}

/// Gives the protocol, where it starts and where the packet ends.
#[inline]
fn parse_ipv4(packet: &[u8]) -> Option<(u8, usize, usize)> {
    let header = packet.get(..ipv4::LEN)?;
    let header_len = usize::from(header[0] & 0xf) * 4;
    let is_fragment = get16(header, ipv4::FRAGMENT) & ipv4::MORE_FRAGMENTS_AND_OFFSET != 0;
    (header_len >= ipv4::LEN && !is_fragment)
        .then(|| (header[ipv4::PROTOCOL], header_len, get16(header, ipv4::TOTAL_LENGTH).into()))
}

/// Gives the protocol, where it starts and where the packet ends.
#[inline]
fn parse_ipv6(packet: &[u8]) -> Option<(u8, usize, usize)> {
    let header = packet.get(..ipv6::LEN)?;
    let mut protocol = header[ipv6::NEXT_HEADER];
    let mut start = ipv6::LEN;
    while ipv6::EXTENSIONS.contains(&protocol) {
        let &[next, units] = packet.get(start..)?.first_chunk()?;
        protocol = next;
        start += (usize::from(units) + 1) * 8;
    }
    Some((protocol, start, ipv6::LEN + usize::from(get16(header, ipv6::PAYLOAD_LENGTH))))
}

/// A length within an IP packet, which fits, or a count for a field that wraps.
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "only these bits go on the wire")]
pub fn low16(value: usize) -> u16 {
    value as u16
}

/// A distance between sequence numbers, which wrap (RFC 9293, 3.4).
#[inline]
#[expect(clippy::cast_possible_truncation, reason = "only these bits go on the wire")]
pub fn low32(value: usize) -> u32 {
    value as u32
}

#[inline]
pub fn get16(bytes: &[u8], at: usize) -> u16 {
    u16::from_be_bytes([bytes[at], bytes[at + 1]])
}

#[inline]
pub fn get32(bytes: &[u8], at: usize) -> u32 {
    let field = &bytes[at..at + 4];
    u32::from_be_bytes([field[0], field[1], field[2], field[3]])
}

#[inline]
pub fn put16(bytes: &mut [u8], at: usize, value: u16) {
    bytes[at..at + 2].copy_from_slice(&value.to_be_bytes());
}

#[inline]
pub fn put32(bytes: &mut [u8], at: usize, value: u32) {
    bytes[at..at + 4].copy_from_slice(&value.to_be_bytes());
}
