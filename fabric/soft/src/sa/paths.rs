//! PathRecord requests.

use wire::Rate;
use wire::sa::{PathRecord, Selected, Status, path_mask as mask};

use super::query::{Query, port_with_gid};
use crate::hca::{Hca, pkeys_match};
use crate::manager::{Manager, PACKET_LIFETIME};
use crate::switch::Switch;

impl Manager {
    /// The one path between two ports, if both exist and share a partition. Unlike OpenSM, this
    /// serves no query that leaves an end open.
    pub(super) fn path(
        &self,
        switch: &Switch,
        query: &Query<PathRecord>,
    ) -> Result<Option<PathRecord>, Status> {
        let asked = query.record;
        let end = |(gid_field, gid), (lid_field, lid)| {
            let port = if query.names(gid_field) {
                port_with_gid(switch, gid)
            } else if query.names(lid_field) {
                switch.unicast.get(&lid).copied()
            } else {
                return Err(Status::INSUFFICIENT_COMPONENTS);
            };
            Ok(port.map(|port| &switch.hcas[port]))
        };
        let source = end((mask::SGID, asked.sgid), (mask::SLID, asked.slid))?;
        let target = end((mask::DGID, asked.dgid), (mask::DLID, asked.dlid))?;
        Ok(source.zip(target).and_then(|(source, target)| self.between(source, target, query)))
    }

    fn between(&self, source: &Hca, target: &Hca, query: &Query<PathRecord>) -> Option<PathRecord> {
        let near = &source.info;
        let far = &target.info;
        let asked = query.names(mask::PKEY).then_some(query.record.pkey);
        let shared = near.pkeys.iter().copied().find(|&key| {
            asked.is_none_or(|asked| asked.same_partition(key))
                && far.pkeys.iter().any(|&other| pkeys_match(key, other))
        })?;
        Some(PathRecord {
            dgid: far.gid,
            sgid: near.gid,
            dlid: far.lid,
            slid: near.lid,
            reversible: true,
            pkey: asked.unwrap_or(shared),
            sl: self.partition(shared).map_or(0, |partition| partition.sl),
            mtu: Selected::exactly(near.active_mtu.min(far.active_mtu)),
            rate: Selected::exactly(Rate::from_mbps(near.mbps.min(far.mbps))?),
            lifetime: Selected::exactly(if near.lid == far.lid { 0 } else { PACKET_LIFETIME }),
            ..PathRecord::default()
        })
    }
}
