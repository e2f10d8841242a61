//! The control plane, which runs on one thread.
//!
//! The `supervisor` decides which interfaces there should be, and may wait. The loop owns the
//! `links`, and never waits. `reports` only reads what those two own.

mod calls;
mod embedded;
mod environment;
mod event_loop;
mod host;
mod ids;
mod inbox;
mod links;
mod log_limit;
mod process;
mod reports;
mod supervisor;
mod transfer;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use fabric::Fabric;
use tokio::sync::{mpsc, watch};

use self::calls::Calls;
pub use self::embedded::Embedded;
use self::environment::Environment;
use self::inbox::Inbox;
use self::links::Links;
pub(crate) use self::links::alias::Alias;
pub(crate) use self::links::interface::Identity;
pub(crate) use self::links::kernel_names;
use self::links::records::Records;
pub use self::process::main;
use self::supervisor::{Progress, Settings, Supervisor};
use crate::config::Config;
use crate::control::Call;
use crate::service::holder::Holder;

/// Calls that may wait for the loop. Each client has one at most.
const CALL_BACKLOG: usize = 64;

/// What a daemon starts from.
struct Setup {
    fabric: Arc<dyn Fabric>,
    /// Where daemons that may share a port take their locks.
    lock_directory: Option<PathBuf>,
    holder: Holder,
    config: Config,
    /// Where a reload finds the next `config`.
    settings: Settings,
    calls: mpsc::Receiver<Call>,
}

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// Runs a daemon in the calling thread's network namespace, until `stop` is ready. `on_start` is
/// called once the interfaces exist, and can still make the start fail.
async fn run(
    Setup { fabric, lock_directory, holder, config, settings, calls }: Setup,
    on_start: impl FnOnce() -> Result<()>,
    mut on_tick: impl FnMut(&Links, &Progress),
    stop: impl Future<Output = ()>,
) -> Result<()> {
    let records = Records { socket: config.socket.clone() };
    let (inbox, inputs) = Inbox::new();
    let environment =
        Environment::open(Arc::clone(&fabric), lock_directory, holder, records, inbox.clone())?;
    let links = Links::new(Instant::now(), environment)?;
    let (progress, reported) = watch::channel(Progress::default());
    let (change_sender, changes) = mpsc::unbounded_channel();
    let calls = Calls::new(calls, change_sender, reported.clone());
    let supervise = async {
        let mut supervisor = Supervisor::new(inbox, fabric, settings, config, progress).await?;
        let started = supervisor.start().await.and_then(|()| on_start());
        if started.is_ok() {
            // Dropping a change that is under way tells its client that the daemon is stopping.
            tokio::select! {
                never = supervisor.serve(changes) => match never {},
                () = stop => {}
            }
        }
        supervisor.stop(started.is_ok()).await;
        started
    };
    tokio::select! {
        never = event_loop::run(links, inputs, calls, |links| on_tick(links, &reported.borrow())) => match never {},
        outcome = supervise => outcome,
    }
}
