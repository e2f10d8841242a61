//! Reports of the engine's state.

use wire::ipoib::Partition;
use wire::sa::{JoinState, McMemberRecord, Selected};
use wire::{Mgid, Mtu, PKey};

use super::state::Engine;
use crate::group::Group;
use crate::key::Key;
use crate::{AttachState, GroupInfo, QpId, Stats};

impl Engine {
    /// The record of a group that the port holds.
    pub fn lookup(&self, mgid: Mgid) -> Option<McMemberRecord> {
        self.groups.get(&Key::Named(mgid)).filter(|group| !group.held.is_empty())?.record
    }

    /// A record to create a group with, under MGID 0: the attributes of the partition's broadcast
    /// group if the port holds that, and else only the P_Key and an MTU that most ports have.
    /// `None` while the port is down.
    pub fn default_record(&self, pkey: PKey) -> Option<McMemberRecord> {
        let port = self.port.as_ref()?;
        let link = self.lookup(Partition::new(pkey).broadcast()).unwrap_or(McMemberRecord {
            pkey: pkey.full(),
            mtu: Selected::exactly(port.active_mtu.min(Mtu::B2048)),
            ..McMemberRecord::default()
        });
        Some(McMemberRecord {
            mgid: Mgid::ZERO,
            port_gid: port.gid,
            mlid: Default::default(),
            join_state: JoinState::FULL,
            ..link
        })
    }

    /// Every group, in order of MGID.
    pub fn groups(&self) -> impl Iterator<Item = GroupInfo> {
        self.groups.iter().map(|(key, group)| self.describe(key.mgid(), group))
    }

    /// One entry of [`Engine::groups`]. It lists every handle, which [`Engine::lookup`] does not.
    pub fn group(&self, mgid: Mgid) -> Option<GroupInfo> {
        self.groups.get(&Key::Named(mgid)).map(|group| self.describe(mgid, group))
    }

    /// Where an attachment stands, if it is wanted or not yet undone.
    pub fn attachment(&self, qp: QpId, mgid: Mgid) -> Option<&AttachState> {
        self.attachments.state(qp, mgid)
    }

    /// Whether no join, leave or clean-up is queued or in flight, or the port is down. To stop,
    /// release every handle and wait for this, with a deadline: the SA may never answer.
    pub fn is_idle(&self) -> bool {
        self.port.is_none() || !(self.scheduler.has_group_jobs() || self.clean_up.is_pending())
    }

    /// Whether the SA answers: `None` while the port is down, and until it has answered or failed
    /// to. Requests that some managers drop do not count. A lost SA is probed until it is back.
    pub fn sa_reachable(&self) -> Option<bool> {
        self.port.as_ref().and(self.scheduler.sa_is_reachable())
    }

    /// The counters.
    pub fn stats(&self) -> &Stats {
        &self.stats
    }

    fn describe(&self, mgid: Mgid, group: &Group) -> GroupInfo {
        let count = |state| {
            let members = group.members.iter().filter(|member| member.state.contains(state));
            members.map(|member| member.handles().len()).sum()
        };
        let mut handles: Vec<_> = group.members.iter().flat_map(|m| m.handles()).collect();
        handles.sort();
        GroupInfo {
            mgid,
            record: group.record,
            held: group.held,
            counts: JoinState::EACH.map(count),
            state: group.state(),
            error: group.error(),
            handles,
            attachments: self.attachments.list(mgid),
        }
    }
}
