//! PathRecord requests.

use wire::sa::{PathRecord, Selected, Status, path_mask as mask};
use wire::{Gid, Lid, Rate};

use super::{PACKET_LIFETIME, Query, port_with_gid};
use crate::hca::{Hca, pkeys_match};
use crate::manager::Manager;
use crate::switch::Switch;

impl Manager {
    /// The one path between two ports, if both exist and share a partition.
    pub(super) fn path(
        &self,
        switch: &Switch,
        query: &Query<PathRecord>,
    ) -> Result<Option<PathRecord>, Status> {
        let asked = query.record;
        let end = |(gid_field, gid), (lid_field, lid)| {
            let gid = query.names(gid_field).then_some(gid);
            self.end_point(switch, gid, query.names(lid_field).then_some(lid))
        };
        let source = end((mask::SGID, asked.sgid), (mask::SLID, asked.slid))?;
        let target = end((mask::DGID, asked.dgid), (mask::DLID, asked.dlid))?;
        Ok(source.zip(target).and_then(|(source, target)| self.between(source, target, query)))
    }

    fn end_point<'a>(
        &self,
        switch: &'a Switch,
        gid: Option<Gid>,
        lid: Option<Lid>,
    ) -> Result<Option<&'a Hca>, Status> {
        let port = match (gid, lid) {
            // There is no router to any other subnet.
            (Some(gid), _) if ![self.prefix, Gid::DEFAULT_PREFIX].contains(&gid.prefix()) => {
                return Err(Status::INVALID_GID);
            }
            (Some(gid), _) => port_with_gid(switch, gid),
            (None, Some(lid)) => switch.unicast.get(&lid).copied(),
            (None, None) => return Err(Status::INSUFFICIENT_COMPONENTS),
        };
        Ok(port.map(|port| &switch.hcas[port]))
    }

    fn between(&self, source: &Hca, target: &Hca, query: &Query<PathRecord>) -> Option<PathRecord> {
        let (near, far) = (&source.info, &target.info);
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
