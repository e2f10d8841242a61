//! The ports, the interfaces on them, and the clients that use either.
//!
//! An input only records what is now true or wanted. Each interface then works from whatever holds
//! towards what should, so a first start, a reregister and a replug are the same code. Nothing here
//! waits, and each turn does a bounded amount of work.

pub mod absence;
pub mod alias;
mod captures;
mod clients;
pub mod interface;
pub mod kernel_names;
pub mod port;
pub mod records;
pub mod sa_reader;
mod siblings;
pub mod taps;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use datapath::{Command, Report};
use tokio::sync::oneshot;
use tracing::{error, warn};
use wire::ipoib::Partition;
use wire::{Guid, LinkAddr};

use self::captures::{Capture, Captures};
use self::clients::Clients;
use self::interface::{Assignment, Interface, configured_partition};
use self::port::{Notice, Owner, Port, Ports};
use self::taps::Existing;
use super::environment::Environment;
use super::host::{Adapters, GroupPoll, HostEvents, NoPort, RailSurvey, Reading};
use super::ids::InterfaceId;
use super::inbox::Input;
use crate::capture::CaptureSink;
use crate::config::{DeviceChoice, InterfaceConfig};

/// The pace of all that is polled, such as the packet threads' heartbeat.
const TICK: Duration = Duration::from_secs(1);
/// The pace while an interface waits for something that has no event, such as an adapter.
const FAST_TICK: Duration = Duration::from_millis(250);
const NOTICES_PER_TURN: usize = 1024;

pub type Interfaces = BTreeMap<InterfaceId, Interface>;

/// Where settings lead on this host, as far as that is known now.
#[derive(Clone, Copy, Debug, Default)]
pub struct Place {
    pub port: Option<Guid>,
    pub partition: Option<Partition>,
}

pub struct Links {
    environment: Environment,
    ports: Ports,
    interfaces: Interfaces,
    next_id: InterfaceId,
    clients: Clients,
    captures: Captures,
    adapters: Adapters,
    host_events: HostEvents,
    group_poll: GroupPoll,
    rails: RailSurvey,
    last_tick: Instant,
}

impl Links {
    pub fn new(now: Instant, environment: Environment) -> io::Result<Self> {
        let mut rails = RailSurvey::default();
        rails.read(&environment);
        Ok(Self {
            ports: Ports::new(),
            interfaces: Interfaces::new(),
            next_id: InterfaceId(0),
            clients: Clients::default(),
            captures: Captures::default(),
            adapters: Adapters::default(),
            host_events: HostEvents::new(&environment)?,
            group_poll: GroupPoll::new(now, environment.observer.has_group_events()),
            rails,
            last_tick: now,
            environment,
        })
    }

    pub fn environment(&self) -> &Environment {
        &self.environment
    }

    pub fn interfaces(&self) -> &Interfaces {
        &self.interfaces
    }

    pub fn ports(&self) -> &Ports {
        &self.ports
    }

    pub fn port_mut(&mut self, guid: Guid) -> Option<&mut Port> {
        self.ports.get_mut(&guid)
    }

    pub fn port_of(&self, interface: &Interface) -> Option<&Port> {
        self.ports.get(&interface.port_guid()?)
    }

    pub fn adapters(&self) -> &Adapters {
        &self.adapters
    }

    pub fn adapters_mut(&mut self) -> &mut Adapters {
        &mut self.adapters
    }

    pub fn clients(&self) -> &Clients {
        &self.clients
    }

    /// The clients' memberships, with all that a change of one touches.
    pub fn clients_mut(&mut self) -> (&mut Clients, &Interfaces, &mut Ports) {
        (&mut self.clients, &self.interfaces, &mut self.ports)
    }

    /// `only` is the configured name of one interface.
    pub fn capture(&mut self, only: Option<String>, sink: CaptureSink) {
        self.captures.begin(Capture { only, sink }, &self.interfaces, &mut self.ports);
    }

    pub fn set_audit_interval(&mut self, now: Instant, interval: Option<Duration>) {
        self.adapters.set_audit_interval(now, interval, &mut self.ports);
    }

