//! An in-process InfiniBand switch, adapters and subnet administrator.
//!
//! A [`Subnet`] is one switch and a subnet manager that behaves as OpenSM does. Each [`Adapter`]
//! has one port, and a [`Host`] shows some of them to a program as a [`fabric::Fabric`]. The
//! subnet and its adapters also have the faults and the views that tests need.
//!
//! ```
//! use fabric::{Fabric, PortState};
//! use ib_fabric_soft::{AdapterConfig, Subnet};
//!
//! let subnet = Subnet::default();
//! let adapter = subnet.add_adapter(AdapterConfig::default());
//! let port = adapter.host().open("soft0", 1)?;
//! assert_eq!(port.info()?.state, PortState::Active);
//! adapter.pull_cable();
//! assert_eq!(port.info()?.state, PortState::Down);
//! # Ok::<(), fabric::Error>(())
//! ```
//!
//! There are no threads: a send is delivered, with one copy, before `post_send` returns, and an
//! SA request is answered before `send` does.

// Locks are taken in this order: the sending QP's `egress`, the subnet's state (shared on the data
// path), one receiving QP's `ingress`, one QP's `queues`, a mailbox. Polling and posting receives
// take only `queues`, which is never held during a copy.

mod adapter;
mod config;
mod counters;
mod device;
mod dma;
mod groups;
mod handle;
mod hca;
mod host;
mod manager;
mod qp;
mod quirks;
mod sa;
mod signal;
mod srq_handle;
mod subnet;
mod support;
mod switch;
mod transmit;

pub use adapter::{ALL, Adapter, Datagram};
pub use config::{AdapterConfig, Announce, Membership, Partition, Provider, SaMode, SubnetConfig};
pub use counters::{Counter, Direction};
pub use host::Host;
pub use qp::{GuestQpStatus, QpStatus, SrqStatus};
pub use quirks::SaQuirk;
pub use subnet::Subnet;
