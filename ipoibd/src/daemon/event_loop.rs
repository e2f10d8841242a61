//! The control plane's loop. Each turn does a bounded amount of work, whoever asks for it.

use std::time::{Duration, Instant};

use datapath::{Command, Report};
use tokio::sync::mpsc;
use tracing::error;
use wire::Guid;

use super::change_queue::Pending;
use super::ids::InterfaceId;
use super::inbox::Input;
use super::interface::Interface;
use super::port::{Notice, Owner, Port};
use super::state::Daemon;
use crate::control::Call;

/// Calls that may wait for the control plane. Each client has one at most.
pub const CALL_BACKLOG: usize = 64;
/// The pace of all that is polled, such as the packet threads' pulse.
const TICK: Duration = Duration::from_secs(1);
/// The pace while an interface waits for something that has no event, such as an adapter.
const FAST_TICK: Duration = Duration::from_millis(250);
/// How long a stop waits for the SA to confirm its next leave, and all of them.
const LEAVE_PATIENCE: Duration = Duration::from_secs(2);
const LONGEST_STOP: Duration = Duration::from_secs(30);
/// A burst of inputs is handled as one change.
const INPUTS_PER_TURN: usize = 256;
const NOTICES_PER_TURN: usize = 1024;

pub fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}

impl Daemon {
    /// Serves until told to stop. `on_tick` runs only while the control plane is responsive.
    pub(super) async fn run(
        mut self,
        mut calls: mpsc::Receiver<Call>,
        mut on_tick: impl FnMut(&Self),
    ) {
        self.interfaces.values().for_each(Interface::outlive_a_crash);
        self.guest_records().discard_listing();
        let mut last_tick = Instant::now();
        loop {
            let now = Instant::now();
            let interval = self.tick_interval();
            if now >= last_tick + interval {
                last_tick = now;
                self.tick(now, interval);
                on_tick(&self);
            }
            let has_more_work = self.settle(now);
            if self.may_stop(now) {
                break;
            }
            let wake = self.deadlines().fold(last_tick + self.tick_interval(), Instant::min);
            // The tasks that watch descriptors and serve clients share this thread.
            let pause = async {
                if has_more_work || wake <= now {
                    tokio::task::yield_now().await;
                } else {
                    tokio::time::sleep_until(wake.into()).await;
                }
            };
            tokio::select! {
                Some(input) = self.inputs.recv() => self.handle_inputs(input),
                Some(call) = calls.recv(), if self.stopping_since.is_none() => self.answer(call),
                () = pause => continue,
            }
            // Inputs that never run out must not keep those tasks from running.
            if !self.inputs.is_empty() || !calls.is_empty() {
                tokio::task::yield_now().await;
            }
        }
    }

    fn tick_interval(&self) -> Duration {
        let is_eager = self.stopping_since.is_some()
            || self.interfaces.values().any(Interface::needs_fast_tick);
        if is_eager { FAST_TICK } else { TICK }
    }

    fn deadlines(&self) -> impl Iterator<Item = Instant> {
        let ports = self.ports.values().filter_map(Port::deadline);
        let interfaces = self.interfaces.values().filter_map(Interface::deadline);
        ports.chain(interfaces).chain(self.group_poll.deadline()).chain(self.host_watch.deadline())
    }

    fn may_stop(&self, now: Instant) -> bool {
        let Some(since) = self.stopping_since else { return false };
        let is_done =
            |port: &Port| port.is_idle() || now - port.last_reply().max(since) >= LEAVE_PATIENCE;
        now - since >= LONGEST_STOP || self.ports.values().all(is_done)
    }

    fn handle_inputs(&mut self, first: Input) {
        self.handle(first);
        for _ in 1..INPUTS_PER_TURN {
            let Ok(input) = self.inputs.try_recv() else { break };
            self.handle(input);
        }
    }

    fn handle(&mut self, input: Input) {
        let now = Instant::now();
        match input {
            Input::PortReadable(guid) => self.read_port(now, guid),
            Input::HostChanged => self.read_host_events(now),
            Input::Packets(_, Report::HostGroupsChanged) => self.group_poll.handle_report(),
            Input::Packets(
                id,
                report @ (Report::AddressConflict { .. }
                | Report::LocalAddresses(_)
                | Report::PortClaimsHeld),
            ) => self.handle_stations(now, id, report),
            Input::Packets(id, report) => self.handle_report(now, id, report),

            Input::Inherited(id, residents) => {
                if let Some(interface) = self.interfaces.get(&id) {
                    interface.send(Command::RestoreLocalAddresses(residents));
                }
            }
            Input::Reload(config, reply) => {
                self.changes.waiting.push_back(Pending::Settings(config, reply));
            }
            Input::Wake => {}
            Input::Query(guid, query, reply) => {
                if let Some(port) = self.ports.get_mut(&guid) {
                    port.query(now, query, reply);
                }
            }
            Input::Command(id, command) => {
                if let Some(interface) = self.interfaces.get(&id) {
                    interface.send(command);
                }
            }
            Input::Stop => self.begin_stop(now),
        }
    }

