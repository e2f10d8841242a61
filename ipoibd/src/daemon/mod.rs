//! The control plane: one task that owns every port, join engine and interface.
//!
//! Each input only records what is now true or wanted. [`Daemon::settle`] then works towards
//! that from whatever holds, so a first start, a reregister and a replug are the same code.

mod bonds;
mod calls;
mod captures;
mod clients;
mod embedded;
mod host;
mod inbox;
mod interface;
mod lifecycle;
mod lock;
mod log_limit;
mod port;
mod process;
mod snapshots;

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric::Fabric;
use mcast_core::Output;
use netlink::{Changes, Monitor, Netlink};
use tokio::sync::mpsc;
use tracing::{error, warn};
use wire::Guid;

pub use embedded::Embedded;
pub use process::main;

use crate::config::Config;
use crate::control::Call;
use captures::RunningCapture;
use clients::Clients;
use inbox::{Inbox, Input, Watch};
use interface::{Interface, InterfaceId};
use port::{Owner, Port};

/// The pace of all that is polled: an absent adapter, an old kernel's groups, the threads' pulse.
const TICK: Duration = Duration::from_millis(250);
/// How long a stop waits for the SA to confirm its next leave, and all of them.
const LEAVE_PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_STOP: Duration = Duration::from_secs(30);
/// Inputs taken before settling, so that a burst is handled as one change.
const INPUT_BATCH: usize = 256;
/// Calls that may wait for the control plane. Each client has one at most.
const CALL_BACKLOG: usize = 64;

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

/// What a daemon needs of the machine that it runs on.
struct Environment {
    fabric: Arc<dyn Fabric>,
    /// Where daemons that may share a port keep their locks.
    lock_directory: Option<PathBuf>,
    netlink: Netlink,
    inbox: Inbox,
}

struct Daemon {
    environment: Environment,
    config: Config,
    inputs: mpsc::UnboundedReceiver<Input>,
    monitor: Monitor,
    _monitor_watch: Watch,
    ports: BTreeMap<Guid, Port>,
    interfaces: BTreeMap<InterfaceId, Interface>,
    /// Interfaces that could not start, with the reason.
    failed: BTreeMap<String, String>,
    next_interface: InterfaceId,
    clients: Clients,
    captures: Vec<RunningCapture>,
    next_tick: Instant,
    stopping_since: Option<Instant>,
}

impl Daemon {
    /// Creates the interfaces, in the thread's network namespace.
    fn start(
        fabric: Arc<dyn Fabric>,
        lock_directory: Option<PathBuf>,
        config: Config,
    ) -> anyhow::Result<Self> {
        let (inbox, inputs) = Inbox::new();
        let monitor = Monitor::open()?;
        let mut daemon = Self {
            _monitor_watch: inbox.watch(monitor.as_fd(), || Input::HostChanged)?,
            environment: Environment { fabric, lock_directory, netlink: Netlink::open()?, inbox },
            config,
            inputs,
            monitor,
            ports: BTreeMap::new(),
            interfaces: BTreeMap::new(),
            failed: BTreeMap::new(),
            next_interface: InterfaceId(0),
            clients: Clients::default(),
            captures: Vec::new(),
            next_tick: Instant::now(),
            stopping_since: None,
        };
        daemon.add_first_interfaces()?;
        Ok(daemon)
    }

    /// Serves until told to stop. `on_tick` runs only while the control plane is responsive.
    async fn run(mut self, mut calls: mpsc::Receiver<Call>, mut on_tick: impl FnMut(&Self)) {
        self.interfaces.values().for_each(Interface::outlive_a_crash);
        loop {
            let now = Instant::now();
            if now >= self.next_tick {
                self.tick(now);
                on_tick(&self);
            }
            self.settle(now);
            if self.may_stop(now) {
                break;
            }
            let timeouts = self.ports.values().filter_map(|port| port.engine.poll_timeout());
            let wake = timeouts.fold(self.next_tick, Instant::min);
            tokio::select! {
                Some(input) = self.inputs.recv() => self.handle_inputs(input),
                Some(call) = calls.recv(), if self.stopping_since.is_none() => self.answer(call),
                () = tokio::time::sleep_until(wake.into()) => {}
            }
        }
    }

    fn may_stop(&self, now: Instant) -> bool {
        let Some(since) = self.stopping_since else { return false };
        let is_done = |port: &Port| {
            port.engine.is_idle() || now - port.last_reply.max(since) >= LEAVE_PATIENCE
        };
        now - since >= LONGEST_STOP || self.ports.values().all(is_done)
    }

    fn handle_inputs(&mut self, first: Input) {
        self.handle(first);
        for _ in 1..INPUT_BATCH {
            let Ok(input) = self.inputs.try_recv() else { break };
            self.handle(input);
        }
    }

