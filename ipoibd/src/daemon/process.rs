//! The daemon as a process: privileges, signals, listeners and the service manager.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use anyhow::Context;
use caps::{CapSet, Capability, CapsHashSet};
use fabric_verbs::Verbs;
use rustix::process::{Resource, Rlimit, setrlimit};
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tracing::info;

use super::event_loop::{CALL_BACKLOG, runtime};
use super::inbox::{Inbox, Input};
use super::lifecycle::Setup;
use super::lock::LOCK_DIRECTORY;
use super::state::Daemon;
use crate::config::Source;
use crate::control::server::{self, Listener};
use crate::control::{Call, Change, ask};
use crate::diagnosis::Diagnosis;
use crate::{metrics, resources};

/// For the TAP; for a controlled Q_Key, which any rejoin may bring; and for the rings.
const NEEDED: [Capability; 3] =
    [Capability::CAP_NET_ADMIN, Capability::CAP_NET_RAW, Capability::CAP_IPC_LOCK];

/// Runs the daemon on this host's adapters until SIGINT or SIGTERM.
pub fn main(source: Source) -> anyhow::Result<()> {
    resources::raise_descriptor_limit();
    let config = source.load()?;
    let listener = Listener::bind(&config.socket, config.socket_group.as_deref());
    let scrapes = config.metrics.map(listen_for_scrapes);
    drop_privileges().context("cannot drop privileges")?;
    runtime().context("cannot start the event loop")?.block_on(async {
        let signals = listen_for_signals().context("cannot listen for signals")?;
        // A rival on the same partition holds the listeners too, but is the better thing to name.
        let daemon = Daemon::start(Setup {
            fabric: Arc::new(Verbs::default()),
            lock_directory: Some(LOCK_DIRECTORY.into()),
            config,
            source: Some(source),
            has_socket: listener.is_ok(),
        })?;
        let (listener, scrapes) = (listener?, scrapes.transpose()?);
        let (calls, incoming) = mpsc::channel(CALL_BACKLOG);
        if let Some(scrapes) = scrapes {
            tokio::spawn(metrics::serve(scrapes, calls.clone()));
        }
        tokio::spawn(obey_signals(signals, calls.clone(), daemon.environment.inbox.clone()));
        tokio::spawn(server::serve(listener, calls));
        notify(&[NotifyState::Ready]);
        daemon.run(incoming, reassure_service_manager()).await;
        Ok(())
    })
}

fn listen_for_scrapes(address: SocketAddr) -> Result<TcpListener, Diagnosis> {
    TcpListener::bind(address).map_err(|cause| {
        let cure = match cause.kind() {
            ErrorKind::AddrInUse => "choose a free port",
            ErrorKind::AddrNotAvailable => "choose an address that this host has at the start",
            ErrorKind::PermissionDenied => "choose a port above 1023",
            _ => "",
        };
        Diagnosis::new(format!("cannot serve metrics on {address}: {cause}"), cure)
    })
}

/// Capabilities belong to threads, so this comes before any other is started.
fn drop_privileges() -> anyhow::Result<()> {
    // With this limit the packet threads can take any nice value, and no capability has to stay.
    // Only root may raise it; the unit has LimitNICE= instead.
    let _ = setrlimit(Resource::Nice, Rlimit { current: Some(40), maximum: Some(40) });
    let needed = CapsHashSet::from(NEEDED);
    if caps::has_cap(None, CapSet::Effective, Capability::CAP_SETPCAP)? {
        for &capability in caps::read(None, CapSet::Bounding)?.difference(&needed) {
            caps::drop(None, CapSet::Bounding, capability)?;
        }
    }
    let kept = &caps::read(None, CapSet::Permitted)? & &needed;
    caps::clear(None, CapSet::Inheritable)?;
    caps::set(None, CapSet::Effective, &kept)?;
    caps::set(None, CapSet::Permitted, &kept)?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}

type Signals = [tokio::signal::unix::Signal; 3];

fn listen_for_signals() -> std::io::Result<Signals> {
    Ok([
        signal(SignalKind::hangup())?,
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    ])
}

async fn obey_signals(
    [mut hangup, mut interrupt, mut terminate]: Signals,
    calls: mpsc::Sender<Call>,
    inbox: Inbox,
) {
    let reloads = async {
        while hangup.recv().await.is_some() {
            reload(&calls).await;
        }
    };
    tokio::select! {
        () = reloads => {}
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    info!("stopping");
    notify(&[NotifyState::Stopping]);
    inbox.send(Input::Stop);
}

async fn reload(calls: &mpsc::Sender<Call>) {
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        notify(&[NotifyState::Reloading, now]);
    }
    // The outcome is in the log.
    ask(calls, |reply| Call::Change(Change::Reload(reply))).await.ok();
    notify(&[NotifyState::Ready]);
}

/// Feeds the watchdog, and keeps the line in `systemctl status` true.
fn reassure_service_manager() -> impl FnMut(&Daemon) {
    let feed_every = sd_notify::watchdog_enabled().map(|limit| limit / 4);
    let (mut last_fed, mut shown) = (std::time::Instant::now(), None);
    move |daemon| {
        if feed_every.is_some_and(|interval| last_fed.elapsed() >= interval) {
            last_fed = std::time::Instant::now();
            notify(&[NotifyState::Watchdog]);
        }
        let up = daemon.interfaces.values().filter(|interface| interface.is_up()).count();
        let all = daemon.planning.plan().interfaces.len();
        if shown.replace((up, all)) != Some((up, all)) {
            notify(&[NotifyState::Status(&format!("{up} of {all} interfaces up"))]);
        }
    }
}

/// Without a service manager this does nothing, and one that cannot be reached has its own
/// time-outs.
fn notify(state: &[NotifyState<'_>]) {
    let _ = sd_notify::notify(state);
}
