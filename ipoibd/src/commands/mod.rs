//! The commands other than `run`, `demo` and `doctor`.

mod args;
mod capture;
mod changes;
mod check_config;
mod diagnose;
mod generate;
mod join;
mod reports;
mod stats;
mod tables;
mod wait;

pub use args::{DaemonArgs, ReportArgs};
pub use capture::{CaptureArgs, capture};
pub use changes::{AddArgs, ReloadArgs, RemoveArgs, add, reload, remove};
pub use check_config::{CheckConfigArgs, check_config};
pub use diagnose::{DiagnoseArgs, diagnose};
pub use generate::{Generated, generate};
pub use join::{JoinArgs, join};
pub use reports::{groups, neighbours, status};
pub use stats::{StatsArgs, stats};
pub use wait::{WaitArgs, wait};
