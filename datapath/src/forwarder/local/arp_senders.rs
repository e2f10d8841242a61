//! Chooses the sender address of the daemon's own ARP requests.
//!
//! A probe needs no sender address, but a station that is checking the target for conflicts takes
//! it for a competing probe (RFC 5227, 2.1.1). So only the host is probed, from its own MAC, which
//! it ignores there. Any other request has the address of a real station on the far side, so that
//! it passes a reverse-path filter and puts nothing false into an ARP table.

use std::net::{IpAddr, Ipv4Addr};

use foldhash::HashMap;
use wire::Mac;

use super::subnet_samples::SubnetSamples;
use crate::limits;

/// The sender address when no station is known. No node may have it (RFC 7600, 4.8).
pub const DUMMY_ADDRESS: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);

#[derive(Debug, Default)]
pub struct ArpSenders {
    /// The peers that serve as senders of requests to the TAP.
    pub peers: SubnetSamples,
    /// The confirmed addresses behind the TAP, which serve as senders of requests to the fabric.
    pub locals: SubnetSamples,
    /// For each target that we have asked about with a peer as the sender, that peer's address.
    pending: HashMap<Ipv4Addr, Ipv4Addr>,
}

impl ArpSenders {
    /// Chooses the sender of a request for `target`, and remembers that the reply is for us.
    pub fn choose_peer(&mut self, target: Ipv4Addr) -> Option<(Ipv4Addr, Mac)> {
        let peer = self.peers.nearest(target)?;
        if self.pending.len() >= limits::ANNOUNCEMENTS {
            // A reply that is then passed on to the peer does no harm, since it is correct.
            self.pending.clear();
        }
        self.pending.insert(target, peer.0);
        Some(peer)
    }

    /// Whether a reply about `ip` that goes to `requester` answers a request of ours.
    pub fn is_reply_to_us(&self, ip: Ipv4Addr, requester: Ipv4Addr) -> bool {
        requester.is_unspecified()
            || requester == DUMMY_ADDRESS
            || self.pending.get(&ip) == Some(&requester)
    }

    /// Notes that a peer itself asks about `ip`, so that it must get the reply.
    pub fn handle_peer_request(&mut self, ip: Ipv4Addr, peer: Ipv4Addr) {
        if self.pending.get(&ip) == Some(&peer) {
            self.pending.remove(&ip);
        }
    }

    pub fn local_for(&self, target: IpAddr) -> Ipv4Addr {
        let IpAddr::V4(target) = target else { return DUMMY_ADDRESS };
        self.locals.nearest(target).map_or(DUMMY_ADDRESS, |(ip, _)| ip)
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
