//! In whose name the daemon's own ARP requests are made.
//!
//! A probe needs no name, but whoever is checking that address for conflicts takes it for a
//! rival's (RFC 5227, 2.1.1). So only the host is probed, with its own MAC, which it ignores there.
//! Any other request names a real station on the far side, so that it passes a reverse-path filter
//! and teaches nothing false.

use std::net::{IpAddr, Ipv4Addr};

use foldhash::HashMap;
use wire::Mac;

use crate::limits;
use crate::machines::samples::Samples;

/// The name for a request when no station is known. No node may have it (RFC 7600, 4.8).
pub const NOBODY: Ipv4Addr = Ipv4Addr::new(192, 0, 0, 8);

#[derive(Debug, Default)]
pub struct Names {
    /// Peers, in whose name we ask behind the TAP.
    pub peers: Samples,
    /// Addresses that have been answered for behind the TAP, in whose name we ask the fabric.
    pub locals: Samples,
    /// For each address that we have asked about in a peer's name, that peer's address.
    open_questions: HashMap<Ipv4Addr, Ipv4Addr>,
}

impl Names {
    /// The peer to ask about `target` as. Its answer will be known for ours.
    pub fn borrow_peer(&mut self, target: Ipv4Addr) -> Option<(Ipv4Addr, Mac)> {
        let peer = self.peers.nearest(target)?;
        if self.open_questions.len() >= limits::ANNOUNCEMENTS {
            // An answer that is then passed on to the peer is true all the same.
            self.open_questions.clear();
        }
        self.open_questions.insert(target, peer.0);
        Some(peer)
    }

    /// Whether a reply about `ip` that goes to `asker` answers a question of ours.
    pub fn was_asked_by_us(&self, ip: Ipv4Addr, asker: Ipv4Addr) -> bool {
        asker.is_unspecified() || asker == NOBODY || self.open_questions.get(&ip) == Some(&asker)
    }

    /// A peer asks about `ip` itself, and must get the answer.
    pub fn handle_peers_question(&mut self, ip: Ipv4Addr, peer: Ipv4Addr) {
        if self.open_questions.get(&ip) == Some(&peer) {
            self.open_questions.remove(&ip);
        }
    }

    pub fn local_for(&self, target: IpAddr) -> Ipv4Addr {
        let IpAddr::V4(target) = target else { return NOBODY };
        self.locals.nearest(target).map_or(NOBODY, |(ip, _)| ip)
    }

    /// Nobody behind the TAP has `ip` any longer.
    pub fn forget_local(&mut self, ip: IpAddr) {
        if let IpAddr::V4(ip) = ip {
            self.locals.forget(ip);
        }
    }

    /// `ip` has turned out to be in this host.
    pub fn forget_peer(&mut self, ip: IpAddr) {
        if let IpAddr::V4(ip) = ip {
            self.peers.forget(ip);
        }
    }
}
