//! From the TAP to the fabric.
//!
//! A frame stays where the TAP put it. The IPoIB header overwrites the end of its Ethernet
//! header; a segment is a new header, written after the frame, and a slice of the frame.

use std::net::IpAddr;

use fabric::SendSpace;
use offload::{Segmenter, VnetHeader};
use translate::arp::{Arp, Operation};
use translate::dhcp::ToFabric;
use translate::ip::{Kind, Summary};
use translate::{ethernet, icmp, ndp};
use wire::{LinkAddr, Mac, ipoib};

use super::ledger::Ledger;
use super::router::{Destination, Miss, Target};
use super::{Fate, Node, PACKET_START};
use crate::DropReason::{
    TxMalformed, TxNoLink, TxNotForFabric, TxOverMtu, TxReflected, TxTooManySegments, TxUnsupported,
};
use crate::limits::{FRAME_BYTES, MAX_SEGMENTS, SEGMENT_HEADER_BYTES};
use crate::tables::{Awaited, Evidence};
use crate::{Counter, DropReason, Link, macs};

const DATAGRAM_START: usize = PACKET_START - ipoib::HEADER_LEN;

/// What is to be sent for a frame, and where.
struct Plan {
    destination: Destination,
    /// Who should have the frame, in case its MAC is one that we have forgotten.
    next_hop: IpAddr,
    payload: Payload,
}

enum Payload {
    /// So many bytes of the frame's own packet.
    InPlace(usize),
    /// The packet in [`Node::rewritten`].
    Rewritten,
}

/// A plan, or `None` for a frame that the node has taken care of.
type Planned = Result<Option<Plan>, DropReason>;

impl Node {
    /// Sends the next frame that has waited, if there is one.
    #[inline]
    pub fn transmit_waiting(&mut self, space: &mut SendSpace<'_>) -> bool {
        let Some(frame) = self.waiting.next_ready() else { return false };
        space.bytes()[..frame.len()].copy_from_slice(&frame);
        let fate = self.forward(space, frame.len(), true);
        self.count(fate);
        true
    }

    /// Sends the frame in the first `len` bytes of `space`.
    #[inline]
    pub fn transmit(&mut self, space: &mut SendSpace<'_>, len: usize) {
        let fate = self.forward(space, len, false);
        self.count(fate);
    }

    fn forward(&mut self, space: &mut SendSpace<'_>, len: usize, has_waited: bool) -> Fate {
        let link = self.link.ok_or(TxNoLink)?;
        let frame = space.bytes()[..FRAME_BYTES].get_mut(..len).ok_or(TxMalformed)?;
        let (offloads, header) = prepare(frame)?;
        let Some(plan) = self.plan(&link, header, frame, offloads.is_gso(), has_waited)? else {
            return Ok(());
        };
        let packet = &frame[PACKET_START..];
        let largest = match plan.payload {
            Payload::InPlace(len) if offloads.is_gso() => {
                largest_segment(&offloads, &packet[..len])?
            }
            Payload::InPlace(len) => len,
            Payload::Rewritten => self.rewritten.len(),
        };
        if largest > link.mtu {
            self.reply_too_big(&link, header, packet);
            return Err(TxOverMtu);
        }
        let target = match self.router.route(self.now, plan.destination, &self.report) {
            Ok(target) => target,
            Err(Miss::Drop(reason)) => return Err(reason),
            Err(Miss::Wait(awaited)) => return self.hold(awaited, plan.next_hop, frame),
        };

        let ipoib_header = ipoib::header(header.ether_type);
        let mut sender =
            Sender { ledger: &mut self.ledger, space, link: &link, target, ipoib_header };
        match plan.payload {
            Payload::InPlace(len) if offloads.is_gso() => {
                return sender.send_segments(&offloads, len);
            }
            Payload::InPlace(len) => sender.send_packet(len),
            Payload::Rewritten => {
                sender.space.bytes()[PACKET_START..][..largest].copy_from_slice(&self.rewritten);
                sender.send_packet(largest);
            }
        }
        Ok(())
    }

    #[inline]
    fn plan(
        &mut self,
        link: &Link,
        header: ethernet::Header,
        frame: &[u8],
        is_super_packet: bool,
        has_waited: bool,
    ) -> Planned {
        let packet = &frame[PACKET_START..];
        if self.came_from_fabric(header.source) {
            return Err(TxReflected);
        }
        let summary = match header.ether_type {
            ethernet::IPV4 | ethernet::IPV6 => Summary::parse(header.ether_type, packet),
            ethernet::ARP => return self.plan_arp(link, header, packet),
            _ => return Err(TxUnsupported),
        };
        let summary = summary.map_err(|_| TxMalformed)?;
        let packet = &packet[..summary.len];
        let mut to = header.destination;
        let payload = match if is_super_packet { Kind::Data } else { summary.kind } {
            Kind::Data => {
                self.note_sender(header, summary.source, Evidence::Traffic);
                Payload::InPlace(summary.len)
            }
            Kind::Membership => {
                self.snoop(header, summary.source, packet)?;
                Payload::InPlace(summary.len)
            }
            Kind::Dhcp => self.rewrite_dhcp(header.source, &mut to, packet)?,
            Kind::NeighbourDiscovery => return self.plan_ndp(link, header, frame, has_waited),
        };
        self.plan_for(link, to, summary.destination, payload)
    }

