//! A QP's address handles.

use fabric::raw::{AddressId, SendRequest};
use wire::AddressVector;

/// What only the sending side of a QP needs.
pub(crate) struct Egress {
    addresses: Vec<Option<AddressVector>>,
    vacant: Vec<AddressId>,
    /// A copy of the send queue, to work through without holding it.
    pub batch: Vec<SendRequest>,
}

impl Egress {
    pub fn new(queue_size: usize) -> Self {
        Self { addresses: Vec::new(), vacant: Vec::new(), batch: Vec::with_capacity(queue_size) }
    }

    pub fn address(&self, id: AddressId) -> Option<&AddressVector> {
        self.addresses.get(id.0 as usize)?.as_ref()
    }

    pub fn address_count(&self) -> usize {
        self.addresses.len() - self.vacant.len()
    }

    pub fn add_address(&mut self, vector: AddressVector) -> AddressId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            let id = u32::try_from(self.addresses.len()).expect("memory runs out sooner");
            self.addresses.push(None);
            AddressId(id)
        });
        self.addresses[id.0 as usize] = Some(vector);
        id
    }

    /// Returns whether it existed.
    pub fn remove_address(&mut self, id: AddressId) -> bool {
        let removed = self.addresses.get_mut(id.0 as usize).and_then(Option::take);
        removed.inspect(|_| self.vacant.push(id)).is_some()
    }
}
