//! What can be captured, as the daemon describes it.

use fabric::PortName;
use wire::{Gid, Lid, Qpn};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the fabric.
    In,
    /// To the fabric.
    Out,
}

/// One end of a datagram, as far as it is known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Endpoint {
    pub qpn: Option<Qpn>,
    pub gid: Option<Gid>,
}

/// One IPoIB datagram.
#[derive(Clone, Copy, Debug)]
pub struct Datagram<'a> {
    pub interface: &'a str,
    pub direction: Direction,
    pub source: Endpoint,
    pub destination: Endpoint,
    /// Its bytes in order, from the 4-byte IPoIB header on.
    pub parts: &'a [&'a [u8]],
}

/// One request to the SA, or one reply.
#[derive(Clone, Copy, Debug)]
pub struct SaMessage<'a> {
    pub port: &'a PortName,
    pub direction: Direction,
    pub source: Lid,
    pub destination: Lid,
    /// The capture keeps only the first MAD of a longer table.
    pub bytes: &'a [u8],
}
