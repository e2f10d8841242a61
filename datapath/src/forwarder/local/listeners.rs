//! The IP groups that the host and its guests listen to, from their IGMP and MLD.

use std::iter::from_fn;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use translate::membership::Interest;

use super::querier::{self, Querier, QuerierAction};
use crate::Report;
use crate::forwarder::deadlines::{ITEMS_PER_TURN, earliest};
use crate::forwarder::outbox::Outbox;

/// The kernel's list of groups is read once for a burst of the host's membership reports.
const HOST_GROUPS_DELAY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Listeners {
    pub querier: Querier,
    host_groups_due: Option<Instant>,
}

impl Listeners {
    /// The kernel's own list is complete, so a report from the host only has that list read again.
    pub fn handle_host_report(&mut self, now: Instant) {
        self.host_groups_due.get_or_insert(now + HOST_GROUPS_DELAY);
    }

    pub fn handle_guest_report(
        &mut self,
        now: Instant,
        group: IpAddr,
        interest: Interest,
        out: &mut Outbox,
    ) {
        match interest {
            Interest::Listening if self.querier.handle_report(now, group) => {
                out.report(Report::GuestJoined(group));
            }
            Interest::MaybeLeft if self.querier.handle_leave(now, group) => {
                out.write_to_host(match group {
                    IpAddr::V4(group) => out.daemon.igmp_query(Some(group), querier::TIMING),
                    IpAddr::V6(group) => out.daemon.mld_query(Some(group), querier::TIMING),
                });
            }
            _ => {}
        }
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        earliest([self.querier.next_deadline(), self.host_groups_due])
    }

    pub fn handle_timeout(
        &mut self,
        now: Instant,
        has_link: bool,
        expects_guests: bool,
        out: &mut Outbox,
    ) {
        for action in
            from_fn(|| self.querier.poll(now, has_link && expects_guests)).take(ITEMS_PER_TURN)
        {
            match action {
                QuerierAction::Query(timing) if has_link => {
                    out.write_to_host(out.daemon.igmp_query(None, timing));
                    out.write_to_host(out.daemon.mld_query(None, timing));
                }
                QuerierAction::Query(_) => {}
                QuerierAction::Left(group) => out.report(Report::GuestLeft(group)),
            }
        }
        if self.host_groups_due.take_if(|due| *due <= now).is_some() {
            out.report(Report::HostGroupsChanged);
        }
    }
}
