//! Whole daemons on the software fabric, driven through real TAP interfaces and sockets.
//!
//! Each test makes a subnet and nameless network namespaces of its own. They need `ip`, `ping`,
//! access to `/dev/net/tun`, and root or user namespaces.
//!
//! `IPOIBD_WORKERS` gives every host that many packet threads.
//!
//! Tests wait for outcomes and do not time them: `bench/` measures how long recovery takes.

mod addresses;
mod bystanders;
mod capture;
mod changes;
mod chaos;
mod clients;
mod diagnose;
mod drop_counters;
mod forwarding;
mod guests;
mod history;
mod hostile;
mod lifecycle;
mod moved;
mod multicast;
mod other_fabrics;
mod reconciling;
mod recovery;
mod support;
mod workers;
