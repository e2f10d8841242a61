//! MCMemberRecord requests: which joins, leaves and queries OpenSM accepts.

use std::cmp::Ordering;

use wire::sa::{JoinState, McMemberRecord, Selected, Selector, Status, member_mask as mask};
use wire::{Gid, Mgid, Mtu, Rate, ipoib};

use super::query::{Query, port_with_gid};
use crate::hca::Hca;
use crate::manager::Manager;
use crate::switch::Switch;

type MemberQuery = Query<McMemberRecord>;

/// What a new IPoIB group must have in common with its link's broadcast group.
const LINK_FIELDS: u64 =
    mask::QKEY | mask::PKEY | mask::TCLASS | mask::SL | mask::FLOW_LABEL | mask::HOP_LIMIT;

impl Manager {
    pub(super) fn join(
        &mut self,
        switch: &mut Switch,
        query: &MemberQuery,
    ) -> Result<McMemberRecord, Status> {
        let port = member_port(switch, query)?;
        let McMemberRecord { mut mgid, port_gid, join_state, .. } = query.record;
        let hca = &switch.hcas[port];
        require(!join_state.is_empty())?;
        require(self.config.send_only_full || !join_state.contains(JoinState::SEND_ONLY_FULL))?;

        if let Some(group) = self.groups.by_mgid.get(&mgid) {
            require(query.matches(&group.record) && can_carry(hca, &group.record))?;
        } else {
            let record = self.new_group(hca, query)?;
            mgid = record.mgid;
            self.groups.create(&self.config, record)?;
        }
        let join_state = self.groups.join(switch, mgid, port, join_state);
        Ok(McMemberRecord { port_gid, join_state, ..self.groups.by_mgid[&mgid].record })
    }

    fn new_group(&self, creator: &Hca, query: &MemberQuery) -> Result<McMemberRecord, Status> {
        let asked = query.record;
        require(asked.join_state.sustains_group())?;
        if !query.names(mask::CREATE) {
            return Err(Status::INSUFFICIENT_COMPONENTS);
        }
        let mgid = if asked.mgid == Mgid::ZERO { self.invent_mgid(query)? } else { asked.mgid };
        require(Gid::from(mgid).as_multicast().is_some())?;
        if let Some(link) = ipoib::Partition::of(mgid).filter(|link| link.broadcast() != mgid) {
            let broadcast = self.groups.by_mgid.get(&link.broadcast());
            let link_fields = Query { mask: query.mask & LINK_FIELDS, ..*query };
            require(broadcast.is_some_and(|group| link_fields.matches(&group.record)))?;
        }

        // The best that both the request and the creator's port allow.
        let mtus = (1..=creator.info.active_mtu.0).map(Mtu);
        let mtu = mtus.filter(|&mtu| query.accepts_mtu(mtu)).max();
        let rates = (0..64).map(Rate).filter(|&rate| sustains(creator, rate));
        let rate = rates.filter(|&rate| query.accepts_rate(rate)).max_by_key(|rate| rate.mbps());
        let record = McMemberRecord {
            mgid,
            port_gid: Gid::default(),
            mtu: Selected::exactly(mtu.ok_or(Status::INVALID_REQUEST)?),
            rate: Selected::exactly(rate.ok_or(Status::INVALID_REQUEST)?),
            lifetime: Selected::exactly(asked.lifetime.value),
            join_state: JoinState::NONE,
            ..asked
        };
        require(can_carry(creator, &record)).map(|()| record)
    }

    /// The signature a01b, the subnet prefix, and a serial number.
    fn invent_mgid(&self, query: &MemberQuery) -> Result<Mgid, Status> {
        let scope = if query.names(mask::SCOPE) { query.record.scope } else { 2 };
        let head = (0xff10_a01b | u128::from(scope) << 16) << 96 | u128::from(self.prefix) << 32;
        let mut mgids = (0..u32::MAX).map(|serial| Mgid((head | u128::from(serial)).to_be_bytes()));
        mgids.find(|mgid| !self.groups.by_mgid.contains_key(mgid)).ok_or(Status::NO_RESOURCES)
    }

