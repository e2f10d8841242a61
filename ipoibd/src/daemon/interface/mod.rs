//! One IPoIB interface, as the control plane sees it.
//!
//! `inputs` records what happens in an `Observed`. From that and the settings, `desired` works out
//! what should hold, and `diff` lists the steps to it; both are pure functions. `reconcile` has `apply`
//! take the steps, which records each only once it has succeeded.

mod adoption;
mod apply;
mod desired;
mod diff;
mod host_state;
mod identity;
mod inputs;
mod lifetime;
mod memberships;
mod observed;
mod reconcile;
mod retries;
mod state;
mod status;
mod tap_device;
mod tenancy;
#[cfg(test)]
mod tests;
mod watchdog;

pub use adoption::discard_if_ours;
pub use host_state::{HostState, Top};
pub use identity::Identity;
pub use lifetime::Handover;
pub use state::Interface;
