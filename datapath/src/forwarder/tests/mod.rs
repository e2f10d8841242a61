//! The forwarder with a simulated clock. The tests play the host, the control plane and the peers.

mod announcing;
mod dhcp;
mod echoing;
mod essentials;
mod guests;
mod port_claims;
mod random;
mod rig;
