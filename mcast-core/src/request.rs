//! What a joiner asks for, and whether a group satisfies it.

use std::cmp::Ordering;
use std::fmt;

use wire::ipoib::Partition;
use wire::sa::{JoinState, McMemberRecord, Selected, Selector, member_mask as mask};
use wire::{Gid, Mgid, PKey, Rate};

pub(crate) const EVERY_STATE: JoinState = JoinState(0x0f);

/// How to belong to a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// In exactly these states.
    State(JoinState),
    /// As a send-only full member if the SA offers that, and else as a full member.
    Sender,
}

/// A join.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct JoinRequest {
    /// The group and its attributes. The engine fills in the port's GID and the join state.
    /// [`Mgid::ZERO`] asks the SA to choose the MGID of a new group.
    pub record: McMemberRecord,
    /// The fields of `record` that the group must match: see [`wire::sa::member_mask`].
    pub mask: u64,
    /// How to belong.
    pub role: Role,
}

impl JoinRequest {
    /// Full membership of an IPoIB link's broadcast group. It cannot create the group.
    pub fn broadcast(partition: Partition) -> Self {
        let mgid = partition.broadcast();
        let pkey = partition.pkey();
        Self {
            record: McMemberRecord { mgid, pkey, ..McMemberRecord::default() },
            mask: mask::JOIN_EXISTING,
            role: Role::State(JoinState::FULL),
        }
    }

    /// Full membership of a group with the attributes of `link`, the broadcast group's record.
    /// It creates the group if need be (RFC 4391, 10).
    pub fn listener(mgid: Mgid, link: &McMemberRecord) -> Self {
        let record = McMemberRecord {
            mgid,
            qkey: link.qkey,
            mtu: Selected::exactly(link.mtu.value),
            tclass: link.tclass,
            pkey: link.pkey,
            rate: Selected::exactly(link.rate.value),
            sl: link.sl,
            flow_label: link.flow_label,
            hop_limit: link.hop_limit,
            ..McMemberRecord::default()
        };
        Self { record, mask: mask::LINK_ATTRIBUTES, role: Role::State(JoinState::FULL) }
    }

    /// As [`JoinRequest::listener`], for one who only sends.
    pub fn sender(mgid: Mgid, link: &McMemberRecord) -> Self {
        Self { role: Role::Sender, ..Self::listener(mgid, link) }
    }

    /// The first field of `group` that does not satisfy this request, selectors included.
    pub fn mismatch(&self, group: &McMemberRecord) -> Option<Field> {
        let asked = &self.record;
        let mtu = group.mtu.value.cmp(&asked.mtu.value);
        // New codes are given to new, faster links.
        let speed = |rate: Rate| (rate.mbps().unwrap_or(u32::MAX), rate.0);
        let rate = speed(group.rate.value).cmp(&speed(asked.rate.value));
        let life = group.lifetime.value.cmp(&asked.lifetime.value);
        let selects = |bit, selector, order: Ordering| {
            if self.names(bit) { selector } else { Selector::Exactly }.accepts(order)
        };
        let checks = [
            (mask::QKEY, Field::QKey, asked.qkey == group.qkey),
            (mask::MLID, Field::Mlid, asked.mlid == group.mlid),
            (mask::MTU, Field::Mtu, selects(mask::MTU_SELECTOR, asked.mtu.selector, mtu)),
            (mask::TCLASS, Field::TClass, asked.tclass == group.tclass),
            (mask::PKEY, Field::PKey, asked.pkey.full() == group.pkey.full()),
            (mask::RATE, Field::Rate, selects(mask::RATE_SELECTOR, asked.rate.selector, rate)),
            (
                mask::LIFETIME,
                Field::Lifetime,
                selects(mask::LIFETIME_SELECTOR, asked.lifetime.selector, life),
            ),
            (mask::SL, Field::Sl, asked.sl == group.sl),
            (mask::FLOW_LABEL, Field::FlowLabel, asked.flow_label == group.flow_label),
            (mask::HOP_LIMIT, Field::HopLimit, asked.hop_limit == group.hop_limit),
            (mask::SCOPE, Field::Scope, asked.scope == group.mgid.scope()),
        ];
        checks.into_iter().find(|&(bit, _, ok)| self.names(bit) && !ok).map(|(_, field, _)| field)
    }

    pub(crate) fn names(&self, fields: u64) -> bool {
        self.mask & fields == fields
    }

    pub(crate) fn is_valid(&self) -> bool {
        let mgid = self.record.mgid;
        let state_is_valid = match self.role {
            Role::State(state) => !state.is_empty() && EVERY_STATE.contains(state),
            Role::Sender => true,
        };
        state_is_valid && (mgid == Mgid::ZERO || Gid::from(mgid).as_multicast().is_some())
    }

    /// The partition, if the request shows it.
    pub(crate) fn pkey(&self) -> Option<PKey> {
        let named = self.names(mask::PKEY).then(|| self.record.pkey.full());
        named.or_else(|| Partition::of(self.record.mgid).map(Partition::pkey))
    }
}

/// An attribute of a group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Field {
    QKey,
    Mlid,
    Mtu,
    TClass,
    PKey,
    Rate,
    Lifetime,
    Sl,
    FlowLabel,
    HopLimit,
    Scope,
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::QKey => "Q_Key",
            Self::Mlid => "MLID",
            Self::Mtu => "MTU",
            Self::TClass => "traffic class",
            Self::PKey => "P_Key",
            Self::Rate => "rate",
            Self::Lifetime => "packet lifetime",
            Self::Sl => "service level",
            Self::FlowLabel => "flow label",
            Self::HopLimit => "hop limit",
            Self::Scope => "scope",
        })
    }
}
