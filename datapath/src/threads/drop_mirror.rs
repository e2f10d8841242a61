//! Repeats the packet path's losses in the kernel's counters of the TAP.
//!
//! Each loss takes a system call. So a thread of its own makes them, at a limited rate and at the
//! daemon's ordinary priority, and a worker only adds to its backlog.

use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{self, Thread};
use std::time::Duration;

use crate::Tap;
use crate::counters::Losses;
use crate::tap::KernelDrops;

/// These two allow 10,000 losses a second in each direction.
const BATCH: u64 = 500;
const PAUSE: Duration = Duration::from_millis(50);
/// Losses beyond this are left out, so that the counters come to rest soon after a flood.
const LONGEST_BACKLOG: u64 = 100_000;

/// Dropping it frees the TAP, and ends the thread.
pub struct DropMirror {
    noted: Losses,
    work: Arc<Work>,
    thread: Thread,
}

struct Work {
    tap: Mutex<Option<Arc<Tap>>>,
    tx: Backlog,
    rx: Backlog,
}

impl DropMirror {
    pub fn spawn(tap: Arc<Tap>) -> io::Result<Self> {
        let work = Arc::new(Work {
            tap: Mutex::new(Some(tap)),
            tx: Backlog::default(),
            rx: Backlog::default(),
        });
        let own = Arc::clone(&work);
        let thread = thread::Builder::new().name("drop-mirror".into()).spawn(move || own.run())?;
        Ok(Self { noted: Losses::default(), work, thread: thread.thread().clone() })
    }

    /// Takes the interface's totals. It never waits.
    #[inline]
    pub fn note(&mut self, totals: Losses) {
        if totals != self.noted {
            self.work.tx.add(totals.tx.saturating_sub(self.noted.tx));
            self.work.rx.add(totals.rx.saturating_sub(self.noted.rx));
            self.noted = totals;
            self.thread.unpark();
        }
    }
}

impl Drop for DropMirror {
    fn drop(&mut self) {
        *self.work.tap() = None;
        self.thread.unpark();
    }
}

impl Work {
    fn tap(&self) -> MutexGuard<'_, Option<Arc<Tap>>> {
        self.tap.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self) {
        let drops = KernelDrops::open();
        while let Some(count) = self.mirror_batch(&drops) {
            if count == 0 { thread::park() } else { thread::sleep(PAUSE) }
        }
    }

    /// Returns how many losses there were, or `None` once the interface has stopped.
    fn mirror_batch(&self, drops: &KernelDrops) -> Option<u64> {
        let tap = self.tap();
        let tap = tap.as_deref()?;
        let (tx, rx) = (self.tx.take_batch(), self.rx.take_batch());
        let counted: u64 = (0..tx).map_while(|_| drops.count_tx(tap).then_some(1)).sum();
        // A loss in the wrong column says more than none at all.
        (0..rx + tx - counted).for_each(|_| drops.count_rx(tap));
        Some(tx + rx)
    }
}

/// The losses in one direction that the kernel has yet to count.
#[derive(Default)]
struct Backlog(AtomicU64);

impl Backlog {
    fn add(&self, losses: u64) {
        self.update(|backlog| backlog.saturating_add(losses).min(LONGEST_BACKLOG));
    }

    fn take_batch(&self) -> u64 {
        self.update(|backlog| backlog.saturating_sub(BATCH)).min(BATCH)
    }

    /// Returns the earlier value.
    fn update(&self, change: impl Fn(u64) -> u64) -> u64 {
        let (Ok(earlier) | Err(earlier)) =
            self.0.fetch_update(Relaxed, Relaxed, |backlog| Some(change(backlog)));
        earlier
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batches(additions: &[u64]) -> Vec<u64> {
        let backlog = Backlog::default();
        additions.iter().for_each(|&losses| backlog.add(losses));
        std::iter::repeat_with(|| backlog.take_batch()).take_while(|&count| count > 0).collect()
    }

    #[test]
    fn every_loss_of_a_burst_is_taken() {
        assert_eq!(batches(&[1, 0, 1200]), [500, 500, 201]);
    }

    #[test]
    fn a_flood_leaves_ten_seconds_of_work() {
        let batches = batches(&[60_000, 60_000, u64::MAX]);
        assert_eq!(batches, [500; 200]);
        assert_eq!(PAUSE * 200, Duration::from_secs(10));
    }
}
