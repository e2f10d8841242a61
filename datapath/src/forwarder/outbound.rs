//! Finds a frame's destination on the fabric, and translates it if it needs that.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use fabric::Address;
use translate::arp::{self, Arp, Operation};
use translate::dhcp::{self, ToFabric};
use translate::{FlaggedLinkAddr, ndp};
use wire::ipoib::{self, ALL_NODES};
use wire::{LinkAddr, Mac};

use super::admission::claimant;
use super::fragments;
use super::local::addresses::Station;
use super::local::claims::Claims;
use super::local::dad::DadProbes;
use super::local::port_claims::PortClaims;
use super::local::subnet_samples::common_bits;
use super::outbox::{Destination, Outbox};
use super::peers::groups::Quota;
use super::peers::router::{RouteRequest, Router};
use super::peers::waiting::{Awaited, Frame};
use super::tap_frame::{Content, TapFrame};
use crate::Counter::{self, TxMalformed, TxNoGuestQp, TxNotForFabric, TxOverMtu, TxUnsupported};
use crate::limits::{Pool, Priority};
use crate::{LinkConfig, Report, macs};

/// Where a frame comes from.
#[derive(Clone, Copy, Debug)]
pub struct FrameOrigin {
    /// The TAP queue.
    pub queue: usize,
    /// Whether it comes from `Forwarder::next_waiting`.
    pub has_waited: bool,
}

/// Where a frame's packet is to be sent.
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
    pub link: &'a LinkConfig,
    pub from: FrameOrigin,
    pub router: &'a mut Router,
    pub claims: &'a mut Claims,
    pub dhcp: &'a mut dhcp::Translator,
    pub dad_probes: &'a mut DadProbes,
    pub port_claims: &'a mut PortClaims,
    pub translated: &'a mut Vec<u8>,
    pub out: &'a mut Outbox,
}

impl<'a> Egress<'a> {
    /// Gives the frame's destination, and the packet that replaces its own if it was translated.
    #[inline]
    pub fn route(mut self, frame: &TapFrame<'_>) -> Option<(Transmission<'a>, Option<&'a [u8]>)> {
        let request = self.route_request(frame);
        let (request, is_translated) = self.out.counters.count(request)??;
        let routed = self.router.route(self.now, &request, &self.claims.requests, self.out);
        let (address, remote) = self.out.counters.count(routed)??;
        let translation = is_translated.then_some(self.translated.as_slice());
        let len = translation.map_or(frame.outbound.len, <[u8]>::len);
        Some((Transmission { address, source: self.link.address, remote, len }, translation))
    }

