//! Rewrites the packets that carry link-layer addresses, between Ethernet and IPoIB.
//!
//! This is mechanism only: which MAC stands for which peer is the caller's business.
//!
//! - A `packet` starts at its ARP or IP header, and may be followed by padding.
//! - Builders and rewriters append to `out`. One that fails or declines leaves `out` alone.
//! - Checksums are verified before a rewrite, so that corruption never gains a valid one. A
//!   checksum that the host left to the device must be completed first.
//! - No input causes a panic.

#![forbid(unsafe_code)]

pub mod arp;
mod checksum;
pub mod dhcp;
pub mod ethernet;
pub mod fragment;
mod hardware;
pub mod icmp;
pub mod ip;
pub mod membership;
pub mod ndp;
mod numbers;

pub use hardware::{FlaggedLinkAddr, Hardware, Origin};

/// Why a packet cannot be translated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Malformed {
    /// It is shorter than its headers or its own lengths say.
    #[error("cut off")]
    Truncated,
    /// A checksum does not hold.
    #[error("bad checksum")]
    Checksum,
    /// A field holds a value that its protocol does not allow.
    #[error("invalid field")]
    Invalid,
}

/// The `N` bytes at `offset`.
#[inline]
fn field<const N: usize>(bytes: &[u8], offset: usize) -> Result<[u8; N], Malformed> {
    bytes.get(offset..).and_then(<[u8]>::first_chunk).copied().ok_or(Malformed::Truncated)
}

/// The big-endian 16-bit number at `offset`.
#[inline]
fn word(bytes: &[u8], offset: usize) -> Result<u16, Malformed> {
    field(bytes, offset).map(u16::from_be_bytes)
}

/// A number for an 8-bit field. Callers have bounded it; one beyond the field saturates.
fn to_u8(number: impl TryInto<u8>) -> u8 {
    number.try_into().unwrap_or(u8::MAX)
}

/// A number for a 16-bit field, in the manner of [`to_u8`].
fn to_u16(number: impl TryInto<u16>) -> u16 {
    number.try_into().unwrap_or(u16::MAX)
}

/// Fails with `error` unless `condition` holds.
#[inline]
fn require(condition: bool, error: Malformed) -> Result<(), Malformed> {
    if condition { Ok(()) } else { Err(error) }
}
