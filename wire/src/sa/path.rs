//! PathRecord: how one port reaches another.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::Selected;
use crate::{AddressVector, Gid, GlobalRoute, Lid, Mtu, PKey, ParseError, Rate};

/// Component mask bits of a [`PathRecord`], named after its fields.
#[allow(missing_docs)]
pub mod path_mask {
    pub const DGID: u64 = 1 << 2;
    pub const SGID: u64 = 1 << 3;
    pub const DLID: u64 = 1 << 4;
    pub const SLID: u64 = 1 << 5;
    pub const TCLASS: u64 = 1 << 10;
    pub const PATH_COUNT: u64 = 1 << 12;
    pub const PKEY: u64 = 1 << 13;

    /// The query that IPoIB makes for a neighbour.
    pub const NEIGHBOUR: u64 = DGID | SGID | TCLASS | PATH_COUNT | PKEY;
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Layout {
    service_id: U64,
    dgid: [u8; 16],
    sgid: [u8; 16],
    dlid: U16,
    slid: U16,
    raw_flow_hop: U32,
    tclass: u8,
    reversible_count: u8,
    pkey: U16,
    qos_sl: U16,
    mtu: u8,
    rate: u8,
    lifetime: u8,
    preference: u8,
    reserved: [u8; 6],
}

/// A path between two ports, less the fields that IPoIB has no use for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathRecord {
    /// The far end.
    pub dgid: Gid,
    /// The near end.
    pub sgid: Gid,
    /// The LID to send to.
    pub dlid: Lid,
    /// The LID to send from.
    pub slid: Lid,
    /// 20 bits.
    pub flow_label: u32,
    /// 0 within a subnet.
    pub hop_limit: u8,
    /// Traffic class.
    pub tclass: u8,
    /// Whether the path also works backwards.
    pub reversible: bool,
    /// In a query, the most paths wanted.
    pub path_count: u8,
    /// The partition.
    pub pkey: PKey,
    /// Service level.
    pub sl: u8,
    /// The largest packet.
    pub mtu: Selected<Mtu>,
    /// The slowest link's rate.
    pub rate: Selected<Rate>,
    /// Packet lifetime, as a power of two of 4.096 microseconds.
    pub lifetime: Selected<u8>,
}

impl PathRecord {
    /// Its size on the wire.
    pub const LEN: usize = 64;

    /// Reads the record at the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let raw: &Layout = crate::layout(bytes)?;
        let word = raw.raw_flow_hop.get();
        Ok(Self {
            dgid: Gid(raw.dgid),
            sgid: Gid(raw.sgid),
            dlid: Lid(raw.dlid.get()),
            slid: Lid(raw.slid.get()),
            flow_label: word >> 8 & 0xf_ffff,
            hop_limit: (word & 0xff) as u8,
            tclass: raw.tclass,
            reversible: raw.reversible_count & 0x80 != 0,
            path_count: raw.reversible_count & 0x7f,
            pkey: PKey(raw.pkey.get()),
            sl: (raw.qos_sl.get() & 0x0f) as u8,
            mtu: Selected::unpack(raw.mtu, Mtu),
            rate: Selected::unpack(raw.rate, Rate),
            lifetime: Selected::unpack(raw.lifetime, |code| code),
        })
    }

    /// The record as it is sent.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        zerocopy::transmute!(Layout {
            dgid: self.dgid.0,
            sgid: self.sgid.0,
            dlid: self.dlid.0.into(),
            slid: self.slid.0.into(),
            raw_flow_hop: ((self.flow_label & 0xf_ffff) << 8 | u32::from(self.hop_limit)).into(),
            tclass: self.tclass,
            reversible_count: u8::from(self.reversible) << 7 | self.path_count & 0x7f,
            pkey: self.pkey.0.into(),
            qos_sl: u16::from(self.sl & 0x0f).into(),
            mtu: self.mtu.pack(|mtu| mtu.0),
            rate: self.rate.pack(|rate| rate.0),
            lifetime: self.lifetime.pack(|code| code),
            ..Layout::new_zeroed()
        })
    }

    /// Where a port with the given LID mask count sends to follow this path.
    ///
    /// A GRH is added when the path leaves the subnet, or when the port always needs one.
    pub fn address_vector(&self, lmc: u8, grh_required: bool) -> AddressVector {
        let path_bits = (1_u8 << lmc.min(7)) - 1;
        AddressVector {
            dlid: self.dlid,
            sl: self.sl,
            rate: self.rate.value,
            source_path_bits: (self.slid.0 & 0xff) as u8 & path_bits,
            global: (grh_required || self.hop_limit > 0).then_some(GlobalRoute {
                dgid: self.dgid,
                flow_label: self.flow_label,
                hop_limit: self.hop_limit,
                tclass: self.tclass,
            }),
        }
    }
}
