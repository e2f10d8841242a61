//! The IP groups that guests listen to, kept as a multicast router keeps them (RFC 3376, 6;
//! RFC 3810, 7). A report starts a group's timer anew, and a leave shortens it to the time that
//! other listeners need to answer a query. The queries never reach the fabric, and nor do
//! the answers, unless a router there has asked too.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use translate::membership::Timing;

use crate::forwarder::deadlines::{Deadlines, earliest};
use crate::limits;

/// A guest that has gone cannot say so, and its groups go on arriving until two queries have passed.
const INTERVAL: Duration = Duration::from_secs(55);
/// One lost query or report does not end a membership (RFC 3376, 8.4).
const LIFETIME: Duration = Duration::from_secs(2 * INTERVAL.as_secs() + 3);
const TENTATIVE_LIFETIME: Duration = Duration::from_secs(5);
/// Every answer to a query has come by then.
const ANSWER_TIME: Duration = Duration::from_millis(1500);

/// The carrier comes on a moment after the link, and a bridge takes up to a second more to open
/// its port. So a new link is queried after a short delay, and again each second (RFC 3376, 8.6).
const STARTUP_DELAY: Duration = Duration::from_millis(100);
const STARTUP_INTERVAL: Duration = Duration::from_secs(1);
const STARTUP_QUERIES: u8 = 4;
/// Guests have no multicast until they answer, so these queries give them little time.
const STARTUP_RESPONSE: Duration = Duration::from_millis(300);
/// Waking costs a worker more than a report does. So the answers to a periodic query get only the
/// time that keeps them from filling a queue of the TAP, in IGMP's unit.
const RESPONSE_STEP: Duration = Duration::from_millis(100);
const ANSWERS_PER_STEP: usize = 512;
const LONGEST_RESPONSE: Duration = Duration::from_secs(1);
/// A router counts as present for this long after its query (RFC 3376, 8.5).
const OTHER_QUERIER_PRESENT: Duration = Duration::from_secs(255);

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
    last_query: Option<Instant>,
    last_other_query: Option<Instant>,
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
        self.next_query.get_or_insert(now + INTERVAL);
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

    /// Gives the timing of a query for the group's other listeners, if one is due (RFC 3376, 6.4.2).
    pub fn handle_leave(&mut self, now: Instant, group: IpAddr) -> Option<Timing> {
        let (table, _) = self.table_for(group);
        table.get(group).filter(|&expiry| expiry > now + ANSWER_TIME)?;
        table.set(group, now + ANSWER_TIME);
        Some(self.query(now, LONGEST_RESPONSE))
    }

    fn query(&mut self, now: Instant, max_response: Duration) -> Timing {
        self.last_query = Some(now);
        Timing { max_response, interval: INTERVAL }
    }

    pub fn handle_other_query(&mut self, now: Instant) {
        self.last_other_query = Some(now);
    }

    /// Whether an answer is now for us alone. On the fabric it would need a join, and with the older
    /// protocols it would silence the listeners that another daemon has just queried.
    pub fn alone_has_asked(&self, now: Instant) -> bool {
        self.last_query.is_some_and(|sent| now < sent + ANSWER_TIME)
            && self.last_other_query.is_none_or(|heard| now >= heard + OTHER_QUERIER_PRESENT)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        earliest([self.next_query, self.solicited.next(), self.others.next()])
    }

    /// The periodic queries end once there is no listener, unless the caller `expects_guests`.
    pub fn poll(
        &mut self,
        now: Instant,
        expects_guests: bool,
        answers: usize,
    ) -> Option<QuerierAction> {
        if let Some(group) = self.solicited.pop_due(now).or_else(|| self.others.pop_due(now)) {
            return Some(QuerierAction::Left(group));
        }
        self.next_query.take_if(|due| *due <= now)?;
        let steps = u32::try_from(1 + answers / ANSWERS_PER_STEP).unwrap_or(u32::MAX);
        let max_response = match self.startup_queries_left {
            0 => RESPONSE_STEP.saturating_mul(steps).min(LONGEST_RESPONSE),
            _ => STARTUP_RESPONSE,
        };
        self.startup_queries_left = self.startup_queries_left.saturating_sub(1);
        if self.startup_queries_left > 0 {
            self.next_query = Some(now + STARTUP_INTERVAL);
        } else if expects_guests || self.len() > 0 {
            self.keep_querying(now);
        }
        Some(QuerierAction::Query(self.query(now, max_response)))
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;
    use crate::clock::{self, at};

    const GROUP: IpAddr = IpAddr::V4(Ipv4Addr::new(239, 1, 2, 3));

    fn query(milliseconds: u64) -> QuerierAction {
        let max_response = Duration::from_millis(milliseconds);
        QuerierAction::Query(Timing { max_response, interval: Duration::from_secs(55) })
    }

    fn run(querier: &mut Querier, until: u64, expects_guests: bool) -> Vec<(u128, QuerierAction)> {
        let poll = |querier: &mut Querier, now| querier.poll(now, expects_guests, 0);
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
        assert_eq!(run(&mut querier, 30_500, true), [(30_000, query(300))]);
        querier.handle_answer(at(30_500));
        assert_eq!(querier.next_deadline(), Some(at(31_000)));
    }

    #[test]
    fn a_group_outlives_a_leave_only_if_another_listener_answers() {
        let mut querier = Querier::default();
        assert!(querier.handle_report(at(0), GROUP, Evidence::Report));
        assert!(querier.handle_leave(at(0), GROUP).is_some());
        assert_eq!(querier.handle_leave(at(10), GROUP), None);
        assert!(!querier.handle_report(at(1000), GROUP, Evidence::Report));
        assert_eq!(run(&mut querier, 5000, false), []);
        assert!(querier.handle_leave(at(5000), GROUP).is_some());
        assert_eq!(run(&mut querier, 10_000, false), [(6500, QuerierAction::Left(GROUP))]);
    }

    #[test]
    fn a_group_ends_after_two_unanswered_queries() {
        let mut querier = Querier::default();
        querier.handle_report(at(0), GROUP, Evidence::Report);
        let expected =
            [(55_000, query(100)), (110_000, query(100)), (113_000, QuerierAction::Left(GROUP))];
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
