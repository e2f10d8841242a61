//! The fabric's side of the forwarder: peers, paths, groups, and the frames that wait for them.

pub mod groups;
mod path;
pub mod prober;
mod route;
pub mod router;
pub mod table;
pub mod waiting;
