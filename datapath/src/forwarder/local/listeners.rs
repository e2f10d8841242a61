//! The IP groups that the host and its guests listen to, from their IGMP and MLD.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use translate::membership::{self, Purpose};
use wire::Mac;

use super::guests::Guests;
pub use super::querier::Evidence;
use super::querier::{Querier, QuerierAction};
use crate::forwarder::deadlines::{ITEMS_PER_TURN, earliest};
use crate::forwarder::outbox::Outbox;
use crate::{Host, Report, limits};

/// The kernel's list of groups is read once for a burst of the host's membership reports.
const HOST_GROUPS_DELAY: Duration = Duration::from_millis(10);
/// Stands for the listeners that another's report has silenced, as it does before IGMPv3 and MLDv2.
const ANYBODY: Mac = Mac::BROADCAST;

#[derive(Default)]
pub struct Listeners {
    pub querier: Querier,
    /// Who has reported each of the querier's groups. An entry has no timer, since with the older
    /// protocols only one listener answers a query.
    members: BTreeSet<(IpAddr, Mac)>,
    /// How many entries each listener had at the last general query, and has gained since.
    counts: HashMap<Mac, usize>,
    host_groups_due: Option<Instant>,
}

impl Listeners {
    /// The kernel lists the host's own groups, so its report only has that list read again.
    pub fn handle_host_report(&mut self, now: Instant) {
        self.host_groups_due.get_or_insert(now + HOST_GROUPS_DELAY);
    }

    pub fn handle_join(
        &mut self,
        now: Instant,
        (group, listener): (IpAddr, Mac),
        evidence: Evidence,
        out: &mut Outbox,
    ) {
        if self.querier.handle_report(now, group, evidence) {
            out.report(Report::GuestJoined(group));
        }
        let has_room = self.querier.has(group) && self.members.len() < limits::GUEST_MEMBERSHIPS;
        if has_room && self.members.insert((group, listener)) {
            *self.counts.entry(listener).or_default() += 1;
        }
    }

    /// Takes a message from behind the TAP after its records. Returns whether it is for us alone.
    pub fn handle_message(&mut self, now: Instant, message: &membership::Report<'_>) -> bool {
        if let Some(group) = message.silenced_group().filter(|&group| self.querier.has(group)) {
            self.members.insert((group, ANYBODY));
        }
        if message.purpose() == Purpose::Query {
            self.querier.handle_other_query(now);
        }
        message.purpose() == Purpose::Answer && self.querier.alone_has_asked(now)
    }

    /// Whether the group may have listeners that [`Listeners::of`] lacks.
    pub fn may_have_more(&self, group: IpAddr) -> bool {
        self.members.contains(&(group, ANYBODY))
    }

    pub fn has_few(&self, listener: Mac) -> bool {
        self.counts.get(&listener).is_none_or(|&count| count < limits::FEW_GROUPS)
    }

    pub fn handle_leave(
        &mut self,
        now: Instant,
        (group, listener): (IpAddr, Mac),
        out: &mut Outbox,
    ) {
        if self.members.remove(&(group, listener))
            && let Some(timing) = self.querier.handle_leave(now, group)
        {
            out.write_to_host(match group {
                IpAddr::V4(group) => out.daemon.igmp_query(Some(group), timing),
                IpAddr::V6(group) => out.daemon.mld_query(Some(group), timing),
            });
        }
    }

    pub fn of(&self, group: IpAddr) -> impl Iterator<Item = Mac> {
        self.members.range((group, Mac::default())..=(group, Mac::BROADCAST)).map(|&(_, mac)| mac)
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        earliest([self.querier.next_deadline(), self.host_groups_due])
    }

    /// Forgets the listeners that have gone, and counts the others' groups anew.
    fn recount(&mut self, is_present: impl Fn(Mac) -> bool) {
        self.members.retain(|&(_, mac)| mac == ANYBODY || is_present(mac));
        self.counts.clear();
        for &(_, mac) in &self.members {
            *self.counts.entry(mac).or_default() += 1;
        }
    }

    pub fn handle_timeout(
        &mut self,
        now: Instant,
        has_link: bool,
        host: &Host,
        guests: &Guests,
        out: &mut Outbox,
    ) {
        let expects_guests = has_link && (host.is_bridged || guests.len() > 0);
        for _ in 0..ITEMS_PER_TURN {
            match self.querier.poll(now, expects_guests, self.members.len()) {
                Some(QuerierAction::Query(timing)) if has_link => {
                    self.recount(|mac| mac == host.mac || guests.contains(mac));
                    out.write_to_host(out.daemon.igmp_query(None, timing));
                    out.write_to_host(out.daemon.mld_query(None, timing));
                }
                Some(QuerierAction::Query(_)) => {}
                Some(QuerierAction::Left(group)) => {
                    for mac in self.of(group).collect::<Vec<_>>() {
                        self.members.remove(&(group, mac));
                    }
                    out.report(Report::GuestLeft(group));
                }
                None => break,
            }
        }
        if self.host_groups_due.take_if(|due| *due <= now).is_some() {
            out.report(Report::HostGroupsChanged);
        }
    }
}
