//! Gives a packet from the fabric its Ethernet header, and translates it if it needs that.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use offload::VnetHeader;
use translate::arp::{self, Arp, Operation};
use translate::dhcp::{self, ToHost};
use translate::ip::{Kind, Summary};
use translate::{FlaggedLinkAddr, Origin, ethernet, ndp};
use wire::Mac;

use super::local::claims::Claims;
use super::local::copies;
use super::local::requests::DUMMY_ADDRESS;
use super::local::stations::Stations;
use super::outbox::Outbox;
use super::peers::prober::Prober;
use super::peers::router::Router;
use super::peers::waiting::Awaited;
use crate::Counter::{
    self, RxGuestsOnly, RxMacCollision, RxMalformed, RxNoGuest, RxStandby, RxUnsupported,
};
use crate::packets::{Inbound, ReceiveInfo};
use crate::{LinkConfig, ProbeReply, macs};

/// The header for a packet, or `None` if the packet goes no further.
type Delivery = Result<Option<ethernet::Header>, Counter>;

/// The broadcast and multicast that would reach the host's sockets on an interface that is for guests
/// only, and so is copied to each guest instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shield {
    Nothing,
    /// The host's reverse-path filter stops all but what comes from 0.0.0.0/8, as DHCP does.
    WithoutSource,
    Everything,
}

impl Shield {
    #[inline]
    pub fn of(stations: &Stations) -> Self {
        match (stations.guests_only, stations.host.is_isolated) {
            (false, _) => Self::Nothing,
            (true, true) => Self::WithoutSource,
            (true, false) => Self::Everything,
        }
    }

    #[inline]
    pub fn covers(self, info: &ReceiveInfo, ip: &Summary) -> bool {
        info.group.is_some()
            && match self {
                Self::Nothing => false,
                Self::WithoutSource => matches!(ip.source, IpAddr::V4(ip) if ip.octets()[0] == 0),
                Self::Everything => true,
            }
    }
}

/// The tables that a packet from the fabric may touch.
pub struct Ingress<'a> {
    pub now: Instant,
    pub link: &'a LinkConfig,
    pub info: &'a ReceiveInfo,
    pub router: &'a mut Router,
    pub claims: &'a mut Claims,
    pub dhcp: &'a mut dhcp::Translator,
    pub prober: &'a mut Prober<ProbeReply>,
    pub out: &'a mut Outbox,
}

