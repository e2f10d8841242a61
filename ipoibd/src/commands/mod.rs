//! The commands other than `run`, `demo` and `doctor`.

pub mod args;
pub mod capture;
pub mod changes;
pub mod check_config;
pub mod diagnose;
pub mod generate;
pub mod import;
pub mod join;
pub mod reports;
pub mod stats;
mod tables;
pub mod transfers;
pub mod wait;
