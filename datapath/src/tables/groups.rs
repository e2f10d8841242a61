//! The groups that we send to, and those that the QP is attached to.

use std::collections::hash_map::Entry;
use std::time::{Duration, Instant};

use fabric::QueuePair;
use foldhash::HashMap;
use wire::{Lid, Mgid, Qpn};

use super::Route;
use crate::limits;

/// A group that nothing was sent to for this long is given up.
const IDLE_AFTER: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Group {
    pub route: Route,
    /// Whether the control plane has said anything yet.
    pub answered: bool,
    last_sent: Instant,
}

#[derive(Debug, Default)]
pub struct Groups {
    sent_to: HashMap<Mgid, Group>,
    attached_since: HashMap<Mgid, (Lid, Instant)>,
}

impl Groups {
    pub fn len(&self) -> usize {
        self.sent_to.len()
    }

    pub fn get_mut(&mut self, mgid: Mgid) -> Option<&mut Group> {
        self.sent_to.get_mut(&mgid)
    }

    /// Notes a send, and calls `ask` for a new group. `None` if there is no room for it.
    #[inline]
    pub fn use_group(&mut self, now: Instant, mgid: Mgid, ask: impl FnOnce()) -> Option<&Group> {
        let has_room = self.len() < limits::GROUPS_SENT_TO;
        let group = match self.sent_to.entry(mgid) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) if has_room => {
                ask();
                new.insert(Group { route: Route::default(), answered: false, last_sent: now })
            }
            Entry::Vacant(_) => return None,
        };
        group.last_sent = now;
        Some(group)
    }

    /// Tries again for the address handles that the adapter has refused.
    pub fn prepare_routes(&mut self, queue_pair: &mut QueuePair) {
        for group in self.sent_to.values_mut() {
            let _ = group.route.prepare(queue_pair, Qpn::MULTICAST);
        }
    }

    pub fn remove(&mut self, mgid: Mgid) -> bool {
        self.sent_to.remove(&mgid).is_some()
    }

    pub fn take_idle(&mut self, now: Instant) -> impl Iterator<Item = Mgid> {
        let idle = self.sent_to.extract_if(move |_, group| now - group.last_sent >= IDLE_AFTER);
        idle.map(|(mgid, _)| mgid)
    }

    pub fn take_all(&mut self) -> impl Iterator<Item = Mgid> {
        self.sent_to.drain().map(|(mgid, _)| mgid)
    }

    pub fn attached(&mut self, now: Instant, mgid: Mgid, mlid: Lid) {
        self.attached_since.insert(mgid, (mlid, now));
    }

    /// A group whose MLID changes has both attached for a moment; the old one does not count.
    pub fn detached(&mut self, mgid: Mgid, mlid: Lid) {
        if self.attached_since.get(&mgid).is_some_and(|&(current, _)| current == mlid) {
            self.attached_since.remove(&mgid);
        }
    }

    pub fn detached_all(&mut self) {
        self.attached_since.clear();
    }

    pub fn attached_since(&self, mgid: Mgid) -> Option<Instant> {
        self.attached_since.get(&mgid).map(|&(_, since)| since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_group_is_asked_for_once_and_given_up_a_minute_after_its_last_packet() {
        let (mut groups, start, mgid) = (Groups::default(), Instant::now(), Mgid([0xff; 16]));
        let at = |seconds| start + Duration::from_secs(seconds);
        let mut asked = 0;
        groups.use_group(at(0), mgid, || asked += 1);
        groups.use_group(at(30), mgid, || asked += 1);
        assert_eq!(asked, 1);
        assert_eq!(groups.take_idle(at(89)).count(), 0);
        assert_eq!(groups.take_idle(at(90)).collect::<Vec<_>>(), [mgid]);
    }
}
