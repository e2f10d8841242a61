//! The observers that see every datagram, such as `ipoibd capture`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use crate::{Datagram, Observer};

/// How often the observers are asked whether they have finished, in case the link is silent.
const CHECK_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Observers {
    /// Spares the workers the lock while there are none.
    are_present: AtomicBool,
    list: Mutex<List>,
}

#[derive(Default)]
struct List {
    observers: Vec<Observer>,
    next_check: Option<Instant>,
}

impl Observers {
    pub fn add(&self, observer: Observer) {
        let mut list = self.lock();
        list.observers.push(observer);
        self.are_present.store(true, Relaxed);
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        !self.are_present.load(Relaxed)
    }

    #[cold]
    pub fn show(&self, datagram: &Datagram<'_>) {
        self.lock().observers.retain_mut(|observer| observer(Some(datagram)));
    }

    /// Removes the observers that have finished, if a check is due. Returns when the next one is.
    #[inline]
    pub fn remove_finished(&self, now: Instant) -> Option<Instant> {
        if self.is_empty() {
            return None;
        }
        let mut list = self.lock();
        if list.next_check.is_none_or(|due| due <= now) {
            list.next_check = Some(now + CHECK_INTERVAL);
            list.observers.retain_mut(|observer| observer(None));
            self.are_present.store(!list.observers.is_empty(), Relaxed);
        }
        list.next_check
    }

    fn lock(&self) -> MutexGuard<'_, List> {
        self.list.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
