//! Lists the host's groups. Linux announces joins and leaves only from 6.14 on.
//!
//! A listing costs more the more interfaces and groups there are, so the pauses grow with it. That
//! keeps its share of a processor the same for any number of them.

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use netlink::Netlink;
use tracing::warn;

use crate::daemon::links::Interfaces;
use crate::diagnosis::Diagnosis;

const AFTER_FAILURE: Duration = Duration::from_secs(1);

/// A join that the host does not report on the wire is noticed this late.
const UNPROMPTED: Pause = Pause {
    for_each_interface: Duration::from_millis(250),
    for_each_group: Duration::from_millis(6),
};
const PROMPTED: Pause = Pause {
    for_each_interface: Duration::from_millis(10),
    for_each_group: Duration::from_micros(200),
};

struct Pause {
    for_each_interface: Duration,
    for_each_group: Duration,
}

pub struct GroupPoll {
    has_group_events: bool,
    last_listing: Instant,
    interfaces: u32,
    listed: u32,
    is_prompted: bool,
    has_failed: bool,
}

impl GroupPoll {
    pub fn new(now: Instant, has_group_events: bool) -> Self {
        Self {
            has_group_events,
            last_listing: now,
            interfaces: 0,
            listed: 0,
            is_prompted: true,
            has_failed: false,
        }
    }

    /// A device has come, gone or changed, which may change its groups with no event.
    pub fn handle_device_change(&mut self) {
        self.is_prompted = true;
    }

    /// The host has sent IGMP, MLD or a probe for a duplicate address.
    pub fn handle_report(&mut self) {
        self.is_prompted |= !self.has_group_events;
    }

    /// Lists the groups of every interface's devices at once, if that is due.
    pub fn poll(
        &mut self,
        now: Instant,
        interfaces: &Interfaces,
        netlink: &Netlink,
    ) -> Option<BTreeSet<(u32, IpAddr)>> {
        self.deadline().filter(|&deadline| deadline <= now)?;
        let devices = interfaces.values().flat_map(|own| own.host().present_devices()).collect();
        let found = netlink.memberships(&devices);
        // The pause starts when the listing ends, however long that took.
        self.record_listing(
            Instant::now(),
            interfaces.len(),
            found.as_ref().map_or(0, |own| own.listed),
        );
        let had_failed = std::mem::replace(&mut self.has_failed, found.is_err());
        match found {
            Ok(found) => return Some(found.groups),
            Err(_) if had_failed => {}
            Err(error) => warn!("{}", Diagnosis::from(error)),
        }
        None
    }

    fn record_listing(&mut self, now: Instant, interfaces: usize, listed: usize) {
        let [interfaces, listed] = [interfaces, listed].map(|n| n.try_into().unwrap_or(u32::MAX));
        *self = Self { last_listing: now, interfaces, listed, is_prompted: false, ..*self };
    }

    pub fn deadline(&self) -> Option<Instant> {
        if self.has_failed {
            return Some(self.last_listing + AFTER_FAILURE);
        }
        let pause = match (self.is_prompted, self.has_group_events) {
            (true, _) => PROMPTED,
            (false, false) => UNPROMPTED,
            (false, true) => return None,
        };
        let for_interfaces = pause.for_each_interface * self.interfaces.max(1);
        Some(self.last_listing + for_interfaces.max(pause.for_each_group * self.listed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pause_in_ms(has_events: bool, listed: usize, prompt: fn(&mut GroupPoll)) -> Option<u128> {
        let start = Instant::now();
        let mut poll = GroupPoll::new(start, has_events);
        poll.record_listing(start, 1, listed);
        prompt(&mut poll);
        poll.deadline().map(|deadline| (deadline - start).as_millis())
    }

    #[test]
    fn the_pause_grows_with_the_number_of_groups() {
        let idle = [4, 10_000].map(|listed| pause_in_ms(false, listed, |_| {}));
        assert_eq!(idle, [Some(250), Some(60_000)]);
        let told = [4, 10_000].map(|listed| pause_in_ms(false, listed, GroupPoll::handle_report));
        assert_eq!(told, [Some(10), Some(2000)]);
    }

    #[test]
    fn the_pause_grows_with_the_number_of_interfaces() {
        let start = Instant::now();
        let mut poll = GroupPoll::new(start, false);
        poll.record_listing(start, 32, 32 * 4);
        assert_eq!(poll.deadline(), Some(start + Duration::from_secs(8)));
    }

    #[test]
    fn a_kernel_with_events_is_asked_only_when_a_device_changes() {
        assert_eq!(pause_in_ms(true, 4, GroupPoll::handle_report), None);
        assert_eq!(pause_in_ms(true, 4, GroupPoll::handle_device_change), Some(10));
    }
}
