//! A daemon on a thread of this process, for the demo, tests and benchmarks.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use anyhow::Context;
use fabric::Fabric;
use tokio::sync::{mpsc, oneshot, watch};

use super::supervisor::Settings;
use super::{CALL_BACKLOG, Setup, run, runtime};
use crate::config::Config;
use crate::control::server::{self, Listener};
use crate::control::{Call, Change, Refusal, Reloaded};
use crate::diagnosis::no_thread;
use crate::report::{Groups, Neighbours, Stats, Status};
use crate::service::holder::Holder;

/// Dropping it stops the daemon, as SIGTERM would. Its methods block.
pub struct Embedded {
    config: watch::Sender<Config>,
    calls: mpsc::Sender<Call>,
    /// Dropping it is the signal to stop.
    stop: Option<oneshot::Sender<()>>,
    kill: Option<oneshot::Sender<()>>,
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
        let (settings, given) = watch::channel(config.clone());
        let ((stop, stopped), (kill, killed)) = (oneshot::channel(), oneshot::channel());
        let (started, outcome) = std::sync::mpsc::channel();
        let server_calls = calls.clone();
        let thread = thread::Builder::new().name("control".into()).spawn(move || {
            let serve = || {
                enter().context("cannot enter the network namespace")?;
                let listener = Listener::bind(&config.socket, config.socket_group.as_deref())?;
                let setup = Setup { fabric, lock_directory: None, holder: Holder::Threads, config, settings: Settings::Given(given), calls: incoming };
                let on_start = || {
                    tokio::spawn(server::serve(listener, server_calls));
                    started.send(Ok(())).ok();
                    Ok(())
                };
                runtime()?.block_on(async {
                    tokio::select! {
                        biased;
                        Ok(()) = killed => Ok(()),
                        outcome = run(setup, on_start, |_, _| {}, async { stopped.await.unwrap_or(()) }) => outcome,
                    }
                })
            };
            if let Err(error) = serve() {
                started.send(Err(error)).ok();
            }
        });
        let thread = thread.map_err(no_thread).context("cannot start the daemon's thread")?;
        outcome.recv().context("the daemon's thread has ended")??;
        Ok(Self {
            config: settings,
            calls,
            stop: Some(stop),
            kill: Some(kill),
            thread: Some(thread),
        })
    }

    /// Does what `ipoibd reload` does with a new file, and returns once it is applied.
    pub fn reload(&self, config: Config) -> anyhow::Result<Reloaded> {
        Ok(self.begin_reload(config).blocking_recv().context("the daemon has stopped")??)
    }

    /// The same, without the wait.
    pub fn begin_reload(&self, config: Config) -> oneshot::Receiver<Result<Reloaded, Refusal>> {
        let (reply, outcome) = oneshot::channel();
        self.config.send_replace(config);
        self.calls.blocking_send(Call::Change(Change::Reload { force: false, reply })).ok();
        outcome
    }

    /// Ends the daemon wherever it next waits, and tidies nothing up, as after SIGKILL.
    pub fn kill(mut self) {
        self.kill.take().map(|kill| kill.send(()));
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
        self.stop = None;
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}
