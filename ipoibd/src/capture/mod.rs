//! Copies packets to a client as pcapng. A slow client loses copies and delays nothing.

mod framing;
mod stream;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use fabric::PortName;
use tokio::sync::mpsc;
use wire::{Gid, Lid, Qpn};

pub(crate) use stream::Capture;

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
    /// Of a table that is longer than one MAD, only that much is kept.
    pub bytes: &'a [u8],
}

/// What the file shows as an interface.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Origin {
    Interface(String),
    Sa(String),
}

#[derive(Debug)]
struct Packet {
    origin: Origin,
    direction: Direction,
    since_epoch: Duration,
    bytes: Vec<u8>,
}

/// Takes packets for one capture, from any thread. It never waits: when the reader is behind,
/// a packet is counted and not copied.
#[derive(Clone, Debug)]
pub struct CaptureSink {
    queue: mpsc::Sender<Packet>,
    dropped: Arc<AtomicU64>,
    with_sa: bool,
}

impl CaptureSink {
    pub fn datagram(&self, datagram: &Datagram) {
        let copy = |_| (Origin::Interface(datagram.interface.into()), framing::ipoib(datagram));
        self.offer(datagram.direction, copy);
    }

    pub fn mad(&self, message: &SaMessage) {
        if self.with_sa {
            let copy = |time| (Origin::Sa(message.port.to_string()), framing::erf(message, time));
            self.offer(message.direction, copy);
        }
    }

    /// Whether the reader has gone, so that this sink should be dropped.
    pub fn is_closed(&self) -> bool {
        self.queue.is_closed()
    }

    /// Completes when the reader has gone.
    pub async fn closed(&self) {
        self.queue.closed().await;
    }

    fn offer(&self, direction: Direction, copy: impl FnOnce(Duration) -> (Origin, Vec<u8>)) {
        match self.queue.try_reserve() {
            Ok(room) => {
                let since_epoch = since_epoch();
                let (origin, bytes) = copy(since_epoch);
                room.send(Packet { origin, direction, since_epoch, bytes });
            }
            Err(mpsc::error::TrySendError::Full(())) => {
                self.dropped.fetch_add(1, Ordering::Relaxed);
            }
            Err(mpsc::error::TrySendError::Closed(())) => {}
        }
    }
}

fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
