//! PortInfoRecord: a port's attributes at the subnet manager's last sweep (IBA 15.2.5.3).

use zerocopy::big_endian::U16;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Lid, Mtu, ParseError};

/// Component mask bits of a [`PortInfoRecord`], named after its fields.
#[allow(missing_docs)]
pub mod port_info_mask {
    pub const LID: u64 = 1 << 0;
    pub const PORT: u64 = 1 << 1;
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Layout {
    lid: U16,
    port: u8,
    options: u8,
    keys_lids_capabilities_widths: [u8; 32],
    speeds_state: u8,
    physical_state_lmc_speed: [u8; 3],
    mtu_sm_sl: u8,
    rest: [u8; 27],
}

/// A port's attributes, less those that IPoIB has no use for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct PortInfoRecord {
    /// The port's base LID.
    pub lid: Lid,
    /// Its number on its node.
    pub port: u8,
    /// Its logical state: 1 is down, 2 initializing, 3 armed and 4 active.
    pub state: u8,
    /// The largest packet on its link.
    pub mtu: Mtu,
}

impl PortInfoRecord {
    /// Its size on the wire.
    pub const LEN: usize = 68;
    /// The state in which a port carries traffic.
    pub const ACTIVE: u8 = 4;

    /// The record of a port.
    pub fn new(lid: Lid, port: u8, state: u8, mtu: Mtu) -> Self {
        Self { lid, port, state, mtu }
    }

    /// Reads the record at the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let raw: &Layout = crate::layout(bytes)?;
        let state = raw.speeds_state & 0x0f;
        let mtu = Mtu(raw.mtu_sm_sl >> 4);
        Ok(Self::new(Lid(raw.lid.get()), raw.port, state, mtu))
    }

    /// The record as it is sent.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        zerocopy::transmute!(Layout {
            lid: self.lid.0.into(),
            port: self.port,
            speeds_state: self.state & 0x0f,
            mtu_sm_sl: self.mtu.0 << 4,
            ..Layout::new_zeroed()
        })
    }
}
