//! NodeRecord: what the subnet manager knows of one port of a node (IBA 15.2.5.2).

use zerocopy::big_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{Guid, Lid, ParseError};

/// Component mask bits of a [`NodeRecord`], named after its fields.
#[allow(missing_docs)]
pub mod node_mask {
    pub const PORT_GUID: u64 = 1 << 8;
}

const DESCRIPTION_LEN: usize = 64;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Layout {
    lid: U16,
    reserved: U16,
    versions_type_ports: [u8; 4],
    system_guid: U64,
    node_guid: U64,
    port_guid: U64,
    capacity_device_revision: [u8; 8],
    port: u8,
    vendor: [u8; 3],
    description: [u8; DESCRIPTION_LEN],
}

/// A port and its node, less the fields that IPoIB has no use for.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NodeRecord {
    /// The port's base LID.
    pub lid: Lid,
    /// The port's GUID.
    pub port_guid: Guid,
    /// The port's number on its node.
    pub port: u8,
    /// What the node calls itself, usually its host name and device. Its owner can write
    /// anything here, control characters included.
    pub description: String,
}

impl NodeRecord {
    /// Its size on the wire.
    pub const LEN: usize = 108;

    /// The record of a port.
    pub fn new(port_guid: Guid, lid: Lid, port: u8, description: &str) -> Self {
        Self { lid, port_guid, port, description: description.into() }
    }

    /// Reads the record at the start of `bytes`.
    pub fn parse(bytes: &[u8]) -> Result<Self, ParseError> {
        let raw: &Layout = crate::layout(bytes)?;
        let text = raw.description.split(|byte| *byte == 0).next().unwrap_or_default();
        let guid = Guid(raw.port_guid.get());
        let lid = Lid(raw.lid.get());
        Ok(Self::new(guid, lid, raw.port, &String::from_utf8_lossy(text)))
    }

    /// The record as it is sent. A description is cut off after 64 bytes.
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut description = [0; DESCRIPTION_LEN];
        description.iter_mut().zip(self.description.bytes()).for_each(|(to, byte)| *to = byte);
        zerocopy::transmute!(Layout {
            lid: self.lid.0.into(),
            port_guid: self.port_guid.0.into(),
            port: self.port,
            description,
            ..Layout::new_zeroed()
        })
    }
}