    fn handle(&mut self, input: Input) {
        let now = Instant::now();
        match input {
            Input::PortReadable(guid) => self.read_port(now, guid),
            Input::HostChanged => self.read_host_changes(now),
            Input::Packets(id, report) => {
                if let Some(interface) = self.interfaces.get_mut(&id) {
                    let port = interface.port.and_then(|guid| self.ports.get_mut(&guid));
                    let failure = interface.handle_report(now, report, port, &self.environment);
                    if let Some((mgid, reason)) = failure {
                        self.clients.attach_failed(id, mgid, &reason);
                    }
                }
            }
            Input::InheritedGuests(id, guests) => {
                if let Some(interface) = self.interfaces.get(&id) {
                    interface.send(datapath::Command::ExpectGuests(guests));
                }
            }
            Input::Reload(config) if self.stopping_since.is_none() => self.reload(now, *config),
            Input::Reload(_) => {}
            Input::Stop => {
                self.stopping_since.get_or_insert(now);
                for id in self.interfaces.keys().copied().collect::<Vec<_>>() {
                    let persist = self.interfaces[&id].config.persist;
                    self.remove_interface(now, id, persist);
                }
            }
        }
    }

    fn read_port(&mut self, now: Instant, guid: Guid) {
        let Some(port) = self.ports.get_mut(&guid) else { return };
        for event in port.read(now) {
            for interface in self.interfaces.values_mut().filter(|i| i.port == Some(guid)) {
                interface.handle_adapter_event(event);
            }
        }
    }

    fn read_host_changes(&mut self, now: Instant) {
        let changes = self.monitor.drain().unwrap_or_else(|error| {
            warn!("{error}");
            Changes { links: true, addresses: true, groups: true, ..Changes::default() }
        });
        let mut taking_over = Vec::new();
        for interface in self.interfaces.values_mut() {
            let was_standby = interface.is_standby();
            interface.handle_host_changes(now, &changes, &self.environment);
            taking_over.extend((was_standby && !interface.is_standby()).then_some(interface.id));
        }
        if !taking_over.is_empty() {
            // The packet threads must hear of their new roles first.
            self.settle(now);
            taking_over.into_iter().for_each(|id| self.inherit_guests(id));
        }
    }

    fn tick(&mut self, now: Instant) {
        self.next_tick = now + TICK;
        self.look_for_adapters(now);
        self.assign_captures_to_ports();
        self.share_guest_groups();
        let due = self.ports.values().filter(|port| port.wants_a_look(now)).map(Port::guid);
        for guid in due.collect::<Vec<_>>() {
            self.read_port(now, guid);
        }
        let polls_groups = !self.monitor.has_group_events();
        for interface in self.interfaces.values_mut() {
            interface.tick(polls_groups, interface.port.and_then(|guid| self.ports.get_mut(&guid)));
            if interface.is_stuck() {
                error!(
                    "{}: the packet thread is stuck; exiting, to be restarted",
                    interface.name()
                );
                // The thread cannot be joined, and the interface stays for the next start.
                std::process::exit(1);
            }
        }
        let in_use = |guid: &Guid| self.interfaces.values().any(|i| i.port == Some(*guid));
        self.ports.retain(|guid, port| in_use(guid) || !port.engine.is_idle());
    }

    /// Acts on all that has changed, until nothing more follows from it.
    fn settle(&mut self, now: Instant) {
        for port in self.ports.values_mut() {
            if port.engine.poll_timeout().is_some_and(|due| due <= now) {
                port.engine.handle_timeout(now);
            }
        }
        loop {
            for interface in self.interfaces.values_mut() {
                let mut port = interface.port.and_then(|guid| self.ports.get_mut(&guid));
                interface.reconcile(now, port.as_deref_mut(), &self.environment);
                if let Some(port) = port {
                    self.clients.follow(now, interface, port);
                }
            }
            let mut was_quiet = true;
            for port in self.ports.values_mut() {
                while let Some(output) = port.engine.poll_output() {
                    was_quiet = false;
                    dispatch(now, output, port, &mut self.interfaces, &mut self.clients);
                }
            }
            if was_quiet {
                return;
            }
        }
    }
}

/// Carries one of an engine's outputs to whoever it is for.
fn dispatch(
    now: Instant,
    output: Output,
    port: &mut Port,
    interfaces: &mut BTreeMap<InterfaceId, Interface>,
    clients: &mut Clients,
) {
    match output {
        Output::SendMad { mad, timeout } => port.send_mad(&mad, timeout),
        Output::ReadPort => drop(port.look(now)),
        Output::Event { handle, event } => match port.addressee(handle, event) {
            Some(Owner::Interface(id, mgid)) => {
                if let Some(interface) = interfaces.get_mut(&id) {
                    interface.handle_group_event(now, mgid, event, port);
                    clients.follow(now, interface, port);
                }
            }
            Some(Owner::Client(key)) => clients.handle_event(now, key, event, port),
            None => {}
        },
        Output::Attach { qp, mgid, mlid } => match interfaces.get_mut(&qp.into()) {
            Some(interface) => interface.attach(mgid, mlid),
            None => port.engine.handle_attach_result(qp, mgid, mlid, Err("the QP is gone".into())),
        },
        Output::Detach { qp, mgid, mlid } => {
            if let Some(interface) = interfaces.get(&qp.into()) {
                interface.send(datapath::Command::Detach(mgid, mlid));
            }
        }
        Output::Path { id, result } => {
            if let Some((asker, peer, outcome)) = port.end_path_query(id, result)
                && let Some(interface) = interfaces.get(&asker)
            {
                interface.send(datapath::Command::Path(peer, outcome));
            }
        }
    }
}
