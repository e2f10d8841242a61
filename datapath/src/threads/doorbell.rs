//! Wakes a worker. It takes a system call only if the worker is asleep.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};

use rustix::event::{EventfdFlags, eventfd};

const AWAKE: u8 = 0;
const ASLEEP: u8 = 1;
const RUNG: u8 = 2;

/// It has cache lines of its own, because its worker reads it in every turn.
#[repr(align(128))]
pub struct Doorbell {
    state: AtomicU8,
    /// epoll watches it edge-triggered, so it is never read.
    event: OwnedFd,
}

impl Doorbell {
    pub fn new() -> io::Result<Self> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { state: AtomicU8::new(AWAKE), event })
    }

    pub fn ring(&self) {
        if self.state.swap(RUNG, AcqRel) == ASLEEP {
            // This fails only once the count has reached 2^64.
            let _ = rustix::io::write(&self.event, &1_u64.to_ne_bytes());
        }
    }

    /// Whether it has been rung since this last returned true.
    #[inline]
    pub fn take_ring(&self) -> bool {
        self.state.load(Relaxed) == RUNG && self.state.swap(AWAKE, AcqRel) == RUNG
    }

    /// Calls `sleep`, which must end at an edge of the descriptor, unless it has been rung.
    pub fn unless_rung<T>(&self, sleep: impl FnOnce() -> T) -> Option<T> {
        self.state.compare_exchange(AWAKE, ASLEEP, AcqRel, Acquire).ok()?;
        let outcome = sleep();
        // If it was rung meanwhile, that state must stay for `take_ring`.
        let _ = self.state.compare_exchange(ASLEEP, AWAKE, AcqRel, Acquire);
        Some(outcome)
    }

    pub fn is_asleep(&self) -> bool {
        self.state.load(Acquire) == ASLEEP
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ring_is_never_missed_and_only_a_sleeper_gets_an_event() {
        let doorbell = Doorbell::new().unwrap();
        let has_event = || rustix::io::read(&doorbell, &mut [0; 8]).is_ok();
        doorbell.ring();
        assert_eq!((has_event(), doorbell.unless_rung(|| ())), (false, None));
        assert!(doorbell.take_ring() && !doorbell.take_ring());

        assert_eq!(doorbell.unless_rung(|| doorbell.ring()), Some(()));
        assert!(has_event() && doorbell.take_ring());
    }
}
