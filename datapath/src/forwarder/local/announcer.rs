//! Tells peers which addresses are behind our link addresses (RFC 5227, 2.3; RFC 4861, 7.2.6).
//!
//! An address is announced only after its owner has answered an ARP request or a solicitation for
//! it. So an address that has moved away, or that a filter or `arp_ignore` hides, is not announced.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::forwarder::deadlines::{Deadlines, earliest};
use crate::limits;

/// The milliseconds to wait after each request. The carrier comes on a moment after the link, a
/// bridge may take a second to open its port, and with STP it takes half a minute.
const REQUESTS: &[u64] =
    &[20, 30, 50, 100, 200, 300, 400, 500, 500, 1000, 3000, 6000, 12_000, 12_000, 2000];
/// These are for an address that a station has only just shown, and may have made up.
const FEW_REQUESTS: &[u64] = &[300, 700, 2000];
/// An announcement is repeated, since a switch learns of a join only after the SA has confirmed it.
const ANNOUNCEMENTS: &[u64] = &[300, 1200, 0];
/// The event that changed our GID has made every peer rejoin its groups too, so the repeats last
/// longer.
const ANNOUNCEMENTS_OF_NEW_GID: &[u64] = &[300, 1200, 3500, 10_000, 0];

/// Requests and announcements each leave in bursts of this size, this far apart.
const BURST: usize = 32;
const BURST_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AnnouncerAction {
    /// Ask the address's owner, behind the TAP, whether it answers for it.
    Ask(IpAddr),
    /// Announce the address on the fabric.
    Announce(IpAddr),
}

#[derive(Debug, Default)]
pub struct Announcer {
    /// It may speak only while there is a link, and a bond does not keep the interface on standby.
    is_active: bool,
    requests: Repeater,
    /// A guest can provoke any number of these, so they do not share the others' queue.
    brief_requests: Repeater,
    announcements: Repeater,
    /// Until when announcements are repeated as for a new GID.
    gid_is_new_until: Option<Instant>,
}

impl Announcer {
    pub fn is_active(&self) -> bool {
        self.is_active
    }

    /// An announcer that is not active forgets what was under way, and starts nothing.
    pub fn set_active(&mut self, is_active: bool) {
        if !is_active {
            *self = Self { gid_is_new_until: self.gid_is_new_until, ..Self::default() };
        }
        self.is_active = is_active;
    }

    /// Begins to send requests for `ip` at `start`, in place of whatever was under way for it.
    pub fn ask(&mut self, start: Instant, ip: IpAddr) {
        if self.is_active {
            self.announcements.stop(ip);
            self.requests.start(start, ip, REQUESTS);
        }
    }

    /// Begins to send a few requests for `ip` at `start`.
    pub fn ask_briefly(&mut self, start: Instant, ip: IpAddr) {
        if self.is_active {
            self.brief_requests.start(start, ip, FEW_REQUESTS);
        }
    }

    pub fn note_new_gid(&mut self, now: Instant) {
        self.gid_is_new_until = Some(now + Duration::from_secs(5));
    }

    /// Takes the owner's answer for `ip`, and starts the announcements if we were asking for it.
    pub fn handle_answer(&mut self, now: Instant, ip: IpAddr) {
        if self.requests.stop(ip) | self.brief_requests.stop(ip) {
            self.announce(now, ip);
        }
    }

    /// Starts the announcements of an address that its owner has just answered for.
    pub fn announce(&mut self, now: Instant, ip: IpAddr) {
        let gid_is_new = self.gid_is_new_until.is_some_and(|until| now < until);
        let waits = if gid_is_new { ANNOUNCEMENTS_OF_NEW_GID } else { ANNOUNCEMENTS };
        if self.is_active {
            self.announcements.start(now, ip, waits);
        }
    }

    pub fn stop(&mut self, ip: IpAddr) {
        self.requests.stop(ip);
        self.brief_requests.stop(ip);
        self.announcements.stop(ip);
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        earliest(
            [&self.requests, &self.brief_requests, &self.announcements]
                .map(Repeater::next_deadline),
        )
    }

    pub fn poll(&mut self, now: Instant) -> Option<AnnouncerAction> {
        let announcement = self.announcements.poll(now).map(AnnouncerAction::Announce);
        let mut request = || self.requests.poll(now).or_else(|| self.brief_requests.poll(now));
        announcement.or_else(|| request().map(AnnouncerAction::Ask))
    }
}

