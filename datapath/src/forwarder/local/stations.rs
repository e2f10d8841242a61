//! Who is behind the TAP: the host and its guests, with their QPNs, addresses and groups.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Instant;

use foldhash::HashSet;
use translate::membership::Interest;
use wire::ipoib::ALL_NODES;
use wire::{LinkAddr, Mac, Qpn};

use super::addresses::{Addresses, Station};
use super::guests::Guests;
use super::listeners::{Evidence, Listeners};
use crate::forwarder::outbox::Outbox;
use crate::{Host, LinkConfig, Neighbour, NeighbourKind, macs};

#[derive(Default)]
pub struct Stations {
    pub host: Host,
    /// The same as the host's list, for looking up.
    pub host_addresses: HashSet<IpAddr>,
    pub guests_only: bool,
    pub guests: Guests,
    pub addresses: Addresses,
    pub listeners: Listeners,
}

impl Stations {
    #[inline]
    pub fn is_host(&self, mac: Mac) -> bool {
        mac == self.host.mac || mac == self.host.port_mac
    }

    /// The station that has `mac`. The daemon counts as the host, since both have the same QP.
    #[inline]
    pub fn station(&self, mac: Mac, out: &Outbox) -> Station {
        let is_guest = !self.is_host(mac) && mac != out.daemon.mac && !mac.is_multicast();
        if is_guest { Station::Guest(mac) } else { Station::Host }
    }

    pub fn mac(&self, station: Station) -> Mac {
        match station {
            Station::Host => self.host.mac,
            Station::Guest(mac) => mac,
        }
    }

    /// Where peers reach a station, unless it is a guest that has no QP.
    pub fn link_address(&self, link: &LinkConfig, station: Station) -> Option<LinkAddr> {
        match station {
            Station::Host => Some(link.address),
            Station::Guest(mac) => Some(LinkAddr { qpn: self.guests.qpn(mac)?, ..link.address }),
        }
    }

    /// The MAC that a link address stands for, if it is one of ours.
    pub fn mac_at(&self, link: &LinkConfig, address: LinkAddr) -> Option<Mac> {
        let host = (address.qpn == link.address.qpn).then_some(self.host.mac);
        host.or_else(|| self.guests.mac(address.qpn)).filter(|_| address.gid == link.address.gid)
    }

    /// The MAC of the station that other daemons know as the peer `mac`.
    pub fn seen_as(&self, link: &LinkConfig, mac: Mac) -> Option<Mac> {
        if macs::peer(link.address) == mac { Some(self.host.mac) } else { self.guests.seen_as(mac) }
    }

    /// The MAC for a unicast datagram that the QP `qpn` has received.
    #[inline]
    pub fn receiver(&mut self, now: Instant, link: &LinkConfig, qpn: Qpn) -> Option<Mac> {
        if qpn == link.address.qpn { Some(self.host.mac) } else { self.guests.receiver(now, qpn) }
    }

    pub fn owner(&self, ip: IpAddr) -> Option<Station> {
        let host = self.host_addresses.contains(&ip).then_some(Station::Host);
        host.or_else(|| Some(self.addresses.get(ip)?.owner))
    }

    pub fn is_host_address(&self, ip: Ipv4Addr) -> bool {
        self.host_addresses.contains(&ip.into())
    }

    /// Whether `ip` belongs to another of the host's interfaces on this link.
    pub fn is_on_another_rail(&self, ip: IpAddr) -> bool {
        matches!(ip, IpAddr::V4(ip) if self.host.rails.addresses.contains(&ip))
    }

    /// Whether the host and its guests reach each other only through us.
    #[inline]
    pub fn needs_hairpin(&self) -> bool {
        !self.host.is_bridged && !self.guests_only
    }

    /// The guests that listen to an IP destination. Nobody need report a group of the link's own
    /// (RFC 4541, 2.1.2), so all get those, as they get broadcasts and ARP.
    pub fn guests_that_hear(&self, destination: Option<IpAddr>) -> Vec<Mac> {
        let is_reported = |group: &IpAddr| match group {
            IpAddr::V4(v4) => v4.is_multicast() && !matches!(v4.octets(), [224, 0, 0, _]),
            IpAddr::V6(v6) => v6.is_multicast() && *v6 != ALL_NODES,
        };
        match destination
            .filter(|group| is_reported(group) && !self.listeners.may_have_more(*group))
        {
            Some(group) => {
                self.listeners.of(group).filter(|&mac| self.guests.contains(mac)).collect()
            }
            None => self.guests.macs().collect(),
        }
    }

    /// Notes a frame from `station`.
    #[inline]
    pub fn hear(&mut self, now: Instant, station: Station, out: &mut Outbox) {
        if let Station::Guest(mac) = station
            && self.guests.hear(now, mac, out)
        {
            self.listeners.querier.keep_querying(now);
        }
    }

    /// Takes one record of the IGMP or MLD that `listener` has sent from the address `source`.
    pub fn handle_interest(
        &mut self,
        now: Instant,
        (listener, source): (Station, IpAddr),
        (group, interest): (IpAddr, Interest),
        out: &mut Outbox,
    ) {
        let evidence = match listener {
            Station::Guest(mac) if self.guests.has_answered(mac) && self.listeners.has_few(mac) => {
                Some(Evidence::Trusted)
            }
            Station::Guest(mac) => self.guests.contains(mac).then_some(Evidence::Report),
            Station::Host => {
                self.listeners.handle_host_report(now);
                // A stack that we cannot see into, such as an ipvlan's, may have the host's MAC.
                match source {
                    IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Some(Evidence::Tentative),
                    _ => (!self.host_addresses.contains(&source)).then_some(Evidence::Report),
                }
            }
        };
        let membership = (group, self.mac(listener));
        match (interest, evidence) {
            (Interest::Listening, Some(evidence)) => {
                self.listeners.handle_join(now, membership, evidence, out);
            }
            (Interest::Listening, None) => {}
            (Interest::MaybeLeft, _) => self.listeners.handle_leave(now, membership, out),
        }
    }

    pub fn list(&self, now: Instant) -> impl Iterator<Item = Neighbour> {
        self.guests.macs().map(move |mac| Neighbour {
            mac,
            kind: NeighbourKind::Guest { qpn: self.guests.qpn(mac) },
            silence: now - self.guests.last_heard(mac).unwrap_or(now),
            ips: self.addresses.of(Station::Guest(mac)).collect(),
        })
    }
}
