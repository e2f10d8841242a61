//! Interfaces come, change and go; so do the adapters beneath them.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::Context;
use fabric::PortName;
use tracing::{error, info, warn};

use super::{Daemon, Interface, InterfaceId, Port, host};
use crate::config::{Config, DeviceChoice, InterfaceConfig, PickError, pick_port};
use crate::diagnosis::Diagnosis;

/// Why an interface has no port.
enum NoPort {
    /// Time may mend it.
    NotYet(anyhow::Error),
    Never(anyhow::Error),
}

impl Daemon {
    /// Any failure ends the start, unless the daemon runs unattended and has others to serve.
    pub(super) fn add_first_interfaces(&mut self) -> anyhow::Result<()> {
        let mut failures = Vec::new();
        for config in self.config.interfaces.clone() {
            let (name, is_unattended) = (config.name.clone(), config.wait_for_device);
            match self.add_interface(config) {
                Ok(_) => {}
                Err(why) if is_unattended => failures.push((name, why)),
                Err(why) => return Err(why),
            }
        }
        for (name, why) in failures {
            if self.interfaces.is_empty() {
                return Err(why);
            }
            self.record_failure(name, &why);
        }
        Ok(())
    }

    fn record_failure(&mut self, name: String, why: &anyhow::Error) {
        error!("{why:#}");
        self.failed.insert(name, format!("{why:#}; reload the daemon when it is mended"));
    }

    fn add_interface(&mut self, config: InterfaceConfig) -> anyhow::Result<InterfaceId> {
        let now = Instant::now();
        let context = format!("cannot start {}", config.name);
        let present = self.environment.fabric.ports().context(context.clone())?;
        let port = match self.open_port(now, &present, &config) {
            Ok(name) => Ok(self.ports.get_mut(&name.guid).context("the port has gone")?),
            Err(NoPort::NotYet(why)) if config.wait_for_device => Err(format!("{why:#}")),
            Err(NoPort::NotYet(why) | NoPort::Never(why)) => return Err(why.context(context)),
        };
        let id = self.next_interface;
        self.next_interface.0 += 1;
        let interface =
            Interface::start(now, id, config, port, &self.environment).context(context)?;
        self.interfaces.insert(id, interface);
        self.capture_new_interface(id);
        Ok(id)
    }

    /// Finds the port that `config` means, and opens it unless another interface has.
    fn open_port(
        &mut self,
        now: Instant,
        present: &[PortName],
        config: &InterfaceConfig,
    ) -> Result<PortName, NoPort> {
        let name =
            pick_port(present, config.device.as_ref(), config.port).map_err(
                |error| match error {
                    PickError::Absent(why) => NoPort::NotYet(why.into()),
                    other => NoPort::Never(Diagnosis::from(other).into()),
                },
            )?;
        let engine_config = engine_config(&self.config);
        let port = self
            .ports
            .entry(name.guid)
            .or_insert_with(|| Port::new(now, name.clone(), engine_config));
        if port.info().is_none() {
            // A device's files appear, and get their permissions, a moment after the device.
            port.open(now, name.clone(), &self.environment)
                .map_err(|error| NoPort::NotYet(error.into()))?;
        }
        Ok(name)
    }

    pub(super) fn remove_interface(&mut self, now: Instant, id: InterfaceId, keep_tap: bool) {
        let Some(interface) = self.interfaces.remove(&id) else { return };
        let mut port = interface.port.and_then(|guid| self.ports.get_mut(&guid));
        if let Some(port) = &mut port {
            self.clients.interface_removed(now, id, port);
        }
        interface.stop(now, port, keep_tap);
    }

    /// Polls for adapters that have gone or have never been there.
    pub(super) fn look_for_adapters(&mut self, now: Instant) {
        let lacks_adapter = |interface: &&Interface| {
            interface.port.and_then(|guid| self.ports.get(&guid)).and_then(Port::info).is_none()
        };
        let waiting: Vec<_> = self
            .interfaces
            .values()
            .filter(lacks_adapter)
            .map(|i| (i.id, i.port, i.config.clone()))
            .collect();
        if waiting.is_empty() {
            return;
        }
        let present = self.environment.fabric.ports().unwrap_or_default();
        for (id, guid, config) in waiting {
            let returned = present.iter().find(|name| Some(name.guid) == guid);
            match (guid.and_then(|guid| self.ports.get_mut(&guid)), returned) {
                (Some(port), Some(name)) if port.info().is_none() => {
                    port.open_error = port
                        .open(now, name.clone(), &self.environment)
                        .err()
                        .map(|error| error.to_string());
                }
                (Some(port), None) => {
                    // A device that was caught half removed could not be opened, and is now gone.
                    port.open_error = None;
                    // Only a name can pass to another adapter; "the first port" must not wander.
                    if matches!(config.device, Some(DeviceChoice::Name(_))) {
                        self.bind(now, id, &present, &config)
                    }
                }
                (None, _) => self.bind(now, id, &present, &config),
                (Some(_), Some(_)) => {}
            }
        }
    }