    #[inline]
    fn route_request<'f>(
        &mut self,
        frame: &TapFrame<'f>,
    ) -> Result<Option<(RouteRequest<'f>, bool)>, Counter> {
        let TapFrame { outbound, bytes, .. } = *frame;
        let priority = match frame.content {
            Content::NeighbourDiscovery(_) | Content::Arp(_) | Content::ReverseArp => {
                Priority::Essential
            }
            _ if outbound.ip.is_some_and(|ip| ip.destination.is_multicast()) => Priority::Multicast,
            _ => Priority::Ordinary,
        };
        let (link, FrameOrigin { queue, has_waited }) = (self.link, self.from);
        let is_for_guests = frame.sender != Station::Host;
        let pool = Pool { priority, is_for_guests };
        if !has_waited && priority != Priority::Essential && self.router.waiting.has_ready(queue) {
            // Another worker has released earlier frames since this one was read.
            let frame = Frame { queue, pool, bytes: bytes.to_vec() };
            return self.router.waiting.push_back(frame).map(|()| None);
        }
        let Some(target) = self.resolve(frame)? else { return Ok(None) };
        let (destination, quota) = if macs::is_peer_kind(target.mac) {
            (Destination::Peer(target.mac), Quota::Common)
        } else if target.mac.is_multicast() && target.ip.is_multicast() {
            let quota = match priority {
                _ if target.ip == ALL_NODES => Quota::Guaranteed,
                Priority::Essential => Quota::Reserve,
                _ if is_for_guests => Quota::Guests,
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
        let largest = if target.is_translated { self.translated.len() } else { outbound.largest };
        if largest > link.mtu {
            let fragments =
                if target.is_translated { None } else { fragments::of(outbound, bytes, link.mtu) };
            let Some(fragments) = fragments else {
                return Err(self.reject_over_mtu(frame));
            };
            let mut frames = fragments.into_iter().map(|bytes| Frame { queue, pool, bytes }).rev();
            return frames
                .try_for_each(|frame| self.router.waiting.push_front(frame))
                .map(|()| None);
        }
        let request =
            RouteRequest { destination, next_hop: target.ip, pool, quota, queue, frame: bytes };
        Ok(Some((request, target.is_translated)))
    }

    #[cold]
    fn reject_over_mtu(&mut self, frame: &TapFrame<'_>) -> Counter {
        if let Some(reply) = self.out.daemon.too_big(frame.header(), frame.packet(), self.link.mtu)
        {
            self.out.write_to_host(reply);
        }
        TxOverMtu
    }

    #[inline]
    fn resolve(&mut self, frame: &TapFrame<'_>) -> Resolution {
        match &frame.content {
            Content::ReverseArp => self.resolve_rarp(frame.sender),
            Content::Arp(arp) => self.resolve_arp(frame, arp),
            Content::NeighbourDiscovery(message) => self.resolve_ndp(frame, message),
            Content::Dhcp(ip) => self.resolve_dhcp(frame, ip.destination),
            Content::Data(ip) | Content::Membership(ip, _) => {
                let mac = frame.header().destination;
                Ok(Some(Target { mac, ip: ip.destination, is_translated: false }))
            }
        }
    }

    /// Tells a machine's old host that it has come here.
    #[cold]
    fn resolve_rarp(&mut self, sender: Station) -> Resolution {
        let Station::Guest(mac) = sender else { return Err(TxUnsupported) };
        self.claims.handle_arrival(self.now);
        self.translated.clear();
        arp::write_reverse_request(mac, self.translated);
        Ok(Some(Target {
            mac: Mac::BROADCAST,
            ip: Ipv4Addr::BROADCAST.into(),
            is_translated: true,
        }))
    }

    #[cold]
    fn resolve_arp(&mut self, frame: &TapFrame<'_>, arp: &Arp<Mac>) -> Resolution {
        let (header, &Arp { operation, target_ip, .. }) = (frame.header(), arp);
        let is_hosts = self.claims.stations.is_host(header.source);
        let sender_ip = if is_hosts { self.host_sender_ip(arp)? } else { arp.sender_ip };
        let is_introduction = header.source == self.out.daemon.mac && self.is_peer(arp.sender);
        let sender = if is_introduction {
            self.address_on_fabric(arp.sender)
        } else {
            self.own_address(frame, arp.sender)?
        };
        let Some(sender) = sender else { return Ok(None) };
        match operation {
            Operation::Request => self.note_probe_of(header.destination),
            Operation::Reply if is_hosts && !self.from.has_waited => {
                self.override_kernel_reply(sender_ip, header.destination);
            }
            Operation::Reply => {}
        }
        let target = arp.target.filter(|mac| !mac.is_multicast());
        let target = target.and_then(|mac| self.address_on_fabric(mac));
        self.translated.clear();
        Arp { operation, sender, sender_ip, target, target_ip }.write(self.translated);
        Ok(Some(Target { mac: header.destination, ip: target_ip.into(), is_translated: true }))
    }

    /// The sender address that the host's ARP packet gets on the fabric. An address of another rail
    /// would attract that rail's traffic to this interface, which only an announcement may do.
    fn host_sender_ip(&self, arp: &Arp<Mac>) -> Result<Ipv4Addr, Counter> {
        let stations = &self.claims.stations;
        if !stations.is_on_another_rail(arp.sender_ip.into()) || arp.is_gratuitous() {
            return Ok(arp.sender_ip);
        }
        if arp.operation == Operation::Reply {
            return Err(TxNotForFabric);
        }
        let own = stations.host.addresses.iter().filter_map(|&ip| match ip {
            IpAddr::V4(ip) => Some(ip),
            IpAddr::V6(_) => None,
        });
        Ok(own.rev().max_by_key(|&ip| common_bits(ip, arp.target_ip)).unwrap_or(arp.sender_ip))
    }

    /// Follows the host's ARP reply with an announcement. The kernel's interface answers for our
    /// address too, and a Linux peer keeps the first reply for a second, unless an announcement
    /// follows it (`arp_process`).
    fn override_kernel_reply(&mut self, ip: Ipv4Addr, requester: Mac) {
        let stations = &self.claims.stations;
        if !stations.host.rails.kernel.is_empty() && stations.is_host_address(ip) {
            let daemon = self.out.daemon;
            self.router.send(daemon.arp_request((ip, daemon.mac), ip, Some(requester)), self.out);
        }
    }

    #[cold]
    fn resolve_ndp(&mut self, frame: &TapFrame<'_>, message: &ndp::Message<'_, Mac>) -> Resolution {
        let (link, group) = (self.link, message.destination.into());
        let (to, fits) = (frame.header().destination, frame.outbound.len <= link.mtu);
        if message.is_dad_probe() && !self.from.has_waited {
            if !fits {
                return Err(TxOverMtu);
            }
            let groups = [group, ALL_NODES.into()].map(|group| link.partition.group(group));
            return self.dad_probes.hold(self.now, groups, frame.bytes).map(|()| None);
        }
        if let Some(target) = message.target
            && claims_port_address(link, message)
            && fits
            && !self.port_claims.take_released(target)
        {
            if self.port_claims.hold(target, frame.bytes)? {
                self.out.report(Report::PortClaimsHeld);
            }
            return Ok(None);
        }
        let address = match message.address {
            // A redirect names a third party, as a proxy's advertisement may.
            Some(mac) if message.kind == ndp::Kind::Redirect || self.is_peer(mac) => {
                self.address_on_fabric(mac)
            }
            Some(mac) => match self.own_address(frame, mac)? {
                None => return Ok(None),
                address => address,
            },
            None => None,
        };
        if message.kind == ndp::Kind::NeighbourSolicitation {
            self.note_probe_of(to);
        }
        self.translated.clear();
        message.rewrite(address, link.mtu, self.translated);
        Ok(Some(Target { mac: to, ip: group, is_translated: true }))
    }

    #[cold]
    fn resolve_dhcp(&mut self, frame: &TapFrame<'_>, ip: IpAddr) -> Resolution {
        let (header, packet) = (frame.header(), frame.packet());
        // A client behind a router names neither the router's MAC nor one of its addresses.
        let is_routed = dhcp::client_of_request(packet).is_some_and(|(address, mac)| {
            let owner = self.claims.stations.owner(address.into());
            mac != Some(header.source) && owner != Some(frame.sender)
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

    fn is_peer(&self, mac: Mac) -> bool {
        self.router.peers.get(mac).is_some()
    }

    /// The link address of the station that `frame` names. Gives `None` if the frame now waits for
    /// that station's QP.
    fn own_address(
        &mut self,
        frame: &TapFrame<'_>,
        named: Mac,
    ) -> Result<Option<FlaggedLinkAddr>, Counter> {
        let stations = &self.claims.stations;
        let station =
            stations.station(claimant(frame.header(), named, &self.router.peers), self.out);
        match (stations.link_address(self.link, station), station) {
            (Some(address), _) => Ok(Some(address.into())),
            (None, Station::Guest(mac)) if stations.guests.awaits_qp(mac) => {
                let pool = Pool { priority: Priority::Essential, is_for_guests: true };
                let awaited = Awaited::QueuePair(mac);
                self.router.waiting.hold(self.now, awaited, self.from.queue, pool, frame.bytes)?;
                Ok(None)
            }
            (None, _) => Err(TxNoGuestQp),
        }
    }

    /// What another's MAC inside a packet stands for: a peer, or a station behind the TAP.
    fn address_on_fabric(&self, mac: Mac) -> Option<FlaggedLinkAddr> {
        let stations = &self.claims.stations;
        match self.router.peers.get(mac) {
            Some(peer) => Some(FlaggedLinkAddr { flags: peer.flags, address: peer.address }),
            None => {
                stations.link_address(self.link, stations.station(mac, self.out)).map(Into::into)
            }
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