    #[inline]
    fn plan_for(&self, link: &Link, mac: Mac, ip: IpAddr, payload: Payload) -> Planned {
        let destination = if macs::is_peer_kind(mac) {
            Destination::Peer(mac)
        } else if mac.is_multicast() && ip.is_multicast() {
            // The MAC has lost bits of the group that the MGID needs.
            Destination::Group(link.partition.group(ip))
        } else if mac == Mac::BROADCAST {
            Destination::Group(link.partition.broadcast())
        } else if mac == self.service_mac {
            return Ok(None);
        } else {
            return Err(TxNotForFabric);
        };
        Ok(Some(Plan { destination, next_hop: ip, payload }))
    }

    #[inline]
    fn came_from_fabric(&self, source: Mac) -> bool {
        macs::is_peer_kind(source)
            && (source == macs::UNKNOWN_SENDER || self.router.peers.get(source).is_some())
    }

    #[cold]
    fn plan_arp(&mut self, link: &Link, header: ethernet::Header, packet: &[u8]) -> Planned {
        let arp = Arp::<Mac>::parse(packet).map_err(|_| TxMalformed)?;
        if arp.is_probe() && header.source != self.service_mac {
            self.guests.note_probe(self.now, arp.target_ip.into(), header.source);
        }
        self.note_sender(header, arp.sender_ip.into(), Evidence::Claim { is_router: None });
        if arp.operation == Operation::Request {
            self.note_probe_of(header.destination);
        }
        let translated = Arp {
            operation: arp.operation,
            sender: link.address,
            sender_ip: arp.sender_ip,
            target: arp.target.and_then(|mac| self.address_on_fabric(link, header, mac)),
            target_ip: arp.target_ip,
        };
        self.rewritten.clear();
        translated.write(&mut self.rewritten);
        self.plan_for(link, header.destination, arp.target_ip.into(), Payload::Rewritten)
    }

    #[cold]
    fn plan_ndp(
        &mut self,
        link: &Link,
        header: ethernet::Header,
        frame: &[u8],
        has_waited: bool,
    ) -> Planned {
        let message = ndp::Message::<Mac>::parse(&frame[PACKET_START..], None);
        let message = message.map_err(|_| TxMalformed)?;
        if message.is_dad_probe() && !has_waited {
            self.defer_dad_probe(header.source, message.destination, frame)?;
            return Ok(None);
        }
        let (claimed, is_router) = match (message.kind, message.target) {
            (ndp::Kind::NeighbourAdvertisement, Some(target)) => {
                (target, Some(message.is_from_router()))
            }
            _ => (message.source, None),
        };
        self.note_sender(header, claimed.into(), Evidence::Claim { is_router });
        if message.kind == ndp::Kind::NeighbourSolicitation {
            self.note_probe_of(header.destination);
        }
        let address = message.address.and_then(|mac| self.address_on_fabric(link, header, mac));
        self.rewritten.clear();
        message.rewrite(address, link.mtu, &mut self.rewritten);
        self.plan_for(link, header.destination, message.destination.into(), Payload::Rewritten)
    }

    #[cold]
    fn rewrite_dhcp(
        &mut self,
        from: Mac,
        to: &mut Mac,
        packet: &[u8],
    ) -> Result<Payload, DropReason> {
        self.rewritten.clear();
        let verdict = self.dhcp.to_fabric(self.now, packet, from, &mut self.rewritten);
        let verdict = verdict.map_err(|_| TxMalformed)?;
        if verdict == ToFabric::Broadcast || self.dhcp.is_invented(self.now, *to) {
            *to = Mac::BROADCAST;
        }
        Ok(match verdict {
            ToFabric::Unchanged => Payload::InPlace(packet.len()),
            ToFabric::Rewritten | ToFabric::Broadcast => Payload::Rewritten,
        })
    }

    /// What a MAC inside a packet stands for: a peer, or anyone behind our own QP.
    fn address_on_fabric(
        &self,
        link: &Link,
        header: ethernet::Header,
        mac: Mac,
    ) -> Option<LinkAddr> {
        if macs::is_peer_kind(mac) && mac != header.source {
            self.router.peers.get(mac).map(|peer| peer.address)
        } else {
            (!mac.is_multicast()).then_some(link.address)
        }
    }

