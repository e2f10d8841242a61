//! ClassPortInfo: what an SA can do.

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::ParseError;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Layout {
    versions: [u8; 2],
    capabilities: U16,
    capabilities2_time: U32,
    redirect_and_trap: [u8; 64],
}

/// An SA's capabilities.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct ClassPortInfo {
    /// CapabilityMask.
    pub capabilities: u16,
    /// CapabilityMask2, 27 bits.
    pub capabilities2: u32,
    /// How long a reply may take, as a power of two of 4.096 microseconds.
    pub response_time: u8,
}

impl ClassPortInfo {
    /// Its size on the wire.
    pub const LEN: usize = 72;
    /// The bit of `capabilities2` that offers [`super::JoinState::SEND_ONLY_FULL`].
    pub const SEND_ONLY_FULL_MEMBER: u32 = 1 << 12;

    /// Reads the record at the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let raw: &Layout = crate::layout(bytes)?;
        let word = raw.capabilities2_time.get();
        Ok(Self {
            capabilities: raw.capabilities.get(),
            capabilities2: word >> 5,
            response_time: (word & 0x1f) as u8,
        })
    }

    /// The record as an SA that does not redirect sends it.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let word = self.capabilities2 << 5 | u32::from(self.response_time & 0x1f);
        zerocopy::transmute!(Layout {
            versions: [1, 2],
            capabilities: self.capabilities.into(),
            capabilities2_time: word.into(),
            redirect_and_trap: [0; 64],
        })
    }

    /// Whether a port may join as a send-only full member.
    pub const fn offers_send_only_full(&self) -> bool {
        self.capabilities2 & Self::SEND_ONLY_FULL_MEMBER != 0
    }
}
