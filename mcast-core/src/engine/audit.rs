//! Finds memberships that the SA has dropped or changed with no event.
//!
//! One GetTable lists all the port's groups. An untrusted reader learns which groups the port is
//! in, but not in which states. Some managers never answer it, and behind mlx4's proxy it is
//! always empty. There, each audit repeats a few joins instead, which changes nothing at an SA
//! that still has them.

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::time::{Duration, Instant};

use tracing::debug;
use wire::sa::McMemberRecord;
use wire::{Lid, Mgid, PKey};

use super::state::{Canary, Engine, Fallback};
use crate::jitter::jitter;
use crate::key::{Key, Priority};
use crate::scheduler::Job;
use crate::transaction::{SaReply, is_usable};
use crate::{AuditMethod, Loss};

/// Keeps the sum with an `Instant` in range.
const LONGEST_INTERVAL: Duration = Duration::from_secs(365 * 24 * 3600);
/// Each audit repeats one join for each entry here. It picks the group that was confirmed longest
/// ago among those of that priority or a higher one, so that many ordinary groups cannot delay the
/// check of the essential ones.
const REJOINS: [Priority; 3] = [Priority::Broadcast, Priority::Essential, Priority::Ordinary];
/// How many audits pass before a useless table is tried again. It doubles each time.
const AUDITS_BETWEEN_TABLES: (u32, u32) = (8, 1024);

type Table = BTreeMap<Mgid, McMemberRecord>;

impl Engine {
    /// Changes [`crate::Config::audit_interval`].
    pub fn set_audit_interval(&mut self, now: Instant, interval: Duration) {
        self.advance(now);
        if mem::replace(&mut self.config.audit_interval, interval) != interval {
            self.restart_audits();
        }
    }

    /// How the port's memberships are checked. It is [`AuditMethod::Table`] until that has
    /// proved useless.
    pub fn audit_method(&self) -> AuditMethod {
        match self.audit.fallback {
            _ if self.config.audit_interval.is_zero() => AuditMethod::Off,
            Some(_) => AuditMethod::Rejoin,
            None => AuditMethod::Table,
        }
    }

    /// Makes sure of a partition's groups at once, because someone else on the port has left one,
    /// and nobody knows which. That takes one request where the SA lists the port's groups.
    pub fn check_partition(&mut self, now: Instant, pkey: PKey) {
        if self.audit.has_good_tables {
            self.advance(now);
            self.ask_for_new_table();
        } else {
            self.rejoin_partition(now, pkey);
        }
    }

    pub(super) fn restart_audits(&mut self) {
        self.audit.has_good_tables = false;
        // The range is a whole interval wide, so that ports which start together do not audit
        // together.
        self.plan_audit(0.2..1.2);
        self.audit.canary = None;
        self.audit.rejoined.clear();
        // The SA may have been replaced, so a table is tried again at once.
        self.audit.fallback.iter_mut().for_each(|fallback| fallback.audits_left = 0);
        if self.clean_up.is_pending() {
            self.scheduler.enqueue(Job::Audit);
        }
    }

    pub(super) fn start_audit_if_due(&mut self) {
        if self.audit.due.is_none_or(|due| due > self.now) {
            return;
        }
        self.plan_next_audit();
        if self.groups.values().all(|group| group.held.is_empty()) {
            return;
        }
        match &mut self.audit.fallback {
            Some(Fallback { audits_left: left @ 1.., .. }) => {
                *left -= 1;
                self.rejoin_oldest();
            }
            _ => self.scheduler.enqueue(Job::Audit),
        }
    }

    fn plan_next_audit(&mut self) {
        // An audit by rejoins takes three requests, so its interval is longer: by default, over a
        // minute.
        self.plan_audit(if self.audit.fallback.is_some() { 1.4..1.6 } else { 0.8..1.2 });
    }

    fn plan_audit(&mut self, share: Range<f64>) {
        let interval = self.config.audit_interval.min(LONGEST_INTERVAL);
        let wanted = self.port.is_some() && !interval.is_zero();
        self.audit.due = wanted.then(|| self.now + jitter(&mut self.rng, interval, share));
    }

