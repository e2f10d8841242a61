//! The TAP's side of the forwarder: the host and its guests, their addresses and their groups.

pub mod addresses;
mod announcer;
pub mod claims;
mod conflicts;
pub mod copies;
pub mod dad;
mod gateways;
pub mod guests;
pub mod hairpin;
pub mod listeners;
mod pacer;
pub mod port_claims;
mod probes;
mod querier;
pub mod requests;
pub mod stations;
pub mod subnet_samples;
