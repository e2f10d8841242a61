//! A subnet's controls: its manager, its faults and its database.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use wire::sa::McMemberRecord;
use wire::{Lid, Mgid};

use crate::manager::Manager;
use crate::switch::Switch;
use crate::{Announce, Partition, SaMode, SubnetConfig};

pub(crate) struct State {
    pub switch: Switch,
    pub manager: Manager,
}

/// One switch and its subnet manager. Clones are the same subnet.
#[derive(Clone)]
pub struct Subnet(Arc<RwLock<State>>);

impl Default for Subnet {
    fn default() -> Self {
        Self::new(SubnetConfig::default())
    }
}

impl Subnet {
    /// A subnet without adapters, whose manager is running at LID 1.
    pub fn new(config: SubnetConfig) -> Self {
        let state = State { switch: Switch::default(), manager: Manager::new(config) };
        let subnet = Self(Arc::new(RwLock::new(state)));
        subnet.start_sm();
        subnet
    }

    /// Stops the manager. Active ports and routes stay; the SA's port answers with status 0x000c.
    pub fn stop_sm(&self) {
        self.write().manager.running = false;
    }

    /// Starts the manager, or restarts it. It knows only the broadcast groups, gives them other
    /// MLIDs than last time, and asks every port to reregister.
    pub fn start_sm(&self) {
        let State { switch, manager } = &mut *self.write();
        manager.start(switch, Announce::Everything);
    }

    /// Moves the manager to `lid`. Requests to the old LID get no answer.
    pub fn move_sm(&self, lid: Lid, announce: Announce) {
        let State { switch, manager } = &mut *self.write();
        manager.lid = lid;
        match announce {
            Announce::Nothing => manager.sweep_announcing(switch, announce, false),
            _ => manager.start(switch, announce),
        }
    }

    /// Changes how the SA treats requests. This outlasts a restart.
    pub fn set_sa_mode(&self, mode: SaMode) {
        self.write().manager.sa_mode = mode;
    }

    /// Replaces the partition file. P_Key tables follow at once, and missing broadcast groups are
    /// made. As with OpenSM, one that exists keeps its attributes until [`Subnet::start_sm`].
    pub fn set_partitions(&self, partitions: Vec<Partition>) {
        self.change_and_sweep(|state| state.manager.config.partitions = partitions);
    }

    /// Gives every port a GID with this prefix.
    pub fn set_prefix(&self, prefix: u64) {
        self.change_and_sweep(|state| state.manager.prefix = prefix);
    }

    /// Changes [`SubnetConfig::mlid_limit`]. Groups that exist keep their MLIDs.
    pub fn set_mlid_limit(&self, limit: usize) {
        self.change_and_sweep(|state| state.manager.config.mlid_limit = limit);
    }

    /// Every group that the SA has, by MGID.
    pub fn groups(&self) -> Vec<McMemberRecord> {
        self.read().manager.groups.by_mgid.values().map(|group| group.record).collect()
    }

    /// One group's attributes, if the SA has it.
    pub fn group(&self, mgid: Mgid) -> Option<McMemberRecord> {
        self.read().manager.groups.by_mgid.get(&mgid).map(|group| group.record)
    }

    /// Makes a change that a running manager then acts on.
    pub(crate) fn change_and_sweep<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let state = &mut *self.write();
        let outcome = change(state);
        state.manager.sweep(&mut state.switch);
        outcome
    }

    pub(crate) fn read(&self) -> RwLockReadGuard<'_, State> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn write(&self) -> RwLockWriteGuard<'_, State> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}
