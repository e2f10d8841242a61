//! Parses frames and datagrams. This needs none of the forwarder's tables, so workers do it in
//! parallel, outside its lock.

use fabric::raw::Completion;
use offload::{AdapterChecksums, Segmenter, VnetHeader};
use translate::ethernet;
use translate::ip::{Kind, Summary};
use wire::{Gid, Grh, Lid, LinkAddr, Qpn, ipoib};

use crate::Counter::{
    self, RxMalformed, RxOverMtu, RxUnsupported, TxMalformed, TxTooManySegments, TxUnsupported,
};
use crate::limits::{MAX_SEGMENTS, SEGMENT_HEADER_BYTES};

/// Where a frame's ARP or IP packet starts, after the virtio-net and Ethernet headers.
pub const PACKET_START: usize = VnetHeader::LEN + ethernet::Header::LEN;

/// Software sums a shorter packet faster than the adapter fetches it, and it can then go inline.
const SHORTEST_FOR_ADAPTER: usize = 256;

/// The headers that precede a packet on the TAP.
#[inline]
pub fn frame_head(offloads: VnetHeader, header: ethernet::Header) -> [u8; PACKET_START] {
    let mut head = [0; PACKET_START];
    head[..VnetHeader::LEN].copy_from_slice(&offloads.to_bytes());
    head[VnetHeader::LEN..].copy_from_slice(&header.to_bytes());
    head
}

/// A frame from the TAP.
#[derive(Clone, Copy, Debug)]
pub struct Outbound {
    /// The segmentation and checksum that the packet still needs.
    pub offloads: VnetHeader,
    pub header: ethernet::Header,
    /// This is `None` for ARP and reverse ARP.
    pub ip: Option<Summary>,
    /// The packet's length, without padding.
    pub len: usize,
    /// The length of the largest packet that it is cut into.
    pub largest: usize,
}

impl Outbound {
    /// Reads a frame's headers, and completes a lone packet's checksum unless `adapter` can.
    #[inline]
    pub fn parse(frame: &mut [u8], adapter: AdapterChecksums) -> Result<Self, Counter> {
        let (raw_offloads, frame) = frame.split_first_chunk_mut().ok_or(TxMalformed)?;
        let mut offloads = VnetHeader::parse(raw_offloads);
        let header = ethernet::Header::parse(frame).map_err(|_| TxMalformed)?;
        let packet = &mut frame[ethernet::Header::LEN..];
        let mut ip = match header.ether_type {
            ethernet::IPV4 | ethernet::IPV6 => {
                Some(Summary::parse(header.ether_type, packet).map_err(|_| TxMalformed)?)
            }
            ethernet::ARP | ethernet::RARP => None,
            _ => return Err(TxUnsupported),
        };
        let len = ip.map_or(packet.len(), |ip| ip.len);
        let largest = if offloads.is_gso() {
            ip.as_mut().ok_or(TxMalformed)?.kind = Kind::Data;
            largest_segment(&offloads, &packet[..len])?
        } else if len >= SHORTEST_FOR_ADAPTER
            && ip.is_some_and(|ip| ip.kind == Kind::Data)
            && adapter.can_finish(&offloads, packet)
        {
            // The header stays, so that a frame which has to wait is checked again when it leaves.
            len
        } else {
            offload::finish_checksum(&offloads, packet).map_err(|_| TxMalformed)?;
            // The frame may have to wait, and must not be summed again then.
            offloads = VnetHeader::default();
            *raw_offloads = offloads.to_bytes();
            len
        };
        Ok(Self { offloads, header, ip, len, largest })
    }
}

fn largest_segment(offloads: &VnetHeader, packet: &[u8]) -> Result<usize, Counter> {
    let segments = Segmenter::new(offloads, packet).map_err(|_| TxMalformed)?;
    let header_bytes = segments.count() * (ipoib::HEADER_LEN + segments.header_len());
    if segments.count() > MAX_SEGMENTS || header_bytes > SEGMENT_HEADER_BYTES {
        return Err(TxTooManySegments);
    }
    Ok(segments.largest_packet())
}

/// What a datagram's completion and GRH say about its sender and destination.
#[derive(Clone, Copy, Debug)]
pub struct ReceiveInfo {
    pub lid: Lid,
    pub qpn: Qpn,
    /// Our QP that has received it.
    pub receiver: Qpn,
    /// Only a datagram with a GRH names its sender's port.
    pub sender: Option<Gid>,
    /// The MGID, if it was sent to a group.
    pub group: Option<Gid>,
}

impl ReceiveInfo {
    #[inline]
    pub fn parse(completion: &Completion, buffer: &[u8]) -> Self {
        let grh = completion.has_grh.then(|| Grh::parse(buffer).ok()).flatten();
        Self {
            lid: completion.source_lid,
            qpn: completion.source_qpn,
            receiver: completion.qpn,
            sender: grh.map(|grh| grh.sgid),
            group: grh.map(|grh| grh.route.dgid).filter(|dgid| dgid.as_multicast().is_some()),
        }
    }

    /// Multicast always has a GRH, so this needs no LID, which could be out of date.
    #[inline]
    pub fn is_from(&self, address: LinkAddr) -> bool {
        self.qpn == address.qpn && self.sender.is_some_and(|gid| gid.guid() == address.gid.guid())
    }
}

/// A packet from the fabric.
#[derive(Clone, Copy, Debug)]
pub struct Inbound<'a> {
    pub ether_type: u16,
    /// This is `None` for ARP and reverse ARP.
    pub ip: Option<Summary>,
    /// The packet, without padding.
    pub packet: &'a [u8],
}

impl<'a> Inbound<'a> {
    /// Reads a datagram from its IPoIB header on.
    #[inline]
    pub fn parse(datagram: &'a [u8], mtu: usize) -> Result<Self, Counter> {
        let (ether_type, packet) = ipoib::split_header(datagram).map_err(|_| RxMalformed)?;
        if packet.len() > mtu {
            return Err(RxOverMtu);
        }
        match ether_type {
            ethernet::IPV4 | ethernet::IPV6 => {
                let ip = Summary::parse(ether_type, packet).map_err(|_| RxMalformed)?;
                Ok(Self { ether_type, ip: Some(ip), packet: &packet[..ip.len] })
            }
            ethernet::ARP | ethernet::RARP => Ok(Self { ether_type, ip: None, packet }),
            _ => Err(RxUnsupported),
        }
    }

    /// Whether it is ARP, neighbour discovery or DHCP, which carry link-layer addresses.
    #[inline]
    pub fn needs_translation(&self) -> bool {
        self.ip.is_none_or(|ip| matches!(ip.kind, Kind::NeighbourDiscovery | Kind::Dhcp))
    }
}
