//! One port: its attributes, and its one client of the SA. The join engine is that client. It
//! outlives the adapter, and nothing outside this module sees it.

mod adapter;
mod descriptions;
mod groups;
mod kernel;
mod notices;
mod paths;
mod queries;
mod sharing;
mod state;
mod stats;
mod tallies;

pub use notices::Notice;
pub use sharing::KernelUse;
pub use state::{Owner, Port, Ports};
