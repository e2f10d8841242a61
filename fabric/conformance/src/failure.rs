//! How a case fails without a panic, and how it waits.

use std::os::fd::BorrowedFd;
use std::thread;
use std::time::{Duration, Instant};

use fabric::raw::{CompletionStatus, PostError};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// The result of a case that may run on real hardware.
pub type Outcome<T = ()> = Result<T, Failure>;

/// What the adapter did wrong.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// It refused a call.
    #[error(transparent)]
    Refused(#[from] fabric::Error),
    /// It took a work request, and never finished it.
    #[error("the adapter did not complete a work request")]
    NeverCompleted,
    /// It finished a work request with an error.
    #[error("the adapter completed a work request with the status {0:?}")]
    Completed(CompletionStatus),
    /// It sent datagrams that did not arrive.
    #[error("the adapter sent {sent} to its own port, and {arrived} arrived")]
    Lost {
        /// How many datagrams were sent.
        sent: usize,
        /// How many of them arrived.
        arrived: usize,
    },
    /// It broke this rule of verbs.
    #[error("{0}")]
    Wrong(&'static str),
}

impl From<PostError> for Failure {
    fn from(error: PostError) -> Self {
        Self::Refused(error.cause)
    }
}

/// Fails with [`Failure::Wrong`] unless `holds`.
pub fn require(holds: bool, otherwise: &'static str) -> Outcome {
    if holds { Ok(()) } else { Err(Failure::Wrong(otherwise)) }
}

/// Repeats `probe` until it finds something. Gives `None` if `patience` runs out first.
pub fn wait<T>(
    patience: Duration,
    mut probe: impl FnMut() -> Outcome<Option<T>>,
) -> Outcome<Option<T>> {
    let deadline = Instant::now() + patience;
    loop {
        // The clock is read first, so that a thread that was held up still looks once more.
        let is_late = Instant::now() >= deadline;
        match probe()? {
            None if !is_late => thread::sleep(Duration::from_millis(2)),
            found => return Ok(found),
        }
    }
}

/// Whether an event loop would wake for `fd` within `timeout`.
pub fn becomes_ready(fd: BorrowedFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).unwrap_or_default();
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)).is_ok_and(|ready| ready > 0)
}

/// Whether an event loop would wake for `fd` now.
pub fn is_ready(fd: BorrowedFd) -> bool {
    becomes_ready(fd, Duration::ZERO)
}
