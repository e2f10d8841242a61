//! The daemon as a process: its start, its signals, its listeners and the service manager.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use datapath::Tap;
use fabric::Fabric;
use fabric_verbs::Verbs;
use sd_notify::NotifyState;
use socket2::{Domain, Socket, Type};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tracing::{error, info, warn};

use super::links::Links;
use super::links::interface::{LOCK_DIRECTORY, PartitionLock};
use super::supervisor::{Progress, Settings};
use super::{CALL_BACKLOG, Setup, run, runtime};
use crate::config::{Config, Source, pick_port};
use crate::control::server::{self, Listener};
use crate::control::{Call, Change, ask, late_group};
use crate::diagnosis::{Diagnosis, STEERING_CURE, no_thread};
use crate::metrics;
use crate::service::accounts::{Account, local_group};
use crate::service::holder::Holder;
use crate::service::keeper::{self, Role};
use crate::service::last_settings::{self, Origin};
use crate::service::privileges::{self, RealUser};
use crate::service::{memory, network_manager, raise_descriptor_limit, sandbox};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Runs the daemon on this host's adapters until SIGINT or SIGTERM.
pub fn main(source: Source) -> anyhow::Result<()> {
    raise_descriptor_limit();
    let account = Account::wanted()?;
    let holder = Holder::start(account.as_ref()).context("cannot start the holder")?;
    let role =
        account.as_ref().map(|_| keeper::start()).transpose().context("cannot start the keeper")?;
    let is_successor = matches!(role, Some(Role::Successor));
    memory::become_resident();
    // These two need rights that are about to go.
    network_manager::read_profiles();
    let steering = Tap::prepare_steering();
    if let Some(account) = &account {
        let real = if is_successor { RealUser::Root } else { RealUser::Account };
        privileges::become_service(account, real)?;
    }
    let (config, origin) = last_settings::load(&source)?;
    let (is_unattended, socket) = (source.is_unattended(), config.socket.clone());
    let mut group = config.socket_group.clone();
    let remote_group = group.take_if(|group| is_unattended && local_group(group).is_none());
    let (listener, scrapes) = listen(&config, group.as_deref(), is_unattended)
        .or_else(|why| check_ports(&config).and(Err(why)))?;
    if account.is_some() {
        sandbox::confine(&socket).context("cannot enter the sandbox")?;
    } else {
        // With no account to change to, the listeners are made with the caller's rights.
        privileges::drop_capabilities().context("cannot drop privileges")?;
    }
    runtime().context("cannot start the event loop")?.block_on(async {
        let [hangup, interrupt, terminate] =
            listen_for_signals().context("cannot listen for signals")?;
        let (calls, incoming) = mpsc::channel(CALL_BACKLOG);
        let setup = Setup {
            fabric: Arc::new(Verbs::default()),
            lock_directory: Some(LOCK_DIRECTORY.into()),
            holder,
            config: config.clone(),
            settings: Settings::Read(source.clone().into()),
            calls: incoming,
        };
        let on_start = move || {
            if let Err(cause) = steering {
                warn!(
                    "cannot load the program that gives each flow a queue ({cause}), so one sender \
                 can delay the others; {STEERING_CURE}"
                );
            }
            if let Some(scrapes) = scrapes {
                tokio::spawn(metrics::serve(scrapes, calls.clone()));
            }
            match origin {
                Origin::Files => last_settings::save(&source, &config),
                Origin::Copy => drop(tokio::spawn(reload_when_readable(source, calls.clone()))),
            }
            if let Some(group) = remote_group {
                late_group::admit_when_known(socket, group)
                    .map_err(no_thread)
                    .context("cannot start a thread")?;
            }
            tokio::spawn(reload_at_each(hangup, calls.clone()));
            tokio::spawn(server::serve(listener, calls));
            memory::lock_code();
            notify(&[NotifyState::Ready]);
            Ok(())
        };
        run(setup, on_start, on_tick(), await_stop(interrupt, terminate, is_successor)).await
    })
}

fn listen(
    config: &Config,
    group: Option<&str>,
    is_unattended: bool,
) -> anyhow::Result<(Listener, Option<TcpListener>)> {
    let listener = Listener::bind(&config.socket, group)?;
    match config.metrics.map(|address| listen_for_scrapes(address, is_unattended)).transpose() {
        Err(why) if is_unattended => {
            error!("{why}");
            Ok((listener, None))
        }
        scrapes => Ok((listener, scrapes?)),
    }
}

