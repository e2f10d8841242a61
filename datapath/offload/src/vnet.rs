//! The virtio-net header, which precedes every frame on a TAP with offloads.

use zerocopy::{FromBytes, IntoBytes, transmute};

use crate::Malformed;
use crate::checksum::Sum;
use crate::headers::{Transport, put16};

/// The header's offsets count from the Ethernet header, which is this long.
pub(crate) const ETHERNET_LEN: usize = 14;

/// `struct virtio_net_hdr` (Virtio 1.2, 5.1.6), in native byte order. The default asks for nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes)]
#[repr(C)]
pub struct VnetHeader {
    /// [`Self::NEEDS_CSUM`], or not.
    pub flags: u8,
    /// One of the `GSO_` values, or 0 for an ordinary packet.
    pub gso_type: u8,
    /// The length of all headers; only a hint.
    pub hdr_len: u16,
    /// The payload length of each segment but the last.
    pub gso_size: u16,
    /// Where the checksummed bytes start in the Ethernet frame.
    pub csum_start: u16,
    /// Where the checksum field is, from `csum_start`.
    pub csum_offset: u16,
}

impl VnetHeader {
    /// The header's length in bytes.
    pub const LEN: usize = 10;
    /// The checksum field holds only the sum of the pseudo-header.
    pub const NEEDS_CSUM: u8 = 1;
    /// TCP over IPv4.
    pub const GSO_TCPV4: u8 = 1;
    /// TCP over IPv6.
    pub const GSO_TCPV6: u8 = 4;
    /// UDP datagrams over either version.
    pub const GSO_UDP_L4: u8 = 5;
    /// Added to a TCP type when the packet has CWR set.
    pub const GSO_ECN: u8 = 0x80;

    /// Reads the header.
    #[inline]
    pub fn parse(bytes: &[u8; Self::LEN]) -> Self {
        transmute!(*bytes)
    }

    /// Writes the header.
    #[inline]
    pub fn to_bytes(self) -> [u8; Self::LEN] {
        transmute!(self)
    }

    /// Whether the packet stands for several, and so needs a [`Segmenter`](crate::Segmenter).
    #[inline]
    pub fn is_gso(&self) -> bool {
        self.gso_type != 0
    }

    /// Whether a checksum is unfinished.
    #[inline]
    pub fn needs_checksum(&self) -> bool {
        self.flags & Self::NEEDS_CSUM != 0
    }
}

/// Completes the checksum of a packet that is not GSO, if its header asks for that.
#[inline]
pub fn finish_checksum(header: &VnetHeader, packet: &mut [u8]) -> Result<(), Malformed> {
    if !header.needs_checksum() {
        return Ok(());
    }
    let start = usize::from(header.csum_start).checked_sub(ETHERNET_LEN).ok_or(Malformed)?;
    let field = usize::from(header.csum_offset);
    let covered = packet.get_mut(start..).ok_or(Malformed)?;
    if field + 2 > covered.len() {
        return Err(Malformed);
    }
    // The offset tells UDP from TCP even inside a tunnel, where the outer IP header cannot.
    let is_udp = field == Transport::Udp.checksum_offset();
    let sum = Sum::of(covered);
    put16(covered, field, if is_udp { sum.udp_checksum() } else { sum.checksum() });
    Ok(())
}
