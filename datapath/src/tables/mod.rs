//! The packet thread's tables. Each is bounded, and none does I/O.

mod groups;
mod guests;
mod listeners;
mod peers;
mod route;
mod throttle;
mod waiting;

pub use groups::Groups;
pub use guests::{Claim, Evidence, Guests};
pub use listeners::Listeners;
pub use peers::{Peers, Source};
pub use route::Route;
pub use throttle::Throttle;
pub use waiting::{Awaited, Waiting};
