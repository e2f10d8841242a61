//! The real binary and the real servers, with each test standing in for the daemon's actor.

mod capture;
mod changes;
mod cni;
mod commands;
mod config;
mod metrics;
mod mock;
mod ports;
mod protocol;
mod socket;
