//! Address handles that may be dropped at any time, and are destroyed when that is safe.
//!
//! A send ring keeps a clone of an address until its sends are over. So once the last clone is
//! gone, the adapter has no more use for the handle.

use std::sync::Arc;

use wire::Qpn;

use super::status::Status;
use super::sync::{Mutex, lock};
use crate::raw::AddressId;

/// A destination: an address handle of one queue pair, and the remote QP's number.
///
/// Clones share the handle. Dropping one never calls the adapter.
#[derive(Clone, Debug)]
pub struct Address(Arc<Handle>);

#[derive(Debug)]
struct Handle {
    id: AddressId,
    qpn: Qpn,
    owner: Arc<UnusedAddresses>,
}

impl Address {
    pub(super) fn new(id: AddressId, qpn: Qpn, owner: &Arc<UnusedAddresses>) -> Self {
        Self(Arc::new(Handle { id, qpn, owner: Arc::clone(owner) }))
    }

    #[inline]
    pub(super) fn destination(&self) -> (AddressId, Qpn) {
        (self.0.id, self.0.qpn)
    }

    #[inline]
    pub(super) fn is_clone_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    /// Each queue pair has exactly one status, so the status identifies it.
    #[inline]
    pub(super) fn belongs_to(&self, status: &Arc<Status>) -> bool {
        Arc::ptr_eq(&self.0.owner.status, status)
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        lock(&self.owner.ids).push(self.id);
        self.owner.status.raise(Status::UNUSED_ADDRESS);
    }
}

/// The handles of one queue pair that wait to be destroyed.
#[derive(Debug)]
pub(super) struct UnusedAddresses {
    ids: Mutex<Vec<AddressId>>,
    status: Arc<Status>,
}

impl UnusedAddresses {
    pub fn new(status: Arc<Status>) -> Self {
        Self { ids: Mutex::default(), status }
    }

    pub fn take(&self) -> Vec<AddressId> {
        self.status.take(Status::UNUSED_ADDRESS);
        std::mem::take(&mut lock(&self.ids))
    }
}
