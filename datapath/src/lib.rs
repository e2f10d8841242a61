//! Forwarding between an Ethernet TAP and an IPoIB queue pair.
//!
//! One [`PacketThread`] for each interface owns the queue pair, the rings and its tables. It takes
//! [`Command`]s and gives [`Report`]s, and never waits for the control plane: a frame with no route
//! is kept, within bounds, while the route is asked for. In steady state it does not allocate, log
//! or copy a payload, and it leaves every call that may sleep to a separate thread.

#[cfg(test)]
mod clock;
mod counters;
mod forwarder;
mod limits;

pub mod macs;
mod messages;
mod packets;
mod tap;
mod threads;

pub use counters::{Counter, Counters};
pub use limits::{MAX_SEGMENTS, RING_SIZES};
pub use messages::{
    Command, Datagram, Host, LinkConfig, LocalAddresses, Neighbour, NeighbourKind, Observer,
    PathOutcome, PathState, ProbeError, ProbeReply, Rails, Report, Stats,
};
// Only the look-up benchmark uses this.
#[doc(hidden)]
pub use forwarder::Peers;
pub use tap::{Offloads, Tap, TapError};
pub use threads::{PacketOptions, PacketThread, SpawnError, prove_checksums};
pub use translate::dhcp::{ClientId, Identity};