    /// Every interface, every other TAP of ipoibd's in this namespace, and those of ours that have left it.
    pub fn survey(&mut self, now: Instant) -> netlink::Result<Vec<Existing>> {
        // A TAP that has just come back must not be taken for another's.
        self.read_host_events(now);
        let recorded = self.interfaces.values().flat_map(Interface::recorded_indices).collect();
        let away = absence::survey(&recorded, &self.environment)?;
        let mut links = self.environment.netlink.links()?;
        let running = self.interfaces.values().filter(|own| own.has_its_tap());
        let running: BTreeSet<_> = running.map(|own| own.host().index).collect();
        links.retain(|link| !running.contains(&link.index));
        let others = links.iter().filter_map(|link| Existing::find(link, &self.environment));
        let others = others.chain(away);
        let all: Vec<_> = self.interfaces.values().map(Interface::existing).chain(others).collect();
        let ours = all.iter().filter(|own| !own.is_reconstructed);
        self.adapters.remember(ours.map(|own| (&own.record.settings, own.record.port)));
        Ok(all)
    }

    /// Opens the port that `config` means, or says why not. An adapter that is away still counts
    /// for the place, under its last name.
    pub fn locate(&mut self, now: Instant, config: &InterfaceConfig) -> (Place, Option<NoPort>) {
        let opened = self.adapters.open(now, config, &mut self.ports, &self.environment);
        let port = opened.as_ref().map_or_else(
            |absent| {
                let known: Vec<_> = self.ports.values().map(|port| port.name().clone()).collect();
                absent.former.or(self.adapters.pick(&known, config).ok().map(|port| port.guid))
            },
            |&guid| Some(guid),
        );
        let info = port.and_then(|guid| self.ports.get(&guid)?.info());
        (Place { port, partition: configured_partition(config, info, None) }, opened.err())
    }

    /// Starts an interface on a new TAP, or on `existing`, which no interface may have open.
    pub fn start(
        &mut self,
        now: Instant,
        assignment: Assignment,
        existing: Option<&Existing>,
    ) -> Result<()> {
        let guid =
            match self.adapters.open(now, &assignment.config, &mut self.ports, &self.environment) {
                Err(absent) if !absent.is_awaited_by(&assignment.config) => {
                    return Err(absent.why.into());
                }
                guid => guid,
            };
        // Between an added interface and one from the settings, `siblings` decides.
        let (is_added, own_port) = (assignment.origin.is_added(), guid.as_ref().ok().copied());
        let rival_in = |partition| {
            let mut others = self.interfaces.values().filter(|own| own.is_added() != is_added);
            let rival = others
                .find(|own| (own.port_guid(), own.partition()) == (own_port, Some(partition)));
            rival.map(|own| own.name().into())
        };
        let port = match guid {
            Ok(guid) => Ok(self.ports.get_mut(&guid).context("the port has gone")?),
            Err(absent) => Err(absent),
        };
        let id = self.next_id;
        self.next_id.0 += 1;
        let mut interface =
            Interface::start(now, id, assignment, existing, port, rival_in, &self.environment)?;
        interface.schedule(now);
        self.captures.extend_to(&interface);
        self.interfaces.insert(id, interface);
        self.captures.assign_to_ports(&self.interfaces, &mut self.ports);
        self.group_poll.handle_device_change();
        Ok(())
    }

    /// Gives new settings to an interface that [can take them](Interface::can_become).
    pub fn reconfigure(
        &mut self,
        now: Instant,
        id: InterfaceId,
        new: Assignment,
        moves_guests: bool,
    ) {
        if let Some(interface) = self.interfaces.get_mut(&id) {
            interface.reconfigure(now, new, moves_guests);
        }
    }

    pub fn rename(&mut self, now: Instant, tap: &mut Existing, name: &str) -> Result<()> {
        let old = tap.name().to_owned();
        tap.rename(name, &self.environment)?;
        self.captures.rename(&old, name);
        if let Some(interface) = tap.interface().and_then(|id| self.interfaces.get_mut(&id)) {
            interface.handle_rename(now, name, &self.environment);
        }
        Ok(())
    }

    /// Tells the interface's clients `why` it stops. See [`Interface::stop`] for the result.
    pub fn stop(
        &mut self,
        now: Instant,
        id: InterfaceId,
        why: &str,
        keeps_tap: bool,
    ) -> Option<oneshot::Receiver<()>> {
        let interface = self.interfaces.remove(&id)?;
        let mut port = interface.port_in(&mut self.ports);
        if let Some(port) = &mut port {
            self.clients.end_all(now, id, why, port);
        }
        let (name, guid) = (interface.name().to_owned(), interface.port_guid());
        let stopped = interface.stop(now, port, keeps_tap, &self.environment);
        if !keeps_tap {
            kernel_names::give_back(&name, guid, &self.environment);
        }
        Some(stopped)
    }

