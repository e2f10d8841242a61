//! A daemon on a thread of this process, for the demo, tests and benchmarks.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::Context;
use fabric::Fabric;
use tokio::sync::{mpsc, oneshot};

use super::event_loop::{CALL_BACKLOG, runtime};
use super::inbox::{Inbox, Input};
use super::lifecycle::Setup;
use super::state::Daemon;
use crate::config::Config;
use crate::control::Call;
use crate::control::server::{self, Listener};
use crate::diagnosis::no_thread;
use crate::report::{Groups, Neighbours, Stats, Status};

/// Dropping it stops the daemon, as SIGTERM would. Its methods block.
pub struct Embedded {
    inbox: Inbox,
    calls: mpsc::Sender<Call>,
    thread: Option<JoinHandle<()>>,
}

impl Embedded {
    /// Starts a daemon on `fabric`, and returns when its interfaces exist. `enter` runs first on
    /// the daemon's thread, and may move it to another network namespace.
    pub fn start(
        fabric: Arc<dyn Fabric>,
        config: Config,
        enter: impl FnOnce() -> std::io::Result<()> + Send + 'static,
    ) -> anyhow::Result<Self> {
        let (calls, incoming) = mpsc::channel(CALL_BACKLOG);
        let (started, outcome) = std::sync::mpsc::channel();
        let server_calls = calls.clone();
        let thread = thread::Builder::new().name("control".into()).spawn(move || {
            let serve = || {
                enter().context("cannot enter the network namespace")?;
                let listener = Listener::bind(&config.socket, config.socket_group.as_deref())?;
                runtime()?.block_on(async {
                    let daemon = Daemon::start(Setup {
                        fabric,
                        lock_directory: None,
                        config,
                        source: None,
                        has_socket: true,
                    })?;
                    tokio::spawn(server::serve(listener, server_calls));
                    let _ = started.send(Ok(daemon.environment.inbox.clone()));
                    daemon.run(incoming, |_| {}).await;
                    anyhow::Ok(())
                })
            };
            if let Err(error) = serve() {
                let _ = started.send(Err(error));
            }
        });
        let thread = thread.map_err(no_thread).context("cannot start the daemon's thread")?;
        let inbox = outcome.recv().context("the daemon's thread has ended")??;
        Ok(Self { inbox, calls, thread: Some(thread) })
    }

    /// Does what `ipoibd reload` does with a new file, and returns once it is applied.
    pub fn reload(&self, config: Config) {
        let (reply, outcome) = oneshot::channel();
        self.inbox.send(Input::Reload(Box::new(config), reply));
        // The log and `status` have whatever failed.
        outcome.blocking_recv().ok();
    }

    pub fn status(&self) -> anyhow::Result<Status> {
        self.ask(Call::Status)
    }

    pub fn groups(&self) -> anyhow::Result<Groups> {
        self.ask(Call::Groups)
    }

    pub fn neighbours(&self) -> anyhow::Result<Neighbours> {
        self.ask(Call::Neighbours)
    }

    pub fn stats(&self) -> anyhow::Result<Stats> {
        self.ask(Call::Stats)
    }

    fn ask<T>(&self, call: fn(oneshot::Sender<T>) -> Call) -> anyhow::Result<T> {
        let (reply, answer) = oneshot::channel();
        let sent = self.calls.blocking_send(call(reply)).ok();
        sent.and_then(|()| answer.blocking_recv().ok()).context("the daemon has stopped")
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.inbox.send(Input::Stop);
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
