//! The crate against the running kernel, with iproute2 as the second opinion.
//!
//! Each test has a network namespace of its own. Those in `lab` need bonding and InfiniBand, so
//! they run in the lab's guest, which is also where an older kernel's lists of groups are tested.

mod addresses;
mod events;
mod groups;
mod lab;
mod links;
mod masters;
mod support;
