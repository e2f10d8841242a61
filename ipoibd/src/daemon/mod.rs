//! The control plane: one task that owns every port and interface, and never waits for either.
//!
//! An input only records what is now true or wanted. Each interface then works from whatever
//! holds towards what should, so a first start, a reregister and a replug are the same code.
//! Start reading at `event_loop`, and go on to `interface`.

mod adapters;
mod added;
mod bonds;
mod calls;
mod captures;
mod change_queue;
mod changes;
mod clients;
mod diagnose;
mod embedded;
mod environment;
mod event_loop;
mod group_poll;
mod guest_records;
mod host_events;
mod host_watch;
mod ids;
mod inbox;
mod interface;
mod lifecycle;
mod lock;
mod log_limit;
mod node_descriptions;
mod planning;
mod port;
mod process;
mod rails;
mod reload;
mod rollout;
mod sa_reader;
mod snapshots;
mod state;
mod stations;
mod status;

pub use embedded::Embedded;
pub use process::main;
