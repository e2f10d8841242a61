//! The way to one peer or group.

use fabric::{Address, QueuePair};
use wire::{AddressVector, Lid, Qpn};

/// What the SA said, and the address handle that is made from it at its first use.
#[derive(Debug, Default)]
pub struct Route {
    vector: Option<AddressVector>,
    address: Option<Address>,
}

impl Route {
    pub fn set(&mut self, vector: Option<AddressVector>) {
        if self.vector != vector {
            *self = Self { vector, address: None };
        }
    }

    pub fn dlid(&self) -> Option<Lid> {
        self.vector.map(|vector| vector.dlid)
    }

    pub fn is_known(&self) -> bool {
        self.vector.is_some()
    }

    #[inline]
    pub fn address(&self) -> Option<&Address> {
        self.address.as_ref()
    }

    /// Makes the address handle, if the route is known and has none.
    pub fn prepare(&mut self, queue_pair: &mut QueuePair, qpn: Qpn) -> fabric::Result<()> {
        if let (Some(vector), None) = (&self.vector, &self.address) {
            self.address = Some(queue_pair.create_address(vector, qpn)?);
        }
        Ok(())
    }
}
