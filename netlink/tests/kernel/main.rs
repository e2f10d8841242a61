//! The crate against the running kernel, with iproute2 as the second opinion.
//!
//! Each test has a network namespace of its own. Those in `lab` need bonding and InfiniBand, so
//! they run only through `tests/in-lab`, which also tries the rest on an older kernel.

mod addresses;
mod events;
mod groups;
mod lab;
mod links;
mod masters;
mod namespaces;
mod observer;
mod routes;
mod snapshot;
mod support;
