//! What can be captured, as the daemon describes it.

use fabric::PortName;
use wire::Lid;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// From the fabric.
    In,
    /// To the fabric.
    Out,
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
