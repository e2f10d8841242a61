//! Finds the destination of a frame from the TAP, and translates it if it needs that.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use fabric::Address;
use translate::arp::{Arp, Operation};
use translate::dhcp::{self, ToFabric};
use translate::ip::Kind;
use translate::membership::{self, Interest};
use translate::{FlaggedLinkAddr, ethernet, ndp};
use wire::ipoib::{self, ALL_NODES};
use wire::{LinkAddr, Mac};

use super::fragments;
use super::local::dad::DadProbes;
use super::local::port_claims::PortClaims;
use super::local::stations::{Claim, Stations};
use super::local::subnet_samples::common_bits;
use super::outbox::{Destination, Outbox};
use super::peers::groups::Quota;
use super::peers::router::{RouteRequest, Router};
use super::peers::waiting::Frame;
use crate::Counter::{self, TxMalformed, TxNoLink, TxNotForFabric, TxOverMtu, TxReflected};
use crate::limits::Priority;
use crate::packets::{Outbound, PACKET_START};
use crate::{LinkConfig, Report, macs};

/// Where a frame comes from.
#[derive(Clone, Copy, Debug)]
pub struct FrameOrigin {
    /// The TAP queue.
    pub queue: usize,
    /// Whether it comes from `Forwarder::next_waiting`.
    pub has_waited: bool,
}

/// Where the packet at [`PACKET_START`] is to be sent.
#[derive(Debug)]
pub struct Transmission<'a> {
    pub address: &'a Address,
    pub source: LinkAddr,
    pub remote: LinkAddr,
    /// The packet's length, which a translation has changed.
    pub len: usize,
}

/// Whom a frame is for, and whether it has been translated.
struct Target {
    mac: Mac,
    ip: IpAddr,
    is_translated: bool,
}

/// A target, or `None` for a frame that has been consumed or kept.
type Resolution = Result<Option<Target>, Counter>;

/// The tables that a frame from the TAP may touch.
pub struct Egress<'a> {
    pub now: Instant,
    pub link: Option<&'a LinkConfig>,
    pub router: &'a mut Router,
    pub stations: &'a mut Stations,
    pub dhcp: &'a mut dhcp::Translator,
    pub dad_probes: &'a mut DadProbes,
    pub port_claims: &'a mut PortClaims,
    pub translated: &'a mut Vec<u8>,
    pub out: &'a mut Outbox,
}

