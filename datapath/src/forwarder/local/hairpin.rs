//! Turns frames back between the host and its guests, where no switch above the TAP joins them.
//!
//! A macvlan and its parent do not hear each other, but ib0 and its children do. Multicast is turned
//! back as unicast, so that no sender hears itself. Its source is the fabric's placeholder, so that a
//! switch that we do not know of learns nothing false.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use translate::arp::Operation;
use translate::ethernet;
use translate::ndp::Kind;
use wire::Mac;

use super::addresses::Station;
use super::claims::Claims;
use super::copies;
use super::stations::Stations;
use crate::forwarder::outbox::Outbox;
use crate::forwarder::peers::table::Peers;
use crate::forwarder::tap_frame::{Content, TapFrame};
use crate::{Counter, LinkConfig, limits, macs};

/// A peer or a known guest has answered by then.
const ANSWER_TIME: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub struct Hairpin {
    /// What the host has just asked for, and when. If nobody answers, the address may belong to a
    /// guest that has never spoken.
    requests: VecDeque<(Instant, IpAddr)>,
}

impl Hairpin {
    /// Passes a broadcast or multicast frame on to the other side. Gives the station to which the
    /// caller must write it, if that can be done with no copy.
    #[inline]
    pub fn multicast(
        &mut self,
        now: Instant,
        frame: &TapFrame<'_>,
        stations: &Stations,
        out: &mut Outbox,
    ) -> Option<Mac> {
        if !stations.needs_hairpin() {
            return None;
        }
        let (host, is_from_host) = (stations.host.mac, stations.is_host(frame.header().source));
        match frame.content {
            Content::ReverseArp => {}
            // It would silence the guests, whose reports we need.
            Content::Membership(_, ref report)
                if is_from_host && report.silenced_group().is_some() => {}
            _ if is_from_host => self.pass_to_guests(now, frame, stations, out),
            Content::Data(ip) if ip.destination.is_multicast() => return Some(host),
            _ => out.write_to_host(turned(frame, host)),
        }
        None
    }

    fn pass_to_guests(
        &mut self,
        now: Instant,
        frame: &TapFrame<'_>,
        stations: &Stations,
        out: &mut Outbox,
    ) {
        let Some(Question { target, is_probe }) = Question::of(&frame.content) else {
            let receivers = stations.guests_that_hear(frame.outbound.ip.map(|ip| ip.destination));
            if !receivers.is_empty() {
                out.copy_to(now, turned(frame, Mac::BROADCAST), receivers);
            }
            return;
        };
        match stations.owner(target) {
            Some(Station::Guest(owner)) => out.write_to_host(turned(frame, owner)),
            // The host and an ipvlan share a MAC. The kernel picks between them by the target of
            // ARP, but not by that of a solicitation.
            Some(Station::Host) if !is_probe => {
                let to =
                    if target.is_ipv4() { stations.host.mac } else { frame.header().destination };
                return out.write_to_host(turned(frame, to));
            }
            Some(Station::Host) | None => {}
        }
        // A bond's ARP monitor would take what we then write for a sign that the link works.
        if !is_probe && !stations.host.is_bonded && self.requests.len() < limits::WAITING_REQUESTS {
            self.requests.push_back((now, target));
        }
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        self.requests.front().map(|&(sent, _)| sent + ANSWER_TIME)
    }

    /// Looks behind the TAP for what nobody has answered for. The host's own request cannot be shown
    /// to all, since the host would hear it too, and log it as a martian.
    pub fn handle_timeout(
        &mut self,
        now: Instant,
        claims: &Claims,
        peers: &Peers,
        out: &mut Outbox,
    ) {
        while self.next_deadline().is_some_and(|due| due <= now)
            && let Some((sent, target)) = self.requests.pop_front()
        {
            let local = claims.stations.addresses.get(target).map(|entry| entry.last_claimed);
            if local.max(peers.last_heard_at(target)) < Some(sent) {
                claims.requests.probe(now, target, out);
            }
        }
    }
}

/// The station behind the TAP to which a unicast frame is turned back, or `None` if the frame is for
/// the fabric.
#[inline]
pub fn receiver(
    link: &LinkConfig,
    ethernet::Header { destination, source, .. }: ethernet::Header,
    stations: &Stations,
    peers: &Peers,
) -> Result<Option<Mac>, Counter> {
    let (station, is_turned_back) = if destination == stations.host.mac {
        (destination, stations.needs_hairpin())
    } else if stations.guests.len() == 0 || peers.get(destination).is_some() {
        return Ok(None);
    } else if stations.guests.contains(destination) {
        (destination, stations.needs_hairpin() && stations.is_host(source))
    } else {
        // A machine that has migrated here still knows its new neighbours by their MACs as peers.
        let Some(station) = stations.seen_as(link, destination) else { return Ok(None) };
        (station, !(stations.guests_only && stations.is_host(station)))
    };
    if is_turned_back { Ok(Some(station)) } else { Err(Counter::TxNotForFabric) }
}

/// The Ethernet header of `frame` on its way back to the TAP.
#[inline]
pub fn header(frame: &TapFrame<'_>, destination: Mac) -> ethernet::Header {
    ethernet::Header { destination, source: macs::UNKNOWN_SENDER, ..frame.header() }
}

fn turned(frame: &TapFrame<'_>, destination: Mac) -> Vec<u8> {
    copies::frame(frame.outbound.offloads, header(frame, destination), frame.packet())
}

/// What an ARP request or a solicitation asks for.
struct Question {
    target: IpAddr,
    is_probe: bool,
}

impl Question {
    #[inline]
    fn of(content: &Content<'_>) -> Option<Self> {
        match content {
            Content::Arp(arp) if arp.operation == Operation::Request && !arp.is_gratuitous() => {
                Some(Self { target: arp.target_ip.into(), is_probe: arp.is_probe() })
            }
            Content::NeighbourDiscovery(ndp) if ndp.kind == Kind::NeighbourSolicitation => {
                Some(Self { target: ndp.target?.into(), is_probe: ndp.is_dad_probe() })
            }
            _ => None,
        }
    }
}
