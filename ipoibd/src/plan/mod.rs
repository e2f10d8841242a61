//! From the tables of the settings to the interfaces that this host should have.
//!
//! A table may stand for no port or for several, and its values may depend on the host. The
//! [`Planner`] works that out with no I/O, and the daemon makes what the [`Plan`] lists.

mod expand;
mod names;
mod numbering;
mod planner;
pub mod record;
pub mod system;
pub mod takeover;
#[cfg(test)]
mod tests;

pub use expand::{Host, Origin, Plan, Planned, Unplanned};
pub use planner::Planner;
