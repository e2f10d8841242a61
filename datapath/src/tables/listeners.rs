//! The IP groups that guests listen to, kept as a multicast router keeps them: a report starts
//! a group's timer anew, and a leave shortens it to the time that others need to answer a query.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use foldhash::HashMap;

use crate::limits;

#[derive(Debug, Default)]
pub struct Listeners {
    expiry: HashMap<IpAddr, Instant>,
}

impl Listeners {
    pub const QUERY_INTERVAL: Duration = Duration::from_secs(20);
    pub const RESPONSE_TIME: Duration = Duration::from_secs(1);
    /// One lost query or report does not end a membership.
    const LIFETIME: Duration = Duration::from_secs(2 * Self::QUERY_INTERVAL.as_secs() + 3);
    const AFTER_LEAVE: Duration = Duration::from_millis(1500);

    pub fn len(&self) -> usize {
        self.expiry.len()
    }

    /// Notes a report. Returns whether the group is new.
    pub fn listen(&mut self, now: Instant, group: IpAddr) -> bool {
        (self.len() < limits::GUEST_GROUPS || self.expiry.contains_key(&group))
            && self.expiry.insert(group, now + Self::LIFETIME).is_none()
    }

    /// Notes a leave. Returns whether the remaining listeners must be queried.
    pub fn doubt(&mut self, now: Instant, group: IpAddr) -> bool {
        let soon = now + Self::AFTER_LEAVE;
        self.expiry.get_mut(&group).filter(|expiry| **expiry > soon).map(|e| *e = soon).is_some()
    }

    pub fn take_expired(&mut self, now: Instant) -> impl Iterator<Item = IpAddr> {
        self.expiry.extract_if(move |_, expiry| *expiry <= now).map(|(group, _)| group)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GROUP: IpAddr = IpAddr::V4(std::net::Ipv4Addr::new(239, 1, 2, 3));

    #[test]
    fn a_group_outlives_a_leave_only_if_another_listener_answers() {
        let (mut listeners, now) = (Listeners::default(), Instant::now());
        assert!(listeners.listen(now, GROUP));
        assert!(listeners.doubt(now, GROUP));
        assert!(!listeners.listen(now + Listeners::RESPONSE_TIME, GROUP));
        let later = now + Listeners::AFTER_LEAVE;
        assert_eq!(listeners.take_expired(later).count(), 0);
        assert!(listeners.doubt(later, GROUP));
        assert_eq!(listeners.take_expired(later + Listeners::AFTER_LEAVE).count(), 1);
    }

    #[test]
    fn a_group_ends_after_two_unanswered_queries() {
        let (mut listeners, now) = (Listeners::default(), Instant::now());
        listeners.listen(now, GROUP);
        assert_eq!(listeners.take_expired(now + 2 * Listeners::QUERY_INTERVAL).count(), 0);
        assert_eq!(listeners.take_expired(now + 3 * Listeners::QUERY_INTERVAL).count(), 1);
    }
}
