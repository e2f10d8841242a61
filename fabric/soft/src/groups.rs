//! The SA's database of groups, their members and their MLIDs.

use std::collections::{BTreeMap, BTreeSet};

use wire::sa::{JoinState, McMemberRecord, Status};
use wire::{Lid, Mgid};

use crate::SubnetConfig;
use crate::switch::Switch;

const MLID_COUNT: usize = 0x3fff;

pub(crate) struct Group {
    pub record: McMemberRecord,
    /// By switch port.
    pub members: BTreeMap<usize, JoinState>,
    /// The members that keep it alive, as OpenSM counts them. See [`Groups::leave`].
    sustaining_members: usize,
    /// Made from the partition file, so that it needs no members.
    permanent: bool,
    /// What its MLID was leased under.
    lease: Mgid,
}

#[derive(Default)]
pub(crate) struct Groups {
    pub by_mgid: BTreeMap<Mgid, Group>,
    /// The slot in the MLID range that each key has, and how many groups share it.
    leases: BTreeMap<Mgid, (usize, usize)>,
    vacant_slots: BTreeSet<usize>,
    first_slot: usize,
}

impl Groups {
    pub fn starting_at(first_slot: usize) -> Self {
        Self { first_slot, ..Self::default() }
    }

    /// Adds a group without members, on the lowest MLID that is free.
    pub fn create(&mut self, config: &SubnetConfig, record: McMemberRecord) -> Result<(), Status> {
        let lease = lease_key(config, record.mgid);
        let in_use = self.leases.len();
        if !self.leases.contains_key(&lease) && in_use >= config.mlid_limit.min(MLID_COUNT) {
            return Err(Status::NO_RESOURCES);
        }
        let vacant = || (self.vacant_slots.pop_first().unwrap_or(in_use), 0);
        let (slot, sharers) = self.leases.entry(lease).or_insert_with(vacant);
        *sharers += 1;
        let offset = u16::try_from((self.first_slot + *slot) % MLID_COUNT).unwrap_or_default();
        let mlid = Lid(Lid::FIRST_MULTICAST.0 + offset);
        let record = McMemberRecord { mlid, ..record };
        let group = Group {
            record,
            members: BTreeMap::new(),
            sustaining_members: 0,
            permanent: false,
            lease,
        };
        self.by_mgid.insert(record.mgid, group);
        Ok(())
    }

    /// Makes these the permanent groups. One that exists already keeps its attributes.
    pub fn set_permanent(
        &mut self,
        switch: &mut Switch,
        config: &SubnetConfig,
        records: &[McMemberRecord],
    ) {
        for record in records {
            if !self.by_mgid.contains_key(&record.mgid) {
                // If no MLID is free the group is not made, and joins of it are refused.
                let _ = self.create(config, *record);
            }
        }
        for (mgid, group) in &mut self.by_mgid {
            group.permanent = records.iter().any(|record| record.mgid == *mgid);
        }
        for mgid in self.by_mgid.keys().copied().collect::<Vec<_>>() {
            self.delete_if_unused(switch, mgid);
        }
    }

    pub fn held(&self, mgid: Mgid, port: usize) -> JoinState {
        let held = self.by_mgid.get(&mgid).and_then(|group| group.members.get(&port));
        held.copied().unwrap_or_default()
    }

    /// Returns all the states that the port then holds. Joins are not counted.
    pub fn join(
        &mut self,
        switch: &mut Switch,
        mgid: Mgid,
        port: usize,
        added: JoinState,
    ) -> JoinState {
        let Some(group) = self.by_mgid.get_mut(&mgid) else { return JoinState::NONE };
        let held = group.members.entry(port).or_default();
        if held.is_empty() {
            switch.add_to_tree(group.record.mlid, port);
        }
        group.sustaining_members += usize::from(added.sustains_group() && !held.sustains_group());
        *held = *held | added;
        *held
    }

    /// Returns the states that the port still holds.
    ///
    /// When the only full member gives up that state, OpenSM takes its other states too. If one of
    /// those sustains the group it goes on counting the port, so the group and its MLID leak.
    pub fn leave(
        &mut self,
        switch: &mut Switch,
        mgid: Mgid,
        port: usize,
        dropped: JoinState,
    ) -> JoinState {
        let held = self.held(mgid, port);
        let Some(group) = self.by_mgid.get_mut(&mgid).filter(|_| !held.is_empty()) else {
            return JoinState::NONE;
        };
        let mut left = held.without(dropped);
        let was_last_full =
            group.sustaining_members == 1 && (held & dropped).contains(JoinState::FULL);
        group.sustaining_members -= usize::from(held.sustains_group() && !left.sustains_group());
        if left.is_empty() || was_last_full {
            left = JoinState::NONE;
            group.members.remove(&port);
            switch.remove_from_tree(group.record.mlid, port);
        } else {
            group.members.insert(port, left);
        }
        self.delete_if_unused(switch, mgid);
        left
    }

    pub fn evict(&mut self, switch: &mut Switch, mgid: Mgid, port: usize) {
        self.leave(switch, mgid, port, self.held(mgid, port));
    }

    pub fn memberships(&self, port: usize) -> BTreeMap<Mgid, JoinState> {
        let held = |(mgid, group): (&Mgid, &Group)| Some((*mgid, *group.members.get(&port)?));
        self.by_mgid.iter().filter_map(held).collect()
    }

    pub fn drop_port(&mut self, switch: &mut Switch, port: usize) {
        self.memberships(port).into_keys().for_each(|mgid| self.evict(switch, mgid, port));
    }

    fn delete_if_unused(&mut self, switch: &mut Switch, mgid: Mgid) {
        if self
            .by_mgid
            .get(&mgid)
            .is_some_and(|group| group.permanent || group.sustaining_members > 0)
        {
            return;
        }
        let Some(group) = self.by_mgid.remove(&mgid) else { return };
        group.members.keys().for_each(|&port| switch.remove_from_tree(group.record.mlid, port));
        if let Some((slot, sharers)) = self.leases.get_mut(&group.lease) {
            *sharers -= 1;
            if *sharers == 0 {
                self.vacant_slots.insert(*slot);
                self.leases.remove(&group.lease);
            }
        }
    }
}

/// Groups with the same key share an MLID.
fn lease_key(config: &SubnetConfig, mut mgid: Mgid) -> Mgid {
    if config.consolidate_solicited_node
        && let [_, _, 0x60, 0x1b, _, _, 0, 0, 0, 0, 0, 1, 0xff, address @ ..] = &mut mgid.0
    {
        *address = [0; 3];
    }
    mgid
}
