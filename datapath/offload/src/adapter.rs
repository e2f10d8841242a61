//! Which checksums may be left to an adapter, and the packets that prove it.
//!
//! An adapter finds the checksum by reading the headers itself. So it is given only packets that
//! have the shape of a probe which it got right: TCP or UDP straight after a plain IP header, with
//! the sum of the pseudo-header in the checksum field.

use crate::VnetHeader;
use crate::checksum::Sum;
use crate::headers::{Layout, Transport, Version, get16, ipv4, ipv6, put16, tcp, udp};
use crate::vnet::ETHERNET_LEN;

const KINDS: [(Version, Transport, &str); 4] = [
    (Version::V4, Transport::Tcp, "tcp4"),
    (Version::V4, Transport::Udp, "udp4"),
    (Version::V6, Transport::Tcp, "tcp6"),
    (Version::V6, Transport::Udp, "udp6"),
];

/// The payload's length is odd, so that the adapter must pad the last word.
const PROBE_PAYLOAD: usize = 301;
/// The length of a TCP header with the timestamp option.
const PROBE_TCP_WORDS: u8 = 8;

/// The kinds of packet whose checksums an adapter fills in. The default is none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AdapterChecksums(pub u8);

impl AdapterChecksums {
    /// The kinds for which every one of the `probes` has `arrived` as it should.
    pub fn proven_by(probes: &[Probe], arrived: impl Fn(&[u8]) -> bool) -> Self {
        let kinds = |kinds, probe: &Probe| kinds | bit(&probe.layout);
        let failed = probes.iter().filter(|probe| !arrived(&probe.finished)).fold(0, kinds);
        Self(probes.iter().fold(0, kinds) & !failed)
    }

    /// Whether there is no such kind.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Some of `tcp4`, `udp4`, `tcp6` and `udp6`.
    pub fn names(self) -> impl Iterator<Item = &'static str> {
        (0..).zip(KINDS).filter(move |(n, _)| self.0 & 1 << n != 0).map(|(_, (.., name))| name)
    }

    /// Whether the adapter would do to `packet` just what [`crate::finish_checksum`] does.
    #[inline]
    pub fn can_finish(self, header: &VnetHeader, packet: &[u8]) -> bool {
        if self.is_empty() || !header.needs_checksum() {
            return false;
        }
        let Some((layout, len)) = Layout::parse(packet) else { return false };
        let start = layout.transport_start;
        // In a tunnel the unfinished checksum is an inner one, and the outer may be 0 on purpose.
        self.covers(&layout)
            && len == packet.len()
            && usize::from(header.csum_start) == ETHERNET_LEN + start
            && usize::from(header.csum_offset) == layout.transport.checksum_offset()
            && get16(packet, layout.checksum_field()) == layout.partial_checksum(packet, len)
            && (layout.transport == Transport::Tcp
                || usize::from(get16(packet, start + udp::LENGTH)) == len - start)
    }

    #[inline]
    pub(crate) fn covers(self, layout: &Layout) -> bool {
        self.0 & bit(layout) != 0 && !layout.has_ip_options()
    }
}

/// A kind's place in [`KINDS`].
#[inline]
fn bit(layout: &Layout) -> u8 {
    1 << (2 * u8::from(layout.version == Version::V6)
        + u8::from(layout.transport == Transport::Udp))
}

/// A packet with an unfinished checksum, to send through an adapter and back.
#[derive(Clone, Debug)]
pub struct Probe {
    layout: Layout,
    is_segment: bool,
    unfinished: Vec<u8>,
    finished: Vec<u8>,
}

impl Probe {
    /// For each kind, one that is sent like a lone packet and one that is sent like a segment.
    pub fn all() -> Vec<Self> {
        let both =
            |(version, transport, _)| [false, true].map(|s| Self::new(version, transport, s));
        KINDS.into_iter().flat_map(both).collect()
    }

    /// The pieces for the adapter to gather, of which the second may be empty.
    pub fn parts(&self) -> [&[u8]; 2] {
        let cut = if self.is_segment { self.layout.payload_start } else { self.unfinished.len() };
        self.unfinished.split_at(cut).into()
    }

    fn new(version: Version, transport: Transport, is_segment: bool) -> Self {
        let (mut packet, layout) = probe_headers(version, transport);
        packet.extend((1..=u8::MAX).cycle().take(PROBE_PAYLOAD));
        let len = packet.len();
        let field = layout.checksum_field();
        layout.set_length(&mut packet, len);
        let partial = layout.partial_checksum(&packet, len);
        put16(&mut packet, field, partial);
        let sum = |packet: &[u8]| Sum::of(&packet[layout.transport_start..]);
        if is_segment && transport == Transport::Udp {
            // This makes the checksum come to 0, which UDP must send as 0xffff (RFC 768).
            put16(&mut packet, layout.payload_start, 0);
            let rest = sum(&packet).checksum();
            put16(&mut packet, layout.payload_start, rest);
        }
        let mut finished = packet.clone();
        put16(&mut finished, field, sum(&packet).udp_checksum());
        Self { layout, is_segment, unfinished: packet, finished }
    }
}

/// Headers without lengths or checksums, between addresses for examples (RFC 5737 and 3849).
fn probe_headers(version: Version, transport: Transport) -> (Vec<u8>, Layout) {
    const HOPS: u8 = 64;
    const PORTS: [u8; 4] = [0xc0, 0, 0, 9];
    let protocol = transport as u8;
    let (mut packet, transport_start) = match version {
        Version::V4 => {
            let fixed = [0x45, 0, 0, 0, 0, 1, 0x40, 0, HOPS, protocol, 0, 0];
            ([&fixed[..], &[192, 0, 2, 1], &[192, 0, 2, 2]].concat(), ipv4::LEN)
        }
        Version::V6 => {
            let address = |host: u128| (0x2001_0db8 << 96 | host).to_be_bytes();
            let fixed = [0x60, 0, 0, 0, 0, 0, protocol, HOPS];
            ([&fixed[..], &address(1), &address(2)].concat(), ipv6::LEN)
        }
    };
    packet.extend(PORTS);
    if transport == Transport::Tcp {
        packet.resize(transport_start + usize::from(PROBE_TCP_WORDS) * 4, 0);
        packet[transport_start + tcp::DATA_OFFSET] = PROBE_TCP_WORDS << 4;
        packet[transport_start + tcp::FLAGS] = tcp::ACK;
    } else {
        packet.resize(transport_start + udp::LEN, 0);
    }
    let payload_start = packet.len();
    (packet, Layout { version, transport, transport_start, payload_start })
}
