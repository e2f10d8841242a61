//! What happens to a frame from the TAP once, however long it then waits: we learn from it, and see
//! whether it is for the fabric, for a station behind the TAP or for the daemon.

use std::net::IpAddr;
use std::time::Instant;

use translate::arp::{Arp, Operation};
use translate::ip::Kind;
use translate::membership::{self, Interest};
use translate::{ethernet, ndp};
use wire::Mac;

use super::local::addresses::Station;
use super::local::claims::{Claim, Claims};
use super::local::hairpin::{self, Hairpin};
use super::outbox::Outbox;
use super::peers::table::Peers;
use crate::Counter::{self, TxGuestsOnly, TxMalformed, TxReflected};
use crate::packets::{Outbound, PACKET_START};
use crate::{LinkConfig, macs};

/// Who gets a frame. Nobody does if it answers a request of the daemon's.
#[derive(Clone, Copy, Debug, Default)]
pub struct Verdict {
    pub is_for_fabric: bool,
    pub hairpin: Option<ethernet::Header>,
}

pub struct Admission<'a> {
    pub now: Instant,
    pub link: &'a LinkConfig,
    pub peers: &'a Peers,
    pub claims: &'a mut Claims,
    pub hairpin: &'a mut Hairpin,
    pub out: &'a mut Outbox,
}

impl Admission<'_> {
    #[inline]
    pub fn admit(
        &mut self,
        frame: &Outbound,
        bytes: &[u8],
        has_waited: bool,
    ) -> Result<Verdict, Counter> {
        let (header, packet) = (frame.header, &bytes[PACKET_START..]);
        if self.came_from_fabric(header.source) {
            return Err(TxReflected);
        }
        if self.claims.stations.guests_only && self.claims.stations.is_host(header.source) {
            return Err(TxGuestsOnly);
        }
        if has_waited {
            return Ok(Verdict { is_for_fabric: true, hairpin: None });
        }
        let sender = self.hear(header.source);
        let is_for_us = match frame.ip.map(|ip| (ip.kind, ip.source)) {
            Some((Kind::Data | Kind::Dhcp, _)) => false,
            Some((Kind::Membership, ip)) => {
                self.snoop_groups((sender, ip), packet).map(|()| false)?
            }
            Some((Kind::NeighbourDiscovery, _)) => self.snoop_ndp(header, sender, packet)?,
            None => header.ether_type == ethernet::ARP && self.snoop_arp(header, packet)?,
        };
        if is_for_us {
            return Ok(Verdict::default());
        }
        let (stations, is_multicast) = (&self.claims.stations, header.destination.is_multicast());
        let local = if is_multicast {
            self.hairpin.multicast(self.now, frame, bytes, stations, self.out)
        } else {
            hairpin::receiver(self.link, header, stations, self.peers)?
        };
        let hairpin = local.map(|station| hairpin::header(frame, station));
        Ok(Verdict { is_for_fabric: is_multicast || local.is_none(), hairpin })
    }

    /// Another port of the partition shows what we have sent with our own MACs as peers.
    #[inline]
    fn came_from_fabric(&self, source: Mac) -> bool {
        macs::is_peer_kind(source)
            && (source == macs::UNKNOWN_SENDER
                || self.peers.get(source).is_some()
                || self.claims.stations.seen_as(self.link, source).is_some())
    }

    #[inline]
    fn hear(&mut self, mac: Mac) -> Station {
        let station = self.claims.stations.station(mac, self.out);
        self.claims.stations.hear(self.now, station, self.out);
        station
    }

    #[cold]
    fn snoop_groups(&mut self, listener: (Station, IpAddr), packet: &[u8]) -> Result<(), Counter> {
        for record in membership::parse(packet).map_err(|_| TxMalformed)? {
            self.claims.stations.handle_interest(self.now, listener, record, self.out);
        }
        Ok(())
    }

    /// Returns whether the packet answers a request of ours.
    #[cold]
    fn snoop_arp(&mut self, header: ethernet::Header, packet: &[u8]) -> Result<bool, Counter> {
        let arp = Arp::<Mac>::parse(packet).map_err(|_| TxMalformed)?;
        let (ip, station) = (arp.sender_ip.into(), self.hear_claimant(header, arp.sender));
        let stations = &self.claims.stations;
        if arp.sender_ip.is_unspecified() {
            self.claims.handle_probe(self.now, arp.target_ip.into(), station);
            return Ok(false);
        }
        let is_answer = arp.operation == Operation::Reply;
        let requester = arp.target.unwrap_or(header.destination);
        // We ask from the daemon's MAC or a peer's, and probe the host from its own.
        let is_for_us = is_answer
            && (requester == self.out.daemon.mac
                || self.claims.requests.was_ours(arp.sender_ip, (arp.target_ip, requester))
                || arp.target_ip.is_unspecified()
                    && station == Station::Host
                    && stations.is_host(requester));
        if station != Station::Host || !stations.is_on_another_rail(ip) {
            let was_a_peers = self.peers.last_heard_at(ip).is_some();
            let claim = Claim { ip, station, is_answer, is_router: None, is_for_us, was_a_peers };
            self.claims.handle_claim(self.now, claim, self.out);
        }
        Ok(is_for_us)
    }

    /// Returns whether the packet answers a request of ours.
    #[cold]
    fn snoop_ndp(
        &mut self,
        header: ethernet::Header,
        sender: Station,
        packet: &[u8],
    ) -> Result<bool, Counter> {
        let message = ndp::Message::<Mac>::parse(packet, None).map_err(|_| TxMalformed)?;
        let is_for_us = header.destination == self.out.daemon.mac;
        let (ip, is_router) = match (message.kind, message.target) {
            (_, Some(target)) if message.is_dad_probe() => {
                self.claims.handle_probe(self.now, target.into(), sender);
                let listener = (sender, message.source.into());
                let record = (message.destination.into(), Interest::Listening);
                self.claims.stations.handle_interest(self.now, listener, record, self.out);
                return Ok(false);
            }
            (ndp::Kind::NeighbourAdvertisement, Some(target)) => {
                (target.into(), Some(message.is_from_router()))
            }
            _ => (message.source.into(), None),
        };
        let named = message.address.filter(|_| message.kind != ndp::Kind::Redirect);
        let station = named.map_or(sender, |mac| self.hear_claimant(header, mac));
        let (is_answer, was_a_peers) =
            (is_router.is_some(), self.peers.last_heard_at(ip).is_some());
        let claim = Claim {
            ip,
            station,
            is_answer,
            is_router,
            is_for_us: is_for_us && is_answer,
            was_a_peers,
        };
        self.claims.handle_claim(self.now, claim, self.out);
        Ok(is_for_us)
    }

    fn hear_claimant(&mut self, header: ethernet::Header, named: Mac) -> Station {
        match claimant(header, named, self.peers) {
            mac if mac == header.source => self.claims.stations.station(mac, self.out),
            mac => self.hear(mac),
        }
    }
}

/// The MAC at which ARP or neighbour discovery wants its packets. As on an Ethernet that is the one
/// that it names, which need not be the frame's source.
pub fn claimant(header: ethernet::Header, named: Mac, peers: &Peers) -> Mac {
    let is_usable = !named.is_multicast() && named != Mac::default() && peers.get(named).is_none();
    if is_usable { named } else { header.source }
}
