//! The daemon as a service on a node whose files, users and names may all lie beyond the link.
//!
//! systemd's own ways to change the user and to protect folders ask the name service and look at
//! mounts before the program runs, and so can wait for the link that it is about to start.

pub mod accounts;
mod descriptors;
pub mod holder;
pub mod keeper;
pub mod last_settings;
pub mod memory;
pub mod network_manager;
pub mod privileges;
pub mod sandbox;

pub use descriptors::raise_descriptor_limit;

/// Where the service keeps its socket and its records.
pub const RUNTIME_DIRECTORY: &str = "/run/ipoibd";
