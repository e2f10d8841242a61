//! The IP addresses behind the TAP that the kernel does not list on the interface: the guests', and
//! those that the host has elsewhere or is a proxy for.
//!
//! No packet is delivered by this table. It says what to announce when a QPN has changed.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use wire::Mac;

use super::pacer::Pacer;
use crate::forwarder::deadlines::Deadlines;
use crate::limits;

/// An address that has not been claimed for this long is asked for.
const ASK_AFTER: Duration = Duration::from_secs(240);
/// A request may come so much earlier, so that a worker wakes once for many.
const SLACK: Duration = Duration::from_secs(15);
const ASK_INTERVAL: Duration = Duration::from_secs(20);
pub const FORGET_AFTER: Duration = Duration::from_secs(300);

/// A station behind the TAP. The host stays the same one when its MAC changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Station {
    Host,
    Guest(Mac),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Its owner has named it as the sender of a packet, and has yet to answer for it.
    Claimed,
    /// It was confirmed, and may have moved since.
    Stale,
    Confirmed,
}

#[derive(Clone, Copy, Debug)]
pub struct Entry {
    pub owner: Station,
    pub state: State,
    pub is_router: bool,
    pub last_claimed: Instant,
}

impl Entry {
    fn was_confirmed(&self) -> bool {
        self.state != State::Claimed
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AddressTimeout {
    /// Ask the owner whether it still has the address.
    Ask(IpAddr),
    Forgotten(IpAddr),
}

#[derive(Debug, Default)]
pub struct Addresses {
    by_ip: HashMap<IpAddr, Entry>,
    by_owner: HashMap<Station, BTreeSet<IpAddr>>,
    /// When to check how old each claim is. Claims do not move these timers.
    checks: Deadlines<IpAddr>,
    last_check: Option<Instant>,
    /// When [`Addresses::once_confirmed`] is to be recorded again.
    pub reports: Pacer,
}

impl Addresses {
    pub fn len(&self) -> usize {
        self.by_ip.len()
    }

    /// How many of them are guests'.
    pub fn of_guests(&self) -> usize {
        self.len() - self.of(Station::Host).len()
    }

    pub fn get(&self, ip: IpAddr) -> Option<Entry> {
        self.by_ip.get(&ip).copied()
    }

    pub fn is_confirmed(&self, ip: IpAddr) -> bool {
        self.get(ip).is_some_and(|entry| entry.state == State::Confirmed)
    }

    pub fn of(&self, owner: Station) -> impl ExactSizeIterator<Item = IpAddr> {
        static NONE: BTreeSet<IpAddr> = BTreeSet::new();
        self.by_owner.get(&owner).unwrap_or(&NONE).iter().copied()
    }

    /// The addresses that are worth asking for after a restart.
    pub fn once_confirmed(&self) -> impl Iterator<Item = (IpAddr, Station)> {
        let entries = self.by_ip.iter().filter(|(_, entry)| entry.was_confirmed());
        entries.map(|(&ip, entry)| (ip, entry.owner))
    }

    /// Returns whether there was room. Neither mere claims nor one owner can fill the table.
    pub fn set(&mut self, ip: IpAddr, entry: Entry) -> bool {
        let now = entry.last_claimed;
        if let Some(known) = self.by_ip.get_mut(&ip).filter(|known| known.owner == entry.owner) {
            if known.was_confirmed() != entry.was_confirmed() {
                self.reports.note_change(now);
            }
            *known = entry;
            return true;
        }
        self.forget(now, ip);
        let capacity = match entry.state {
            State::Claimed => limits::STATION_ADDRESSES,
            State::Stale | State::Confirmed => limits::LOCAL_ADDRESSES,
        };
        let has_room =
            self.len() < capacity && self.of(entry.owner).len() < limits::STATION_ADDRESSES;
        if has_room {
            self.by_ip.insert(ip, entry);
            self.by_owner.entry(entry.owner).or_default().insert(ip);
            self.schedule(ip, now);
            if entry.was_confirmed() {
                self.reports.note_change(now);
            }
        }
        has_room
    }

    /// Notes that `owner` has spoken from `ip`, which spares a request if that is its address.
    pub fn renew(&mut self, now: Instant, ip: IpAddr, owner: Station) {
        let is_its_own =
            |entry: &&mut Entry| entry.owner == owner && entry.state == State::Confirmed;
        if let Some(entry) = self.by_ip.get_mut(&ip).filter(is_its_own) {
            entry.last_claimed = now;
        }
    }

    fn schedule(&mut self, ip: IpAddr, last_claimed: Instant) {
        let latest = last_claimed + ASK_AFTER;
        let shared = self.last_check.filter(|check| (latest - SLACK..latest).contains(check));
        self.checks.set(ip, *self.last_check.insert(shared.unwrap_or(latest)));
    }

    /// Doubts every confirmation, and gives each owner its full time to answer.
    pub fn mark_all_stale(&mut self, now: Instant) {
        for entry in self.by_ip.values_mut().filter(|entry| entry.was_confirmed()) {
            entry.state = State::Stale;
            entry.last_claimed = now;
        }
    }

    /// Returns whether the address was known.
    pub fn forget(&mut self, now: Instant, ip: IpAddr) -> bool {
        let Some(Entry { owner, .. }) = self.by_ip.remove(&ip) else { return false };
        // Even a mere claim keeps the peers and gateways in the record.
        self.reports.note_change(now);
        self.checks.remove(ip);
        if self.by_owner.get_mut(&owner).is_some_and(|own| own.remove(&ip) && own.is_empty()) {
            self.by_owner.remove(&owner);
        }
        true
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.checks.next()
    }

    pub fn poll(&mut self, now: Instant) -> Option<AddressTimeout> {
        while let Some(ip) = self.checks.pop_due(now) {
            let Entry { last_claimed, .. } = self.get(ip)?;
            if now - last_claimed >= FORGET_AFTER {
                self.forget(now, ip);
                return Some(AddressTimeout::Forgotten(ip));
            } else if now - last_claimed >= ASK_AFTER - SLACK {
                self.checks.set(ip, now + ASK_INTERVAL);
                return Some(AddressTimeout::Ask(ip));
            }
            self.schedule(ip, last_claimed);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::clock::{self, at};

    fn ip(number: u32) -> IpAddr {
        Ipv4Addr::from_bits(0x0a00_0000 + number).into()
    }

    fn entry(time: u64, guest: u8, state: State) -> Entry {
        let owner = Station::Guest(Mac([2, 0, 0, 0, 0, guest]));
        Entry { owner, state, is_router: false, last_claimed: at(time) }
    }

    #[test]
    fn an_old_claim_is_asked_about_three_times_and_then_forgotten() {
        let mut addresses = Addresses::default();
        for time in [0, 100_000] {
            addresses.set(ip(1), entry(time, 1, State::Confirmed));
        }
        let steps = clock::run(&mut addresses, 900_000, Addresses::next_deadline, Addresses::poll);
        assert_eq!(
            steps[..3],
            [340_000, 360_000, 380_000].map(|t| (t, AddressTimeout::Ask(ip(1))))
        );
        assert_eq!(steps[3..], [(400_000, AddressTimeout::Forgotten(ip(1)))]);
        assert_eq!((addresses.by_owner.len(), addresses.next_deadline()), (0, None));
    }

    #[test]
    fn claims_that_are_close_in_time_are_asked_about_together() {
        let mut addresses = Addresses::default();
        for (number, time) in [(1, 0), (2, 15_000), (3, 16_000)] {
            addresses.set(ip(number), entry(time, 1, State::Confirmed));
        }
        let steps = clock::run(&mut addresses, 259_000, Addresses::next_deadline, Addresses::poll);
        assert!(steps.iter().map(|&(time, _)| time).eq([240_000, 240_000, 256_000]));
    }

    #[test]
    fn neither_claims_nor_one_owner_fill_the_table() {
        let (mut addresses, mut numbers) = (Addresses::default(), 0..);
        let mut fill = |guest, state| {
            let offered = numbers.by_ref().take(10_000);
            offered.filter(|&number| addresses.set(ip(number), entry(0, guest, state))).count()
        };
        assert_eq!([1, 2].map(|guest| fill(guest, State::Claimed)), [8192, 0]);
        assert_eq!([3, 4, 5, 6].map(|guest| fill(guest, State::Confirmed)), [8192, 8192, 8192, 0]);
    }
}
