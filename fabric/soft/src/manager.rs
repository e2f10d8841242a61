//! The subnet manager: it configures ports, and owns the SA's database.

use std::collections::BTreeSet;
use std::mem;

use fabric::{Event, PortState};
use wire::sa::{McMemberRecord, Selected};
use wire::{Gid, Lid, PKey, ipoib};

use crate::groups::Groups;
use crate::hca::{Hca, PKEY_TABLE_LEN};
use crate::quirks::SaQuirk;
use crate::switch::Switch;
use crate::{Announce, Membership, Partition, SaMode, SubnetConfig};

/// About a second, as a power of two of 4.096 microseconds.
pub(crate) const PACKET_LIFETIME: u8 = 18;

pub(crate) struct Manager {
    pub config: SubnetConfig,
    pub running: bool,
    pub sa_mode: SaMode,
    /// Each with the switch port that sees it.
    pub quirks: BTreeSet<(usize, SaQuirk)>,
    pub lid: Lid,
    pub prefix: u64,
    pub groups: Groups,
    starts: usize,
}

impl Manager {
    pub fn new(config: SubnetConfig) -> Self {
        Self {
            config,
            running: false,
            sa_mode: SaMode::Answer,
            quirks: BTreeSet::new(),
            lid: Lid(1),
            prefix: Gid::DEFAULT_PREFIX,
            groups: Groups::default(),
            starts: 0,
        }
    }

    /// Begins with an empty database, and with MLIDs that differ from the last run's.
    pub fn start(&mut self, switch: &mut Switch, announce: Announce) {
        self.groups = Groups::starting_at(self.starts);
        self.starts += 1;
        self.running = true;
        switch.multicast.clear();
        self.sweep_announcing(switch, announce, true);
    }

    /// Brings ports, routes and broadcast groups into line with the configuration.
    pub fn sweep(&mut self, switch: &mut Switch) {
        self.sweep_announcing(switch, Announce::Everything, false);
    }

    pub fn sweep_announcing(&mut self, switch: &mut Switch, announce: Announce, first: bool) {
        if !self.running {
            return;
        }
        let links = self.config.partitions.iter().filter(|partition| partition.ipoib);
        let broadcasts: Vec<_> = links.map(broadcast_group).collect();
        self.groups.set_permanent(switch, &self.config, &broadcasts);

        switch.unicast.clear();
        for port in 0..switch.hcas.len() {
            let hca = &mut switch.hcas[port];
            if hca.is_linked() {
                self.configure(hca, announce, first);
                switch.unicast.insert(hca.info.lid, port);
            } else {
                self.groups.drop_port(switch, port);
            }
        }
    }

    fn configure(&self, hca: &mut Hca, announce: Announce, first: bool) {
        fn set<T: PartialEq + Clone>(field: &mut T, value: T) -> bool {
            mem::replace(field, value.clone()) != value
        }
        let pkeys = self.pkey_table(hca);
        let info = &mut hca.info;
        let activated = set(&mut info.state, PortState::Active);
        let sm_moved = set(&mut info.sm_lid, self.lid);
        let changes = [
            (Event::GidChange, set(&mut info.gid, Gid::new(self.prefix, hca.name.guid))),
            (Event::LidChange, set(&mut info.lid, hca.assigned_lid)),
            (Event::SmChange, sm_moved && announce == Announce::Everything),
            (Event::ClientReregister, first || activated),
            (Event::PKeyChange, set(&mut info.pkeys, pkeys)),
            (Event::PortActive, activated),
        ];
        changes.into_iter().filter(|(_, due)| *due).for_each(|(event, _)| hca.raise(event));
    }

    fn pkey_table(&self, hca: &Hca) -> Vec<PKey> {
        let mut table = hca.pkey_override.clone().unwrap_or_else(|| {
            let fallback =
                Partition { everyone: Membership::Limited, ..Partition::ipoib(PKey::DEFAULT) };
            let fallback = self.partition(PKey::DEFAULT).is_none().then_some(&fallback);
            let partitions = fallback.into_iter().chain(&self.config.partitions);
            partitions.filter_map(|partition| partition.key_for(hca.name.guid)).collect()
        });
        table.resize(PKEY_TABLE_LEN, PKey::default());
        table
    }

    pub fn partition(&self, pkey: PKey) -> Option<&Partition> {
        self.config.partitions.iter().find(|partition| partition.pkey.same_partition(pkey))
    }
}

fn broadcast_group(partition: &Partition) -> McMemberRecord {
    let mgid = ipoib::Partition::new(partition.pkey).broadcast();
    McMemberRecord {
        mgid,
        qkey: partition.qkey,
        mtu: Selected::exactly(partition.mtu),
        tclass: partition.tclass,
        pkey: partition.pkey.full(),
        rate: Selected::exactly(partition.rate),
        lifetime: Selected::exactly(PACKET_LIFETIME),
        sl: partition.sl,
        scope: mgid.scope(),
        ..McMemberRecord::default()
    }
}