    /// Repeats the joins that the SA confirmed longest ago.
    fn rejoin_oldest(&mut self) {
        self.stats.audits += 1;
        let mut chosen = Vec::new();
        for priority in REJOINS {
            let candidates = self.groups.iter().filter(|(key, group)| {
                group.is_joined() && group.priority(**key) <= priority && !chosen.contains(*key)
            });
            let oldest = candidates.min_by_key(|(_, group)| group.answered_at);
            chosen.extend(oldest.map(|(key, _)| *key));
        }
        self.audit.rejoined =
            chosen.iter().filter_map(|&key| Some((key, self.mlid(key)?))).collect();
        for key in chosen {
            self.update(key, |group, _| group.needs_confirmation = true);
        }
    }

    /// A repeated join does not say whether it was needed, but a new MLID shows that the SA had
    /// deleted the group. It has then probably dropped others, so all are joined again.
    pub(super) fn check_rejoined(&mut self, key: Key) {
        let before = self.audit.rejoined.extract_if(.., |(rejoined, _)| *rejoined == key).last();
        if before.zip(self.mlid(key)).is_some_and(|((_, before), now)| before != now) {
            self.audit.rejoined.clear();
            self.stats.repairs += 1;
            for other in self.keys_by_priority(|other, group| other != key && group.is_joined()) {
                self.update(other, |group, _| group.needs_confirmation = true);
            }
        }
    }

    fn mlid(&self, key: Key) -> Option<Lid> {
        Some(self.groups.get(&key)?.record?.mlid)
    }

    pub(super) fn audit_answered(&mut self, reply: SaReply, sent: Instant) {
        let SaReply::Groups(records) = reply else { return self.give_up_tables() };
        self.stats.audits += 1;
        let table: Table = records.into_iter().map(|record| (record.mgid, record)).collect();
        let is_held = |key| self.groups.get(&key).is_some_and(|group| !group.held.is_empty());
        let lists_any = table.keys().any(|mgid| is_held(Key::Named(*mgid)));
        let has_canary = matches!(self.audit.canary.take(), Some(Canary::Joined(c)) if is_held(c));
        let comparable = self.comparable_with_table(sent);
        if lists_any {
            self.audit.fallback = None;
            self.audit.has_good_tables = true;
            self.stats.repairs += u64::from(has_canary);
            comparable.into_iter().for_each(|key| self.repair(key, table.get(&key.mgid())));
        } else if has_canary {
            return self.give_up_tables();
        } else if let Some(&key) = comparable.first() {
            // Either all is lost or the table is wrong, and only a join can tell which.
            self.audit.canary = Some(Canary::Joining(key));
            self.update(key, |group, _| group.needs_confirmation = true);
        }
        self.clean_up_after(&table);
    }

    /// Asks for the table again once the canary's join is answered.
    pub(super) fn check_canary(&mut self, key: Key) {
        if self.audit.canary == Some(Canary::Joining(key)) {
            self.audit.canary = Some(Canary::Joined(key));
            self.ask_for_new_table();
        }
    }

    /// A table that was asked for earlier may not show what has just happened.
    pub(super) fn ask_for_new_table(&mut self) {
        self.scheduler.cancel(Job::Audit);
        self.scheduler.enqueue(Job::Audit);
    }

    pub(super) fn give_up_tables(&mut self) {
        debug!("the SA does not list the port's groups, so audits repeat joins");
        let (first, most) = AUDITS_BETWEEN_TABLES;
        let audits = self.audit.fallback.map_or(first, |f| most.min(f.audits_between_tables * 2));
        self.audit.fallback = Some(Fallback { audits_between_tables: audits, audits_left: audits });
        self.audit.canary = None;
        self.audit.has_good_tables = false;
        self.clean_up = Default::default();
        self.plan_next_audit();
    }

    /// A table says nothing reliable of a group that had a request open since it was asked for.
    fn comparable_with_table(&self, sent: Instant) -> Vec<Key> {
        self.keys_by_priority(|key, group| {
            !group.held.is_empty()
                && group.answered_at.is_some_and(|at| at < sent)
                && !self.scheduler.is_in_flight(Job::Group(key))
        })
    }

    fn repair(&mut self, key: Key, listed: Option<&McMemberRecord>) {
        let mut repaired = true;
        match listed {
            None => {
                self.scheduler.cancel(Job::Group(key));
                self.update(key, |group, context| group.lose(Loss::Dropped, context));
            }
            Some(listed) if is_usable(listed) => self.update(key, |group, context| {
                let McMemberRecord { port_gid, join_state, .. } = group.record.unwrap_or_default();
                repaired = group.learn(McMemberRecord { port_gid, join_state, ..*listed }, context);
                group.needs_confirmation |= repaired;
            }),
            Some(_) => repaired = false,
        }
        self.stats.repairs += u64::from(repaired);
    }
}
