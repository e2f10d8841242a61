//! Reference-counted InfiniBand multicast joins and path queries, with no I/O.
//!
//! The subnet administrator (SA) keeps one membership for each port and group, and counts
//! nothing: one leave undoes any number of joins. So all users of a port must be counted in one
//! place, and an [`Engine`] is that place. It has no socket, thread or clock. The caller
//! supplies the time and a seed, so the same inputs always give the same run.
//!
//! | Methods | Purpose |
//! |---|---|
//! | [`Engine::set_port`], `handle_*` | Inputs: the port, its events, replies and the time |
//! | [`Engine::join`], [`Engine::attach`], [`Engine::resolve_path`], [`Engine::query`], ... | Commands |
//! | [`Engine::poll_output`], [`Engine::poll_query`], [`Engine::poll_timeout`] | What to do, and when to call again |
//! | [`Engine::groups`], [`Engine::lookup`], [`Engine::stats`] | Reports |
//!
//! After each input or command, call `poll_output` until it gives `None`, then `poll_timeout`.
//! Commands may be given between two outputs, and no request is built until every other output
//! has been taken: what a caller does about an event shapes the next request.
//!
//! ```
//! use std::time::Instant;
//!
//! use mcast_core::wire::{Lid, Mtu, PKey, ipoib::Partition};
//! use mcast_core::{Config, Engine, JoinRequest, Output, Port};
//!
//! let now = Instant::now();
//! let mut engine = Engine::new(now, 0x0014_05a1_b2c3_0011, Config::default());
//! let gid = "fe80::14:5a1:b2c3:11".parse()?;
//! let pkeys = vec![PKey::DEFAULT];
//! engine.set_port(now, Some(Port { gid, sm_lid: Lid(1), active_mtu: Mtu::B4096, pkeys }));
//!
//! // Two users of one group cost one request.
//! let request = JoinRequest::broadcast(Partition::new(PKey::DEFAULT));
//! let (first, second) = (engine.join(now, request), engine.join(now, request));
//! assert_ne!(first, second);
//! assert!(matches!(engine.poll_output(), Some(Output::SendMad { .. })));
//! assert_eq!(engine.poll_output(), None);
//!
//! // Now wait for a reply to give to `handle_mad`, but no longer than this.
//! assert!(engine.poll_timeout() > Some(now));
//! # Ok::<(), mcast_core::wire::ParseError>(())
//! ```
//!
//! `examples/listen.rs` has a whole loop. Each exchange with the SA, and each change of a group's
//! state, is one `tracing` event at the debug level.

#![forbid(unsafe_code)]

mod attachments;
mod config;
mod engine;
mod group;
mod jitter;
mod key;
mod member;
mod output;
mod port;
mod query;
mod report;
mod request;
mod retry_timers;
mod scheduler;
mod transaction;

pub use config::Config;
pub use engine::Engine;
pub use output::{Event, Handle, JoinError, Loss, Output, PathError, PathId, QpId};
pub use port::{Port, PortEvent};
pub use query::{Query, QueryError, QueryId, Records};
pub use report::{AttachState, AttachmentInfo, AuditMethod, GroupInfo, GroupState, Latency, Stats};
pub use request::{Field, JoinRequest, Role};
pub use wire;
