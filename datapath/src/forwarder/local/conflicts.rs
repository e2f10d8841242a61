//! Decides whether another port's claim to one of the host's addresses is a conflict
//! (RFC 5227, 2.4).
//!
//! When an address is moved on purpose, its new holder often claims it before the old one has
//! removed it. And a load balancer claims an address that its back ends hold but hide. So a claim
//! counts only if the host still answers for the address a second later.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use wire::LinkAddr;

use crate::forwarder::deadlines::Deadlines;

const HANDOVER_TIME: Duration = Duration::from_secs(1);
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);
/// A bond's former port may still be announcing the bond's addresses for this long.
const AFTER_TAKEOVER: Duration = Duration::from_secs(2);
const REPORT_INTERVAL: Duration = Duration::from_secs(60);
const REPORTS_PER_INTERVAL: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conflict {
    pub rival: LinkAddr,
    /// Whether this is the first conflict for the address in the last minute.
    pub should_report: bool,
}

#[derive(Debug)]
struct PendingClaim {
    rival: LinkAddr,
    host_was_asked: bool,
}

/// Its tables have at most one entry for each of the host's addresses.
#[derive(Debug, Default)]
pub struct Conflicts {
    claims: HashMap<IpAddr, PendingClaim>,
    deadlines: Deadlines<IpAddr>,
    reported: HashMap<IpAddr, Instant>,
    ignore_until: Option<Instant>,
}

impl Conflicts {
    pub fn handle_claim(&mut self, now: Instant, ip: IpAddr, rival: LinkAddr) {
        if self.ignore_until.is_none_or(|until| now >= until) && !self.claims.contains_key(&ip) {
            self.claims.insert(ip, PendingClaim { rival, host_was_asked: false });
            self.deadlines.set(ip, now + HANDOVER_TIME);
        }
    }

    /// The host has answered for `ip`.
    pub fn handle_answer(&mut self, now: Instant, ip: IpAddr) -> Option<Conflict> {
        let rival = self.claims.get(&ip).filter(|claim| claim.host_was_asked)?.rival;
        self.claims.remove(&ip);
        self.deadlines.remove(ip);
        Some(self.record(now, ip, rival))
    }

    /// Records a conflict that is certain.
    pub fn record(&mut self, now: Instant, ip: IpAddr, rival: LinkAddr) -> Conflict {
        self.reported.retain(|_, &mut last| now - last < REPORT_INTERVAL);
        let should_report =
            self.reported.len() < REPORTS_PER_INTERVAL && !self.reported.contains_key(&ip);
        if should_report {
            self.reported.insert(ip, now);
        }
        Conflict { rival, should_report }
    }

    /// The host no longer has `ip`.
    pub fn forget(&mut self, ip: IpAddr) {
        self.claims.remove(&ip);
        self.deadlines.remove(ip);
        self.reported.remove(&ip);
    }

    /// Notes that the interface has become a bond's active port, or a standby one.
    pub fn note_failover(&mut self, now: Instant) {
        self.claims = HashMap::default();
        self.deadlines = Deadlines::default();
        self.ignore_until = Some(now + AFTER_TAKEOVER);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.next()
    }

    /// Yields an address that the host is to be asked for.
    pub fn poll(&mut self, now: Instant) -> Option<IpAddr> {
        while let Some(ip) = self.deadlines.pop_due(now) {
            if let Some(claim) = self.claims.remove(&ip).filter(|claim| !claim.host_was_asked) {
                self.claims.insert(ip, PendingClaim { host_was_asked: true, ..claim });
                self.deadlines.set(ip, now + REPLY_TIMEOUT);
                return Some(ip);
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::{self, at};

    const IP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(10, 0, 0, 1));

    fn run(conflicts: &mut Conflicts, until: u64) -> Vec<(u128, IpAddr)> {
        clock::run(conflicts, until, Conflicts::next_deadline, Conflicts::poll)
    }

    #[test]
    fn every_conflict_is_counted_and_one_a_minute_is_news() {
        let (mut conflicts, rival) = (Conflicts::default(), LinkAddr::default());
        for (time, should_report) in [(0, true), (5000, false), (60_000, true)] {
            conflicts.handle_claim(at(time), IP, rival);
            assert_eq!(conflicts.handle_answer(at(time), IP), None);
            assert_eq!(run(&mut conflicts, time + 1000), [((time + 1000).into(), IP)]);
            let conflict = conflicts.handle_answer(at(time + 1001), IP);
            assert_eq!(conflict, Some(Conflict { rival, should_report }));
        }
    }

    #[test]
    fn a_hidden_address_is_asked_for_once_and_is_no_conflict() {
        let mut conflicts = Conflicts::default();
        conflicts.handle_claim(at(0), IP, LinkAddr::default());
        assert_eq!(run(&mut conflicts, 10_000).len(), 1);
        assert_eq!(conflicts.handle_answer(at(10_000), IP), None);
    }

    #[test]
    fn a_planned_move_and_a_bonds_other_port_are_no_conflict() {
        let mut conflicts = Conflicts::default();
        conflicts.handle_claim(at(0), IP, LinkAddr::default());
        conflicts.forget(IP);
        assert_eq!(conflicts.next_deadline(), None);
        conflicts.handle_claim(at(100), IP, LinkAddr::default());
        conflicts.note_failover(at(200));
        conflicts.handle_claim(at(1700), IP, LinkAddr::default());
        assert_eq!(conflicts.next_deadline(), None);
    }
}