impl Ingress<'_> {
    #[inline]
    pub fn header_for(
        &mut self,
        inbound: &Inbound<'_>,
        packets: usize,
    ) -> Option<ethernet::Header> {
        let ip = inbound.ip?;
        let group = if ip.destination.is_multicast() {
            Mac::of_group(ip.destination)
        } else {
            Mac::BROADCAST
        };
        let destination = self.destination(group, packets)?;
        let header = self.header(destination, inbound)?;
        if Shield::of(&self.claims.stations).covers(self.info, &ip) {
            self.copy_to_guests(header, ip.destination, inbound.packet);
            return None;
        }
        Some(header)
    }

    /// IPoIB carries no MACs, so unicast is for the station whose QP has received it. Gives `None`
    /// if the `packets` are dropped and counted.
    #[inline]
    fn destination(&mut self, group: Mac, packets: usize) -> Option<Mac> {
        let stations = &mut self.claims.stations;
        let destination = match self.info.group {
            Some(_) if stations.host.is_muted => Err(RxStandby),
            Some(_) => Ok(group),
            None => match stations.receiver(self.now, self.link, self.info.receiver) {
                Some(mac) if stations.guests_only && stations.is_host(mac) => Err(RxGuestsOnly),
                Some(mac) => Ok(mac),
                None => Err(RxNoGuest),
            },
        };
        destination.map_err(|reason| self.out.counters[reason] += packets as u64).ok()
    }

    #[inline]
    fn header(&mut self, destination: Mac, inbound: &Inbound<'_>) -> Option<ethernet::Header> {
        let ReceiveInfo { lid, qpn, .. } = *self.info;
        let source = self.router.peers.sender(self.now, (lid, qpn), inbound.ip?.source);
        self.out.counters[Counter::RxUnknownSender] += u64::from(source.is_none());
        let source = source.unwrap_or(macs::UNKNOWN_SENDER);
        Some(ethernet::Header { destination, source, ether_type: inbound.ether_type })
    }

    #[cold]
    fn copy_to_guests(&mut self, header: ethernet::Header, group: IpAddr, packet: &[u8]) {
        let receivers = self.claims.stations.guests_that_hear(Some(group));
        self.out.counters[RxGuestsOnly] += u64::from(receivers.is_empty());
        let frame = copies::frame(VnetHeader::default(), header, packet);
        self.out.copy_to(self.now, frame, receivers);
    }

    /// Appends the Ethernet form of ARP, neighbour discovery or DHCP to `translated`.
    #[cold]
    pub fn translate(&mut self, inbound: &Inbound<'_>, translated: &mut Vec<u8>) -> Delivery {
        match inbound.ip {
            None if inbound.ether_type == ethernet::RARP => self.follow_migration(inbound.packet),
            None => self.translate_arp(inbound.packet, translated),
            Some(ip) if ip.kind == Kind::Dhcp => {
                self.translate_dhcp(inbound, ip.destination, translated)
            }
            Some(_) => self.translate_ndp(inbound, translated),
        }
    }

    fn follow_migration(&mut self, packet: &[u8]) -> Delivery {
        let mac = arp::reverse_requester(packet).ok_or(RxUnsupported)?;
        for frame in self.claims.handle_departure(self.now, mac, self.out) {
            self.router.send(frame, self.out);
        }
        Ok(None)
    }

    fn translate_arp(&mut self, packet: &[u8], translated: &mut Vec<u8>) -> Delivery {
        let arp = Arp::<FlaggedLinkAddr>::parse(packet).map_err(|_| RxMalformed)?;
        let Arp { operation, sender_ip, target_ip, .. } = arp;
        let stations = &self.claims.stations;
        if operation == Operation::Reply && sender_ip.is_unspecified() && target_ip == DUMMY_ADDRESS
        {
            // Another daemon introduces a gateway, which may be a station of ours.
            if stations.mac_at(self.link, arp.sender.address).is_none() {
                self.learn_peer(arp.sender, None)?;
            }
            return Ok(None);
        }
        let sender_id = (arp.sender.address.gid.guid(), arp.sender.address.qpn);
        let uses_our_address = stations.host.rails.kernel.contains(&sender_id)
            && stations.is_host_address(sender_ip)
            && !arp.is_gratuitous();
        let is_claim = !sender_ip.is_unspecified() && sender_ip != DUMMY_ADDRESS;
        let claimed = (is_claim && !uses_our_address).then_some(sender_ip.into());
        let sender = self.learn_sender(arp.sender, claimed)?;
        if uses_our_address {
            self.claims.reannounce(self.now, sender_ip.into());
            // The host would take this request for another node's claim to its address.
            return Ok(None);
        }
        match operation {
            Operation::Request => self.claims.requests.handle_peer_request(target_ip, sender_ip),
            Operation::Reply if target_ip == DUMMY_ADDRESS => return Ok(None),
            Operation::Reply => {}
        }
        let Some(destination) = self.destination(Mac::BROADCAST, 1) else { return Ok(None) };
        let target = arp.target.and_then(|target| {
            let own = (target.address == arp.sender.address).then_some(sender);
            own.or_else(|| self.claims.stations.mac_at(self.link, target.address))
        });
        Arp { operation, sender, sender_ip, target, target_ip }.write(translated);
        Ok(Some(ethernet::Header { destination, source: sender, ether_type: ethernet::ARP }))
    }

    fn translate_ndp(&mut self, inbound: &Inbound<'_>, translated: &mut Vec<u8>) -> Delivery {
        let ReceiveInfo { lid, qpn, sender: gid, .. } = *self.info;
        let message =
            ndp::Message::<FlaggedLinkAddr>::parse(inbound.packet, Some(Origin { qpn, gid }));
        let message = message.map_err(|_| RxMalformed)?;
        let claimed = IpAddr::from(match (message.kind, message.target) {
            (ndp::Kind::NeighbourAdvertisement | ndp::Kind::Redirect, Some(target)) => target,
            _ => message.source,
        });
        let own = message.address.and_then(|at| self.claims.stations.mac_at(self.link, at.address));
        let mac = match message.address {
            Some(_) if own.is_some() => own,
            Some(named) if message.kind == ndp::Kind::Redirect => {
                Some(self.learn_peer(named, Some(claimed))?)
            }
            Some(named) => Some(self.learn_sender(named, Some(claimed))?),
            None => {
                if let Some(mac) = self.router.peers.sender(self.now, (lid, qpn), claimed) {
                    self.router.peers.confirm(self.now, mac, (lid, qpn));
                }
                None
            }
        };
        if message.destination == self.out.daemon.ip() {
            return Ok(None);
        }
        message.rewrite(mac, self.link.mtu, translated);
        Ok(self.header_for(&Inbound { packet: translated, ..*inbound }, 1))
    }

    fn translate_dhcp(
        &mut self,
        inbound: &Inbound<'_>,
        to: IpAddr,
        translated: &mut Vec<u8>,
    ) -> Delivery {
        let is_routed = dhcp::is_request(inbound.packet)
            && self.info.group.is_none()
            && to != Ipv4Addr::BROADCAST
            && self.claims.stations.owner(to).is_none();
        let verdict = if is_routed {
            ToHost::Unchanged
        } else {
            self.dhcp.to_host(self.now, inbound.packet, translated).map_err(|_| RxMalformed)?
        };
        let stations = &self.claims.stations;
        match verdict {
            // The host's MAC may be an ipvlan's too, which gets only broadcasts until it has an
            // address.
            ToHost::ForClient(mac) if !stations.is_host(mac) && !stations.host.is_muted => {
                return Ok(self.header(mac, inbound));
            }
            ToHost::Unchanged => translated.extend(inbound.packet),
            ToHost::ForClient(_) | ToHost::Rewritten => {}
        }
        Ok(self.header_for(&Inbound { packet: translated, ..*inbound }, 1))
    }

    /// Learns the peer that a packet names as its sender.
    fn learn_sender(
        &mut self,
        named: FlaggedLinkAddr,
        claimed: Option<IpAddr>,
    ) -> Result<Mac, Counter> {
        let mac = self.learn_peer(named, claimed)?;
        let address = named.address;
        // A proxy sends on behalf of other ports, so its LID is not theirs.
        if self.info.sender.is_none_or(|gid| gid.guid() == address.gid.guid()) {
            self.router.peers.confirm(self.now, mac, (self.info.lid, self.info.qpn));
        }
        if let Some(ip) = claimed {
            self.claims.handle_peer_claim(self.now, ip, (address, mac), self.out);
            self.prober.handle_claim(ip, address);
        }
        Ok(mac)
    }

    fn learn_peer(
        &mut self,
        named: FlaggedLinkAddr,
        claimed: Option<IpAddr>,
    ) -> Result<Mac, Counter> {
        if !named.address.is_unicast() {
            return Err(RxMalformed);
        }
        let peer =
            self.router.peers.learn(self.now, named.address, claimed).ok_or(RxMacCollision)?;
        peer.flags = named.flags;
        self.router.waiting.release(Awaited::Peer(peer.mac));
        Ok(peer.mac)
    }
}
