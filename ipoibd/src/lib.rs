//! IP over InfiniBand in userspace.
//!
//! This library is the inside of the `ipoibd` program. Its hidden modules are public only for
//! the program's tests, and promise nothing.

#[doc(hidden)]
pub mod capture;
#[doc(hidden)]
pub mod cli;
mod cni;
mod commands;
#[doc(hidden)]
pub mod config;
#[doc(hidden)]
pub mod control;
#[doc(hidden)]
pub mod daemon;
mod demo;
#[doc(hidden)]
pub mod diagnosis;
mod logging;
#[doc(hidden)]
pub mod metrics;
mod output;
mod plan;
#[doc(hidden)]
pub mod report;
mod service;
mod state_file;

pub use cli::main;
