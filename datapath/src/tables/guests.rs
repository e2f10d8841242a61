//! Which MAC behind the TAP has which IP address. IPoIB carries no MACs, so inbound unicast is
//! addressed from this table.

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use wire::Mac;

use crate::{Neighbour, limits};

/// A guest that has been silent for this long is asked whether it is still there.
const DOUBT_AFTER: Duration = Duration::from_secs(240);
const FORGET_AFTER: Duration = Duration::from_secs(300);
const PROBING_LASTS: Duration = Duration::from_secs(10);
const REMEMBERED_PROBES: usize = 64;

/// How we know that a MAC has an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    /// It sent a packet from the address. A router does that for addresses that it lacks.
    Traffic,
    /// It claimed the address in ARP or neighbour discovery, which may say whether it routes.
    Claim { is_router: Option<bool> },
}

/// Whether a guest has said that an address is its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Claim {
    None,
    /// It has, but the address may have moved since.
    Doubted,
    /// Only such an address may be announced.
    Held,
}

#[derive(Debug)]
pub struct Guest {
    pub mac: Mac,
    pub claim: Claim,
    pub is_router: bool,
    seen: Instant,
}

#[derive(Debug, Default)]
pub struct Guests {
    by_ip: HashMap<IpAddr, Guest>,
    /// Who last asked whether an address is free. The answer names no address of the asker.
    probes: VecDeque<(IpAddr, Mac, Instant)>,
}

impl Guests {
    pub fn len(&self) -> usize {
        self.by_ip.len()
    }

    #[inline]
    pub fn get(&self, ip: IpAddr) -> Option<&Guest> {
        self.by_ip.get(&ip)
    }

    /// Binds `ip` to `mac`. Returns whether that, or its being claimed, is news.
    #[inline]
    pub fn learn(&mut self, now: Instant, ip: IpAddr, mac: Mac, evidence: Evidence) -> bool {
        let (claimed, is_router) = match evidence {
            Evidence::Traffic => (false, None),
            Evidence::Claim { is_router } => (true, is_router),
        };
        let room = self.room_for(evidence);
        match self.by_ip.get_mut(&ip) {
            Some(guest) if guest.mac == mac => {
                let newly_claimed = claimed && guest.claim != Claim::Held;
                if claimed {
                    guest.claim = Claim::Held;
                }
                guest.is_router = is_router.unwrap_or(guest.is_router);
                guest.seen = now;
                newly_claimed
            }
            // A guest that forwards another's packets must not take its address.
            Some(guest) if guest.claim != Claim::None && !claimed => false,
            None if !room => false,
            _ => {
                let is_router = is_router.unwrap_or(false);
                let claim = if claimed { Claim::Held } else { Claim::None };
                self.by_ip.insert(ip, Guest { mac, claim, is_router, seen: now });
                true
            }
        }
    }

    /// Binds an address that was last seen elsewhere, and has yet to be claimed here.
    pub fn expect(&mut self, now: Instant, ip: IpAddr, mac: Mac) {
        let is_held = self.get(ip).is_some_and(|guest| guest.claim == Claim::Held);
        if !is_held && self.len() < limits::GUEST_ADDRESSES {
            self.by_ip
                .insert(ip, Guest { mac, claim: Claim::Doubted, is_router: false, seen: now });
        }
    }

    pub fn doubt_all(&mut self) {
        let held = self.by_ip.values_mut().filter(|guest| guest.claim == Claim::Held);
        held.for_each(|guest| guest.claim = Claim::Doubted);
    }

    /// Half the table is kept for claims, so that a guest that routes cannot crowd out the rest.
    fn room_for(&self, evidence: Evidence) -> bool {
        match evidence {
            Evidence::Traffic => self.len() < limits::GUEST_ADDRESSES / 2,
            Evidence::Claim { .. } => self.len() < limits::GUEST_ADDRESSES,
        }
    }

    pub fn forget(&mut self, ip: IpAddr) {
        self.by_ip.remove(&ip);
    }

    /// Forgets the long silent, and yields those to check on.
    pub fn age(&mut self, now: Instant) -> impl Iterator<Item = IpAddr> {
        self.by_ip.retain(|_, guest| now - guest.seen < FORGET_AFTER);
        let doubted = self.by_ip.iter().filter(move |(_, guest)| now - guest.seen >= DOUBT_AFTER);
        doubted.map(|(&ip, _)| ip)
    }

    pub fn note_probe(&mut self, now: Instant, ip: IpAddr, mac: Mac) {
        self.probes.truncate(REMEMBERED_PROBES - 1);
        self.probes.push_front((ip, mac, now));
    }

    /// Who is checking that `ip` is free.
    pub fn prober_of(&self, now: Instant, ip: IpAddr) -> Option<Mac> {
        let mut recent = self.probes.iter().take_while(|(.., when)| now - *when < PROBING_LASTS);
        recent.find_map(|&(probed, mac, _)| (probed == ip).then_some(mac))
    }

    pub fn with(&self, claim: Claim) -> impl Iterator<Item = IpAddr> {
        self.by_ip.iter().filter(move |(_, guest)| guest.claim == claim).map(|(&ip, _)| ip)
    }

    pub fn list(&self) -> impl Iterator<Item = Neighbour> {
        self.by_ip.iter().map(|(&ip, guest)| Neighbour::Guest {
            mac: guest.mac,
            ip,
            is_claimed: guest.claim != Claim::None,
        })
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    const CLAIM: Evidence = Evidence::Claim { is_router: None };
    const ALICE: Mac = Mac([2, 0, 0, 0, 0, 1]);
    const BOB: Mac = Mac([2, 0, 0, 0, 0, 2]);

    fn ip(number: usize) -> IpAddr {
        Ipv4Addr::from_bits(0x0a00_0000 + number as u32).into()
    }

    #[test]
    fn a_claim_moves_an_address_and_forwarding_does_not() {
        let (mut guests, now) = (Guests::default(), Instant::now());
        guests.learn(now, ip(1), ALICE, CLAIM);
        guests.learn(now, ip(1), BOB, Evidence::Traffic);
        assert_eq!(guests.get(ip(1)).unwrap().mac, ALICE);
        guests.learn(now, ip(1), BOB, CLAIM);
        assert_eq!(guests.get(ip(1)).unwrap().mac, BOB);
    }

    #[test]
    fn a_silent_guest_is_doubted_and_then_forgotten() {
        let (mut guests, now) = (Guests::default(), Instant::now());
        guests.learn(now, ip(1), ALICE, CLAIM);
        assert_eq!(guests.age(now + DOUBT_AFTER / 2).count(), 0);
        assert_eq!(guests.age(now + DOUBT_AFTER).collect::<Vec<_>>(), [ip(1)]);
        assert_eq!(guests.age(now + FORGET_AFTER).count(), 0);
        assert_eq!(guests.len(), 0);
    }

    #[test]
    fn the_table_is_bounded_and_a_router_cannot_fill_it() {
        let (mut guests, now) = (Guests::default(), Instant::now());
        for number in 0..20_000 {
            guests.learn(now, ip(number), ALICE, Evidence::Traffic);
        }
        assert!(guests.learn(now, ip(20_000), BOB, CLAIM));
        for number in 20_001..40_000 {
            guests.learn(now, ip(number), BOB, CLAIM);
        }
        assert_eq!(guests.len(), limits::GUEST_ADDRESSES);
    }
}
