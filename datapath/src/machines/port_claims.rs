//! Holds each claim to an IPv6 address that is made from the port's GUID, until the control plane
//! has looked for a kernel interface on the same port.
//!
//! Such an interface takes the same address, and we give way. But one probe or advertisement that
//! leaves before we know of it would fail its duplicate address detection for good.

use std::net::Ipv6Addr;

use crate::{Counter, limits};

#[derive(Debug, Default)]
pub struct PortClaims {
    held: Vec<(Ipv6Addr, Vec<u8>)>,
    /// One entry for each released frame that has yet to come by again.
    passes: Vec<Ipv6Addr>,
}

impl PortClaims {
    /// Whether a claim to `address` has just been released.
    pub fn take_pass(&mut self, address: Ipv6Addr) -> bool {
        let pass = self.passes.iter().position(|&passed| passed == address);
        pass.map(|index| self.passes.swap_remove(index)).is_some()
    }

    /// Keeps `frame`. Returns whether the control plane has yet to be asked.
    pub fn hold(&mut self, address: Ipv6Addr, frame: &[u8]) -> Result<bool, Counter> {
        if self.held.len() >= limits::WAITING_PORT_CLAIMS {
            return Err(Counter::TxBacklogFull);
        }
        self.held.push((address, frame.to_vec()));
        Ok(self.held.len() == 1)
    }

    /// Gives the frames that are to be sent.
    pub fn resolve(&mut self, is_ours: bool) -> Vec<Vec<u8>> {
        let (passes, frames) = self.held.drain(..).filter(|_| is_ours).unzip();
        self.passes = passes;
        frames
    }
}
