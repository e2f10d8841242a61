//! The wire formats of InfiniBand and IPoIB.
//!
//! Values are in host order; `parse` and `to_bytes` convert. No input makes a parser panic.
//! Identifiers print as the InfiniBand tools print them.

#![forbid(unsafe_code)]

mod gid;
mod grh;
mod ids;
pub mod ipoib;
mod link;
mod mac;
pub mod sa;

pub use gid::{Gid, Mgid};
pub use grh::Grh;
pub use ids::{Guid, Lid, PKey, QKey, Qpn};
pub use ipoib::LinkAddr;
pub use link::{AddressVector, GlobalRoute, Mtu, Rate};
pub use mac::Mac;

/// Why bytes are not the format that they should be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ParseError {
    /// The input ends early.
    #[error("cut off")]
    Truncated,
    /// The named field holds a value that the format does not allow.
    #[error("invalid {0}")]
    Invalid(&'static str),
}

/// Views the start of `bytes` as a fixed layout.
fn layout<T>(bytes: &[u8]) -> Result<&T, ParseError>
where
    T: zerocopy::FromBytes + zerocopy::KnownLayout + zerocopy::Immutable + zerocopy::Unaligned,
{
    match T::ref_from_prefix(bytes) {
        Ok((layout, _)) => Ok(layout),
        Err(_) => Err(ParseError::Truncated),
    }
}

/// Makes `Debug` print what `Display` does, so that test failures read like the tools' output.
macro_rules! debug_as_display {
    ($($name:ty),*) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                std::fmt::Display::fmt(self, f)
            }
        }
    )*};
}
use debug_as_display;

#[cfg(doctest)]
#[doc = include_str!("../README.md")]
struct Readme;
