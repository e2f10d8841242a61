//! Checksums, segmentation and coalescing, as functions over byte slices.
//!
//! A TAP with offloads hands over packets of up to 64 KiB with unfinished checksums, and takes
//! such packets back. [`Segmenter`] and [`finish_checksum`] turn them into packets for the wire;
//! [`Coalescer`] does the reverse. Payloads are read once, for their checksum, and never moved.
//!
//! Every `packet` starts at its IP header. No input causes a panic, and only [`Coalescer::new`]
//! and [`Probe::all`] allocate.

mod adapter;
pub mod checksum;
mod coalesce;
mod error;
mod flow;
mod headers;
mod segment;
mod vnet;

pub use adapter::{AdapterChecksums, Probe};
pub use coalesce::{Coalescer, MAX_HEADERS, MAX_RUN, Run, supersedes};
pub use error::Malformed;
pub use flow::flow_hash;
pub use segment::Segmenter;
pub use vnet::{VnetHeader, finish_checksum};