    /// Moves an interface to the port that its settings mean, if that is there.
    fn bind(
        &mut self,
        now: Instant,
        id: InterfaceId,
        present: &[PortName],
        config: &InterfaceConfig,
    ) {
        let outcome = self.open_port(now, present, config);
        let Some(interface) = self.interfaces.get_mut(&id) else { return };
        match outcome {
            Ok(name) => {
                if let Some(old) = interface.port.and_then(|guid| self.ports.get_mut(&guid)) {
                    self.clients.interface_removed(now, id, old);
                    interface.leave_partition(now, old);
                }
                interface.bind(&name, &self.environment);
            }
            Err(NoPort::NotYet(why) | NoPort::Never(why)) => {
                interface.awaited_device = format!("{why:#}")
            }
        }
    }

    pub(super) fn reload(&mut self, now: Instant, config: Config) {
        let listeners = |c: &Config| (c.socket.clone(), c.socket_group.clone(), c.metrics);
        if listeners(&config) != listeners(&self.config) {
            warn!("socket, socket_group and metrics change only when the daemon is restarted");
        }
        if config.audit_interval != self.config.audit_interval {
            let interval = engine_config(&config).audit_interval;
            self.ports.values_mut().for_each(|port| port.engine.set_audit_interval(now, interval));
        }
        self.config = config;
        self.failed.clear();

        let mut to_start = self.config.interfaces.clone();
        let mut handed_over = HashMap::new();
        for id in self.interfaces.keys().copied().collect::<Vec<_>>() {
            let Some(interface) = self.interfaces.get_mut(&id) else { continue };
            match to_start.iter().position(|new| new.name == interface.config.name) {
                Some(index) if interface.can_become(&to_start[index]) => {
                    interface.reconfigure(to_start.remove(index), &self.environment);
                }
                // A changed interface keeps its TAP, which its successor adopts.
                Some(index) if interface.has_its_tap() => {
                    let earlier = (interface.config.clone(), interface.name().to_owned());
                    handed_over.insert(interface.config.name.clone(), earlier);
                    interface.hand_over(to_start[index].clone(), &self.environment);
                    self.remove_interface(now, id, true);
                }
                _ => self.remove_interface(now, id, false),
            }
        }
        for config in to_start {
            let earlier = handed_over.remove(&config.name);
            self.start_after_reload(config, earlier);
        }
        info!("reloaded the configuration");
    }

    /// `earlier` has the settings and the present name of the interface that this one replaces.
    fn start_after_reload(
        &mut self,
        config: InterfaceConfig,
        earlier: Option<(InterfaceConfig, String)>,
    ) {
        let why = match self.add_interface(config.clone()) {
            Ok(id) => return self.interfaces[&id].outlive_a_crash(),
            Err(why) => why,
        };
        if let Some((earlier, present_name)) = earlier {
            // The TAP has the new addresses and MTU already, and `reconfigure` takes them back.
            let InterfaceConfig { addresses, mtu, .. } = config;
            let restarted =
                self.add_interface(InterfaceConfig { addresses, mtu, ..earlier.clone() });
            if let Some(interface) = restarted.ok().and_then(|id| self.interfaces.get_mut(&id)) {
                interface.reconfigure(earlier, &self.environment);
                return error!("{why:#}; it goes on with its earlier settings");
            }
            if !config.persist {
                host::discard(&present_name);
            }
        }
        self.record_failure(config.name, &why);
    }
}

fn engine_config(config: &Config) -> mcast_core::Config {
    let default = mcast_core::Config::default();
    mcast_core::Config {
        audit_interval: config.audit_interval.unwrap_or(default.audit_interval),
        ..default
    }
}
