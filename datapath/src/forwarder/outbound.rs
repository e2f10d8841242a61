//! Finds a frame's destination on the fabric, and translates it if it needs that.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use fabric::Address;
use translate::arp::{self, Arp, Operation};
use translate::dhcp::{self, ToFabric};
use translate::ip::Kind;
use translate::{FlaggedLinkAddr, ethernet, ndp};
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
use crate::Counter::{self, TxMalformed, TxNoGuestQp, TxNotForFabric, TxOverMtu, TxUnsupported};
use crate::limits::{Pool, Priority};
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
    #[inline]
    pub fn route(mut self, frame: &Outbound, buffer: &mut [u8]) -> Option<Transmission<'a>> {
        let request = self.route_request(frame, &buffer[..PACKET_START + frame.len]);
        let (request, is_translated) = self.out.counters.count(request)??;
        let routed = self.router.route(self.now, &request, &self.claims.requests, self.out);
        let (address, remote) = self.out.counters.count(routed)??;
        let mut len = frame.len;
        if is_translated {
            len = self.translated.len();
            buffer[PACKET_START..][..len].copy_from_slice(self.translated);
        }
        Some(Transmission { address, source: self.link.address, remote, len })
    }

    #[inline]
    fn route_request<'f>(
        &mut self,
        frame: &Outbound,
        bytes: &'f [u8],
    ) -> Result<Option<(RouteRequest<'f>, bool)>, Counter> {
        let priority = match frame.ip {
            Some(ip) if ip.kind == Kind::NeighbourDiscovery => Priority::Essential,
            Some(ip) if ip.destination.is_multicast() => Priority::Multicast,
            Some(_) => Priority::Ordinary,
            None => Priority::Essential,
        };
        let (link, FrameOrigin { queue, has_waited }) = (self.link, self.from);
        let is_for_guests = self.station(frame.header.source) != Station::Host;
        let pool = Pool { priority, is_for_guests };
        if !has_waited && priority != Priority::Essential && self.router.waiting.has_ready(queue) {
            // Another worker has released earlier frames since this one was read.
            let frame = Frame { queue, pool, bytes: bytes.to_vec() };
            return self.router.waiting.push_back(frame).map(|()| None);
        }
        let Some(target) = self.resolve(frame, bytes)? else { return Ok(None) };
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
        let largest = if target.is_translated { self.translated.len() } else { frame.largest };
        if largest > link.mtu {
            let fragments =
                if target.is_translated { None } else { fragments::of(frame, bytes, link.mtu) };
            let Some(fragments) = fragments else {
                return Err(self.reject_over_mtu(frame, bytes));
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
    fn reject_over_mtu(&mut self, frame: &Outbound, bytes: &[u8]) -> Counter {
        let packet = &bytes[PACKET_START..];
        if let Some(reply) = self.out.daemon.too_big(frame.header, packet, self.link.mtu) {
            self.out.write_to_host(reply);
        }
        TxOverMtu
    }

    #[inline]
    fn station(&self, mac: Mac) -> Station {
        self.claims.stations.station(mac, self.out)
    }

    #[inline]
    fn resolve(&mut self, frame: &Outbound, bytes: &[u8]) -> Resolution {
        let header = frame.header;
        match frame.ip.map(|ip| (ip.kind, ip.destination)) {
            None if header.ether_type == ethernet::RARP => self.resolve_rarp(header),
            None => self.resolve_arp(header, bytes),
            Some((Kind::NeighbourDiscovery, _)) => self.resolve_ndp(header, bytes),
            Some((Kind::Dhcp, ip)) => self.resolve_dhcp(header, ip, &bytes[PACKET_START..]),
            Some((Kind::Data | Kind::Membership, ip)) => {
                Ok(Some(Target { mac: header.destination, ip, is_translated: false }))
            }
        }
    }

    /// Tells a machine's old host that it has come here.
    #[cold]
    fn resolve_rarp(&mut self, header: ethernet::Header) -> Resolution {
        let Station::Guest(mac) = self.station(header.source) else { return Err(TxUnsupported) };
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
    fn resolve_arp(&mut self, header: ethernet::Header, frame: &[u8]) -> Resolution {
        let arp = Arp::<Mac>::parse(&frame[PACKET_START..]).map_err(|_| TxMalformed)?;
        let Arp { operation, target_ip, .. } = arp;
        let station = self.named_station(header, arp.sender);
        let is_hosts = self.claims.stations.is_host(header.source);
        let sender_ip = if is_hosts { self.host_sender_ip(&arp)? } else { arp.sender_ip };
        let Some(sender) = self.own_address(station, frame)? else { return Ok(None) };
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
    fn resolve_ndp(&mut self, header: ethernet::Header, frame: &[u8]) -> Resolution {
        let message =
            ndp::Message::<Mac>::parse(&frame[PACKET_START..], None).map_err(|_| TxMalformed)?;
        let (link, group) = (self.link, message.destination.into());
        if message.is_dad_probe() && !self.from.has_waited {
            if frame.len() > PACKET_START + link.mtu {
                return Err(TxOverMtu);
            }
            let groups = [group, ALL_NODES.into()].map(|group| link.partition.group(group));
            return self.dad_probes.hold(self.now, groups, frame).map(|()| None);
        }
        if let Some(target) = message.target
            && claims_port_address(link, &message)
            && frame.len() <= PACKET_START + link.mtu
            && !self.port_claims.take_released(target)
        {
            if self.port_claims.hold(target, frame)? {
                self.out.report(Report::PortClaimsHeld);
            }
            return Ok(None);
        }
        let address = match message.address {
            // A redirect names a third party, as a proxy's advertisement may.
            Some(mac) if message.kind == ndp::Kind::Redirect || self.is_peer(mac) => {
                self.address_on_fabric(mac)
            }
            Some(mac) => match self.own_address(self.named_station(header, mac), frame)? {
                None => return Ok(None),
                address => address,
            },
            None => None,
        };
        if message.kind == ndp::Kind::NeighbourSolicitation {
            self.note_probe_of(header.destination);
        }
        self.translated.clear();
        message.rewrite(address, link.mtu, self.translated);
        Ok(Some(Target { mac: header.destination, ip: group, is_translated: true }))
    }

    #[cold]
    fn resolve_dhcp(&mut self, header: ethernet::Header, ip: IpAddr, packet: &[u8]) -> Resolution {
        // A client behind a router names neither the router's MAC nor one of its addresses.
        let is_routed = dhcp::client_of_request(packet).is_some_and(|(address, mac)| {
            let owner = self.claims.stations.owner(address.into());
            mac != Some(header.source) && owner != Some(self.station(header.source))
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

    fn named_station(&self, header: ethernet::Header, named: Mac) -> Station {
        self.station(claimant(header, named, &self.router.peers))
    }

    /// The link address of the station that `frame` names. Gives `None` if the frame now waits for
    /// that station's QP.
    fn own_address(
        &mut self,
        station: Station,
        frame: &[u8],
    ) -> Result<Option<FlaggedLinkAddr>, Counter> {
        let stations = &self.claims.stations;
        match (stations.link_address(self.link, station), station) {
            (Some(address), _) => Ok(Some(address.into())),
            (None, Station::Guest(mac)) if stations.guests.awaits_qp(mac) => {
                let pool = Pool { priority: Priority::Essential, is_for_guests: true };
                let awaited = Awaited::QueuePair(mac);
                self.router.waiting.hold(self.now, awaited, self.from.queue, pool, frame)?;
                Ok(None)
            }
            (None, _) => Err(TxNoGuestQp),
        }
    }

    /// What another's MAC inside a packet stands for: a peer, or a station behind the TAP.
    fn address_on_fabric(&self, mac: Mac) -> Option<FlaggedLinkAddr> {
        match self.router.peers.get(mac) {
            Some(peer) => Some(FlaggedLinkAddr { flags: peer.flags, address: peer.address }),
            None => self.claims.stations.link_address(self.link, self.station(mac)).map(Into::into),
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
