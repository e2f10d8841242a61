//! NodeRecord and PortInfoRecord requests.

use wire::sa::{NodeRecord, PortInfoRecord, node_mask, port_info_mask};

use super::query::Query;
use crate::hca::{Hca, pkeys_match};
use crate::switch::Switch;

pub(super) fn nodes(switch: &Switch, query: &Query<NodeRecord>) -> Vec<NodeRecord> {
    let is_asked =
        |hca: &&Hca| !query.names(node_mask::PORT_GUID) || hca.name.guid == query.record.port_guid;
    let describe = |Hca { name, info, .. }: &Hca| {
        NodeRecord::new(
            name.guid,
            info.lid,
            name.port,
            &format!("node{} {}", info.lid, name.device),
        )
    };
    visible(switch, query.requester).filter(is_asked).map(describe).collect()
}

pub(super) fn ports(switch: &Switch, query: &Query<PortInfoRecord>) -> Vec<PortInfoRecord> {
    let is_asked =
        |hca: &&Hca| !query.names(port_info_mask::LID) || hca.info.lid == query.record.lid;
    let describe = |Hca { name, info, .. }: &Hca| {
        PortInfoRecord::new(info.lid, name.port, PortInfoRecord::ACTIVE, info.active_mtu)
    };
    visible(switch, query.requester).filter(is_asked).map(describe).collect()
}

/// OpenSM hides the ports that the requester cannot talk to in any partition.
fn visible(switch: &Switch, requester: usize) -> impl Iterator<Item = &Hca> {
    let own = &switch.hcas[requester].info.pkeys;
    switch.hcas.iter().filter(move |hca| {
        hca.is_active()
            && hca.info.pkeys.iter().any(|&key| own.iter().any(|&own| pkeys_match(own, key)))
    })
}
