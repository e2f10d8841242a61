//! Compares the SA's list of the port's groups with the engine's, at the cost of one request.
//!
//! An untrusted reader learns which groups the port is in, but not in which states.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::ops::Range;
use std::time::{Duration, Instant};

use wire::ipoib::Partition;
use wire::sa::{JoinState, McMemberRecord};
use wire::{Mgid, PKey};

use super::Engine;
use crate::group::Key;
use crate::pacing::jitter;
use crate::question::{Answer, is_usable};
use crate::scheduler::Job;
use crate::{JoinRequest, Loss};

/// Bytes 2 and 3 of an MGID that the SA chose.
const SA_SIGNATURE: [u8; 2] = [0xa0, 0x1b];
const MAX_STRAYS: usize = 64;
/// Keeps the sum with an `Instant` in range.
const LONGEST_INTERVAL: Duration = Duration::from_secs(365 * 24 * 3600);

#[derive(Debug, Default)]
pub(super) struct Audit {
    pub due: Option<Instant>,
    /// The partitions to adopt from the next table.
    adopting: BTreeSet<PKey>,
    /// Unanswered joins of MGID 0, each of which may have made a group that we cannot name.
    strays: Vec<(JoinRequest, JoinState)>,
}

impl Audit {
    pub fn has_clean_up(&self) -> bool {
        !self.adopting.is_empty() || !self.strays.is_empty()
    }
}

type Table = BTreeMap<Mgid, McMemberRecord>;

impl Engine {
    /// Cleans up after an earlier run: asks the SA once for the port's groups, and leaves the
    /// IPoIB ones of this partition that no handle wants by then. It leaves none while the
    /// partition is shared.
    pub fn adopt(&mut self, now: Instant, pkey: PKey) {
        self.advance(now);
        self.audit.adopting.insert(pkey.full());
        self.scheduler.enqueue(Job::Audit);
    }

    /// Changes [`crate::Config::audit_interval`].
    pub fn set_audit_interval(&mut self, now: Instant, interval: Duration) {
        self.advance(now);
        if mem::replace(&mut self.config.audit_interval, interval) != interval {
            self.restart_audits();
        }
    }

    pub(super) fn restart_audits(&mut self) {
        // A whole interval wide, so that ports which start together do not audit together.
        self.plan_audit(0.2..1.2);
        if self.audit.has_clean_up() {
            self.scheduler.enqueue(Job::Audit);
        }
    }

    pub(super) fn start_audit_if_due(&mut self) {
        if self.audit.due.is_some_and(|due| due <= self.now) {
            self.plan_audit(0.8..1.2);
            if self.groups.values().any(|group| !group.held.is_empty()) {
                self.scheduler.enqueue(Job::Audit);
            }
        }
    }

    fn plan_audit(&mut self, share: Range<f64>) {
        let interval = self.config.audit_interval.min(LONGEST_INTERVAL);
        let wanted = self.port.is_some() && !interval.is_zero();
        self.audit.due = wanted.then(|| self.now + jitter(&mut self.rng, interval, share));
    }

    /// A group with no name cannot be left, so what it may hold is looked for in the table.
    pub(super) fn note_stray(&mut self, key: Key) {
        let Some(group) = self.groups.get_mut(&key) else { return };
        group.maybe = JoinState::NONE;
        if let Some(stray) = group.unanswered_join.take() {
            let strays = &mut self.audit.strays;
            if !strays.contains(&stray) && strays.len() < MAX_STRAYS {
                strays.push(stray);
            }
        }
    }

    pub(super) fn audit_answered(&mut self, answer: Answer, sent: Instant) {
        let Answer::Groups(records) = answer else {
            self.audit.adopting.clear();
            return self.audit.strays.clear();
        };
        self.stats.audits += 1;
        let table: Table = records.into_iter().map(|record| (record.mgid, record)).collect();
        self.repair(&table, sent);
        self.adopt_from(&table);
        self.leave_strays(&table);
    }

    fn repair(&mut self, table: &Table, sent: Instant) {
        // The table says nothing reliable of a group that had a request open since it was asked.
        let mut quiet = self.keys_where(|key, group| {
            !group.held.is_empty()
                && group.answered_at.is_some_and(|at| at < sent)
                && !self.scheduler.is_in_flight(Job::Group(key))
        });
        quiet.sort_by_key(|key| !key.is_broadcast());
        for key in quiet {
            let mut repaired = true;
            match table.get(&key.mgid()) {
                None => {
                    self.scheduler.cancel(Job::Group(key));
                    self.update(key, |group, context| group.lose(Loss::Dropped, context));
                }
                Some(listed) if is_usable(listed) => self.update(key, |group, context| {
                    let McMemberRecord { port_gid, join_state, .. } =
                        group.record.unwrap_or_default();
                    let record = McMemberRecord { port_gid, join_state, ..*listed };
                    repaired = group.learn(record, context);
                    group.doubted |= repaired;
                }),
                Some(_) => repaired = false,
            }
            self.stats.repairs += u64::from(repaired);
        }
    }

    fn adopt_from(&mut self, table: &Table) {
        let adopting = mem::take(&mut self.audit.adopting);
        for &mgid in table.keys() {
            if Partition::of(mgid).is_some_and(|link| adopting.contains(&link.pkey())) {
                self.groups.entry(Key::Named(mgid)).or_default().adopt();
                self.settle(Key::Named(mgid));
            }
        }
    }

    /// Looks for strays once no join of MGID 0 is open, whose group would look like one.
    pub(super) fn look_for_strays(&mut self) {
        if !self.audit.strays.is_empty() && !self.is_naming() {
            // A table that was asked for earlier may not show them.
            self.scheduler.cancel(Job::Audit);
            self.scheduler.enqueue(Job::Audit);
        }
    }

    fn is_naming(&self) -> bool {
        let mut unnamed = self.groups.iter().rev().take_while(|(key, _)| key.mgid() == Mgid::ZERO);
        unnamed.any(|(key, _)| self.scheduler.has_exchange(Job::Group(*key)))
    }

    fn leave_strays(&mut self, table: &Table) {
        if self.is_naming() {
            return;
        }
        for (request, state) in mem::take(&mut self.audit.strays) {
            for record in table.values().filter(|record| record.mgid.0[2..4] == SA_SIGNATURE) {
                if request.mismatch(record).is_none() {
                    let group = self.groups.entry(Key::Named(record.mgid)).or_default();
                    group.record.get_or_insert(*record);
                    group.maybe = group.maybe | state.without(group.held);
                    self.settle(Key::Named(record.mgid));
                }
            }
        }
    }
}
