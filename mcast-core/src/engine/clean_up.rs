//! Memberships that nobody wants, and that only the SA's table can show the port to have.

use std::collections::BTreeMap;
use std::mem;
use std::time::Instant;

use wire::ipoib::Partition;
use wire::sa::{JoinState, McMemberRecord};
use wire::{Mgid, PKey};

use super::state::Engine;
use crate::AuditMethod;
use crate::key::Key;
use crate::scheduler::Job;

/// Bytes 2 and 3 of an MGID that the SA chose.
const SA_SIGNATURE: [u8; 2] = [0xa0, 0x1b];
const MAX_ORPHANS: usize = 64;
/// One for each MLID that there can be.
const MAX_ABANDONED_LEAVES: usize = 16_383;

impl Engine {
    /// Cleans up after an earlier run: asks the SA once for the port's groups, and leaves the
    /// IPoIB ones of this partition that no handle wants by then. It leaves none while the
    /// partition is shared, or if the SA does not list them.
    pub fn adopt(&mut self, now: Instant, pkey: PKey) {
        self.advance(now);
        self.clean_up.adopting.insert(pkey.full());
        self.scheduler.enqueue(Job::Audit);
    }

    /// An unanswered join of MGID 0 may have made a group whose MGID we never learnt, and so cannot
    /// leave. This records it, to be looked for in the SA's table.
    pub(super) fn note_orphan(&mut self, key: Key) {
        let Some(group) = self.groups.get_mut(&key) else { return };
        group.maybe_held = JoinState::NONE;
        if let Some(orphan) = group.unanswered_join.take() {
            let orphans = &mut self.clean_up.orphans;
            if !orphans.contains(&orphan) && orphans.len() < MAX_ORPHANS {
                orphans.push(orphan);
            }
        }
    }

    /// Looks for orphans once no join of MGID 0 is open, since that join's group would look like
    /// one.
    pub(super) fn look_for_orphans(&mut self) {
        if !self.clean_up.orphans.is_empty() && !self.has_open_unnamed_join() {
            self.ask_for_new_table();
        }
    }

    /// mlx4's proxy ignores the leave of a group that it does not hold. In case the requests were
    /// only lost, the group is left once more if the table still lists it.
    pub(super) fn leave_ignored(&mut self, key: Key) {
        let mut states = JoinState::NONE;
        self.update(key, |group, _| states = group.abandon_leave());
        let has_tables = self.audit_method() != AuditMethod::Rejoin;
        let abandoned = &mut self.clean_up.abandoned_leaves;
        if has_tables && !states.is_empty() && abandoned.len() < MAX_ABANDONED_LEAVES {
            let all = abandoned.entry(key.mgid()).or_default();
            *all = *all | states;
            self.ask_for_new_table();
        }
    }

    pub(super) fn clean_up_after(&mut self, table: &BTreeMap<Mgid, McMemberRecord>) {
        let adopting = mem::take(&mut self.clean_up.adopting);
        for &mgid in table.keys() {
            if Partition::of(mgid).is_some_and(|link| adopting.contains(&link.pkey())) {
                self.groups.entry(Key::Named(mgid)).or_default().adopt();
                self.reconcile(Key::Named(mgid));
            }
        }
        for (mgid, states) in mem::take(&mut self.clean_up.abandoned_leaves) {
            if let Some(record) = table.get(&mgid) {
                self.groups.entry(Key::Named(mgid)).or_default().is_last_leave = true;
                self.leave_listed(record, states);
            }
        }
        if !self.has_open_unnamed_join() {
            for (request, states) in mem::take(&mut self.clean_up.orphans) {
                let is_orphan = |record: &&McMemberRecord| {
                    record.mgid.0[2..4] == SA_SIGNATURE && request.mismatch(record).is_none()
                };
                table
                    .values()
                    .filter(is_orphan)
                    .for_each(|record| self.leave_listed(record, states));
            }
        }
    }

    /// Leaves those of `states` that no handle wants.
    fn leave_listed(&mut self, record: &McMemberRecord, states: JoinState) {
        let key = Key::Named(record.mgid);
        let group = self.groups.entry(key).or_default();
        group.record.get_or_insert(*record);
        group.maybe_held = group.maybe_held | states.without(group.held);
        self.reconcile(key);
    }

    fn has_open_unnamed_join(&self) -> bool {
        let mut unnamed = self.groups.iter().rev().take_while(|(key, _)| key.mgid() == Mgid::ZERO);
        unnamed.any(|(key, _)| self.scheduler.has_exchange(Job::Group(*key)))
    }
}
