//! The TAP's side of the forwarder: the host and its guests, their addresses and their groups.

mod announcer;
pub mod arp_senders;
mod conflicts;
pub mod dad;
mod guests;
mod listeners;
mod pacer;
pub mod port_claims;
mod querier;
mod recent_requests;
pub mod stations;
pub mod subnet_samples;
