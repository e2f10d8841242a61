//! Holds a probe of IPv6 duplicate address detection until we can receive another node's probe and
//! a holder's advertisement (RFC 4862, 5.4.2). On InfiniBand that takes two joins.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use wire::{Lid, Mgid};

use crate::{Counter, limits};

/// A switch learns of our join only after the SA has confirmed it.
const SWITCH_DELAY: Duration = Duration::from_millis(50);
/// The prober waits only a second, so the answer to a later probe would come too late.
const LONGEST_WAIT: Duration = Duration::from_millis(800);

#[derive(Debug)]
struct Probe {
    due: Instant,
    groups: [Mgid; 2],
    frame: Vec<u8>,
}

#[derive(Debug, Default)]
pub struct DadProbes {
    probes: Vec<Probe>,
    next_deadline: Option<Instant>,
    attached_since: HashMap<Mgid, (Lid, Instant)>,
}

impl DadProbes {
    /// Keeps `frame` until the QP receives both groups.
    pub fn hold(&mut self, now: Instant, groups: [Mgid; 2], frame: &[u8]) -> Result<(), Counter> {
        if self.probes.len() >= limits::WAITING_DAD_PROBES {
            return Err(Counter::TxBacklogFull);
        }
        self.probes.push(Probe { due: now + LONGEST_WAIT, groups, frame: frame.to_vec() });
        self.reschedule(now, groups[0]);
        Ok(())
    }

    pub fn attached(&mut self, now: Instant, mgid: Mgid, mlid: Lid) {
        self.attached_since.insert(mgid, (mlid, now));
        self.reschedule(now, mgid);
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

    fn reschedule(&mut self, now: Instant, mgid: Mgid) {
        for probe in self.probes.iter_mut().filter(|probe| probe.groups.contains(&mgid)) {
            if let [Some(first), Some(second)] = probe.groups.map(|g| self.attached_since.get(&g)) {
                probe.due = probe.due.min(now.max(first.1.max(second.1) + SWITCH_DELAY));
            }
        }
        self.next_deadline = self.probes.iter().map(|probe| probe.due).min();
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.next_deadline
    }

    /// Yields a frame that is to be sent now.
    pub fn poll(&mut self, now: Instant) -> Option<Vec<u8>> {
        let probe = self.probes.remove(self.probes.iter().position(|probe| probe.due <= now)?);
        self.next_deadline = self.probes.iter().map(|probe| probe.due).min();
        Some(probe.frame)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::{self, at};

    const GROUPS: [Mgid; 2] = [Mgid([1; 16]), Mgid([2; 16])];

    #[test]
    fn a_probe_waits_for_both_groups_but_not_for_ever() {
        for (second_attachment, sent) in [(Some(200), 250), (Some(790), 800), (None, 800)] {
            let mut probes = DadProbes::default();
            probes.attached(at(0), GROUPS[0], Lid(0xc001));
            probes.hold(at(0), GROUPS, b"probe").unwrap();
            if let Some(time) = second_attachment {
                probes.attached(at(time), GROUPS[1], Lid(0xc002));
            }
            let frames = clock::run(&mut probes, 5000, DadProbes::next_deadline, DadProbes::poll);
            assert_eq!(frames, [(sent, b"probe".to_vec())]);
        }
    }

    #[test]
    fn leaving_a_groups_old_mlid_delays_no_probe() {
        let mut probes = DadProbes::default();
        GROUPS.iter().for_each(|&group| probes.attached(at(0), group, Lid(0xc001)));
        probes.attached(at(0), GROUPS[0], Lid(0xc002));
        probes.detached(GROUPS[0], Lid(0xc001));
        probes.hold(at(100), GROUPS, b"probe").unwrap();
        assert_eq!(probes.next_deadline(), Some(at(100)));
    }
}
