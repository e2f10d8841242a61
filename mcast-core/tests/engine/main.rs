//! The engine against a model of OpenSM, in simulated time.

mod attaching;
mod auditing;
mod captures;
mod joining;
mod paths;
mod properties;
mod recovery;
mod sa;
mod sim;