impl<'a> Egress<'a> {
    #[inline]
    pub fn route(
        mut self,
        from: FrameOrigin,
        frame: &Outbound,
        buffer: &mut [u8],
    ) -> Option<Transmission<'a>> {
        let link = self.out.counters.count(self.link.ok_or(TxNoLink))?;
        let bytes = &buffer[..PACKET_START + frame.len];
        let request = self.route_request(link, from, frame, bytes);
        let (request, is_translated) = self.out.counters.count(request)??;
        let routed = self.router.route(self.now, &request, &self.stations.arp_senders, self.out);
        let (address, remote) = self.out.counters.count(routed)??;
        let mut len = frame.len;
        if is_translated {
            len = self.translated.len();
            buffer[PACKET_START..][..len].copy_from_slice(self.translated);
        }
        Some(Transmission { address, source: link.address, remote, len })
    }

    #[inline]
    fn route_request<'f>(
        &mut self,
        link: &LinkConfig,
        from: FrameOrigin,
        frame: &Outbound,
        bytes: &'f [u8],
    ) -> Result<Option<(RouteRequest<'f>, bool)>, Counter> {
        let priority = match frame.ip {
            Some(ip) if ip.kind == Kind::NeighbourDiscovery => Priority::Essential,
            Some(ip) if ip.destination.is_multicast() => Priority::Multicast,
            Some(_) => Priority::Ordinary,
            None => Priority::Essential,
        };
        let queue = from.queue;
        if !from.has_waited
            && priority != Priority::Essential
            && self.router.waiting.has_ready(queue)
        {
            // Another worker has released earlier frames since this one was read.
            let frame = Frame { queue, priority, bytes: bytes.to_vec() };
            return self.router.waiting.push_back(frame).map(|()| None);
        }
        let Some(target) = self.resolve(link, from, frame, bytes)? else { return Ok(None) };
        let (destination, quota) = if macs::is_peer_kind(target.mac) {
            (Destination::Peer(target.mac), Quota::Common)
        } else if target.mac.is_multicast() && target.ip.is_multicast() {
            let quota = match priority {
                _ if target.ip == ALL_NODES => Quota::Guaranteed,
                Priority::Essential => Quota::Reserve,
                Priority::Multicast | Priority::Ordinary => Quota::Common,
            };
            // The MAC has lost bits of the group that the MGID needs (RFC 4391, 4).
            (Destination::Group(link.partition.group(target.ip)), quota)
        } else if target.mac == Mac::BROADCAST {
            (Destination::Group(link.partition.broadcast()), Quota::Guaranteed)
        } else if target.mac == self.out.daemon.mac {
            return Ok(None);
        } else {
            return Err(TxNotForFabric);
        };
        let largest = if target.is_translated { self.translated.len() } else { frame.largest };
        if largest > link.mtu {
            let fragments =
                if target.is_translated { None } else { fragments::of(frame, bytes, link.mtu) };
            let Some(fragments) = fragments else {
                return Err(self.reject_over_mtu(link, frame, bytes));
            };
            let mut frames =
                fragments.into_iter().map(|bytes| Frame { queue, priority, bytes }).rev();
            return frames
                .try_for_each(|frame| self.router.waiting.push_front(frame))
                .map(|()| None);
        }
        let request =
            RouteRequest { destination, next_hop: target.ip, priority, quota, queue, frame: bytes };
        Ok(Some((request, target.is_translated)))
    }

    #[cold]
    fn reject_over_mtu(&mut self, link: &LinkConfig, frame: &Outbound, bytes: &[u8]) -> Counter {
        if let Some(reply) = self.out.daemon.too_big(frame.header, &bytes[PACKET_START..], link.mtu)
        {
            self.out.write_to_host(reply);
        }
        TxOverMtu
    }

    #[inline]
    fn resolve(
        &mut self,
        link: &LinkConfig,
        from: FrameOrigin,
        frame: &Outbound,
        bytes: &[u8],
    ) -> Resolution {
        let header = frame.header;
        let packet = &bytes[PACKET_START..];
        if self.came_from_fabric(header.source) {
            return Err(TxReflected);
        }
        if self.stations.guests_only && header.source == self.stations.host.mac {
            self.out.counters[Counter::TxGuestsOnly] += 1;
            return Ok(None);
        }
        let Some(ip) = frame.ip else { return self.resolve_arp(link, from, header, packet) };
        match ip.kind {
            Kind::NeighbourDiscovery => return self.resolve_ndp(link, from, header, bytes),
            Kind::Dhcp => return self.resolve_dhcp(header, ip.destination, packet),
            Kind::Membership => self.snoop(header.source, packet)?,
            Kind::Data => {}
        }
        self.stations.handle_traffic(self.now, ip.source, header.source, self.out);
        Ok(Some(Target { mac: header.destination, ip: ip.destination, is_translated: false }))
    }

    #[inline]
    fn came_from_fabric(&self, source: Mac) -> bool {
        macs::is_peer_kind(source)
            && (source == macs::UNKNOWN_SENDER || self.router.peers.get(source).is_some())
    }

    #[cold]
    fn snoop(&mut self, listener: Mac, packet: &[u8]) -> Result<(), Counter> {
        for (group, interest) in membership::parse(packet).map_err(|_| TxMalformed)? {
            self.stations.handle_interest(self.now, listener, group, interest, self.out);
        }
        Ok(())
    }

    #[cold]
    fn resolve_arp(
        &mut self,
        link: &LinkConfig,
        from: FrameOrigin,
        header: ethernet::Header,
        packet: &[u8],
    ) -> Resolution {
        let arp = Arp::<Mac>::parse(packet).map_err(|_| TxMalformed)?;
        let Arp { operation, target_ip, .. } = arp;
        let mac = header.source;
        let is_answer = operation == Operation::Reply;
        let sender_ip =
            if mac == self.stations.host.mac { self.host_sender_ip(&arp)? } else { arp.sender_ip };
        let ip = sender_ip.into();
        // A reply that has waited was found to be for a peer when it first came by.
        let is_for_us = is_answer
            && !from.has_waited
            && !(target_ip.is_unspecified() && macs::is_peer_kind(header.destination))
            && self.stations.arp_senders.is_reply_to_us(sender_ip, target_ip);
        let claim = Claim { ip, mac, is_answer, is_router: None, is_for_us };
        self.stations.handle_claim(self.now, claim, self.out);
        if is_for_us {
            return Ok(None);
        }
        if is_answer && !from.has_waited {
            self.override_kernel_reply(sender_ip, header.destination);
        }
        if !is_answer {
            self.note_probe_of(header.destination);
            if mac != self.out.daemon.mac && self.stations.owner(ip) != Some(mac) {
                self.stations.recent_requests.note(
                    self.now,
                    target_ip.into(),
                    (!arp.is_probe()).then_some(ip),
                    mac,
                );
            }
        }
        let target = arp.target.and_then(|mac| self.address_on_fabric(link, header, mac));
        self.translated.clear();
        Arp { operation, sender: link.address.into(), sender_ip, target, target_ip }
            .write(self.translated);
        Ok(Some(Target { mac: header.destination, ip: target_ip.into(), is_translated: true }))
    }

    /// The sender address that the host's ARP packet gets on the fabric. An address of another rail
    /// would attract that rail's traffic to this interface, which only an announcement may do.
    fn host_sender_ip(&self, arp: &Arp<Mac>) -> Result<Ipv4Addr, Counter> {
        if !self.stations.is_on_another_rail(arp.sender_ip.into()) || arp.is_gratuitous() {
            return Ok(arp.sender_ip);
        }
        if arp.operation == Operation::Reply {
            return Err(TxNotForFabric);
        }
        let own = self.stations.host.addresses.iter().filter_map(|&ip| match ip {
            IpAddr::V4(ip) => Some(ip),
            IpAddr::V6(_) => None,
        });
        Ok(own.rev().max_by_key(|&ip| common_bits(ip, arp.target_ip)).unwrap_or(arp.sender_ip))
    }

    /// Follows the host's ARP reply with an announcement. The kernel's interface answers for our
    /// address too, and a Linux peer keeps the first reply for a second, unless an announcement
    /// follows it (`arp_process`).
    fn override_kernel_reply(&mut self, ip: Ipv4Addr, requester: Mac) {
        if !self.stations.host.rails.kernel.is_empty() && self.stations.is_host_address(ip) {
            let daemon = self.out.daemon;
            self.router.send(daemon.arp_request((ip, daemon.mac), ip, Some(requester)), self.out);
        }
    }

    #[cold]
    fn resolve_ndp(
        &mut self,
        link: &LinkConfig,
        from: FrameOrigin,
        header: ethernet::Header,
        frame: &[u8],
    ) -> Resolution {
        let message =
            ndp::Message::<Mac>::parse(&frame[PACKET_START..], None).map_err(|_| TxMalformed)?;
        let mac = header.source;
        let group = message.destination.into();
        let (claimed, is_router) = match (message.kind, message.target) {
            (_, Some(target)) if message.is_dad_probe() && !from.has_waited => {
                if frame.len() > PACKET_START + link.mtu {
                    return Err(TxOverMtu);
                }
                let groups = [group, ALL_NODES.into()].map(|group| link.partition.group(group));
                self.dad_probes.hold(self.now, groups, frame)?;
                self.stations.recent_requests.note(self.now, target.into(), None, mac);
                self.stations.handle_interest(self.now, mac, group, Interest::Listening, self.out);
                return Ok(None);
            }
            (_, Some(target))
                if claims_port_address(link, &message)
                    && frame.len() <= PACKET_START + link.mtu
                    && !self.port_claims.take_released(target) =>
            {
                if self.port_claims.hold(target, frame)? {
                    self.out.report(Report::PortClaimsHeld);
                }
                return Ok(None);
            }
            (ndp::Kind::NeighbourAdvertisement, Some(target)) => {
                (target, Some(message.is_from_router()))
            }
            _ => (message.source, None),
        };
        let is_answer = is_router.is_some();
        let is_for_us = header.destination == self.out.daemon.mac;
        let claim = Claim { ip: claimed.into(), mac, is_answer, is_router, is_for_us };
        self.stations.handle_claim(self.now, claim, self.out);
        if message.kind == ndp::Kind::NeighbourSolicitation {
            self.note_probe_of(header.destination);
        }
        let address = message.address.and_then(|mac| self.address_on_fabric(link, header, mac));
        self.translated.clear();
        message.rewrite(address, link.mtu, self.translated);
        Ok(Some(Target { mac: header.destination, ip: group, is_translated: true }))
    }

    #[cold]
    fn resolve_dhcp(&mut self, header: ethernet::Header, ip: IpAddr, packet: &[u8]) -> Resolution {
        // A client behind a router names neither the router's MAC nor one of its addresses.
        let is_routed = dhcp::client_of_request(packet).is_some_and(|(address, mac)| {
            ![mac, self.stations.holder(address.into())].contains(&Some(header.source))
        });
        if is_routed {
            return Ok(Some(Target { mac: header.destination, ip, is_translated: false }));
        }
        self.translated.clear();
        let verdict = self.dhcp.to_fabric(self.now, packet, header.source, self.translated);
        let verdict = verdict.map_err(|_| TxMalformed)?;
        let is_broadcast =
            verdict == ToFabric::Broadcast || self.dhcp.is_invented(self.now, header.destination);
        let mac = if is_broadcast { Mac::BROADCAST } else { header.destination };
        Ok(Some(Target { mac, ip, is_translated: verdict != ToFabric::Unchanged }))
    }

    /// What a MAC inside a packet stands for: a peer, or anyone behind our own QP.
    fn address_on_fabric(
        &self,
        link: &LinkConfig,
        header: ethernet::Header,
        mac: Mac,
    ) -> Option<FlaggedLinkAddr> {
        if macs::is_peer_kind(mac) && mac != header.source {
            let peer = self.router.peers.get(mac)?;
            Some(FlaggedLinkAddr { flags: peer.flags, address: peer.address })
        } else {
            (!mac.is_multicast()).then_some(link.address.into())
        }
    }

    fn note_probe_of(&mut self, mac: Mac) {
        if let Some(peer) = self.router.peers.get_mut(mac) {
            peer.note_probe();
        }
    }
}

/// Whether a kernel interface on our port would take `message` for a duplicate of its own address.
fn claims_port_address(link: &LinkConfig, message: &ndp::Message<'_, Mac>) -> bool {
    let identifier = ipoib::interface_id(link.address.gid.guid()).to_be_bytes();
    (message.is_dad_probe() || message.kind == ndp::Kind::NeighbourAdvertisement)
        && message.destination.is_multicast()
        && message.target.is_some_and(|target| target.octets().ends_with(&identifier))
}
