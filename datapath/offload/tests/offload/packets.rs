//! Packets built by etherparse, so that expected bytes never come from the code under test.

use etherparse::{
    IpDscp, IpEcn, IpNumber, Ipv4Header, Ipv6FlowLabel, Ipv6Header, TcpHeader, UdpHeader,
};
use offload::VnetHeader;

pub const ETHERNET_LEN: usize = 14;

/// Everything about a TCP or UDP packet that the offloads look at.
#[derive(Clone, Debug)]
pub struct Packet {
    pub ipv6: bool,
    pub source: u8,
    pub destination: u8,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub flow_label: u32,
    pub id: u16,
    pub dont_fragment: bool,
    /// Units of 8 bytes of IPv4 options or IPv6 destination options.
    pub ip_options: u8,
    pub udp: bool,
    /// For UDP, only the ports count.
    pub tcp: TcpHeader,
    pub payload: Vec<u8>,
}

impl Packet {
    pub fn new(ipv6: bool, udp: bool, payload_len: usize) -> Self {
        let mut tcp = TcpHeader::new(40_000, 5201, 1000, 512);
        tcp.ack = true;
        tcp.set_options_raw(&[1, 1, 8, 10, 0, 0, 0, 1, 0, 0, 0, 2]).unwrap();
        Self {
            ipv6,
            source: 1,
            destination: 2,
            traffic_class: 0,
            hop_limit: 64,
            flow_label: 7,
            id: 100,
            dont_fragment: true,
            ip_options: 0,
            udp,
            tcp,
            payload: (0..251).cycle().take(payload_len).collect(),
        }
    }

    pub fn transport_start(&self) -> usize {
        usize::from(self.ip_options) * 8 + if self.ipv6 { 40 } else { 20 }
    }

    pub fn header_len(&self) -> usize {
        self.transport_start() + if self.udp { 8 } else { self.tcp.header_len() }
    }

    pub fn checksum_field(&self) -> usize {
        self.transport_start() + if self.udp { 6 } else { 16 }
    }

    /// The packet as it is on the wire.
    pub fn bytes(&self) -> Vec<u8> {
        let (ipv4, ipv6) = (self.ipv4_header(), self.ipv6_header());
        let mut bytes = if self.ipv6 { ipv6.to_bytes().to_vec() } else { ipv4.to_bytes().to_vec() };
        if self.ipv6 && self.ip_options > 0 {
            bytes.extend([self.protocol().0, self.ip_options - 1]);
            bytes.resize(self.transport_start(), 0);
        }
        let (from, to, payload) = (self.tcp.source_port, self.tcp.destination_port, &self.payload);
        if self.udp {
            let header = match self.ipv6 {
                true => UdpHeader::with_ipv6_checksum(from, to, &ipv6, payload),
                false => UdpHeader::with_ipv4_checksum(from, to, &ipv4, payload),
            };
            bytes.extend(header.unwrap().to_bytes());
        } else {
            let mut header = self.tcp.clone();
            header.checksum = match self.ipv6 {
                true => header.calc_checksum_ipv6(&ipv6, payload).unwrap(),
                false => header.calc_checksum_ipv4(&ipv4, payload).unwrap(),
            };
            bytes.extend(header.to_bytes());
        }
        bytes.extend(payload);
        bytes
    }

    /// The packet as the kernel gives it to a TAP: with only the pseudo-header in its checksum.
    pub fn unfinished(&self) -> (VnetHeader, Vec<u8>) {
        let mut bytes = self.bytes();
        let (start, field) = (self.transport_start(), self.checksum_field());
        let mut pseudo_header = bytes[if self.ipv6 { 8..40 } else { 12..20 }].to_vec();
        pseudo_header.extend([0, self.protocol().0]);
        pseudo_header.extend(word(bytes.len() - start).to_be_bytes());
        bytes[field..field + 2].copy_from_slice(&plain_sum(&pseudo_header).to_be_bytes());
        let header = VnetHeader {
            flags: 1,
            csum_start: word(ETHERNET_LEN + start),
            csum_offset: word(field - start),
            ..VnetHeader::default()
        };
        (header, bytes)
    }