    /// The reply is the request, with the states that remain.
    pub(super) fn leave(
        &mut self,
        switch: &mut Switch,
        query: &MemberQuery,
    ) -> Result<McMemberRecord, Status> {
        let port = member_port(switch, query)?;
        let asked = query.record;
        let held = self.groups.held(asked.mgid, port);
        require(!asked.join_state.is_empty() && held.contains(asked.join_state))?;
        Ok(McMemberRecord {
            join_state: self.groups.leave(switch, asked.mgid, port, asked.join_state),
            mtu: Selected::exactly(asked.mtu.value),
            rate: Selected::exactly(asked.rate.value),
            lifetime: Selected::exactly(asked.lifetime.value),
            ..asked
        })
    }

    /// One record for each group. Without the SM_Key, none shows a member or its states.
    pub(super) fn list(&self, switch: &Switch, query: &MemberQuery) -> Vec<McMemberRecord> {
        let requester = &switch.hcas[query.requester].info;
        let port = port_with_gid(switch, query.record.port_gid);
        let groups = self.groups.by_mgid.values().filter(|group| {
            query.matches(&group.record)
                && requester.find_pkey(group.record.pkey).is_some()
                && (!query.names(mask::PORT_GID)
                    || port.is_some_and(|port| group.members.contains_key(&port)))
        });
        groups.map(|group| group.record).collect()
    }
}

impl MemberQuery {
    /// Whether the group has every attribute that the request names.
    fn matches(&self, group: &McMemberRecord) -> bool {
        let asked = &self.record;
        let fields = [
            (mask::MGID, asked.mgid == group.mgid),
            (mask::QKEY, asked.qkey == group.qkey),
            (mask::MLID, asked.mlid == group.mlid),
            (mask::TCLASS, asked.tclass == group.tclass),
            (mask::PKEY, asked.pkey.same_partition(group.pkey)),
            (mask::SL, asked.sl == group.sl),
            (mask::FLOW_LABEL, asked.flow_label == group.flow_label),
            (mask::HOP_LIMIT, asked.hop_limit == group.hop_limit),
        ];
        fields.into_iter().all(|(field, equal)| equal || !self.names(field))
            && self.accepts_mtu(group.mtu.value)
            && self.accepts_rate(group.rate.value)
    }

    fn accepts_mtu(&self, mtu: Mtu) -> bool {
        let Selected { selector, value } = self.record.mtu;
        self.accepts(mask::MTU_SELECTOR | mask::MTU, selector, mtu.cmp(&value))
    }

    fn accepts_rate(&self, rate: Rate) -> bool {
        let Selected { selector, value } = self.record.rate;
        self.accepts(mask::RATE_SELECTOR | mask::RATE, selector, rate.mbps().cmp(&value.mbps()))
    }

    fn accepts(&self, fields: u64, selector: Selector, actual_to_asked: Ordering) -> bool {
        !self.names(fields) || selector.accepts(actual_to_asked)
    }
}

fn member_port(switch: &Switch, query: &MemberQuery) -> Result<usize, Status> {
    if !query.names(mask::MEMBERSHIP) {
        return Err(Status::INSUFFICIENT_COMPONENTS);
    }
    port_with_gid(switch, query.record.port_gid).ok_or(Status::INVALID_REQUEST)
}

fn sustains(hca: &Hca, rate: Rate) -> bool {
    rate.mbps().is_some_and(|mbps| mbps <= hca.info.mbps)
}

fn can_carry(hca: &Hca, group: &McMemberRecord) -> bool {
    hca.info.find_pkey(group.pkey).is_some()
        && group.mtu.value <= hca.info.active_mtu
        && sustains(hca, group.rate.value)
}

fn require(condition: bool) -> Result<(), Status> {
    if condition { Ok(()) } else { Err(Status::INVALID_REQUEST) }
}