/// For a daemon that cannot listen. A missing adapter, or a rival that holds both the partition and
/// the socket, is the better thing to name.
fn check_ports(config: &Config) -> anyhow::Result<()> {
    let fabric = Verbs::default();
    let present = fabric.ports()?;
    for table in &config.interfaces {
        let check = || match pick_port(&present, table.device.as_ref(), table.port) {
            Err(_) if table.wait_for_device || table.optional || table.has_pattern() => Ok(()),
            picked => {
                let port = picked?;
                let first = fabric.open(&port.device, port.port)?.info()?.pkeys.first().copied();
                let take = |pkey| PartitionLock::take(Some(LOCK_DIRECTORY.as_ref()), &port, pkey);
                table.pkey.or(first).map(take).transpose().map(drop)
            }
        };
        check().with_context(|| format!("cannot start {}", table.name))?;
    }
    Ok(())
}

/// An unattended daemon may be given an address that one of its own interfaces is yet to get.
fn listen_for_scrapes(address: SocketAddr, may_be_absent: bool) -> Result<TcpListener, Diagnosis> {
    let listen = || {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        // Linux takes this option for IPv6 too.
        socket.set_freebind_v4(may_be_absent)?;
        socket.bind(&address.into())?;
        socket.listen(128).map(|()| socket.into())
    };
    listen().map_err(|cause| {
        let cure = match cause.kind() {
            ErrorKind::AddrInUse => "choose a free port",
            ErrorKind::AddrNotAvailable => "choose an address that this host has at the start",
            ErrorKind::PermissionDenied => "choose a port above 1023",
            _ => "",
        };
        Diagnosis::from(cause).context(format!("cannot serve metrics on {address}")).or_cure(cure)
    })
}

async fn reload_when_readable(source: Source, calls: mpsc::Sender<Call>) {
    warn!("the configuration cannot be read now; going on with the last run's until it can");
    let (readable, is_readable) = oneshot::channel();
    let await_files = move || {
        while source.load().is_err_and(|why| last_settings::is_out_of_reach(&why)) {
            std::thread::sleep(POLL_INTERVAL);
        }
        readable.send(()).ok()
    };
    // Without a thread, the reload itself waits for the files.
    std::thread::Builder::new().name("reload".into()).spawn(await_files).ok();
    is_readable.await.ok();
    reload(&calls).await;
}

fn listen_for_signals() -> std::io::Result<[Signal; 3]> {
    Ok([
        signal(SignalKind::hangup())?,
        signal(SignalKind::interrupt())?,
        signal(SignalKind::terminate())?,
    ])
}

async fn await_stop(mut interrupt: Signal, mut terminate: Signal, is_successor: bool) {
    // After a soft reboot the service is started anew, and needs the ports.
    let new_manager = async {
        while keeper::is_manager_there() != Some(true) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    };
    tokio::select! {
        () = new_manager, if is_successor => {}
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    info!("stopping");
    notify(&[NotifyState::Stopping]);
}

async fn reload_at_each(mut hangup: Signal, calls: mpsc::Sender<Call>) {
    while hangup.recv().await.is_some() {
        reload(&calls).await;
    }
}

async fn reload(calls: &mpsc::Sender<Call>) {
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        notify(&[NotifyState::Reloading, now]);
    }
    // The outcome is in the log.
    ask(calls, |reply| Call::Change(Change::Reload { force: false, reply })).await.ok();
    notify(&[NotifyState::Ready]);
}

/// Feeds the watchdog, keeps the line in `systemctl status` true, and locks the code of any provider
/// that a new port has loaded.
fn on_tick() -> impl FnMut(&Links, &Progress) {
    let feed_every = sd_notify::watchdog_enabled().map(|limit| limit / 4);
    let mut last_fed = std::time::Instant::now();
    let mut shown = None;
    let mut ports = 0;
    move |links, progress| {
        if std::mem::replace(&mut ports, links.ports().len()) < ports {
            memory::lock_code();
        }
        if feed_every.is_some_and(|interval| last_fed.elapsed() >= interval) {
            last_fed = std::time::Instant::now();
            notify(&[NotifyState::Watchdog]);
        }
        let up = links.interfaces().values().filter(|interface| interface.is_up()).count();
        let all = progress.planner.plan().interfaces.len();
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
