//! What an InfiniBand port can do, and safe rings on top of it.
//!
//! A back end implements [`Fabric`], [`Port`], [`SaChannel`] and the traits of [`raw`]. Nothing
//! waits for the fabric: events, replies and completions each have a descriptor that becomes
//! readable.

mod error;
pub mod memory;
mod port;
mod queue;
pub mod raw;

pub use error::{Error, Result};
pub use port::{
    Event, Fabric, LinkLayer, Port, PortInfo, PortName, PortState, SaAddress, SaChannel, SaReceipt,
};
pub use queue::{
    Address, GuestQps, Keys, Polled, QpControl, QueueOptions, QueuePair, ReceiveRing, Received,
    RingSizes, Rings, SendRing, SendSpace, WorkerSet,
};
