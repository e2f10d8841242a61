//! A QP's address handles.

use fabric::raw::{AddressId, SendRequest};
use slab::Slab;
use wire::AddressVector;

/// What only the sending side of a QP needs.
pub(crate) struct Egress {
    pub addresses: Slab<AddressVector>,
    /// A copy of the send queue, to work through without holding it.
    pub batch: Vec<SendRequest>,
}

impl Egress {
    pub fn new(queue_size: usize) -> Self {
        Self { addresses: Slab::new(), batch: Vec::with_capacity(queue_size) }
    }

    pub fn address(&self, id: AddressId) -> Option<&AddressVector> {
        self.addresses.get(id.0 as usize)
    }
}
