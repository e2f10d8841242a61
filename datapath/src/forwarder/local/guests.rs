//! Which MAC behind the TAP has which IP address. IPoIB carries no MACs, so inbound unicast is
//! addressed from this table.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use wire::Mac;

use crate::forwarder::deadlines::Deadlines;
use crate::limits;

/// A guest that has been silent for this long is asked whether it is still there.
const ASK_AFTER: Duration = Duration::from_secs(240);
const ASK_INTERVAL: Duration = Duration::from_secs(20);
const FORGET_AFTER: Duration = Duration::from_secs(300);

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
pub enum ClaimState {
    None,
    /// It has claimed the address, which may have moved since.
    Stale,
    Confirmed,
}

#[derive(Debug)]
pub struct Guest {
    pub mac: Mac,
    pub claim: ClaimState,
    pub is_router: bool,
    pub last_heard: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GuestTimeout {
    /// Ask this silent guest whether it still has the address.
    Ask(IpAddr, Mac),
    Forgotten(IpAddr),
}

#[derive(Debug, Default)]
pub struct Guests {
    by_ip: HashMap<IpAddr, Guest>,
    /// When to check how long each guest has been silent. Packets do not move these timers.
    checks: Deadlines<IpAddr>,
}

impl Guests {
    pub fn len(&self) -> usize {
        self.by_ip.len()
    }

    #[inline]
    pub fn get(&self, ip: IpAddr) -> Option<&Guest> {
        self.by_ip.get(&ip)
    }

    pub fn iter(&self) -> impl Iterator<Item = (IpAddr, &Guest)> {
        self.by_ip.iter().map(|(&ip, guest)| (ip, guest))
    }

    /// The addresses that guests have said are theirs.
    pub fn claimed(&self) -> impl Iterator<Item = (IpAddr, Mac)> {
        self.iter().filter(|(_, guest)| guest.claim != ClaimState::None).map(|(ip, g)| (ip, g.mac))
    }

    /// Binds `ip` to `mac`. Returns whether the binding is new, or newly confirmed by a claim.
    #[inline]
    pub fn learn(&mut self, now: Instant, ip: IpAddr, mac: Mac, evidence: Evidence) -> bool {
        // Half the table is kept for claims, so that a guest that routes cannot crowd out the rest.
        let (claim, is_router, capacity) = match evidence {
            Evidence::Traffic => (ClaimState::None, None, limits::GUEST_ADDRESSES / 2),
            Evidence::Claim { is_router } => {
                (ClaimState::Confirmed, is_router, limits::GUEST_ADDRESSES)
            }
        };
        let has_room = self.len() < capacity;
        match self.by_ip.get_mut(&ip) {
            Some(guest) if guest.mac == mac => {
                guest.is_router = is_router.unwrap_or(guest.is_router);
                guest.last_heard = now;
                claim == ClaimState::Confirmed
                    && std::mem::replace(&mut guest.claim, claim) != claim
            }
            // A guest that forwards another's packets must not take its address.
            Some(guest) if guest.claim != ClaimState::None && claim == ClaimState::None => false,
            None if !has_room => false,
            _ => {
                let is_router = is_router.unwrap_or(false);
                self.insert(ip, Guest { mac, claim, is_router, last_heard: now });
                true
            }
        }
    }

    /// Binds an address that was claimed elsewhere or earlier. Returns whether it was taken in.
    pub fn restore(&mut self, now: Instant, ip: IpAddr, mac: Mac) -> bool {
        let is_wanted = match self.get(ip) {
            Some(guest) => guest.claim != ClaimState::Confirmed,
            None => self.len() < limits::GUEST_ADDRESSES,
        };
        if is_wanted {
            self.insert(
                ip,
                Guest { mac, claim: ClaimState::Stale, is_router: false, last_heard: now },
            );
        }
        is_wanted
    }

    #[cold]
    fn insert(&mut self, ip: IpAddr, guest: Guest) {
        self.checks.set(ip, guest.last_heard + ASK_AFTER);
        self.by_ip.insert(ip, guest);
    }

    /// Marks every claim as stale, and gives each guest its full time to answer.
    pub fn mark_all_stale(&mut self, now: Instant) {
        for guest in self.by_ip.values_mut().filter(|guest| guest.claim != ClaimState::None) {
            guest.claim = ClaimState::Stale;
            guest.last_heard = now;
        }
    }

    /// Returns whether a guest had the address.
    pub fn forget(&mut self, ip: IpAddr) -> bool {
        self.checks.remove(ip);
        self.by_ip.remove(&ip).is_some()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.checks.next()
    }

    pub fn poll(&mut self, now: Instant) -> Option<GuestTimeout> {
        while let Some(ip) = self.checks.pop_due(now) {
            let Guest { mac, last_heard, .. } = *self.get(ip)?;
            if now - last_heard >= FORGET_AFTER {
                self.forget(ip);
                return Some(GuestTimeout::Forgotten(ip));
            } else if now - last_heard >= ASK_AFTER {
                self.checks.set(ip, now + ASK_INTERVAL);
                return Some(GuestTimeout::Ask(ip, mac));
            }
            self.checks.set(ip, last_heard + ASK_AFTER);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::clock::{self, at};

    const CLAIM: Evidence = Evidence::Claim { is_router: None };
    const ALICE: Mac = Mac([2, 0, 0, 0, 0, 1]);
    const BOB: Mac = Mac([2, 0, 0, 0, 0, 2]);

    fn ip(number: u32) -> IpAddr {
        Ipv4Addr::from_bits(0x0a00_0000 + number).into()
    }

    #[test]
    fn a_claim_moves_an_address_and_forwarding_does_not() {
        let mut guests = Guests::default();
        guests.learn(at(0), ip(1), ALICE, CLAIM);
        guests.learn(at(0), ip(1), BOB, Evidence::Traffic);
        assert_eq!(guests.get(ip(1)).unwrap().mac, ALICE);
        guests.learn(at(0), ip(1), BOB, CLAIM);
        assert_eq!(guests.get(ip(1)).unwrap().mac, BOB);
    }

    #[test]
    fn a_silent_guest_is_asked_three_times_and_then_forgotten() {
        let mut guests = Guests::default();
        guests.learn(at(0), ip(1), ALICE, CLAIM);
        guests.learn(at(100_000), ip(1), ALICE, Evidence::Traffic);
        let steps = clock::run(&mut guests, 1_000_000, Guests::next_deadline, Guests::poll);
        assert_eq!(
            steps[..3],
            [340_000, 360_000, 380_000].map(|t| (t, GuestTimeout::Ask(ip(1), ALICE)))
        );
        assert_eq!(steps[3..], [(400_000, GuestTimeout::Forgotten(ip(1)))]);
        assert_eq!((guests.len(), guests.next_deadline()), (0, None));
    }

    #[test]
    fn the_table_is_bounded_and_a_router_cannot_fill_it() {
        let mut guests = Guests::default();
        for number in 0..20_000 {
            guests.learn(at(0), ip(number), ALICE, Evidence::Traffic);
        }
        assert!(guests.learn(at(0), ip(20_000), BOB, CLAIM));
        for number in 20_001..40_000 {
            guests.learn(at(0), ip(number), BOB, CLAIM);
        }
        assert_eq!(guests.len(), limits::GUEST_ADDRESSES);
    }
}
