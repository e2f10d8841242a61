//! Locks and atomics. The tests take loom's, which try every order of the threads' steps.

use std::sync::PoisonError;
#[cfg(not(test))]
pub use std::sync::{Mutex, MutexGuard, atomic};

#[cfg(test)]
pub use loom::sync::{Mutex, MutexGuard, atomic};

/// Ignores poison, so that a queue pair can still be destroyed after a panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
