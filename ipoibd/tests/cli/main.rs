//! The real binary and the real servers, with each test standing in for the daemon's event loop.

mod capture;
mod changes;
mod cni;
mod commands;
mod config;
mod metrics;
mod mock;
mod ports;
mod protocol;
mod slow_requests;
mod socket;
