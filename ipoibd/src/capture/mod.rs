//! Copies packets to a client as pcapng. A slow client loses copies and delays nothing.

mod framing;
mod packet;
mod sink;
mod stream;

pub use packet::{Direction, SaMessage};
pub use sink::CaptureSink;
pub(crate) use stream::Capture;
