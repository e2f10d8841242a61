//! The engine. Start reading at `state`, and go on to `polling` and `groups`.

mod audit;
mod clean_up;
mod commands;
mod groups;
mod listing;
mod paths;
mod polling;
mod port_changes;
mod queries;
mod retries;
mod state;

pub use state::Engine;