    fn handle_report(&mut self, now: Instant, id: InterfaceId, report: Report) {
        let Some(interface) = self.interfaces.get_mut(&id) else { return };
        let mut port = interface.port_in(&mut self.ports);
        let failure = interface.handle_report(now, report, port.as_deref_mut(), &self.environment);
        if let Some(((mgid, reason), port)) = failure.zip(port) {
            self.clients.attach_failed(id, mgid, &reason, port);
        }
    }

    fn read_port(&mut self, now: Instant, guid: Guid) {
        let Some(port) = self.ports.get_mut(&guid) else { return };
        for event in port.read(now) {
            for interface in self.interfaces.values_mut().filter(|i| i.port_guid() == Some(guid)) {
                interface.handle_adapter_event(now, event);
            }
        }
    }

    fn tick(&mut self, now: Instant, interval: Duration) {
        self.look_for_adapters(now);
        self.planning.tick(now, &self.environment);
        self.captures.assign_to_ports(&self.interfaces, &mut self.ports);
        self.retry_host_reads(now);
        self.share_guest_groups(now);
        self.ports.values_mut().for_each(|port| port.tick(now, &self.environment));
        self.rails.read(&self.environment);
        self.coordinate(now);
        let stale = self.ports.values().filter(|port| port.is_stale(now)).map(Port::guid);
        for guid in stale.collect::<Vec<_>>() {
            self.read_port(now, guid);
        }
        for interface in self.interfaces.values_mut() {
            interface.tick(now, interval, interface.port_in(&mut self.ports), &self.environment);
            if interface.is_stuck() {
                let name = interface.name();
                error!("{name}: the packet thread is stuck; exiting, to be restarted");
                // The thread cannot be joined, and the interface stays for the next start.
                crate::logging::flush();
                std::process::exit(1);
            }
        }
        let in_use = |guid| self.interfaces.values().any(|i| i.port_guid() == Some(guid));
        self.ports.retain(|&guid, port| in_use(guid) || !port.is_idle());
    }

    /// Acts on what has changed. Returns whether more may follow from that.
    fn settle(&mut self, now: Instant) -> bool {
        self.poll_host_events(now);
        self.poll_host_groups(now);
        self.ports.values_mut().for_each(|port| port.handle_timeout(now, &self.environment));
        self.reconcile_interfaces(now);
        let mut has_more_work = self.advance_changes(now);
        for guid in self.ports.keys().copied().collect::<Vec<_>>() {
            has_more_work |= self.deliver_notices(now, guid);
        }
        has_more_work
    }

    fn reconcile_interfaces(&mut self, now: Instant) {
        let (mut heirs, mut has_reconciled) = (Vec::new(), false);
        for interface in self.interfaces.values_mut() {
            if interface.deadline().is_none_or(|deadline| deadline > now) {
                continue;
            }
            let mut port = interface.port_in(&mut self.ports);
            let was_standby = interface.is_standby();
            has_reconciled = true;
            interface.reconcile(now, port.as_deref_mut(), &self.environment);
            if let Some(port) = port {
                self.clients.follow(now, interface, port);
            }
            heirs.extend((was_standby && !interface.is_standby()).then_some(interface.id));
        }
        heirs.into_iter().for_each(|heir| self.inherit_guests(heir));
        if has_reconciled {
            self.coordinate(now);
        }
    }

    /// Tells each interface what follows for it from the state of the others.
    fn coordinate(&mut self, now: Instant) {
        self.elect_active_ports(now);
        self.rails.tell(now, &mut self.interfaces);
    }

    /// Carries a port's notices to whoever they are for. Returns whether it may have more.
    fn deliver_notices(&mut self, now: Instant, guid: Guid) -> bool {
        let Some(port) = self.ports.get_mut(&guid) else { return false };
        for _ in 0..NOTICES_PER_TURN {
            let Some(notice) = port.next_notice(now) else { return false };
            match notice {
                Notice::PortChanged => {
                    let on_port = |interface: &&mut Interface| interface.port_guid() == Some(guid);
                    self.interfaces.values_mut().filter(on_port).for_each(|i| i.schedule(now));
                }
                Notice::Group(Owner::Client(key), event) => {
                    self.clients.handle_event(now, key, event, port);
                }
                Notice::Group(Owner::Interface(id, mgid), event) => {
                    if let Some(interface) = self.interfaces.get_mut(&id) {
                        interface.handle_group_event(now, mgid, event, port);
                        self.clients.follow(now, interface, port);
                    }
                }
                Notice::Attach(id, mgid, mlid) => match self.interfaces.get_mut(&id) {
                    Some(interface) => interface.attach(mgid, mlid),
                    None => port.finish_attach(id, mgid, mlid, Err("the QP is gone".into())),
                },
                Notice::Order(id, command) => {
                    if let Some(interface) = self.interfaces.get(&id) {
                        interface.send(command);
                    }
                }
            }
        }
        true
    }
}
