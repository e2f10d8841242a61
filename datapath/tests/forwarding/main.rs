//! The packet thread between a socket pair, which stands for the TAP, and the software fabric.
//! The tests play the host, the control plane and the peers.

mod allocation;
mod guests;
mod merging;
mod queue_pair;
mod rig;
mod translation;
mod waiting;
