//! Gives a packet from the fabric its Ethernet header, and translates it if it needs that.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use translate::arp::{Arp, Operation};
use translate::dhcp::{self, ToHost};
use translate::ip::Kind;
use translate::{FlaggedLinkAddr, Origin, ethernet, ndp};
use wire::Mac;

use super::local::arp_senders::DUMMY_ADDRESS;
use super::local::stations::Stations;
use super::outbox::Outbox;
use super::peers::prober::Prober;
use super::peers::router::Router;
use super::peers::waiting::Awaited;
use crate::Counter::{self, RxMacCollision, RxMalformed, RxStandby};
use crate::packets::{Inbound, ReceiveInfo};
use crate::{LinkConfig, ProbeReply, macs};

/// The header for a packet, or `None` if the packet goes no further.
type Delivery = Result<Option<ethernet::Header>, Counter>;

/// The tables that a packet from the fabric may touch.
pub struct Ingress<'a> {
    pub now: Instant,
    pub info: &'a ReceiveInfo,
    pub router: &'a mut Router,
    pub stations: &'a mut Stations,
    pub dhcp: &'a mut dhcp::Translator,
    pub prober: &'a mut Prober<ProbeReply>,
    pub out: &'a mut Outbox,
}

impl Ingress<'_> {
    /// IPoIB carries no MACs, so the destination comes from the IP address.
    #[inline]
    pub fn header_for(
        &mut self,
        inbound: &Inbound<'_>,
        packets: usize,
    ) -> Option<ethernet::Header> {
        let ip = inbound.ip?.destination;
        let destination = if ip.is_multicast() {
            Mac::of_group(ip)
        } else if self.info.group.is_some() {
            Mac::BROADCAST
        } else {
            // The host may be a router for an address that nobody here has.
            self.stations.find_owner(self.now, ip, self.out).unwrap_or(self.stations.host.mac)
        };
        self.header(destination, inbound.ether_type, packets)
    }

    #[inline]
    fn header(
        &mut self,
        destination: Mac,
        ether_type: u16,
        packets: usize,
    ) -> Option<ethernet::Header> {
        let source = self.router.peers.sender(self.now, (self.info.lid, self.info.qpn));
        if self.is_filtered(destination, packets) {
            return None;
        }
        self.out.counters[Counter::RxUnknownSender] += u64::from(source.is_none());
        let source = source.unwrap_or(macs::UNKNOWN_SENDER);
        Some(ethernet::Header { destination, source, ether_type })
    }

    #[inline]
    fn is_filtered(&mut self, destination: Mac, packets: usize) -> bool {
        let is_filtered = self.stations.guests_only && destination == self.stations.host.mac;
        if is_filtered {
            self.out.counters[Counter::RxGuestsOnly] += packets as u64;
        }
        let is_duplicate = self.stations.host.is_muted && self.info.group.is_some();
        if is_duplicate {
            self.out.counters[RxStandby] += packets as u64;
        }
        is_filtered || is_duplicate
    }

    /// Appends the Ethernet form of ARP, neighbour discovery or DHCP to `translated`.
    #[cold]
    pub fn translate(
        &mut self,
        link: &LinkConfig,
        inbound: &Inbound<'_>,
        translated: &mut Vec<u8>,
    ) -> Delivery {
        match inbound.ip {
            None => self.translate_arp(link, inbound.packet, translated),
            Some(ip) if ip.kind == Kind::Dhcp => {
                self.translate_dhcp(inbound, ip.destination, translated)
            }
            Some(_) => self.translate_ndp(link, inbound, translated),
        }
    }

    fn translate_arp(
        &mut self,
        link: &LinkConfig,
        packet: &[u8],
        translated: &mut Vec<u8>,
    ) -> Delivery {
        let arp = Arp::<FlaggedLinkAddr>::parse(packet).map_err(|_| RxMalformed)?;
        let Arp { operation, sender_ip, target_ip, .. } = arp;
        let named = |ip: Ipv4Addr| {
            (!ip.is_unspecified() && ip != DUMMY_ADDRESS).then_some(IpAddr::from(ip))
        };
        let is_from_kernel = self
            .stations
            .host
            .rails
            .kernel
            .contains(&(arp.sender.address.gid.guid(), arp.sender.address.qpn));
        let uses_our_address =
            is_from_kernel && self.stations.is_host_address(sender_ip) && !arp.is_gratuitous();
        let sender =
            self.learn_sender(arp.sender, named(sender_ip).filter(|_| !uses_our_address))?;
        if uses_our_address {
            self.stations.reannounce(self.now, sender_ip.into());
            // The host would take this request for another node's claim to its address.
            return Ok(None);
        }
        if operation == Operation::Request {
            self.stations.arp_senders.handle_peer_request(target_ip, sender_ip);
        }
        let addressee = named(target_ip);
        let requester = self.stations.recent_requests.find(self.now, sender_ip.into(), addressee);
        let requester = requester.filter(|_| operation == Operation::Reply);
        let destination = match (requester, addressee) {
            _ if self.info.group.is_some() => Mac::BROADCAST,
            (Some(requester), _) => requester,
            // An unknown guest receives a broadcast, and its answer tells us its MAC.
            (None, Some(ip)) => {
                self.stations.find_owner(self.now, ip, self.out).unwrap_or(Mac::BROADCAST)
            }
            // No station behind the TAP sent such a probe, so this answers one of ours.
            (None, None) => return Ok(None),
        };
        if self.is_filtered(destination, 1) {
            return Ok(None);
        }
        let target = match arp.target.map(|target| target.address) {
            Some(target) if target == arp.sender.address => Some(sender),
            Some(target) if target == link.address => {
                requester.or_else(|| self.stations.owner(addressee?))
            }
            _ => None,
        };
        Arp { operation, sender, sender_ip, target, target_ip }.write(translated);
        Ok(Some(ethernet::Header { destination, source: sender, ether_type: ethernet::ARP }))
    }

    fn translate_ndp(
        &mut self,
        link: &LinkConfig,
        inbound: &Inbound<'_>,
        translated: &mut Vec<u8>,
    ) -> Delivery {
        let ReceiveInfo { lid, qpn, sender: gid, .. } = *self.info;
        let message =
            ndp::Message::<FlaggedLinkAddr>::parse(inbound.packet, Some(Origin { qpn, gid }));
        let message = message.map_err(|_| RxMalformed)?;
        let claimed = IpAddr::from(match (message.kind, message.target) {
            (ndp::Kind::NeighbourAdvertisement | ndp::Kind::Redirect, Some(target)) => target,
            _ => message.source,
        });
        let mac = match message.address {
            Some(named) if named.address == link.address => {
                self.stations.find_owner(self.now, claimed, self.out)
            }
            Some(named) if message.kind == ndp::Kind::Redirect => {
                Some(self.learn_peer(named, Some(claimed))?)
            }
            Some(named) => Some(self.learn_sender(named, Some(claimed))?),
            None => {
                if let Some(mac) = self.router.peers.sender(self.now, (lid, qpn)) {
                    self.router.peers.confirm(self.now, mac, lid);
                }
                None
            }
        };
        if message.destination == self.out.daemon.ip() {
            return Ok(None);
        }
        message.rewrite(mac, link.mtu, translated);
        Ok(self.header_for(inbound, 1))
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
            && self.stations.holder(to).is_none();
        let verdict = if is_routed {
            ToHost::Unchanged
        } else {
            self.dhcp.to_host(self.now, inbound.packet, translated).map_err(|_| RxMalformed)?
        };
        match verdict {
            ToHost::ForClient(mac) => return Ok(self.header(mac, inbound.ether_type, 1)),
            ToHost::Unchanged => translated.extend(inbound.packet),
            ToHost::Rewritten => {}
        }
        Ok(self.header_for(inbound, 1))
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
        if address.qpn == self.info.qpn
            && self.info.sender.is_none_or(|gid| gid.guid() == address.gid.guid())
        {
            self.router.peers.confirm(self.now, mac, self.info.lid);
        }
        if let Some(ip) = claimed {
            self.stations.handle_peer_claim(self.now, ip, (address, mac), self.out);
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
