//! From the fabric to the TAP.
//!
//! Packets stay where the adapter put them. Each write gathers a new Ethernet header and one
//! packet, or a run of packets that the kernel takes as one.

use std::io::IoSlice;
use std::net::IpAddr;

use fabric::Received;
use fabric::raw::Completion;
use offload::{Coalescer, MAX_RUN, Run, VnetHeader};
use translate::arp::Arp;
use translate::dhcp::ToHost;
use translate::ip::{Kind, Summary};
use translate::{Origin, ethernet, ndp};
use wire::{Gid, Grh, LinkAddr, Mac, Qpn, ipoib};

use super::{Fate, Node, frame_head};
use crate::DropReason::{
    RxMacCollision, RxMalformed, RxNoLink, RxOverMtu, RxOwnMulticast, RxUnsupported,
};
use crate::tables::{Awaited, Source};
use crate::{Counter, DropReason, Link, Offloads, macs};

/// Where a receive buffer's ARP or IP packet starts.
const PACKET_START: usize = Grh::LEN + ipoib::HEADER_LEN;

/// What the fabric says about a datagram.
#[derive(Clone, Copy)]
struct Envelope {
    source: Source,
    sender: Option<Gid>,
    group: Option<Gid>,
}

impl Envelope {
    #[inline]
    fn open(completion: &Completion, buffer: &[u8]) -> Self {
        let grh = completion.has_grh.then(|| Grh::parse(buffer).ok()).flatten();
        Self {
            source: (completion.source_lid, completion.source_qpn),
            sender: grh.map(|grh| grh.sgid),
            group: grh.map(|grh| grh.route.dgid).filter(|dgid| dgid.as_multicast().is_some()),
        }
    }

    fn qpn(&self) -> Qpn {
        self.source.1
    }

    /// Multicast always has a GRH, so this needs no LID, which could be out of date.
    #[inline]
    fn is_from(&self, address: LinkAddr) -> bool {
        self.qpn() == address.qpn && self.sender.is_some_and(|gid| gid.guid() == address.gid.guid())
    }
}

/// An IP packet that needs no translation.
struct Data<'a> {
    ether_type: u16,
    summary: Summary,
    packet: &'a [u8],
}

impl<'a> Data<'a> {
    #[inline]
    fn parse(ether_type: u16, packet: &'a [u8]) -> Result<Self, DropReason> {
        let summary = Summary::parse(ether_type, packet).map_err(|_| RxMalformed)?;
        Ok(Self { ether_type, summary, packet: &packet[..summary.len] })
    }
}

impl Node {
    pub fn deliver(&mut self, batch: &mut Received<'_>, coalescer: &mut Coalescer) {
        let count = batch.completions().len();
        let Some(link) = self.link else {
            self.counters()[RxNoLink] += count as u64;
            return;
        };
        let coalescing = count > 1 && self.tap.offloads() != Offloads::Off;
        coalescer.clear();
        for index in 0..count {
            let buffer = batch.bytes(index);
            let envelope = Envelope::open(&batch.completions()[index], buffer);
            let fate = self.admit(&link, &envelope, buffer).and_then(|data| match data {
                Some(data) if coalescing => {
                    coalescer.push(index, data.packet);
                    Ok(())
                }
                Some(data) => self.deliver_alone(&envelope, &data),
                None => Ok(()),
            });
            self.count(fate);
        }
        let mut runs = coalescer.runs().peekable();
        while let Some(run) = runs.next() {
            let packet = |run: &Run<'_>| &batch.bytes(run.first())[PACKET_START..];
            if runs.peek().is_some_and(|next| offload::supersedes(packet(next), packet(&run))) {
                self.counters()[Counter::RxAcksSuperseded] += 1;
            } else if let Err(reason) = self.deliver_run(batch, &run) {
                self.counters()[reason] += run.packets() as u64;
            }
        }
    }

