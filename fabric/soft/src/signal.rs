//! Descriptors that become readable when an event, a reply or a completion is waiting.

use std::collections::VecDeque;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex, Weak};

use fabric::{Error, Result};
use rustix::event::{EventfdFlags, eventfd};

use crate::support::lock;

/// Readable while it has been raised more often than lowered.
pub(crate) struct Signal(OwnedFd);

impl Signal {
    pub fn new() -> Result<Self> {
        eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK | EventfdFlags::SEMAPHORE)
            .map(Self)
            .map_err(|cause| Error::system("make an eventfd", cause))
    }

    pub fn raise(&self) {
        // Fails only if the count would overflow, and then it is readable already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }

    pub fn lower(&self) {
        // Fails only if it was not raised.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    pub fn fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Signals to raise, once each, when this is dropped. Declare it before taking any lock: a thread
/// that is woken may run at once, in place of the one that woke it.
#[derive(Default)]
pub(crate) struct Wakeups([Option<Arc<Signal>>; 32]);

impl Wakeups {
    pub fn add(&mut self, signal: &Arc<Signal>) {
        let mut slots = self.0.iter_mut();
        match slots.find(|slot| slot.as_ref().is_none_or(|held| Arc::ptr_eq(held, signal))) {
            Some(slot) => *slot = Some(signal.clone()),
            None => signal.raise(),
        }
    }
}

impl Drop for Wakeups {
    fn drop(&mut self) {
        self.0.iter().map_while(Option::as_ref).for_each(|signal| signal.raise());
    }
}

/// A queue that is readable while it is not empty.
pub(crate) struct Mailbox<T> {
    items: Mutex<VecDeque<T>>,
    pub signal: Signal,
}

impl<T> Mailbox<T> {
    pub fn push(&self, item: T) {
        let mut items = lock(&self.items);
        items.push_back(item);
        self.signal.raise();
    }

    pub fn pop(&self) -> Option<T> {
        lock(&self.items).pop_front().inspect(|_| self.signal.lower())
    }
}

/// The mailboxes that programs have open for events, or for the SA's replies.
pub(crate) struct Listeners<T>(Vec<Weak<Mailbox<T>>>);

impl<T> Listeners<T> {
    pub fn new() -> Self {
        Self(Vec::new())
    }

    pub fn subscribe(&mut self) -> Result<Arc<Mailbox<T>>> {
        let mailbox = Arc::new(Mailbox { items: Mutex::default(), signal: Signal::new()? });
        self.0.retain(|listener| listener.strong_count() > 0);
        self.0.push(Arc::downgrade(&mailbox));
        Ok(mailbox)
    }

    pub fn iter(&self) -> impl Iterator<Item = Arc<Mailbox<T>>> {
        self.0.iter().filter_map(Weak::upgrade)
    }
}
