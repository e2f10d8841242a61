//! The daemon's end of a capture.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime};

use datapath::Datagram;
use tokio::sync::mpsc;

use super::framing;
use super::packet::{Direction, SaMessage};

/// What the file shows as an interface.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    Interface(String),
    Sa(String),
}

#[derive(Debug)]
pub struct Packet {
    pub origin: Origin,
    pub direction: Direction,
    pub since_epoch: Duration,
    pub bytes: Vec<u8>,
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
    pub(super) fn new(queue: mpsc::Sender<Packet>, with_sa: bool) -> Self {
        Self { queue, dropped: Arc::default(), with_sa }
    }

    /// How many packets found the queue full.
    pub(super) fn dropped(&self) -> u64 {
        self.dropped.load(Ordering::Relaxed)
    }

    pub fn datagram(&self, interface: &str, datagram: &Datagram) {
        let direction = if datagram.outbound { Direction::Out } else { Direction::In };
        self.offer(direction, |_| (Origin::Interface(interface.into()), framing::ipoib(datagram)));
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

    fn offer(&self, direction: Direction, copy: impl FnOnce(Duration) -> (Origin, Vec<u8>)) {
        match self.queue.try_reserve() {
            Ok(permit) => {
                let since_epoch = since_epoch();
                let (origin, bytes) = copy(since_epoch);
                permit.send(Packet { origin, direction, since_epoch, bytes });
            }
            Err(mpsc::error::TrySendError::Full(())) => {
                self.dropped.fetch_add(1, Ordering::Relaxed);
            }
            Err(mpsc::error::TrySendError::Closed(())) => {}
        }
    }
}

pub fn since_epoch() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
