//! What becomes of a packet from the fabric.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use translate::arp::{Arp, Operation};
use translate::dhcp::{self, ToHost};
use translate::ip::Kind;
use translate::{FlaggedLinkAddr, Origin, ethernet, ndp};
use wire::Mac;

use super::names::NOBODY;
use super::outbox::Outbox;
use super::router::Router;
use super::stations::Stations;
use crate::Counter::{self, RxMacCollision, RxMalformed, RxStandby};
use crate::machines::prober::Prober;
use crate::machines::waiting::Awaited;
use crate::packets::{Envelope, Inbound};
use crate::{LinkConfig, ProbeReply, macs};

/// The header for a packet, or `None` if the packet goes no further.
type Delivery = Result<Option<ethernet::Header>, Counter>;

/// The tables that a packet from the fabric may touch.
pub struct Ingress<'a, A> {
    pub now: Instant,
    pub envelope: &'a Envelope,
    pub router: &'a mut Router<A>,
    pub stations: &'a mut Stations,
    pub dhcp: &'a mut dhcp::Translator,
    pub prober: &'a mut Prober<ProbeReply>,
    pub out: &'a mut Outbox,
}

impl<A> Ingress<'_, A> {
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
        } else if self.envelope.group.is_some() {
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
        let source = self.router.peers.sender(self.now, (self.envelope.lid, self.envelope.qpn));
        if self.keeps_out(destination, packets) {
            return None;
        }
        self.out.counters[Counter::RxUnknownSender] += u64::from(source.is_none());
        let source = source.unwrap_or(macs::UNKNOWN_SENDER);
        Some(ethernet::Header { destination, source, ether_type })
    }

    #[inline]
    fn keeps_out(&mut self, destination: Mac, packets: usize) -> bool {
        let keeps_out = self.stations.guests_only && destination == self.stations.host.mac;
        if keeps_out {
            self.out.counters[Counter::RxGuestsOnly] += packets as u64;
        }
        let is_a_copy = self.stations.host.is_muted && self.envelope.group.is_some();
        if is_a_copy {
            self.out.counters[RxStandby] += packets as u64;
        }
        keeps_out || is_a_copy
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
        let named =
            |ip: Ipv4Addr| (!ip.is_unspecified() && ip != NOBODY).then_some(IpAddr::from(ip));
        let is_kernels = self
            .stations
            .host
            .rails
            .kernel
            .contains(&(arp.sender.address.gid.guid(), arp.sender.address.qpn));
        let is_borrowed = is_kernels && self.stations.is_hosts(sender_ip) && !arp.is_gratuitous();
        let sender = self.learn_sender(arp.sender, named(sender_ip).filter(|_| !is_borrowed))?;
        if is_borrowed {
            self.stations.take_back(self.now, sender_ip.into());
            // The host would take its own request for a rival's.
            return Ok(None);
        }
        if operation == Operation::Request {
            self.stations.names.handle_peers_question(target_ip, sender_ip);
        }
        let addressee = named(target_ip);
        let asker = self.stations.askers.find(self.now, sender_ip.into(), addressee);
        let asker = asker.filter(|_| operation == Operation::Reply);
        let destination = match (asker, addressee) {
            _ if self.envelope.group.is_some() => Mac::BROADCAST,
            (Some(asker), _) => asker,
            // A guest that we have not met yet hears a broadcast, and its answer introduces it.
            (None, Some(ip)) => {
                self.stations.find_owner(self.now, ip, self.out).unwrap_or(Mac::BROADCAST)
            }
            // With no prober on record, the question was our own.
            (None, None) => return Ok(None),
        };
        if self.keeps_out(destination, 1) {
            return Ok(None);
        }
        let target = match arp.target.map(|target| target.address) {
            Some(target) if target == arp.sender.address => Some(sender),
            Some(target) if target == link.address => {
                asker.or_else(|| self.stations.owner(addressee?))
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
        let Envelope { lid, qpn, sender: gid, .. } = *self.envelope;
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
        if message.destination == self.out.service.ip() {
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
            && self.envelope.group.is_none()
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
        let (mac, address) = (self.learn_peer(named, claimed)?, named.address);
        // A proxy speaks for others, and its LID says nothing about them.
        if address.qpn == self.envelope.qpn
            && self.envelope.sender.is_none_or(|gid| gid.guid() == address.gid.guid())
        {
            self.router.peers.confirm(self.now, mac, self.envelope.lid);
        }
        if let Some(ip) = claimed {
            self.stations.handle_peers_claim(self.now, ip, (address, mac), self.out);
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
