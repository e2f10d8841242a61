//! The IP groups that guests listen to, kept as a multicast router keeps them (RFC 3376, 6;
//! RFC 3810, 7). A report starts a group's timer anew, and a leave shortens it to the time that
//! other listeners need to answer a query. The queries never reach the fabric.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use translate::membership::Timing;

use crate::forwarder::deadlines::Deadlines;
use crate::forwarder::deadlines::earliest;
use crate::forwarder::peers::groups::IDLE_AFTER;
use crate::limits;

/// Each query wakes every guest, so they are as rare as they can be. But the guests' reports go to
/// a group on the fabric, which would be left and joined anew each time if it became idle between.
pub const TIMING: Timing = Timing {
    max_response: Duration::from_secs(1),
    interval: IDLE_AFTER.saturating_sub(Duration::from_secs(5)),
};
/// One lost query or report does not end a membership (RFC 3376, 8.4).
const LIFETIME: Duration = Duration::from_secs(2 * TIMING.interval.as_secs() + 3);
const TENTATIVE_LIFETIME: Duration = Duration::from_secs(5);
const AFTER_LEAVE: Duration = Duration::from_millis(1500);

/// The carrier comes on a moment after the link, and a bridge takes up to a second more to open
/// its port. So a new link is queried after a short delay, and again each second (RFC 3376, 8.6).
const STARTUP_DELAY: Duration = Duration::from_millis(100);
const STARTUP_INTERVAL: Duration = Duration::from_secs(1);
const STARTUP_QUERIES: u8 = 4;
/// Guests have no multicast until they answer, so these queries give them little time.
const STARTUP_TIMING: Timing = Timing { max_response: Duration::from_millis(300), ..TIMING };

/// Why we believe that a group has a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Evidence {
    Report,
    /// A report from the host's MAC and no address, which may be the host's own. Its sender repeats
    /// it from a real address once it has one (RFC 3810, 5.2.13).
    Tentative,
    /// The solicited-node group of an address that is answered for, or one of the first few groups of
    /// a guest that has answered.
    Trusted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuerierAction {
    /// Send a general query.
    Query(Timing),
    /// The group has lost its last listener.
    Left(IpAddr),
}

#[derive(Debug, Default)]
pub struct Querier {
    /// Solicited-node groups have a table of their own, since IPv6 does not work without them.
    solicited: Deadlines<IpAddr>,
    others: Deadlines<IpAddr>,
    next_query: Option<Instant>,
    startup_queries_left: u8,
    /// Whether nobody behind the TAP has answered anything since the restart.
    awaits_first_answer: bool,
}

impl Querier {
    pub fn len(&self) -> usize {
        self.solicited.len() + self.others.len()
    }

    pub fn has(&self, group: IpAddr) -> bool {
        self.solicited.get(group).or(self.others.get(group)).is_some()
    }

    fn table_for(&mut self, group: IpAddr) -> (&mut Deadlines<IpAddr>, usize) {
        match group {
            IpAddr::V6(group) if wire::ipoib::solicited_node(group) == group => {
                (&mut self.solicited, limits::STATION_ADDRESSES)
            }
            _ => (&mut self.others, limits::GUEST_GROUPS),
        }
    }

    /// Starts the start-up queries again, to find the listeners that exist already.
    pub fn restart(&mut self, now: Instant) {
        self.next_query = Some(now + STARTUP_DELAY);
        self.startup_queries_left = STARTUP_QUERIES;
        self.awaits_first_answer = true;
    }

    /// Ends each group that the start-up queries do not find again.
    pub fn recheck(&mut self, now: Instant) {
        self.solicited.shorten_all(now + TENTATIVE_LIFETIME);
        self.others.shorten_all(now + TENTATIVE_LIFETIME);
        self.restart(now);
    }

    /// Notes an ARP reply or an advertisement from behind the TAP. The first shows that frames get
    /// through, which the earlier queries may not have, so they are repeated.
    pub fn handle_answer(&mut self, now: Instant) {
        if std::mem::take(&mut self.awaits_first_answer) {
            self.next_query = Some(now);
            self.startup_queries_left = STARTUP_QUERIES;
        }
    }

    /// Makes sure that the periodic queries run.
    pub fn keep_querying(&mut self, now: Instant) {
        self.next_query.get_or_insert(now + TIMING.interval);
    }

    /// Returns whether the group is new.
    pub fn handle_report(&mut self, now: Instant, group: IpAddr, evidence: Evidence) -> bool {
        let lifetime = if evidence == Evidence::Tentative { TENTATIVE_LIFETIME } else { LIFETIME };
        if evidence != Evidence::Tentative {
            self.keep_querying(now);
        }
        let (table, capacity) = self.table_for(group);
        // No guest's flood of reports takes the room that the others need.
        let reserve = if evidence == Evidence::Trusted { capacity } else { 0 };
        let expiry = table.get(group);
        if expiry.is_none() && table.len() >= capacity + reserve {
            return false;
        }
        if expiry < Some(now + lifetime) {
            table.set(group, now + lifetime);
        }
        expiry.is_none()
    }

