//! Forwarding between an Ethernet TAP and an IPoIB queue pair.
//!
//! One [`PacketThread`] for each interface owns the queue pair, the rings and its tables. It
//! takes [`Command`]s and gives [`Report`]s, and never waits for the control plane: a frame with
//! no route is kept, within bounds, while the route is asked for. In steady state it does not
//! allocate, lock, log or copy a payload.

mod counters;
mod limits;
mod linger;
pub mod macs;
mod messages;
mod node;
mod packet_loop;
mod tables;
mod tap;
mod thread;

pub use counters::{Counter, Counters, DropReason};
pub use limits::{MAX_SEGMENTS, RING_SIZES};
pub use messages::{
    Command, Datagram, Host, Link, Neighbour, Observer, PathOutcome, PathState, Report, Stats,
};
// For the benchmark alone.
#[doc(hidden)]
pub use tables::Peers;
pub use tap::{Offloads, Tap, TapError};
pub use thread::{PacketThread, Tuning};
pub use translate::dhcp::{ClientId, Identity};
