//! Which packets may merge: only those that segmenting the merged packet would reproduce.

use std::ops::Range;

use crate::checksum::Sum;
use crate::headers::{
    Layout, Transport, Version, get16, get32, ipv4, ipv6, low16, low32, tcp, udp,
};

/// The most packets in one run: the kernel's limit for UDP.
pub const MAX_RUN: usize = 64;

/// An IPv6 header and a TCP header full of options.
pub const MAX_HEADERS: usize = ipv6::LEN + 60;
pub const MAX_IP_LENGTH: usize = u16::MAX as usize;
const PORTS_LEN: usize = 4;
/// DHCP programs read packet sockets, which would see a run as one datagram.
const DHCP_PORTS: [u16; 2] = [67, 68];

/// A TCP or UDP packet with no IP options.
pub struct Candidate<'a> {
    packet: &'a [u8],
    pub layout: Layout,
    ip_length: usize,
    /// Whether the adapter has found its checksums correct.
    pub is_verified: bool,
}

impl<'a> Candidate<'a> {
    #[inline]
    pub fn parse(packet: &'a [u8]) -> Option<Self> {
        let (layout, ip_length) = Layout::parse(packet)?;
        (!layout.has_ip_options()).then_some(Self { packet, layout, ip_length, is_verified: false })
    }

    pub fn len(&self) -> usize {
        self.packet.len()
    }

    /// Whether it could be part of a run, if its checksums hold.
    #[inline]
    pub fn is_mergeable(&self, merge_udp: bool) -> bool {
        let is_padded = self.len() != self.ip_length;
        if is_padded || self.payload_len() == 0 || self.len() > MAX_IP_LENGTH {
            return false;
        }
        let segment = self.segment();
        match self.layout.transport {
            Transport::Tcp => {
                segment[tcp::FLAGS] & (tcp::SYN | tcp::RST | tcp::URG | tcp::CWR) == 0
            }
            Transport::Udp => {
                merge_udp
                    && get16(segment, udp::CHECKSUM) != 0
                    && usize::from(get16(segment, udp::LENGTH)) == segment.len()
                    && !DHCP_PORTS.contains(&get16(segment, udp::DESTINATION_PORT))
            }
        }
    }

    /// Whether nothing may follow it in a run.
    pub fn is_last(&self) -> bool {
        self.last_flags() != 0
    }

    #[inline]
    pub fn checksums_hold(&self) -> bool {
        if self.is_verified {
            return true;
        }
        let layout = &self.layout;
        if layout.version == Version::V4 && Sum::of(&self.packet[..ipv4::LEN]).checksum() != 0 {
            return false;
        }
        // The pseudo-header's addresses lie just before the segment, so one pass covers both.
        let sum = Sum::of(&self.packet[layout.addresses().start..])
            + Sum::word(layout.transport as u16)
            + layout.pseudo_length(self.len());
        sum.checksum() == 0
    }

    pub fn segment(&self) -> &'a [u8] {
        &self.packet[self.layout.transport_start..]
    }

    fn payload_len(&self) -> usize {
        self.len() - self.layout.payload_start
    }

    fn last_flags(&self) -> u8 {
        match self.layout.transport {
            Transport::Tcp => self.segment()[tcp::FLAGS] & tcp::LAST_ONLY,
            Transport::Udp => 0,
        }
    }
}

/// What a run of several packets adds up to.
#[derive(Clone, Copy, Debug)]
pub struct Merged {
    pub layout: Layout,
    pub packets: usize,
    pub len: usize,
    pub segment_size: usize,
    pub last_flags: u8,
}

/// A run that can still grow: a copy of its first headers, and its totals.
#[derive(Debug)]
pub struct Flow {
    headers: [u8; MAX_HEADERS],
    totals: Merged,
}

