//! Interfaces come, change and go, as the plan says.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Context;
use fabric::Fabric;
use tracing::{error, warn};

use super::adapters::NoPort;
use super::ids::InterfaceId;
use super::interface::{self, Handover, Interface};
use super::rollout::Job;
use super::state::Daemon;
use crate::config::{self, Config, InterfaceConfig, Source};
use crate::diagnosis::Diagnosis;

/// Why an interface ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    Removed,
    /// A successor with other settings is to adopt its TAP.
    Replaced,
    DaemonStops,
}

/// What a daemon starts from.
pub struct Setup {
    pub fabric: Arc<dyn Fabric>,
    pub lock_directory: Option<PathBuf>,
    pub config: Config,
    /// Where a reload finds the next `config`.
    pub source: Option<Source>,
    /// Whether the control socket is ours, and with it the record beside it.
    pub has_socket: bool,
}

/// A number of guests, in words.
pub fn guests(count: usize) -> String {
    format!("{count} guest{}", if count == 1 { "" } else { "s" })
}

impl Daemon {
    /// Creates the interfaces, in the calling thread's network namespace.
    pub(super) fn start(setup: Setup) -> anyhow::Result<Self> {
        let Setup { fabric, lock_directory, config, source, has_socket } = setup;
        let mut daemon = Self::new(fabric, lock_directory, config, has_socket)?;
        let (now, file) = (Instant::now(), source.as_ref().and_then(Source::file));
        daemon.planning.edit(&daemon.environment)?.set_tables(now, &daemon.config.interfaces, file);
        daemon.planning.make_first_plan(now, &daemon.environment.inbox);
        daemon.changes.source = source;
        daemon.start_first_interfaces()?;
        config::warnings(&daemon.planning.plan().configs()).iter().for_each(|own| warn!("{own}"));
        daemon.save_record(now);
        Ok(daemon)
    }

    /// A failure of the settings ends the start, unless the daemon runs unattended and has other
    /// interfaces to serve. That of an added interface never does.
    fn start_first_interfaces(&mut self) -> anyhow::Result<()> {
        let mut plan = self.planning.plan().clone();
        let mut first_failure = None;
        for own in
            plan.unplanned.into_iter().filter(|own| !own.is_awaited && !own.origin.is_added())
        {
            let why = anyhow::Error::new(own.why).context(format!("cannot start {}", own.name));
            if !own.is_unattended {
                return Err(why);
            }
            first_failure.get_or_insert(why);
        }
        // An added interface may have guests, so it keeps its partition if a file now wants that.
        plan.interfaces.sort_by_key(|planned| !planned.origin.is_added());
        for planned in plan.interfaces {
            let config = planned.config;
            self.rollout.tried.insert(config.name.clone(), config.clone());
            let Err(why) = self.add_interface(config.clone(), None) else { continue };
            if !config.wait_for_device {
                return Err(why);
            }
            self.record_failure(config.name, Diagnosis::of(&why));
            first_failure = first_failure.or((!planned.origin.is_added()).then_some(why));
        }
        first_failure.filter(|_| self.interfaces.is_empty()).map_or(Ok(()), Err)
    }

    pub(super) fn begin_stop(&mut self, now: Instant) {
        self.stopping_since.get_or_insert(now);
        // Dropping a change tells its client that the daemon is stopping.
        (self.changes.waiting, self.changes.current) = Default::default();
        for id in self.interfaces.keys().copied().collect::<Vec<_>>() {
            self.remove_interface(now, id, Ending::DaemonStops);
        }
        self.discard_predecessors(|earlier| !earlier.config.persist);
        if let Err(why) = self.planning.finish() {
            warn!("{}", Diagnosis::of(&why));
        }
    }

    /// Brings the plan up to date, and with it the record and the jobs.
    pub(super) fn follow_plan(&mut self, now: Instant) {
        if self.planning.update(now, &self.environment.inbox) {
            self.rollout.aim_at(self.planning.plan(), &self.interfaces);
            self.save_record(now);
        }
    }

    pub(super) fn save_record(&mut self, now: Instant) {
        if let Err(why) = self.planning.save()
            && self.log_limit.admits(now, "the record")
        {
            warn!("{}", Diagnosis::of(&why));
        }
    }

    /// Returns whether there was one.
    pub(super) fn do_next_job(&mut self, now: Instant) -> bool {
        match self.rollout.jobs.pop_front() {
            Some(Job::Remove(id)) => {
                self.warn_of_guests(id);
                self.remove_interface(now, id, Ending::Removed);
            }
            Some(Job::Replace(id)) => {
                self.release_guests_if_forced(id);
                let handover = self.interfaces.get(&id).map(Interface::handover);
                self.rollout
                    .predecessors
                    .extend(handover.map(|own| (own.config.name.clone(), own)));
                self.remove_interface(now, id, Ending::Replaced);
            }
            Some(Job::Apply(config)) => self.apply(now, *config),
            None => {
                // The plan has changed between an interface's stop and its successor's start.
                self.discard_predecessors(|_| true);
                return false;
            }
        }
        true
    }

