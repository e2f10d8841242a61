//! What happens to a frame from the TAP once, however long it then waits: we learn from it, and see
//! whether it is for the fabric, for a station behind the TAP or for the daemon.

use std::net::IpAddr;
use std::time::Instant;

use translate::arp::{Arp, Operation};
use translate::membership::{Interest, Report};
use translate::{ethernet, ndp};
use wire::Mac;

use super::local::addresses::Station;
use super::local::claims::{Claim, Claims};
use super::local::hairpin::{self, Hairpin};
use super::outbox::Outbox;
use super::peers::table::Peers;
use super::tap_frame::{Content, TapFrame};
use crate::Counter::{self, TxGuestsOnly, TxReflected};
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
    pub peers: &'a mut Peers,
    pub claims: &'a mut Claims,
    pub hairpin: &'a mut Hairpin,
    pub out: &'a mut Outbox,
}

impl Admission<'_> {
    #[inline]
    pub fn admit(&mut self, frame: &TapFrame<'_>, has_waited: bool) -> Result<Verdict, Counter> {
        let header = frame.header();
        if self.came_from_fabric(header.source) {
            return Err(TxReflected);
        }
        if self.claims.stations.guests_only && self.claims.stations.is_host(header.source) {
            return Err(TxGuestsOnly);
        }
        if has_waited {
            return Ok(Verdict { is_for_fabric: true, hairpin: None });
        }
        self.claims.stations.hear(self.now, frame.sender, self.out);
        let answers_us = match &frame.content {
            Content::Data(ip) | Content::Dhcp(ip) => {
                self.claims.follow_next_hop(
                    self.now,
                    (header.destination, ip.destination),
                    self.peers,
                );
                false
            }
            Content::ReverseArp => false,
            Content::Membership(ip, report) => self.snoop_groups((frame.sender, ip.source), report),
            Content::NeighbourDiscovery(message) => self.snoop_ndp(frame, message),
            Content::Arp(arp) => self.snoop_arp(frame, arp),
        };
        if answers_us {
            return Ok(Verdict::default());
        }
        let (stations, is_multicast) = (&self.claims.stations, header.destination.is_multicast());
        let local = if is_multicast {
            self.hairpin.multicast(self.now, frame, stations, self.out)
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

    /// Returns whether the report answers a query of ours, and nobody else's.
    #[cold]
    fn snoop_groups(
        &mut self,
        listener @ (sender, ip): (Station, IpAddr),
        report: &Report<'_>,
    ) -> bool {
        let stations = &mut self.claims.stations;
        stations.addresses.renew(self.now, ip, sender);
        for record in report.clone() {
            stations.handle_interest(self.now, listener, record, self.out);
        }
        stations.listeners.handle_message(self.now, report)
    }

    /// Returns whether the packet answers a request of ours.
    #[cold]
    fn snoop_arp(&mut self, frame: &TapFrame<'_>, arp: &Arp<Mac>) -> bool {
        let (ip, station) = (arp.sender_ip.into(), self.hear_claimant(frame, arp.sender));
        let stations = &self.claims.stations;
        if arp.sender_ip.is_unspecified() {
            self.claims.handle_probe(self.now, arp.target_ip.into(), station);
            return false;
        }
        let is_answer = arp.operation == Operation::Reply;
        let requester = arp.target.unwrap_or(frame.header().destination);
        // We ask from the daemon's MAC or a peer's, and probe the host from its own.
        let is_for_us = is_answer
            && (requester == self.out.daemon.mac
                || self.claims.requests.was_ours(arp.sender_ip, (arp.target_ip, requester))
                || arp.target_ip.is_unspecified()
                    && station == Station::Host
                    && stations.is_host(requester));
        if station != Station::Host || !stations.is_on_another_rail(ip) {
            let is_to_probe = requester == self.out.daemon.mac && arp.target_ip.is_unspecified();
            let claim = Claim { ip, station, is_answer, is_router: None, is_for_us, is_to_probe };
            self.claims.handle_claim(self.now, claim, self.peers, self.out);
        }
        is_for_us
    }

    /// Returns whether the packet answers a request of ours.
    #[cold]
    fn snoop_ndp(&mut self, frame: &TapFrame<'_>, message: &ndp::Message<'_, Mac>) -> bool {
        let (ip, is_router) = match (message.kind, message.target) {
            (_, Some(target)) if message.is_dad_probe() => {
                self.claims.handle_probe(self.now, target.into(), frame.sender);
                let listener = (frame.sender, message.source.into());
                let record = (message.destination.into(), Interest::Listening);
                self.claims.stations.handle_interest(self.now, listener, record, self.out);
                return false;
            }
            (ndp::Kind::NeighbourAdvertisement, Some(target)) => {
                (target.into(), Some(message.is_from_router()))
            }
            _ => (message.source.into(), None),
        };
        let named = message.address.filter(|_| message.kind != ndp::Kind::Redirect);
        let station = named.map_or(frame.sender, |mac| self.hear_claimant(frame, mac));
        let is_to_us = frame.header().destination == self.out.daemon.mac;
        let is_answer = is_router.is_some();
        let is_for_us = is_to_us && is_answer;
        let claim = Claim { ip, station, is_answer, is_router, is_for_us, is_to_probe: false };
        self.claims.handle_claim(self.now, claim, self.peers, self.out);
        is_to_us
    }

    fn hear_claimant(&mut self, frame: &TapFrame<'_>, named: Mac) -> Station {
        let stations = &mut self.claims.stations;
        let station = stations.station(claimant(frame.header(), named, self.peers), self.out);
        if station != frame.sender {
            stations.hear(self.now, station, self.out);
        }
        station
    }
}

/// The MAC at which ARP or neighbour discovery wants its packets. As on an Ethernet that is the one
/// that it names, which need not be the frame's source.
pub fn claimant(header: ethernet::Header, named: Mac, peers: &Peers) -> Mac {
    let is_usable = !named.is_multicast() && named != Mac::default() && peers.get(named).is_none();
    if is_usable { named } else { header.source }
}
