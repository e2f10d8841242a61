//! The daemon's own ARP requests and solicitations, and the sender addresses that they need.
//!
//! A probe needs no sender address, but a station that is checking the target for conflicts takes
//! it for a competing probe (RFC 5227, 2.1.1). So the host is probed from its own MAC, which
//! it ignores there. A request to a guest has the address of a real station on the far side, so that
//! it passes a reverse-path filter and puts nothing false into an ARP table.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use foldhash::HashMap;
use wire::Mac;

use super::addresses::Station;
use super::probes::Probes;
use super::stations::Stations;
use super::subnet_samples::SubnetSamples;
use crate::forwarder::daemon_station::DaemonStation;
use crate::forwarder::outbox::Outbox;
use crate::forwarder::throttle::Throttle;
use crate::limits;

/// The sender address when no station is known. No node may have it (RFC 7600, 4.8).
pub const DUMMY_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);
/// A silent guest is asked for this many of its addresses.
const SAMPLED_ADDRESSES: usize = 4;

#[derive(Debug, Default)]
pub struct Requests {
    /// The peers that serve as senders of requests to the TAP.
    pub peers: SubnetSamples,
    /// The confirmed addresses behind the TAP, which serve as senders of requests to the fabric.
    pub locals: SubnetSamples,
    pub probes: Probes,
    /// For each target that we have asked about with a peer as the sender, that peer.
    pending: HashMap<Ipv4Addr, (Ipv4Addr, Mac)>,
    /// A search may be repeated within a second, so its time is a part of the key.
    searches: Throttle<(IpAddr, Instant)>,
}

impl Requests {
    /// Asks the owner of `ip` whether it answers for it. Everybody is asked only where the owner is
    /// in doubt, since a broadcast for each address would be flooded to every guest.
    pub fn ask_owner(&mut self, now: Instant, ip: IpAddr, stations: &Stations, out: &mut Outbox) {
        let is_sought = ip.is_ipv6() && self.probes.prober(now, ip).is_some();
        let owner = stations.owner(ip).filter(|_| !is_sought);
        self.ask(now, (ip, owner.map(|owner| stations.mac(owner))), stations, out);
    }

    /// Asks the MAC `to` for `ip`, or else everybody behind the TAP.
    pub fn ask(
        &mut self,
        now: Instant,
        (ip, to): (IpAddr, Option<Mac>),
        stations: &Stations,
        out: &mut Outbox,
    ) {
        let (host, daemon) = (&stations.host, out.daemon);
        let is_ipvlan_address = host.ipvlan_addresses.contains(&ip);
        out.write_to_host(match ip {
            IpAddr::V4(v4) if stations.is_host_address(v4) && !is_ipvlan_address => {
                daemon.arp_request((Ipv4Addr::UNSPECIFIED, host.port_mac), v4, to)
            }
            IpAddr::V4(v4) => match self.choose_peer(v4) {
                // A bridge learns where to send the answer from the frame's source.
                Some(peer) => DaemonStation { mac: peer.1 }.arp_request(peer, v4, to),
                // Only a probe is sure to pass the host's reverse-path filter. The ipvlan has
                // finished probing for this address, so ours cannot be taken for a conflict.
                None if is_ipvlan_address && self.probes.prober(now, ip).is_none() => {
                    daemon.arp_request((Ipv4Addr::UNSPECIFIED, daemon.mac), v4, to)
                }
                None => daemon.arp_request((DUMMY_ADDRESS, daemon.mac), v4, to),
            },
            // The host is solicited by multicast, as peers do it, since its firewall may match on
            // the group.
            IpAddr::V6(v6) => daemon.solicitation(v6, to.filter(|&mac| mac != host.mac)),
        });
    }

    /// Asks a silent guest whether it is there.
    pub fn ask_guest(&mut self, now: Instant, guest: Mac, stations: &Stations, out: &mut Outbox) {
        for ip in stations.addresses.of(Station::Guest(guest)).take(SAMPLED_ADDRESSES) {
            self.ask(now, (ip, Some(guest)), stations, out);
        }
    }

    /// Asks everybody behind the TAP for the addresses of a guest that has gone, and returns the
    /// same requests for the fabric. A guest that answers is announced by its own daemon.
    pub fn search(
        &mut self,
        now: Instant,
        guest: Mac,
        stations: &Stations,
        out: &mut Outbox,
    ) -> Vec<Vec<u8>> {
        let addresses = stations.addresses.of(Station::Guest(guest));
        let sought: Vec<_> =
            addresses.take_while(|&ip| self.searches.admit(now, (ip, now))).collect();
        sought.iter().for_each(|&ip| self.forget_local(ip));
        let request = |ip| {
            self.ask(now, (ip, None), stations, out);
            // Its new port may not have joined its solicited-node groups yet.
            self.for_fabric(ip, Some(Mac::BROADCAST), out.daemon)
        };
        sought.into_iter().map(request).collect()
    }

    /// Asks everybody behind the TAP for `ip` in nobody's name, which passes every filter and which
    /// no proxy answers. It does nothing while a station is checking the address for conflicts.
    pub fn probe(&self, now: Instant, ip: IpAddr, out: &mut Outbox) {
        let daemon = out.daemon;
        if self.probes.prober(now, ip).is_none() {
            out.write_to_host(match ip {
                IpAddr::V4(ip) => daemon.arp_request((Ipv4Addr::UNSPECIFIED, daemon.mac), ip, None),
                IpAddr::V6(ip) => daemon.solicitation(ip, None),
            });
        }
    }

    /// A frame that asks the fabric for `ip`, at the MAC `to` or else at the usual group.
    pub fn for_fabric(&self, ip: IpAddr, to: Option<Mac>, daemon: DaemonStation) -> Vec<u8> {
        match ip {
            IpAddr::V4(ip) => {
                let sender = self.locals.nearest(ip).unwrap_or((DUMMY_ADDRESS, daemon.mac));
                daemon.arp_request(sender, ip, to)
            }
            IpAddr::V6(ip) => daemon.solicitation(ip, to),
        }
    }

    /// Chooses the sender of a request for `target`, and remembers that the reply is for us.
    fn choose_peer(&mut self, target: Ipv4Addr) -> Option<(Ipv4Addr, Mac)> {
        let peer = self.peers.nearest(target)?;
        if self.pending.len() >= limits::ANNOUNCEMENTS {
            // A reply that is then passed on to the peer does no harm, since it is correct.
            self.pending.clear();
        }
        self.pending.insert(target, peer);
        Some(peer)
    }

    /// Whether it was we who asked for `ip` in the name of `requester`.
    pub fn was_ours(&self, ip: Ipv4Addr, requester: (Ipv4Addr, Mac)) -> bool {
        self.pending.get(&ip) == Some(&requester)
    }

    /// Notes that a peer itself asks about `ip`, so that it must get the reply.
    pub fn handle_peer_request(&mut self, ip: Ipv4Addr, peer: Ipv4Addr) {
        if self.pending.get(&ip).is_some_and(|&(sender, _)| sender == peer) {
            self.pending.remove(&ip);
        }
    }

    /// Forgets an address that nobody behind the TAP has any longer.
    pub fn forget_local(&mut self, ip: IpAddr) {
        if let IpAddr::V4(ip) = ip {
            self.locals.forget(ip);
        }
    }

    /// Forgets a peer's address that has turned out to be in this host.
    pub fn forget_peer(&mut self, ip: IpAddr) {
        if let IpAddr::V4(ip) = ip {
            self.peers.forget(ip);
        }
    }
}
