//! Cuts a GSO packet into packets for the wire.

use std::ops::Range;

use crate::checksum::Sum;
use crate::headers::{
    Layout, Transport, Version, get16, get32, ipv4, low16, low32, put16, put32, tcp,
};
use crate::vnet::ETHERNET_LEN;
use crate::{AdapterChecksums, Malformed, VnetHeader};

/// The segments of one GSO packet: each is a new header and a slice of the packet's payload.
///
/// Segments can be written in any order, and making a `Segmenter` reads only the headers, so a
/// sender whose queue is full can make another later and carry on.
#[derive(Clone, Copy, Debug)]
pub struct Segmenter<'a> {
    packet: &'a [u8],
    layout: Layout,
    segment_size: usize,
    count: usize,
    pseudo_header: Sum,
    leaves_checksums: bool,
}

impl<'a> Segmenter<'a> {
    /// Checks that `packet` is what `header` says: TCP or UDP, whole and not a fragment.
    pub fn new(header: &VnetHeader, packet: &'a [u8]) -> Result<Self, Malformed> {
        let (layout, len) = Layout::parse(packet).ok_or(Malformed)?;
        let segment_size = usize::from(header.gso_size);
        // In a tunnel the checksum starts further in, and the inner headers would need cutting too.
        let is_tunnel = header.needs_checksum()
            && usize::from(header.csum_start) != ETHERNET_LEN + layout.transport_start;
        if header.gso_type & !VnetHeader::GSO_ECN != gso_type(&layout)
            || segment_size == 0
            || is_tunnel
        {
            return Err(Malformed);
        }
        let pseudo_header = if layout.has_ip_options() && header.needs_checksum() {
            // With a source route the sum covers the final destination, which the sender knew.
            Sum::word(get16(packet, layout.checksum_field())) - layout.pseudo_length(len)
        } else {
            layout.pseudo_header(packet)
        };
        let count = (len - layout.payload_start).div_ceil(segment_size).max(1);
        Ok(Self {
            packet: &packet[..len],
            layout,
            segment_size,
            count,
            pseudo_header,
            leaves_checksums: false,
        })
    }

    /// Leaves the segments' TCP or UDP checksums to an adapter, if it can fill them in.
    #[inline]
    #[must_use]
    pub fn for_adapter(self, adapter: AdapterChecksums) -> Self {
        Self { leaves_checksums: adapter.covers(&self.layout), ..self }
    }

    /// Whether the segments must be sent with a request to fill in their checksums.
    #[inline]
    pub fn leaves_checksums(&self) -> bool {
        self.leaves_checksums
    }

    /// The number of segments; at least 1.
    #[inline]
    pub fn count(&self) -> usize {
        self.count
    }

    /// The length of each segment's IP and transport headers. Extension headers can make it large.
    #[inline]
    pub fn header_len(&self) -> usize {
        self.layout.payload_start
    }

    /// The IP length of the largest segment, which is the first.
    #[inline]
    pub fn largest_packet(&self) -> usize {
        self.packet.len().min(self.header_len() + self.segment_size)
    }

    /// Writes the headers of segment `index` to the start of `out`, and returns where in
    /// the packet its payload is.
    ///
    /// Returns `None` if there is no such segment or `out` is shorter than [`Self::header_len`].
    #[inline]
    pub fn write_header(&self, index: usize, out: &mut [u8]) -> Option<Range<usize>> {
        let layout = &self.layout;
        let out = out.get_mut(..self.header_len()).filter(|_| index < self.count)?;
        let start = out.len() + index * self.segment_size;
        let payload = start..self.packet.len().min(start + self.segment_size);
        let len = out.len() + payload.len();

        out.copy_from_slice(&self.packet[..out.len()]);
        if layout.version == Version::V4 {
            put16(out, ipv4::ID, get16(self.packet, ipv4::ID).wrapping_add(low16(index)));
        }
        if layout.transport == Transport::Tcp {
            self.advance_tcp(index, &mut out[layout.transport_start..]);
        }
        put16(out, layout.checksum_field(), 0);
        layout.set_length(out, len);

        let partial = self.pseudo_header + layout.pseudo_length(len);
        let sum = || {
            Sum::of(&self.packet[payload.clone()])
                + Sum::of(&out[layout.transport_start..])
                + partial
        };
        let checksum = match layout.transport {
            _ if self.leaves_checksums => partial.fold(),
            Transport::Tcp => sum().checksum(),
            Transport::Udp => sum().udp_checksum(),
        };
        put16(out, layout.checksum_field(), checksum);
        Some(payload)
    }

    #[inline]
    fn advance_tcp(&self, index: usize, header: &mut [u8]) {
        let sent = low32(index * self.segment_size);
        put32(header, tcp::SEQUENCE, get32(header, tcp::SEQUENCE).wrapping_add(sent));
        if index > 0 {
            header[tcp::FLAGS] &= !tcp::CWR;
        }
        if index + 1 < self.count {
            header[tcp::FLAGS] &= !tcp::LAST_ONLY;
        }
    }
}

/// What the virtio-net header calls a GSO packet with this layout.
pub(crate) fn gso_type(layout: &Layout) -> u8 {
    match (layout.transport, layout.version) {
        (Transport::Tcp, Version::V4) => VnetHeader::GSO_TCPV4,
        (Transport::Tcp, Version::V6) => VnetHeader::GSO_TCPV6,
        (Transport::Udp, _) => VnetHeader::GSO_UDP_L4,
    }
}
