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
use crate::forwarder::outbox::Outbox;
use crate::{Counter, Report};

const HANDOVER_TIME: Duration = Duration::from_secs(1);
const REPLY_TIMEOUT: Duration = Duration::from_secs(1);
/// A bond's former port may still be announcing the bond's addresses for this long.
const AFTER_TAKEOVER: Duration = Duration::from_secs(2);
const REPORT_INTERVAL: Duration = Duration::from_secs(60);
const REPORTS_PER_INTERVAL: usize = 32;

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
    pub fn handle_answer(&mut self, now: Instant, ip: IpAddr, out: &mut Outbox) {
        if let Some(&PendingClaim { rival, host_was_asked: true }) = self.claims.get(&ip) {
            self.claims.remove(&ip);
            self.deadlines.remove(ip);
            self.record(now, ip, rival, out);
        }
    }

    /// Counts a conflict that is certain, and reports the first for an address in each minute.
    pub fn record(&mut self, now: Instant, ip: IpAddr, rival: LinkAddr, out: &mut Outbox) {
        out.counters[Counter::AddressConflicts] += 1;
        self.reported.retain(|_, &mut last| now - last < REPORT_INTERVAL);
        if self.reported.len() < REPORTS_PER_INTERVAL && !self.reported.contains_key(&ip) {
            self.reported.insert(ip, now);
            out.report(Report::AddressConflict { ip, rival });
        }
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

    /// How many conflicts the host's answer has counted, and how many it has reported.
    fn answer(conflicts: &mut Conflicts, time: u64) -> (u64, usize) {
        let mut out = Outbox::default();
        conflicts.handle_answer(at(time), IP, &mut out);
        (out.counters[Counter::AddressConflicts], out.outputs.len())
    }

    #[test]
    fn every_conflict_is_counted_and_one_a_minute_is_news() {
        let (mut conflicts, rival) = (Conflicts::default(), LinkAddr::default());
        for (time, reports) in [(0, 1), (5000, 0), (60_000, 1)] {
            conflicts.handle_claim(at(time), IP, rival);
            assert_eq!(answer(&mut conflicts, time), (0, 0));
            assert_eq!(run(&mut conflicts, time + 1000), [((time + 1000).into(), IP)]);
            assert_eq!(answer(&mut conflicts, time + 1001), (1, reports));
        }
    }

    #[test]
    fn a_hidden_address_is_asked_for_once_and_is_no_conflict() {
        let mut conflicts = Conflicts::default();
        conflicts.handle_claim(at(0), IP, LinkAddr::default());
        assert_eq!(run(&mut conflicts, 10_000).len(), 1);
        assert_eq!(answer(&mut conflicts, 10_000), (0, 0));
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
