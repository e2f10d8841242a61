//! The engine against a model of OpenSM, in simulated time.

mod attaching;
mod auditing;
mod joining;
mod kernel;
mod other_fabrics;
mod paths;
mod properties;
mod queries;
mod recovery;
mod sa;
mod scarcity;
mod sim;