    /// Checks a datagram, and delivers it at once if it needs translation.
    #[inline]
    fn admit<'a>(
        &mut self,
        link: &Link,
        envelope: &Envelope,
        buffer: &'a [u8],
    ) -> Result<Option<Data<'a>>, DropReason> {
        if envelope.is_from(link.address) {
            return Err(RxOwnMulticast);
        }
        let datagram = buffer.get(Grh::LEN..).ok_or(RxMalformed)?;
        let peers = &self.router.peers;
        self.ledger.receive(datagram, || {
            let known = || Some(peers.get(peers.mac_of_source(envelope.source)?)?.address.gid);
            let gid = envelope.sender.or_else(known).unwrap_or_default();
            let group = envelope.group.map(|gid| LinkAddr { qpn: Qpn::MULTICAST, gid });
            (LinkAddr { qpn: envelope.qpn(), gid }, group.unwrap_or(link.address))
        });
        let (ether_type, packet) = ipoib::split_header(datagram).map_err(|_| RxMalformed)?;
        if packet.len() > link.mtu {
            return Err(RxOverMtu);
        }
        let data = match ether_type {
            ethernet::IPV4 | ethernet::IPV6 => Data::parse(ether_type, packet)?,
            ethernet::ARP => return self.deliver_arp(link, envelope, packet).map(|()| None),
            _ => return Err(RxUnsupported),
        };
        match data.summary.kind {
            Kind::Data | Kind::Membership => Ok(Some(data)),
            Kind::NeighbourDiscovery => self.deliver_ndp(link, envelope, &data).map(|()| None),
            Kind::Dhcp => self.deliver_dhcp(envelope, &data).map(|()| None),
        }
    }

    #[inline]
    fn deliver_alone(&mut self, envelope: &Envelope, data: &Data<'_>) -> Fate {
        let head = frame_head(VnetHeader::default(), self.header_for(envelope, data));
        self.write(&mut [IoSlice::new(&head), IoSlice::new(data.packet)])
    }

    fn deliver_run(&mut self, batch: &mut Received<'_>, run: &Run<'_>) -> Fate {
        let first = batch.bytes(run.first());
        let envelope = Envelope::open(&batch.completions()[run.first()], first);
        let (ether_type, packet) =
            ipoib::split_header(&first[Grh::LEN..]).map_err(|_| RxMalformed)?;
        let data = Data::parse(ether_type, packet)?;
        if run.packets() == 1 {
            return self.deliver_alone(&envelope, &data);
        }
        let header = self.header_for(&envelope, &data);
        let packet = PACKET_START..PACKET_START + data.packet.len();
        let head =
            frame_head(run.finish(&mut batch.bytes_mut(run.first())[packet.clone()]), header);

        let mut parts = [IoSlice::new(&head); 1 + MAX_RUN];
        parts[1] = IoSlice::new(&batch.bytes(run.first())[packet]);
        for (part, (index, payload)) in parts[2..].iter_mut().zip(run.rest()) {
            *part = IoSlice::new(&batch.bytes(index)[PACKET_START..][payload]);
        }
        self.counters()[Counter::RxSuperPackets] += 1;
        self.write(&mut parts[..=run.packets()])
    }

    #[inline]
    fn header_for(&mut self, envelope: &Envelope, data: &Data<'_>) -> ethernet::Header {
        let ip = data.summary.destination;
        let destination = if ip.is_multicast() {
            Mac::of_group(ip)
        } else if envelope.group.is_some() {
            Mac::BROADCAST
        } else {
            // The host may be a router for an address that nobody here has.
            self.local_owner(ip).unwrap_or(self.host.mac)
        };
        let source = self.router.peers.mac_of_source(envelope.source).unwrap_or_else(|| {
            self.ledger.counters[Counter::RxUnknownSender] += 1;
            macs::UNKNOWN_SENDER
        });
        ethernet::Header { destination, source, ether_type: data.ether_type }
    }

    #[cold]
    fn deliver_arp(&mut self, link: &Link, envelope: &Envelope, packet: &[u8]) -> Fate {
        let arp = Arp::<LinkAddr>::parse(packet).map_err(|_| RxMalformed)?;
        let claimed = (!arp.is_probe()).then_some(arp.sender_ip.into());
        let sender = self.meet(envelope, arp.sender, claimed)?;
        let destination = if envelope.group.is_some() {
            Mac::BROADCAST
        } else if arp.target_ip.is_unspecified() {
            // It answers a probe. With no prober on record, the search was our own.
            let Some(prober) = self.guests.prober_of(self.now, arp.sender_ip.into()) else {
                return Ok(());
            };
            prober
        } else {
            // A guest that we have not met yet hears a broadcast, and its answer introduces it.
            self.local_owner(arp.target_ip.into()).unwrap_or(Mac::BROADCAST)
        };
        let target = arp.target.and_then(|target| {
            if target == arp.sender {
                Some(sender)
            } else {
                (target == link.address && destination != Mac::BROADCAST).then_some(destination)
            }
        });
        let Arp { operation, sender_ip, target_ip, .. } = arp;
        self.rewritten.clear();
        Arp { operation, sender, sender_ip, target, target_ip }.write(&mut self.rewritten);
        self.deliver_rewritten(ethernet::Header {
            destination,
            source: sender,
            ether_type: ethernet::ARP,
        })
    }

    #[cold]
    fn deliver_ndp(&mut self, link: &Link, envelope: &Envelope, data: &Data<'_>) -> Fate {
        let origin = Origin { qpn: envelope.qpn(), gid: envelope.sender };
        let message = ndp::Message::<LinkAddr>::parse(data.packet, Some(origin));
        let message = message.map_err(|_| RxMalformed)?;
        let claimed = match (message.kind, message.target) {
            (ndp::Kind::NeighbourAdvertisement | ndp::Kind::Redirect, Some(target)) => target,
            _ => message.source,
        };
        let claimed = IpAddr::from(claimed);
        let mac = match message.address {
            Some(address) if address == link.address => self.local_owner(claimed),
            Some(address) if message.kind == ndp::Kind::Redirect => {
                Some(self.learn_peer(address, Some(claimed))?)
            }
            Some(address) => Some(self.meet(envelope, address, Some(claimed))?),
            None => {
                if let Some(mac) = self.router.peers.mac_of_source(envelope.source) {
                    self.router.peers.hear(mac, envelope.source.0);
                }
                None
            }
        };
        if message.destination == self.service_ip() {
            return Ok(());
        }
        let header = self.header_for(envelope, data);
        self.rewritten.clear();
        message.rewrite(mac, link.mtu, &mut self.rewritten);
        self.deliver_rewritten(header)
    }

    #[cold]
    fn deliver_dhcp(&mut self, envelope: &Envelope, data: &Data<'_>) -> Fate {
        self.rewritten.clear();
        let verdict = self.dhcp.to_host(self.now, data.packet, &mut self.rewritten);
        let client = match verdict.map_err(|_| RxMalformed)? {
            ToHost::Unchanged => return self.deliver_alone(envelope, data),
            ToHost::Rewritten => None,
            ToHost::ForClient(mac) => Some(mac),
        };
        let mut header = self.header_for(envelope, data);
        header.destination = client.unwrap_or(header.destination);
        self.deliver_rewritten(header)
    }

    /// Learns the peer that a packet names as its sender.
    fn meet(
        &mut self,
        envelope: &Envelope,
        address: LinkAddr,
        claimed: Option<IpAddr>,
    ) -> Result<Mac, DropReason> {
        let mac = self.learn_peer(address, claimed)?;
        // A proxy speaks for others, and its LID says nothing about them.
        if address.qpn == envelope.qpn()
            && envelope.sender.is_none_or(|gid| gid.guid() == address.gid.guid())
        {
            self.router.peers.hear(mac, envelope.source.0);
        }
        Ok(mac)
    }

    fn learn_peer(
        &mut self,
        address: LinkAddr,
        claimed: Option<IpAddr>,
    ) -> Result<Mac, DropReason> {
        if !address.is_unicast() {
            return Err(RxMalformed);
        }
        let mac = self.router.peers.learn(address, claimed).ok_or(RxMacCollision)?;
        if let Some(ip) = claimed {
            // A guest that had the address has moved to that peer.
            self.guests.forget(ip);
        }
        self.waiting.release(Awaited::Peer(mac));
        Ok(mac)
    }
}
