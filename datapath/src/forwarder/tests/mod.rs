//! The forwarder with a simulated clock. The tests play the host, the control plane and the peers.

mod announcing;
mod checksums;
mod dhcp;
mod echoing;
mod essentials;
mod fragmenting;
mod guests;
mod guests_only;
mod hairpin;
mod listening;
mod loops;
mod moving;
mod own_requests;
mod port_claims;
mod rails;
mod random;
mod rig;

pub(super) use rig::any_handle;