    pub fn handle(&mut self, now: Instant, input: Input) {
        match input {
            Input::PortReadable(guid) => self.read_port(now, guid),
            Input::HostChanged => self.read_host_events(now),
            Input::Packets(id, report) => self.handle_report(now, id, report),
            Input::Call(call) => call(self, now),
        }
    }

    fn handle_report(&mut self, now: Instant, id: InterfaceId, report: Report) {
        if matches!(report, Report::PortClaimsHeld) {
            // The kernel says that its interface is up before that interface can hear any claim.
            self.read_host_events(now);
        }
        let Some(interface) = self.interfaces.get_mut(&id) else { return };
        match (report, interface.port_in(&mut self.ports)) {
            (Report::HostGroupsChanged, _) => self.group_poll.handle_report(),
            (Report::AddressConflict { ip, rival }, _) => {
                warn_of_conflict(interface.name(), ip, rival, &self.ports);
            }
            (Report::Attached(mgid, mlid, outcome), Some(port)) => {
                if let Some(reason) = interface.finish_attach(now, (mgid, mlid), outcome, port) {
                    self.clients.attach_failed(id, mgid, &reason, port);
                }
            }
            (report, port) => interface.handle_report(now, report, port, &self.environment),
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

    /// Carries what the kernel says of links, addresses and groups to whom it concerns.
    pub fn read_host_events(&mut self, now: Instant) {
        let news = self.host_events.read(&mut self.environment);
        if news.kernel_ipoib {
            for port in self.ports.values_mut() {
                port.look_for_kernel(now, Some(&news.went_down), &self.environment);
            }
        }
        let touches_rails = self.rails.is_touched_by(&news);
        if touches_rails {
            self.rails.read(&self.environment);
            self.coordinate(now);
        }
        for interface in self.interfaces.values_mut() {
            if interface.handle_host_news(now, &news, &self.environment) {
                self.group_poll.handle_device_change();
            }
        }
        let is_ours = touches_rails || self.interfaces.values().any(|own| own.is_due(now));
        self.host_events.record_reading(now, Reading::of(&news, is_ours), &self.environment);
    }

    /// When to call [`Links::tick`] and [`Links::settle`], if no input comes before.
    pub fn deadline(&self) -> Instant {
        let ports = self.ports.values().filter_map(Port::deadline);
        let interfaces = self.interfaces.values().filter_map(Interface::deadline);
        let host = self.group_poll.deadline().into_iter().chain(self.host_events.deadline());
        ports
            .chain(interfaces)
            .chain(host)
            .fold(self.last_tick + self.tick_interval(), Instant::min)
    }

    fn tick_interval(&self) -> Duration {
        let is_eager = self.interfaces.values().any(Interface::needs_fast_tick);
        if is_eager { FAST_TICK } else { TICK }
    }

    /// Looks at all that has no event of its own, if that is due. Returns whether it was.
    pub fn tick(&mut self, now: Instant) -> bool {
        let interval = self.tick_interval();
        if now < self.last_tick + interval {
            return false;
        }
        self.last_tick = now;
        self.look_for_adapters(now);
        self.captures.assign_to_ports(&self.interfaces, &mut self.ports);
        if self.host_events.has_failed() {
            self.group_poll.handle_device_change();
            self.read_host_events(now);
        }
        self.ports.values_mut().for_each(|port| port.tick(now, &self.environment));
        self.rails.read(&self.environment);
        self.coordinate(now);
        let stale = self.ports.values().filter(|port| port.is_stale(now)).map(Port::guid);
        for guid in stale.collect::<Vec<_>>() {
            self.read_port(now, guid);
        }
        for interface in self.interfaces.values_mut() {
            if interface.tick(now, interval, interface.port_in(&mut self.ports), &self.environment)
            {
                error!(
                    "{}: the packet thread is stuck; exiting, to be restarted",
                    interface.name()
                );
                // The thread cannot be joined, and the interface stays for the next start.
                crate::logging::flush();
                std::process::exit(1);
            }
        }
        let in_use = |guid| self.interfaces.values().any(|i| i.port_guid() == Some(guid));
        self.ports.retain(|&guid, port| in_use(guid) || !port.sa().engine().is_idle());
        true
    }

    /// Polls for adapters that have gone or have never been there.
    fn look_for_adapters(&mut self, now: Instant) {
        let Self { ports, environment, .. } = self;
        let present = std::cell::LazyCell::new(|| environment.fabric.ports().unwrap_or_default());
        for interface in self.interfaces.values_mut() {
            if let Some(port) = interface.port_in(ports) {
                if port.info().is_some() {
                    continue;
                }
                if let Some(name) = present.iter().find(|name| name.guid == port.guid()) {
                    // The port keeps the error, as the reason why its interfaces are down.
                    port.open(now, name.clone(), environment).ok();
                    continue;
                }
                port.note_absence();
                // Only a name or a slot can pass to another adapter.
                let device = &interface.config().device;
                if !matches!(device, Some(DeviceChoice::Name(_) | DeviceChoice::Pci(_))) {
                    continue;
                }
            }
            match self.adapters.open_among(now, &present, interface.config(), ports, environment) {
                Ok(guid) => {
                    if let Some(old) = interface.port_in(ports) {
                        self.clients.end_all(
                            now,
                            interface.id(),
                            "the interface has another port now",
                            old,
                        );
                        interface.leave_partition(now, old);
                    }
                    interface.bind(now, guid);
                }
                Err(absent) => interface.await_port(absent),
            }
        }
    }

    /// Acts on what has changed. Returns whether more may follow from that.
    pub fn settle(&mut self, now: Instant) -> bool {
        if self.host_events.deadline().is_some_and(|deadline| deadline <= now) {
            self.read_host_events(now);
        }
        if let Some(groups) = self.group_poll.poll(now, &self.interfaces, &self.environment.netlink)
        {
            self.interfaces.values_mut().for_each(|own| own.set_host_groups(now, &groups));
        }
        self.ports.values_mut().for_each(|port| port.handle_timeout(now, &self.environment));
        if self.interfaces.values().any(|own| own.is_due(now)) {
            // A conflict over a partition is decided before either interface enters it. Each
            // interface's new state then bears on the others.
            self.coordinate(now);
            self.reconcile_interfaces(now);
            self.coordinate(now);
        }
        let mut has_more_work = false;
        for guid in self.ports.keys().copied().collect::<Vec<_>>() {
            has_more_work |= self.deliver_notices(now, guid);
        }
        has_more_work
    }

    fn coordinate(&mut self, now: Instant) {
        siblings::coordinate(
            now,
            &mut self.interfaces,
            &self.ports,
            &mut self.rails,
            &self.environment,
        );
    }

    fn reconcile_interfaces(&mut self, now: Instant) {
        let mut activated = Vec::new();
        for interface in self.interfaces.values_mut().filter(|own| own.is_due(now)) {
            let mut port = interface.port_in(&mut self.ports);
            let was_standby = interface.observed().is_standby();
            interface.reconcile(now, port.as_deref_mut(), &self.environment);
            if let Some(port) = port {
                self.clients.follow(now, interface, port);
            }
            activated.extend(
                (was_standby && !interface.observed().is_standby()).then(|| interface.id()),
            );
        }
        // A bond's port that has become the active one is told which guests the others knew.
        for id in activated {
            for other in siblings::bond_ports(&self.interfaces[&id], &self.interfaces) {
                let inbox = self.environment.inbox.clone();
                let pass_on =
                    move |guests| inbox.command(id, Command::RestoreLocalAddresses(guests));
                other.send(Command::LocalAddresses(Box::new(pass_on)));
            }
        }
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
                    self.clients.handle_event(now, key, event, port)
                }
                Notice::Group(Owner::Interface(id, mgid), event) => {
                    if let Some(interface) = self.interfaces.get_mut(&id) {
                        interface.handle_group_event(now, mgid, event, port);
                        self.clients.follow(now, interface, port);
                    }
                }
                Notice::Attach(id, mgid, mlid) => match self.interfaces.get_mut(&id) {
                    Some(interface) => interface.attach(mgid, mlid),
                    None => {
                        port.sa_mut().finish_attach(id, mgid, mlid, Err("the QP is gone".into()))
                    }
                },
                Notice::Command(id, command) => {
                    if let Some(interface) = self.interfaces.get(&id) {
                        interface.send(command);
                    }
                }
            }
        }
        true
    }
}

fn warn_of_conflict(name: &str, ip: IpAddr, rival: LinkAddr, ports: &Ports) {
    let (guid, qpn) = (rival.gid.guid(), rival.qpn);
    let cure = if ports.contains_key(&guid) {
        "that port is in this host, so give the address to one interface only"
    } else {
        "remove it from one of the two hosts"
    };
    warn!("{name}: our address {ip} is also claimed by port {guid} (QP {qpn}); {cure}");
}
