//! What the daemon learns of the machine: netlink's events, the host's groups, its adapters, its
//! other IPoIB interfaces, and the guests on a TAP.

mod adapters;
mod events;
mod group_poll;
pub mod guests;
mod rails;

pub use adapters::{Adapters, NoPort};
pub use events::{HostEvents, Reading};
pub use group_poll::GroupPoll;
pub use rails::RailSurvey;
