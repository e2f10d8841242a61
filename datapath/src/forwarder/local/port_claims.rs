//! Holds each claim to an IPv6 address that is made from the port's GUID, until the control plane
//! has looked for a kernel interface on the same port.
//!
//! Such an interface takes the same address, and ipoibd then chooses another. But one probe or
//! advertisement that leaves before we know of that interface would fail its duplicate address
//! detection for good.

use std::net::Ipv6Addr;

use crate::{Counter, limits};

#[derive(Debug, Default)]
pub struct PortClaims {
    held: Vec<(Ipv6Addr, Vec<u8>)>,
    /// One entry for each released frame that has yet to come by again.
    released: Vec<Ipv6Addr>,
}

impl PortClaims {
    /// Whether a claim to `address` has just been released. Each release counts once.
    pub fn take_released(&mut self, address: Ipv6Addr) -> bool {
        let position = self.released.iter().position(|&released| released == address);
        position.map(|index| self.released.swap_remove(index)).is_some()
    }

    /// Keeps `frame`. Returns whether the control plane has yet to be asked.
    pub fn hold(&mut self, address: Ipv6Addr, frame: &[u8]) -> Result<bool, Counter> {
        if self.held.len() >= limits::WAITING_PORT_CLAIMS {
            return Err(Counter::TxBacklogFull);
        }
        self.held.push((address, frame.to_vec()));
        Ok(self.held.len() == 1)
    }

    /// Releases the held frames if the addresses are ours, and otherwise drops them.
    pub fn resolve(&mut self, is_ours: bool) -> Vec<Vec<u8>> {
        let (released, frames) = self.held.drain(..).filter(|_| is_ours).unzip();
        self.released = released;
        frames
    }
}
