//! Finds each interface's port, also when its adapter comes late or comes back.

use std::time::Instant;

use fabric::PortName;
use wire::Guid;

use super::ids::InterfaceId;
use super::interface::Interface;
use super::port::Port;
use super::state::Daemon;
use crate::config::{Config, DeviceChoice, InterfaceConfig, PickError};
use crate::diagnosis::Diagnosis;

/// Why an interface has no port.
pub enum NoPort {
    /// Time may mend it.
    NotYet(anyhow::Error),
    Never(anyhow::Error),
}

impl Daemon {
    /// Finds the port that `config` means, and opens it unless another interface has.
    pub(super) fn open_port<A, R>(
        &mut self,
        now: Instant,
        present: &[PortName],
        config: &InterfaceConfig<A, R>,
    ) -> Result<Guid, NoPort> {
        let name = match self.planning.planner().pick_port(present, config) {
            Ok(name) => name,
            Err(PickError::Absent(why)) => return Err(NoPort::NotYet(why.into())),
            Err(other) => return Err(NoPort::Never(Diagnosis::from(other).into())),
        };
        if self.planning.note_pick(config, &name) {
            self.save_record(now);
        }
        let new = || Port::new(now, name.clone(), engine_config(&self.config));
        let port = self.ports.entry(name.guid).or_insert_with(new);
        if port.info().is_none() {
            // A device's files appear, and get their permissions, a moment after the device.
            port.open(now, name, &self.environment).map_err(|why| NoPort::NotYet(why.into()))?;
        }
        Ok(port.guid())
    }

    /// Polls for adapters that have gone or have never been there.
    pub(super) fn look_for_adapters(&mut self, now: Instant) {
        let lacks_adapter = |of: &&Interface| self.port_of(of).and_then(Port::info).is_none();
        let waiting = self.interfaces.values().filter(lacks_adapter);
        let waiting: Vec<_> = waiting.map(|i| (i.id, i.port_guid(), i.config.clone())).collect();
        if waiting.is_empty() {
            return;
        }
        let present = self.environment.fabric.ports().unwrap_or_default();
        for (id, guid, config) in waiting {
            let returned = present.iter().find(|name| Some(name.guid) == guid);
            match (guid.and_then(|guid| self.ports.get_mut(&guid)), returned) {
                // The port keeps the error, as the reason why its interfaces are down.
                (Some(port), Some(name)) if port.info().is_none() => {
                    drop(port.open(now, name.clone(), &self.environment));
                }
                (Some(_), Some(_)) => {}
                (Some(port), None) => {
                    port.note_absence();
                    // A name or a slot can pass to another adapter; "the first port" must not.
                    if matches!(config.device, Some(DeviceChoice::Name(_) | DeviceChoice::Pci(_))) {
                        self.bind(now, id, &present, &config);
                    }
                }
                (None, _) => self.bind(now, id, &present, &config),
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
            Ok(guid) => {
                if let Some(old) = interface.port_in(&mut self.ports) {
                    self.clients.end_all(now, id, "the interface has another port now", old);
                    interface.leave_partition(now, old);
                }
                interface.bind(now, guid);
            }
            Err(NoPort::NotYet(why) | NoPort::Never(why)) => {
                interface.await_device(Diagnosis::of(&why).to_string());
            }
        }
    }
}

pub fn engine_config(config: &Config) -> mcast_core::Config {
    let default = mcast_core::Config::default();
    let audit_interval = config.audit_interval.unwrap_or(default.audit_interval);
    mcast_core::Config { audit_interval, ..default }
}
