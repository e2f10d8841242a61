//! Global identifiers of ports and of multicast groups.

use std::fmt;
use std::net::Ipv6Addr;
use std::str::FromStr;

use crate::{Guid, ParseError};

/// A port's global identifier: a subnet prefix, then its GUID.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Gid(pub [u8; 16]);

impl Gid {
    /// The subnet prefix that a port has until a subnet manager sets another.
    pub const DEFAULT_PREFIX: u64 = 0xfe80 << 48;

    /// The GID of the port `guid` on the subnet `prefix`.
    pub const fn new(prefix: u64, guid: Guid) -> Self {
        Self(((prefix as u128) << 64 | guid.0 as u128).to_be_bytes())
    }

    /// The upper half.
    pub const fn prefix(self) -> u64 {
        (u128::from_be_bytes(self.0) >> 64) as u64
    }

    /// The lower half.
    pub const fn guid(self) -> Guid {
        Guid((u128::from_be_bytes(self.0) & 0xffff_ffff_ffff_ffff) as u64)
    }

    /// The group that this names, if it is a multicast GID.
    pub const fn as_multicast(self) -> Option<Mgid> {
        if self.0[0] == 0xff { Some(Mgid(self.0)) } else { None }
    }
}

/// A multicast group's global identifier. [`crate::ipoib::Partition`] makes those of IP groups.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Mgid(pub [u8; 16]);

impl Mgid {
    /// In a join, asks the SA to choose the MGID of a new group.
    pub const ZERO: Self = Self([0; 16]);

    /// The scope nibble. The one in an SA's reply may be 0, so read it here.
    pub const fn scope(self) -> u8 {
        self.0[1] & 0x0f
    }
}

impl From<Mgid> for Gid {
    fn from(mgid: Mgid) -> Self {
        Self(mgid.0)
    }
}

impl fmt::Display for Gid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Ipv6Addr::from(self.0).fmt(f)
    }
}

impl fmt::Display for Mgid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Gid::from(*self).fmt(f)
    }
}

crate::debug_as_display!(Gid, Mgid);

impl FromStr for Gid {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        let address: Ipv6Addr = text.parse().map_err(|_| ParseError::Invalid("GID"))?;
        Ok(Self(address.octets()))
    }
}

impl FromStr for Mgid {
    type Err = ParseError;

    /// Accepts a multicast GID, or `::` for [`Mgid::ZERO`].
    fn from_str(text: &str) -> Result<Self, ParseError> {
        match text.parse() {
            Ok(Gid(bytes)) if bytes[0] == 0xff || bytes == Self::ZERO.0 => Ok(Self(bytes)),
            _ => Err(ParseError::Invalid("MGID")),
        }
    }
}