    /// Returns whether the group's other listeners must be queried (RFC 3376, 6.4.2).
    pub fn handle_leave(&mut self, now: Instant, group: IpAddr) -> bool {
        let (table, _) = self.table_for(group);
        let must_query = table.get(group).is_some_and(|expiry| expiry > now + AFTER_LEAVE);
        if must_query {
            table.set(group, now + AFTER_LEAVE);
        }
        must_query
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        earliest([self.next_query, self.solicited.next(), self.others.next()])
    }

    /// The periodic queries end once there is no listener, unless the caller `expects_guests`.
    pub fn poll(&mut self, now: Instant, expects_guests: bool) -> Option<QuerierAction> {
        if let Some(group) = self.solicited.pop_due(now).or_else(|| self.others.pop_due(now)) {
            return Some(QuerierAction::Left(group));
        }
        self.next_query.take_if(|due| *due <= now)?;
        let timing = if self.startup_queries_left > 0 { STARTUP_TIMING } else { TIMING };
        self.startup_queries_left = self.startup_queries_left.saturating_sub(1);
        if self.startup_queries_left > 0 {
            self.next_query = Some(now + STARTUP_INTERVAL);
        } else if expects_guests || self.len() > 0 {
            self.keep_querying(now);
        }
        Some(QuerierAction::Query(timing))
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::clock::{self, at};

    const GROUP: IpAddr = IpAddr::V4(Ipv4Addr::new(239, 1, 2, 3));

    fn run(querier: &mut Querier, until: u64, expects_guests: bool) -> Vec<(u128, QuerierAction)> {
        let poll = |querier: &mut Querier, now| querier.poll(now, expects_guests);
        clock::run(querier, until, Querier::next_deadline, poll)
    }

    #[test]
    fn queries_go_on_after_the_start_only_where_guests_are_expected() {
        for (expects_guests, periodic) in [(false, &[][..]), (true, &[58_100, 113_100])] {
            let mut querier = Querier::default();
            querier.restart(at(0));
            let times = run(&mut querier, 120_000, expects_guests).into_iter().map(|step| step.0);
            assert_eq!(times.collect::<Vec<_>>(), [&[100, 1100, 2100, 3100], periodic].concat());
            assert_eq!(querier.next_deadline().is_some(), expects_guests);
        }
    }

    #[test]
    fn a_bridge_that_opens_its_port_late_is_queried_at_the_first_answer() {
        let mut querier = Querier::default();
        querier.restart(at(0));
        run(&mut querier, 30_000, true);
        querier.handle_answer(at(30_000));
        assert_eq!(
            run(&mut querier, 30_500, true),
            [(30_000, QuerierAction::Query(STARTUP_TIMING))]
        );
        querier.handle_answer(at(30_500));
        assert_eq!(querier.next_deadline(), Some(at(31_000)));
    }

    #[test]
    fn a_group_outlives_a_leave_only_if_another_listener_answers() {
        let mut querier = Querier::default();
        assert!(querier.handle_report(at(0), GROUP, Evidence::Report));
        assert!(querier.handle_leave(at(0), GROUP) && !querier.handle_leave(at(10), GROUP));
        assert!(!querier.handle_report(at(1000), GROUP, Evidence::Report));
        assert_eq!(run(&mut querier, 5000, false), []);
        assert!(querier.handle_leave(at(5000), GROUP));
        assert_eq!(run(&mut querier, 10_000, false), [(6500, QuerierAction::Left(GROUP))]);
    }

    #[test]
    fn a_group_ends_after_two_unanswered_queries() {
        let mut querier = Querier::default();
        querier.handle_report(at(0), GROUP, Evidence::Report);
        let expected = [
            (55_000, QuerierAction::Query(TIMING)),
            (110_000, QuerierAction::Query(TIMING)),
            (113_000, QuerierAction::Left(GROUP)),
        ];
        assert_eq!(run(&mut querier, 120_000, false), expected);
    }

    #[test]
    fn a_full_table_still_takes_a_solicited_node_group() {
        let mut querier = Querier::default();
        let groups = (0..5000).map(|number| Ipv4Addr::from_bits(0xef00_0000 + number).into());
        assert_eq!(
            groups.filter(|&group| querier.handle_report(at(0), group, Evidence::Report)).count(),
            4096
        );
        assert!(querier.handle_report(at(0), "ff02::1:ff00:21".parse().unwrap(), Evidence::Report));
    }
}
