//! Helpers for locks and errors.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poison, so that a failing test can still drop its queue pairs.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What the kernel answers to a request that breaks the rules of verbs.
pub fn invalid(action: &'static str) -> fabric::Error {
    fabric::Error::system(action, rustix::io::Errno::INVAL)
}
