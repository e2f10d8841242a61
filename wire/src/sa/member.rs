//! MCMemberRecord: one port's membership of one multicast group.

use std::fmt;
use std::ops::{BitAnd, BitOr};

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Selected;
use crate::{AddressVector, Gid, GlobalRoute, Lid, Mgid, Mtu, PKey, ParseError, QKey, Rate};

/// Component mask bits of a [`McMemberRecord`], named after its fields.
#[allow(missing_docs)]
pub mod member_mask {
    pub const MGID: u64 = 1 << 0;
    pub const PORT_GID: u64 = 1 << 1;
    pub const QKEY: u64 = 1 << 2;
    pub const MLID: u64 = 1 << 3;
    pub const MTU_SELECTOR: u64 = 1 << 4;
    pub const MTU: u64 = 1 << 5;
    pub const TCLASS: u64 = 1 << 6;
    pub const PKEY: u64 = 1 << 7;
    pub const RATE_SELECTOR: u64 = 1 << 8;
    pub const RATE: u64 = 1 << 9;
    pub const LIFETIME_SELECTOR: u64 = 1 << 10;
    pub const LIFETIME: u64 = 1 << 11;
    pub const SL: u64 = 1 << 12;
    pub const FLOW_LABEL: u64 = 1 << 13;
    pub const HOP_LIMIT: u64 = 1 << 14;
    pub const SCOPE: u64 = 1 << 15;
    pub const JOIN_STATE: u64 = 1 << 16;
    pub const PROXY_JOIN: u64 = 1 << 17;

    /// What every join and leave must name.
    pub const MEMBERSHIP: u64 = MGID | PORT_GID | JOIN_STATE;
    /// A join that can only find a group, as that of the broadcast group does.
    pub const JOIN_EXISTING: u64 = MEMBERSHIP | PKEY;
    /// The least that lets a join create a group.
    pub const CREATE: u64 = JOIN_EXISTING | QKEY | TCLASS | SL | FLOW_LABEL;
    /// A join that finds or creates a group with an IPoIB link's attributes.
    pub const LINK_ATTRIBUTES: u64 = CREATE | HOP_LIMIT | MTU_SELECTOR | MTU | RATE_SELECTOR | RATE;
}

/// A set of the four ways to belong to a group.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct JoinState(pub u8);

impl JoinState {
    /// No membership.
    pub const NONE: Self = Self(0);
    /// Sends and receives, and keeps the group alive.
    pub const FULL: Self = Self(1);
    /// Sends and receives while others keep the group alive.
    pub const NON_MEMBER: Self = Self(2);
    /// Sends while others keep the group alive.
    pub const SEND_ONLY_NON_MEMBER: Self = Self(4);
    /// Sends, and keeps the group alive.
    pub const SEND_ONLY_FULL: Self = Self(8);
    /// Each single state, in the order of their bits.
    pub const EACH: [Self; 4] =
        [Self::FULL, Self::NON_MEMBER, Self::SEND_ONLY_NON_MEMBER, Self::SEND_ONLY_FULL];

    /// Whether no state is in the set.
    pub const fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether every state of `other` is in the set.
    pub const fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// The set less the states of `other`.
    pub const fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Whether such a member creates a group and keeps it alive.
    pub const fn sustains_group(self) -> bool {
        self.0 & (Self::FULL.0 | Self::SEND_ONLY_FULL.0) != 0
    }
}

impl BitOr for JoinState {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for JoinState {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl fmt::Display for JoinState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = ["full", "non-member", "send-only-non-member", "send-only-full"];
        let held = Self::EACH.into_iter().zip(names).filter(|(state, _)| self.contains(*state));
        let names: Vec<_> = held.map(|(_, name)| name).collect();
        if names.is_empty() { f.pad("none") } else { f.pad(&names.join("+")) }
    }
}

crate::debug_as_display!(JoinState);

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Layout {
    mgid: [u8; 16],
    port_gid: [u8; 16],
    qkey: U32,
    mlid: U16,
    mtu: u8,
    tclass: u8,
    pkey: U16,
    rate: u8,
    lifetime: u8,
    sl_flow_hop: U32,
    scope_state: u8,
    proxy_join: u8,
    reserved: [u8; 2],
}

/// A group's attributes, and one port's membership of it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct McMemberRecord {
    /// The group.
    pub mgid: Mgid,
    /// The member.
    pub port_gid: Gid,
    /// The key that the group's packets carry.
    pub qkey: QKey,
    /// What switches forward the group by. Groups may share one, and it is reused.
    pub mlid: Lid,
    /// The largest packet.
    pub mtu: Selected<Mtu>,
    /// Traffic class.
    pub tclass: u8,
    /// The partition.
    pub pkey: PKey,
    /// The rate that every member must sustain.
    pub rate: Selected<Rate>,
    /// Packet lifetime, as a power of two of 4.096 microseconds.
    pub lifetime: Selected<u8>,
    /// Service level.
    pub sl: u8,
    /// 20 bits.
    pub flow_label: u32,
    /// 0 within a subnet.
    pub hop_limit: u8,
    /// May be 0 in a reply; [`Mgid::scope`] is always right.
    pub scope: u8,
    /// The states to add or drop, or in a reply those held.
    pub join_state: JoinState,
    /// Whether a trusted port joins on the member's behalf.
    pub proxy_join: bool,
}

impl McMemberRecord {
    /// Its size on the wire.
    pub const LEN: usize = 52;

    /// Reads the record at the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let raw: &Layout = crate::layout(bytes)?;
        let word = raw.sl_flow_hop.get();
        Ok(Self {
            mgid: Mgid(raw.mgid),
            port_gid: Gid(raw.port_gid),
            qkey: QKey(raw.qkey.get()),
            mlid: Lid(raw.mlid.get()),
            mtu: Selected::unpack(raw.mtu, Mtu),
            tclass: raw.tclass,
            pkey: PKey(raw.pkey.get()),
            rate: Selected::unpack(raw.rate, Rate),
            lifetime: Selected::unpack(raw.lifetime, |code| code),
            sl: (word >> 28) as u8,
            flow_label: word >> 8 & 0xf_ffff,
            hop_limit: (word & 0xff) as u8,
            scope: raw.scope_state >> 4,
            join_state: JoinState(raw.scope_state & 0x0f),
            proxy_join: raw.proxy_join & 0x80 != 0,
        })
    }

    /// The record as it is sent.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let word = u32::from(self.sl) << 28
            | (self.flow_label & 0xf_ffff) << 8
            | u32::from(self.hop_limit);
        zerocopy::transmute!(Layout {
            mgid: self.mgid.0,
            port_gid: self.port_gid.0,
            qkey: self.qkey.0.into(),
            mlid: self.mlid.0.into(),
            mtu: self.mtu.pack(|mtu| mtu.0),
            tclass: self.tclass,
            pkey: self.pkey.0.into(),
            rate: self.rate.pack(|rate| rate.0),
            lifetime: self.lifetime.pack(|code| code),
            sl_flow_hop: word.into(),
            scope_state: self.scope << 4 | self.join_state.0 & 0x0f,
            proxy_join: u8::from(self.proxy_join) << 7,
            reserved: [0; 2],
        })
    }

    /// Where a member sends to reach the group.
    pub fn address_vector(&self) -> AddressVector {
        AddressVector {
            dlid: self.mlid,
            sl: self.sl,
            rate: self.rate.value,
            source_path_bits: 0,
            global: Some(GlobalRoute {
                dgid: self.mgid.into(),
                flow_label: self.flow_label,
                hop_limit: self.hop_limit,
                tclass: self.tclass,
            }),
        }
    }
}
