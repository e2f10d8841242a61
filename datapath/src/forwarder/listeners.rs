//! The IP groups that the host and its guests listen to, from their IGMP and MLD.

use std::iter::from_fn;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use translate::membership::Interest;

use super::outbox::Outbox;
use crate::Report;
use crate::machines::querier::{self, Querier};
use crate::machines::{STEPS_PER_TURN, earliest};

/// A burst of the host's membership reports shares one look at the kernel's list.
const HOST_GROUPS_DELAY: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Listeners {
    pub querier: Querier,
    host_groups_due: Option<Instant>,
}

impl Listeners {
    /// The kernel's own list is complete, so a report of the host's only prompts a look at it.
    pub fn handle_hosts_report(&mut self, now: Instant) {
        self.host_groups_due.get_or_insert(now + HOST_GROUPS_DELAY);
    }

    pub fn handle_guests_report(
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
                    IpAddr::V4(group) => out.service.igmp_query(Some(group), querier::TIMING),
                    IpAddr::V6(group) => out.service.mld_query(Some(group), querier::TIMING),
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
        for step in
            from_fn(|| self.querier.poll(now, has_link && expects_guests)).take(STEPS_PER_TURN)
        {
            match step {
                querier::Step::Query(timing) if has_link => {
                    out.write_to_host(out.service.igmp_query(None, timing));
                    out.write_to_host(out.service.mld_query(None, timing));
                }
                querier::Step::Query(_) => {}
                querier::Step::Left(group) => out.report(Report::GuestLeft(group)),
            }
        }
        if self.host_groups_due.take_if(|due| *due <= now).is_some() {
            out.report(Report::HostGroupsChanged);
        }
    }
}
