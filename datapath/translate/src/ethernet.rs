//! The Ethernet II header.

use wire::Mac;

use crate::{Malformed, field, word};

/// The EtherType of IPv4.
pub const IPV4: u16 = 0x0800;
/// The EtherType of ARP.
pub const ARP: u16 = 0x0806;
/// The EtherType of reverse ARP.
pub const RARP: u16 = 0x8035;
/// The EtherType of IPv6.
pub const IPV6: u16 = 0x86dd;

/// An Ethernet header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The station or group that the frame is for.
    pub destination: Mac,
    /// The station that sent it.
    pub source: Mac,
    /// What follows the header.
    pub ether_type: u16,
}

impl Header {
    /// Its size on the wire.
    pub const LEN: usize = 14;

    /// Reads the header at the start of `frame`.
    #[inline]
    pub fn parse(frame: &[u8]) -> Result<Self, Malformed> {
        let ether_type = word(frame, 12)?;
        Ok(Self { destination: Mac(field(frame, 0)?), source: Mac(field(frame, 6)?), ether_type })
    }

    /// The header as it is sent.
    #[inline]
    pub fn to_bytes(&self) -> [u8; Self::LEN] {
        let mut bytes = [0; Self::LEN];
        bytes[..6].copy_from_slice(&self.destination.0);
        bytes[6..12].copy_from_slice(&self.source.0);
        bytes[12..].copy_from_slice(&self.ether_type.to_be_bytes());
        bytes
    }
}