    fn note_probe_of(&mut self, mac: Mac) {
        if let Some(peer) = self.router.peers.get_mut(mac) {
            peer.probe();
        }
    }

    /// Keeps a frame until its route is known.
    ///
    /// A peer that we have forgotten gets the same MAC when it is heard again, so we look for it.
    /// That misses a gateway, whose address the frame does not show; the host, told that the MAC
    /// is stale, finds that one.
    #[cold]
    fn hold(&mut self, awaited: Awaited, next_hop: IpAddr, frame: &[u8]) -> Fate {
        if let Awaited::Peer(mac) = awaited
            && self.sought_peers.admit(mac)
        {
            self.send_own_frame(self.search_for(next_hop));
            self.note_stale(mac);
        }
        self.waiting.hold(self.now, awaited, frame)
    }

    #[cold]
    fn reply_too_big(&mut self, link: &Link, header: ethernet::Header, packet: &[u8]) {
        self.rewritten.clear();
        if header.destination != Mac::BROADCAST
            && icmp::too_big(packet, link.mtu, self.service_ip(), &mut self.rewritten)
        {
            let reply =
                ethernet::Header { destination: header.source, source: self.service_mac, ..header };
            let fate = self.deliver_rewritten(reply);
            self.count(fate);
        }
    }
}

/// Reads a frame's headers, and completes a lone packet's checksum.
#[inline]
fn prepare(frame: &mut [u8]) -> Result<(VnetHeader, ethernet::Header), DropReason> {
    let (raw_offloads, frame) = frame.split_first_chunk_mut().ok_or(TxMalformed)?;
    let offloads = VnetHeader::parse(raw_offloads);
    let header = ethernet::Header::parse(frame).map_err(|_| TxMalformed)?;
    if !offloads.is_gso() {
        offload::finish_checksum(&offloads, &mut frame[ethernet::Header::LEN..])
            .map_err(|_| TxMalformed)?;
        // The frame may have to wait, and must not be summed again then.
        *raw_offloads = VnetHeader::default().to_bytes();
    }
    Ok((offloads, header))
}

fn largest_segment(offloads: &VnetHeader, packet: &[u8]) -> Result<usize, DropReason> {
    let segments = Segmenter::new(offloads, packet).map_err(|_| TxMalformed)?;
    let header_bytes = segments.count() * (ipoib::HEADER_LEN + segments.header_len());
    if segments.count() > MAX_SEGMENTS || header_bytes > SEGMENT_HEADER_BYTES {
        return Err(TxTooManySegments);
    }
    Ok(segments.largest_packet())
}

/// Turns the packet at [`PACKET_START`] of a space into datagrams for one target.
struct Sender<'a, 'ring> {
    ledger: &'a mut Ledger,
    space: &'a mut SendSpace<'ring>,
    link: &'a Link,
    target: Target<'a>,
    ipoib_header: [u8; ipoib::HEADER_LEN],
}

impl Sender<'_, '_> {
    #[inline]
    fn send_packet(&mut self, len: usize) {
        self.space.bytes()[DATAGRAM_START..PACKET_START].copy_from_slice(&self.ipoib_header);
        let parts = [DATAGRAM_START..PACKET_START + len, 0..0];
        self.ledger.send(self.space, self.link.address, &self.target, parts);
    }

    fn send_segments(&mut self, offloads: &VnetHeader, len: usize) -> Fate {
        let headers_start = PACKET_START + len;
        let (frame, headers) = self.space.bytes().split_at_mut(headers_start);
        let segments = Segmenter::new(offloads, &frame[PACKET_START..]).map_err(|_| TxMalformed)?;
        let (count, stride) = (segments.count(), ipoib::HEADER_LEN + segments.header_len());
        let mut payloads = [const { 0..0 }; MAX_SEGMENTS];
        for (index, out) in headers.chunks_exact_mut(stride).take(count).enumerate() {
            let (ipoib_header, out) = out.split_at_mut(ipoib::HEADER_LEN);
            ipoib_header.copy_from_slice(&self.ipoib_header);
            payloads[index] = segments.write_header(index, out).ok_or(TxMalformed)?;
        }
        for (index, payload) in payloads[..count].iter().enumerate() {
            let header = headers_start + index * stride;
            let parts =
                [header..header + stride, PACKET_START + payload.start..PACKET_START + payload.end];
            self.ledger.send(self.space, self.link.address, &self.target, parts);
        }
        self.ledger.counters[Counter::TxSuperPackets] += 1;
        Ok(())
    }
}