/// Yields each address once before each of its waits, in paced bursts.
#[derive(Debug, Default)]
struct Repeater {
    waits: HashMap<IpAddr, &'static [u64]>,
    deadlines: Deadlines<IpAddr>,
    burst_end: Option<Instant>,
    in_burst: usize,
}

impl Repeater {
    fn start(&mut self, start: Instant, ip: IpAddr, waits: &'static [u64]) {
        if self.waits.len() < limits::ANNOUNCEMENTS {
            self.waits.insert(ip, waits);
            self.deadlines.set(ip, start);
        }
    }

    fn stop(&mut self, ip: IpAddr) -> bool {
        self.deadlines.remove(ip);
        self.waits.remove(&ip).is_some()
    }

    fn next_deadline(&self) -> Option<Instant> {
        let due = self.deadlines.next()?;
        Some(self.burst_end.filter(|_| self.in_burst >= BURST).map_or(due, |end| end.max(due)))
    }

    fn poll(&mut self, now: Instant) -> Option<IpAddr> {
        while self.next_deadline().is_some_and(|due| due <= now) {
            let ip = self.deadlines.pop_due(now)?;
            let Some((&wait, rest)) = self.waits.remove(&ip)?.split_first() else { continue };
            self.start(now + Duration::from_millis(wait), ip, rest);
            if self.burst_end.is_none_or(|end| end <= now) {
                self.burst_end = Some(now + BURST_INTERVAL);
                self.in_burst = 0;
            }
            self.in_burst += 1;
            return Some(ip);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::clock::{self, at};

    const IP: IpAddr = IpAddr::V4(Ipv4Addr::new(10, 0, 0, 1));

    fn active() -> Announcer {
        Announcer { is_active: true, ..Announcer::default() }
    }

    fn run(announcer: &mut Announcer, until: u64) -> Vec<(u128, AnnouncerAction)> {
        clock::run(announcer, until, Announcer::next_deadline, Announcer::poll)
    }

    #[test]
    fn an_address_is_asked_for_until_its_owner_answers_and_then_announced_three_times() {
        let mut announcer = active();
        announcer.ask(at(0), IP);
        assert_eq!(
            run(&mut announcer, 60),
            [0, 20, 50].map(|time| (time, AnnouncerAction::Ask(IP)))
        );
        announcer.handle_answer(at(60), IP);
        announcer.handle_answer(at(61), IP);
        let expected = [60, 360, 1560].map(|time| (time, AnnouncerAction::Announce(IP)));
        assert_eq!(run(&mut announcer, 100_000), expected);
        assert_eq!(announcer.next_deadline(), None);
    }

    #[test]
    fn an_address_that_nobody_answers_for_is_never_announced() {
        let mut announcer = active();
        announcer.ask(at(0), IP);
        let steps = run(&mut announcer, 100_000);
        assert!(steps.iter().all(|&(_, step)| step == AnnouncerAction::Ask(IP)));
        assert_eq!((steps.last().unwrap().0, announcer.next_deadline()), (36_100, None));
    }

    #[test]
    fn an_answer_to_the_last_question_counts() {
        let mut announcer = active();
        announcer.ask(at(0), IP);
        run(&mut announcer, 36_100);
        announcer.handle_answer(at(36_101), IP);
        assert_eq!(run(&mut announcer, 100_000).len(), 3);
    }

    #[test]
    fn a_new_gid_is_announced_for_fifteen_seconds() {
        let mut announcer = active();
        announcer.note_new_gid(at(0));
        announcer.ask(at(0), IP);
        announcer.handle_answer(at(0), IP);
        assert_eq!(
            run(&mut announcer, 100_000).last(),
            Some(&(15_000, AnnouncerAction::Announce(IP)))
        );
    }

    #[test]
    fn many_addresses_leave_in_bursts() {
        let mut announcer = active();
        for ip in (0..100).map(|number| Ipv4Addr::from_bits(number).into()) {
            announcer.ask(at(0), ip);
            announcer.handle_answer(at(0), ip);
        }
        assert_eq!([0, 10, 20, 30].map(|until| run(&mut announcer, until).len()), [32, 32, 32, 4]);
    }
}
