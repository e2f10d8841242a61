//! The global route header, which is shaped like an IPv6 header.

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Gid, GlobalRoute, ParseError};

const VERSION: u32 = 6;
const NEXT_HEADER_IS_BTH: u8 = 0x1b;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Layout {
    version_tclass_flow: U32,
    payload_len: U16,
    next_header: u8,
    hop_limit: u8,
    sgid: [u8; 16],
    dgid: [u8; 16],
}

/// A global route header. Every UD receive buffer starts with room for one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grh {
    /// The sending port.
    pub sgid: Gid,
    /// The destination, and how the packet travels there.
    pub route: GlobalRoute,
    /// Bytes from the transport header to the end of the invariant CRC.
    pub payload_len: u16,
}

impl Grh {
    /// Its size on the wire.
    pub const LEN: usize = 40;

    /// Reads the header at the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let raw: &Layout = crate::layout(bytes)?;
        let word = raw.version_tclass_flow.get();
        Ok(Self {
            sgid: Gid(raw.sgid),
            route: GlobalRoute {
                dgid: Gid(raw.dgid),
                flow_label: word & 0xf_ffff,
                hop_limit: raw.hop_limit,
                tclass: (word >> 20 & 0xff) as u8,
            },
            payload_len: raw.payload_len.get(),
        })
    }

    /// The header as it is sent.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let route = &self.route;
        let word = VERSION << 28 | u32::from(route.tclass) << 20 | route.flow_label & 0xf_ffff;
        zerocopy::transmute!(Layout {
            version_tclass_flow: word.into(),
            payload_len: self.payload_len.into(),
            next_header: NEXT_HEADER_IS_BTH,
            hop_limit: route.hop_limit,
            sgid: self.sgid.0,
            dgid: route.dgid.0,
        })
    }
}
