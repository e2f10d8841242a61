//! The groups that we send to, each with the address handle that reaches it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use wire::Mgid;

use super::route::Route;
use crate::forwarder::deadlines::Deadlines;
use crate::limits;

/// A group that nothing was sent to for this long is given up.
const IDLE_AFTER: Duration = Duration::from_secs(60);

/// Which of the table's limits a group counts against.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quota {
    /// Guests leave a part of the common quota to the host.
    Guests,
    Common,
    /// A group that neighbour discovery sends to may use a reserve once the common quota is full.
    Reserve,
    /// The link's broadcast and all-nodes groups are always admitted.
    Guaranteed,
}

#[derive(Debug)]
pub struct Group {
    pub route: Route,
    /// Whether the control plane has answered the request for a route.
    pub is_answered: bool,
    last_sent: Instant,
}

/// What the control plane must be told after [`Groups::admit`].
#[derive(Debug, PartialEq, Eq)]
pub struct Admitted {
    /// The group that was given up to make room.
    pub evicted: Option<Mgid>,
}

#[derive(Debug, Default)]
pub struct Groups {
    by_mgid: HashMap<Mgid, Group>,
    /// When to check whether each group is idle. Sending does not move these timers.
    checks: Deadlines<Mgid>,
    /// The groups that use the reserve for essential frames, oldest first.
    in_reserve: VecDeque<Mgid>,
}

impl Groups {
    pub fn len(&self) -> usize {
        self.by_mgid.len()
    }

    pub fn get_mut(&mut self, mgid: Mgid) -> Option<&mut Group> {
        self.by_mgid.get_mut(&mgid)
    }

    /// Looks a group up in order to send to it.
    #[inline]
    pub fn destination(&mut self, now: Instant, mgid: Mgid) -> Option<&mut Group> {
        let group = self.by_mgid.get_mut(&mgid)?;
        group.last_sent = now;
        Some(group)
    }

    #[inline]
    pub fn contains(&self, mgid: Mgid) -> bool {
        self.by_mgid.contains_key(&mgid)
    }

    /// Adds a group, if there is room.
    ///
    /// Each solicited address has a group of its own, so a scan of a subnet can fill the reserve
    /// too. Its oldest group is then evicted, unless the SA has yet to answer for that one.
    pub fn admit(&mut self, now: Instant, mgid: Mgid, quota: Quota) -> Option<Admitted> {
        let mut evicted = None;
        if quota == Quota::Guests && self.len() >= limits::GROUPS_SENT_TO_BY_GUESTS {
            return None;
        }
        if quota != Quota::Guaranteed
            && self.len() - self.in_reserve.len() >= limits::GROUPS_SENT_TO
        {
            if quota != Quota::Reserve {
                return None;
            }
            if self.in_reserve.len() >= limits::ESSENTIAL_GROUPS_SENT_TO {
                let is_answered = |mgid: &&Mgid| self.by_mgid[*mgid].is_answered;
                let oldest = *self.in_reserve.front().filter(is_answered)?;
                self.remove(oldest);
                evicted = Some(oldest);
            }
            self.in_reserve.push_back(mgid);
        }
        self.by_mgid
            .insert(mgid, Group { route: Route::default(), is_answered: false, last_sent: now });
        self.checks.set(mgid, now + IDLE_AFTER);
        Some(Admitted { evicted })
    }

    pub fn remove(&mut self, mgid: Mgid) -> bool {
        self.checks.remove(mgid);
        if let Some(index) = self.in_reserve.iter().position(|&reserved| reserved == mgid) {
            self.in_reserve.remove(index);
        }
        self.by_mgid.remove(&mgid).is_some()
    }

    pub fn remove_all(&mut self) -> impl Iterator<Item = Mgid> + use<> {
        std::mem::take(self).by_mgid.into_keys()
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.checks.next()
    }

    /// Removes a group that has become idle.
    pub fn poll(&mut self, now: Instant) -> Option<Mgid> {
        while let Some(mgid) = self.checks.pop_due(now) {
            let idle_from = self.by_mgid.get(&mgid)?.last_sent + IDLE_AFTER;
            if idle_from <= now {
                self.remove(mgid);
                return Some(mgid);
            }
            self.checks.set(mgid, idle_from);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::{self, at};

    fn mgid(number: u128) -> Mgid {
        Mgid(number.to_be_bytes())
    }

    #[test]
    fn a_group_is_given_up_a_minute_after_its_last_packet() {
        let mut groups = Groups::default();
        groups.admit(at(0), mgid(1), Quota::Common);
        groups.destination(at(30_000), mgid(1));
        let idle = clock::run(&mut groups, 200_000, Groups::next_deadline, Groups::poll);
        assert_eq!((idle, groups.len()), (vec![(90_000, mgid(1))], 0));
    }

    #[test]
    fn essential_frames_have_a_reserve_whose_oldest_answered_group_makes_way() {
        let mut groups = Groups::default();
        let mut fill = |first, quota| {
            let numbers = first..first + 5000;
            numbers.filter(|&n| groups.admit(at(0), mgid(n), quota).is_some()).count()
        };
        assert_eq!((fill(0, Quota::Common), fill(10_000, Quota::Reserve)), (4096, 1024));
        assert!(groups.admit(at(0), mgid(30_000), Quota::Guaranteed).is_some());
        groups.get_mut(mgid(10_000)).unwrap().is_answered = true;
        let admitted = groups.admit(at(0), mgid(20_000), Quota::Reserve);
        assert_eq!(admitted, Some(Admitted { evicted: Some(mgid(10_000)) }));
        assert_eq!(groups.len(), 4096 + 1024 + 1);
    }
}
