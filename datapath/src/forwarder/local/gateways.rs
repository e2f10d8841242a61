//! The peers through which stations behind the TAP send to somebody else.
//!
//! A guest keeps a peer's MAC over a restart, a failover or a migration, and the daemon that then
//! serves it may not know that MAC. Any other peer is found by the packet's IP destination. A
//! gateway is not in the packet, so its link address goes wherever the guests go.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use wire::{LinkAddr, Mac};

use super::addresses::FORGET_AFTER;
use crate::forwarder::peers::table::Peers;
use crate::{limits, macs};

const INTRODUCTION_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug)]
struct Gateway {
    mac: Mac,
    address: LinkAddr,
    last_used: Instant,
}

#[derive(Debug, Default)]
pub struct Gateways {
    all: Vec<Gateway>,
    next_introduction: Option<Instant>,
    last_introduction: Option<Instant>,
}

impl Gateways {
    /// Notes a packet for `ip` that is sent to the MAC `to`, and gives `peers` a gateway that it lacks.
    /// Returns whether the list has changed.
    #[inline]
    pub fn follow(&mut self, now: Instant, (to, ip): (Mac, IpAddr), peers: &mut Peers) -> bool {
        if !macs::is_peer_kind(to) {
            return false;
        }
        if let Some(peer) = peers.get(to) {
            return !peer.has_claimed(ip) && self.note_use(now, to, peer.address);
        }
        if let Some(address) = self.get(to) {
            peers.learn(now, address, None);
        }
        false
    }

    /// Returns whether the list has changed. In a full one, only an idle gateway makes way.
    pub fn note_use(&mut self, now: Instant, mac: Mac, address: LinkAddr) -> bool {
        let new = Gateway { mac, address, last_used: now };
        if let Some(known) = self.all.iter_mut().find(|known| known.mac == mac) {
            return std::mem::replace(known, new).address != address;
        }
        if self.all.len() == limits::GATEWAYS {
            let is_idle = |known: &Gateway| now - known.last_used >= FORGET_AFTER;
            let Some(idle) = self.all.iter().position(is_idle) else { return false };
            self.all.remove(idle);
        }
        self.all.push(new);
        true
    }

    fn get(&self, mac: Mac) -> Option<LinkAddr> {
        self.all.iter().find(|known| known.mac == mac).map(|known| known.address)
    }

    pub fn addresses(&self) -> impl Iterator<Item = LinkAddr> {
        self.all.iter().map(|known| known.address)
    }

    /// Notes that a guest may have gone to another daemon, which must be told of the gateways.
    pub fn handle_departure(&mut self, now: Instant) {
        let soonest = self.last_introduction.map(|last| last + INTRODUCTION_INTERVAL);
        self.next_introduction = soonest.max(Some(now));
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_introduction
    }

    /// The gateways that are to be introduced to the other daemons now.
    pub fn poll(&mut self, now: Instant) -> Vec<Mac> {
        if self.next_introduction.take_if(|due| *due <= now).is_none() {
            return Vec::new();
        }
        self.last_introduction = Some(now);
        self.all.iter().map(|known| known.mac).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::at;

    #[test]
    fn a_gateway_in_use_keeps_its_place_in_a_full_list() {
        let mut gateways = Gateways::default();
        let mut uses =
            |time, number| gateways.note_use(at(time), Mac([number; 6]), LinkAddr::default());
        assert_eq!((0..100).filter(|&number| uses(0, number)).count(), 64);
        assert!(!uses(200_000, 0) && !uses(299_000, 99) && uses(300_000, 99));
        assert_eq!([0, 1].map(|number| gateways.get(Mac([number; 6])).is_some()), [true, false]);
    }
}