    fn discard_predecessors(&mut self, is_unwanted: impl Fn(&Handover) -> bool) {
        let earlier = self.rollout.predecessors.drain().map(|(_, earlier)| earlier);
        for earlier in earlier.filter(is_unwanted) {
            interface::discard_if_ours(&earlier.name, &self.environment.netlink);
        }
    }

    fn release_guests_if_forced(&mut self, id: InterfaceId) {
        if let Some(interface) = self.interfaces.get_mut(&id).filter(|_| self.rollout.moves_guests)
        {
            interface.release_guests();
        }
    }

    fn warn_of_guests(&mut self, id: InterfaceId) {
        let Some(interface) = self.interfaces.get(&id).filter(|own| own.has_its_tap()) else {
            return;
        };
        let count = interface.guest_count(&self.environment.netlink);
        if count > 0 {
            let warning = format!("removing {} cuts off {}", interface.name(), guests(count));
            warn!("{warning}");
            self.rollout.warnings.push(warning);
        }
    }

    /// The interface whose settings have this name.
    pub(super) fn interface_named(&self, name: &str) -> Option<InterfaceId> {
        self.interfaces.values().find(|own| own.config.name == name).map(|own| own.id)
    }

    /// An interface whose new settings cannot be started goes on with its predecessor's.
    fn apply(&mut self, now: Instant, config: InterfaceConfig) {
        self.rollout.tried.insert(config.name.clone(), config.clone());
        let running = self.interface_named(&config.name);
        running.into_iter().for_each(|id| self.release_guests_if_forced(id));
        if let Some(interface) = running.and_then(|id| self.interfaces.get_mut(&id)) {
            let port = interface.port_in(&mut self.ports);
            return interface.reconfigure(now, config, port, &self.environment);
        }
        let predecessor = self.rollout.predecessors.remove(&config.name);
        let mut why = match self.add_interface(config.clone(), predecessor.as_ref()) {
            Ok(id) => return self.interfaces[&id].outlive_a_crash(),
            Err(why) => Diagnosis::of(&why),
        };
        if let Some(earlier) = &predecessor {
            if self.add_interface(earlier.config.clone(), Some(earlier)).is_ok() {
                why.cause += "; it goes on with its earlier settings";
            } else if !config.persist {
                interface::discard_if_ours(&earlier.name, &self.environment.netlink);
            }
        }
        self.record_failure(config.name, why);
    }

    fn record_failure(&mut self, name: String, why: Diagnosis) {
        error!("{why}");
        self.rollout.failures.insert(name, why);
    }

    fn add_interface(
        &mut self,
        config: InterfaceConfig,
        predecessor: Option<&Handover>,
    ) -> anyhow::Result<InterfaceId> {
        let now = Instant::now();
        let context = format!("cannot start {}", config.name);
        let present = self.environment.fabric.ports().context(context.clone())?;
        let port = match self.open_port(now, &present, &config) {
            Ok(guid) => Ok(self.ports.get_mut(&guid).context("the port has gone")?),
            Err(NoPort::NotYet(why)) if config.wait_for_device => {
                Err(Diagnosis::of(&why).to_string())
            }
            // On some nodes the adapter of that name speaks Ethernet, or lacks that port.
            Err(NoPort::Never(why)) if config.optional => Err(Diagnosis::of(&why).to_string()),
            Err(NoPort::NotYet(why) | NoPort::Never(why)) => return Err(why.context(context)),
        };
        let id = self.next_interface;
        self.next_interface.0 += 1;
        let interface = Interface::start(now, id, config, predecessor, port, &self.environment)
            .context(context)?;
        self.captures.extend_to(&interface);
        self.watch_stations(&interface);
        self.interfaces.insert(id, interface);
        self.captures.assign_to_ports(&self.interfaces, &mut self.ports);
        self.group_poll.handle_device_change();
        Ok(id)
    }

    /// Its name and its partition's lock are free when this returns.
    pub(super) fn remove_interface(&mut self, now: Instant, id: InterfaceId, ending: Ending) {
        let Some(interface) = self.interfaces.remove(&id) else { return };
        match ending {
            Ending::Removed => self.record_guests(now, &interface.config.name, &Default::default()),
            Ending::Replaced | Ending::DaemonStops => self.record_last_guests(now, &interface),
        }
        let (keeps_tap, why) = match ending {
            Ending::Removed => (false, "the interface has been removed"),
            Ending::Replaced => (true, "the interface is restarting with new settings"),
            Ending::DaemonStops => (interface.config.persist, "the daemon is stopping"),
        };
        let mut port = interface.port_in(&mut self.ports);
        if let Some(port) = &mut port {
            self.clients.end_all(now, id, why, port);
        }
        interface.stop(now, port, keeps_tap);
    }
}
