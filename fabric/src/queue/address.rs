//! Address handles that may be dropped at any time, and are destroyed when that is safe.

use std::cell::Cell;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use wire::Qpn;

use crate::raw::AddressId;

/// A destination: an address handle of one queue pair, and the remote QP's number.
#[derive(Debug)]
pub struct Address {
    pub(super) id: AddressId,
    pub(super) qpn: Qpn,
    /// The handle is in use until this many sends have completed.
    pub(super) needed_until: Cell<u64>,
    owner: Addresses,
}

impl Drop for Address {
    fn drop(&mut self) {
        self.owner.dropped().push((self.id, self.needed_until.get()));
    }
}

/// One queue pair's dropped handles, each with the send that it must outlive.
#[derive(Debug, Default)]
pub(super) struct Addresses(Arc<Mutex<Vec<(AddressId, u64)>>>);

impl Addresses {
    pub fn adopt(&self, id: AddressId, qpn: Qpn) -> Address {
        Address { id, qpn, needed_until: Cell::new(0), owner: Self(Arc::clone(&self.0)) }
    }

    pub fn owns(&self, address: &Address) -> bool {
        Arc::ptr_eq(&self.0, &address.owner.0)
    }

    /// Hands over each dropped handle that no send needs. Returns whether others still wait.
    pub fn reap(&self, completed: u64, mut destroy: impl FnMut(AddressId)) -> bool {
        let mut dropped = self.dropped();
        for (id, _) in dropped.extract_if(.., |(_, needed_until)| *needed_until <= completed) {
            destroy(id);
        }
        !dropped.is_empty()
    }

    fn dropped(&self) -> MutexGuard<'_, Vec<(AddressId, u64)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
