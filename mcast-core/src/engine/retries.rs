//! When refused joins are sent again, and who gets an MLID when there are too few.

use wire::sa::Status;

use super::state::Engine;
use crate::key::{Key, Priority};
use crate::member::Member;
use crate::{JoinError, Loss, Role};

/// A leave frees an MLID only if no other port is in the group, so it may take a few.
const MAX_DISPLACED: u32 = 3;
const OUT_OF_MLIDS: JoinError = JoinError::Refused(Status::NO_RESOURCES);

impl Engine {
    pub(super) fn retry_refused(&mut self) {
        while let Some((_, key)) = self.retries.next().filter(|(at, _)| *at <= self.now) {
            if self.priority(key) == Priority::Ordinary {
                self.retries.take_turn(self.now);
            }
            self.update(key, |group, context| {
                for member in &mut group.members {
                    member.retry_at.take_if(|at| *at <= context.now);
                }
            });
        }
    }

    /// Leaves an ordinary group in favour of an essential one that found no MLID.
    pub(super) fn free_an_mlid_for(&mut self, key: Key) {
        let Some(waiting) = self.groups.get_mut(&key) else { return };
        // A group that has no MLID has no listener, so a sender would gain nothing.
        let listens =
            |member: &Member| member.is_essential() && member.request.role != Role::Sender;
        let may_displace = key.is_broadcast() || waiting.members.iter().any(listens);
        if !may_displace || waiting.displaced == MAX_DISPLACED {
            return;
        }
        waiting.displaced += 1;
        // MLIDs are handed out in order, so the highest is the likeliest to be ours alone.
        let candidates = self.groups.iter().filter(|(key, group)| {
            group.priority(**key) == Priority::Ordinary
                && group.counted().sustains_group()
                && !group.pkey(**key).is_some_and(|pkey| self.shared.contains(&pkey))
        });
        let newest = candidates.max_by_key(|(_, group)| group.record.map(|record| record.mlid));
        let Some((&victim, _)) = newest else { return };
        self.update(victim, |group, context| {
            group.lose(Loss::Dropped, context);
            for member in &mut group.members {
                member.fail(OUT_OF_MLIDS, context);
                member.back_off(context);
            }
        });
    }

    /// A leave may have freed an MLID, which an essential group must be the first to ask for.
    pub(super) fn offer_freed_mlid(&mut self) {
        let lacks_mlid = |key: &Key| {
            self.groups.get(key).is_some_and(|group| group.error() == Some(OUT_OF_MLIDS))
        };
        let waiting = self.retries.essential_groups().find(lacks_mlid);
        if let Some(key) = waiting {
            self.update(key, |group, _| group.members.iter_mut().for_each(|m| m.retry_at = None));
        }
    }
}