    /// The packet as a GSO packet with segments of `size`.
    pub fn gso(&self, size: usize) -> (VnetHeader, Vec<u8>) {
        let (mut header, bytes) = self.unfinished();
        header.gso_type = match (self.udp, self.ipv6) {
            (true, _) => 5,
            (false, false) => 1 | u8::from(self.tcp.cwr) << 7,
            (false, true) => 4 | u8::from(self.tcp.cwr) << 7,
        };
        header.gso_size = word(size);
        header.hdr_len = word(ETHERNET_LEN + self.header_len());
        (header, bytes)
    }

    /// The plain twin of the segmenter.
    pub fn segments(&self, size: usize) -> Vec<Self> {
        let count = self.payload.len().div_ceil(size);
        let empty = Self { payload: Vec::new(), ..self.clone() };
        let segment = |(index, payload): (usize, &[u8])| {
            let mut segment = Self { payload: payload.to_vec(), ..empty.clone() };
            segment.id = self.id.wrapping_add(word(index));
            let tcp = &mut segment.tcp;
            tcp.sequence_number = tcp.sequence_number.wrapping_add(word(index * size).into());
            tcp.cwr &= index == 0;
            tcp.psh &= index == count - 1;
            tcp.fin &= index == count - 1;
            segment
        };
        self.payload.chunks(size).enumerate().map(segment).collect()
    }

    /// The segments as they are on the wire.
    pub fn wire(&self, size: usize) -> Vec<Vec<u8>> {
        self.segments(size).iter().map(Self::bytes).collect()
    }

    fn protocol(&self) -> IpNumber {
        if self.udp { IpNumber::UDP } else { IpNumber::TCP }
    }

    fn ipv4_header(&self) -> Ipv4Header {
        let mut header = Ipv4Header {
            dscp: IpDscp::try_new(self.traffic_class >> 2).unwrap(),
            ecn: IpEcn::try_new(self.traffic_class & 3).unwrap(),
            total_len: word(self.header_len() + self.payload.len()),
            identification: self.id,
            dont_fragment: self.dont_fragment,
            time_to_live: self.hop_limit,
            protocol: self.protocol(),
            source: [10, 0, 0, self.source],
            destination: [10, 0, 0, self.destination],
            options: vec![1; usize::from(self.ip_options) * 8][..].try_into().unwrap(),
            ..Ipv4Header::default()
        };
        header.header_checksum = header.calc_header_checksum();
        header
    }

    fn ipv6_header(&self) -> Ipv6Header {
        let address = |host| (0xfd77 << 112 | u128::from(host)).to_be_bytes();
        Ipv6Header {
            traffic_class: self.traffic_class,
            flow_label: Ipv6FlowLabel::try_new(self.flow_label).unwrap(),
            payload_length: word((self.header_len() + self.payload.len()).saturating_sub(40)),
            next_header: match self.ip_options {
                0 => self.protocol(),
                _ => IpNumber::IPV6_DESTINATION_OPTIONS,
            },
            hop_limit: self.hop_limit,
            source: address(self.source),
            destination: address(self.destination),
        }
    }
}

/// The plain twin of the checksum: 16 bits at a time, as RFC 1071 defines it.
pub fn plain_sum(bytes: &[u8]) -> u16 {
    bytes.chunks(2).fold(0, |sum: u16, pair| {
        let word = u16::from_be_bytes([pair[0], pair.get(1).copied().unwrap_or(0)]);
        let (sum, carry) = sum.overflowing_add(word);
        sum + u16::from(carry)
    })
}

fn word(value: usize) -> u16 {
    value.try_into().unwrap()
}