impl Flow {
    #[inline]
    pub fn starting_with(first: &Candidate) -> Self {
        let layout = first.layout;
        let mut headers = [0; MAX_HEADERS];
        headers[..layout.payload_start].copy_from_slice(&first.packet[..layout.payload_start]);
        let len = first.len();
        let segment_size = first.payload_len();
        Self { headers, totals: Merged { layout, packets: 1, len, segment_size, last_flags: 0 } }
    }

    /// Whether `next` has this flow's protocol, addresses and ports.
    #[inline]
    pub fn owns(&self, next: &Candidate) -> bool {
        let layout = &self.totals.layout;
        (layout.version, layout.transport) == (next.layout.version, next.layout.transport)
            && match layout.version {
                Version::V4 => self.same(next, ipv4::ADDRESSES..ipv4::LEN + PORTS_LEN),
                Version::V6 => self.same(next, ipv6::ADDRESSES..ipv6::LEN + PORTS_LEN),
            }
    }

    /// Whether `next`, a mergeable packet of this flow, can be the run's next segment.
    #[inline]
    pub fn continues_with(&self, next: &Candidate, longest: usize) -> bool {
        let Merged { layout, len, segment_size, .. } = self.totals;
        layout.payload_start == next.layout.payload_start
            && next.payload_len() <= segment_size
            && len + next.payload_len() <= longest
            && self.ip_continues(next)
            && (layout.transport == Transport::Udp || self.tcp_continues(next))
    }

    /// Adds `next`, and returns the new totals.
    #[inline]
    pub fn append(&mut self, next: &Candidate) -> Merged {
        self.totals.packets += 1;
        self.totals.len += next.payload_len();
        self.totals.last_flags = next.last_flags();
        self.totals
    }

    /// Whether `last`, which was just added, completes the run.
    #[inline]
    pub fn ends_with(&self, last: &Candidate) -> bool {
        last.is_last()
            || last.payload_len() < self.totals.segment_size
            || self.totals.packets == MAX_RUN
    }

    #[inline]
    fn ip_continues(&self, next: &Candidate) -> bool {
        match self.totals.layout.version {
            Version::V4 => {
                // The ID of a packet that cannot be fragmented means nothing (RFC 6864).
                let any_id = get16(&self.headers, ipv4::FRAGMENT) & ipv4::DONT_FRAGMENT != 0;
                let id = get16(&self.headers, ipv4::ID).wrapping_add(low16(self.totals.packets));
                self.same(next, 0..ipv4::TOTAL_LENGTH)
                    && self.same(next, ipv4::FRAGMENT..ipv4::CHECKSUM)
                    && (any_id || get16(next.packet, ipv4::ID) == id)
            }
            Version::V6 => {
                self.same(next, 0..ipv6::PAYLOAD_LENGTH)
                    && self.same(next, ipv6::NEXT_HEADER..ipv6::ADDRESSES)
            }
        }
    }

    #[inline]
    fn tcp_continues(&self, next: &Candidate) -> bool {
        let Merged { layout, len, .. } = self.totals;
        let header = layout.transport_start..layout.payload_start;
        let ours = &self.headers[header.clone()];
        let theirs = &next.packet[header];
        let sequence = get32(ours, tcp::SEQUENCE).wrapping_add(low32(len - layout.payload_start));
        get32(theirs, tcp::SEQUENCE) == sequence
            && ours[tcp::ACKNOWLEDGMENT..tcp::FLAGS] == theirs[tcp::ACKNOWLEDGMENT..tcp::FLAGS]
            && ours[tcp::FLAGS] == theirs[tcp::FLAGS] & !tcp::LAST_ONLY
            && get16(ours, tcp::WINDOW) == get16(theirs, tcp::WINDOW)
            && ours[tcp::URGENT_POINTER..] == theirs[tcp::URGENT_POINTER..]
    }

    #[inline]
    fn same(&self, next: &Candidate, range: Range<usize>) -> bool {
        self.headers[range.clone()] == next.packet[range]
    }
}
