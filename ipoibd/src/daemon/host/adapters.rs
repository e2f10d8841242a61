//! Finds the port that an interface's settings mean, also when its adapter comes late or comes back.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use fabric::PortName;
use wire::Guid;

use crate::config::{DeviceChoice, InterfaceConfig, PickError, pick_port};
use crate::daemon::environment::Environment;
use crate::daemon::links::port::{Port, Ports};
use crate::diagnosis::Diagnosis;

/// Why an interface has no port.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NoPort {
    pub why: Diagnosis,
    /// Whether time may mend it.
    may_come: bool,
    /// The port that the same settings have had.
    pub former: Option<Guid>,
}

impl NoPort {
    /// Whether an interface is to be made all the same, and wait.
    pub fn is_awaited_by(&self, config: &InterfaceConfig) -> bool {
        let has_own_port = config.device.is_none() && self.former.is_some();
        // On some nodes the adapter of an optional table speaks Ethernet, or lacks that port.
        if self.may_come { config.wait_for_device || has_own_port } else { config.optional }
    }
}

/// A device's name, if one is given, and a port's number. What they mean depends on what is present.
type Choice = (Option<String>, Option<u8>);

fn choice(config: &InterfaceConfig) -> Option<Choice> {
    match &config.device {
        None => Some((None, config.port)),
        Some(DeviceChoice::Name(name)) => Some((Some(name.clone()), config.port)),
        Some(DeviceChoice::Guid(_) | DeviceChoice::Pci(_) | DeviceChoice::Pattern(_)) => None,
    }
}

#[derive(Default)]
pub struct Adapters {
    engine: mcast_core::Config,
    /// The port that each choice has meant, for as long as a TAP exists that was made for it.
    chosen: HashMap<Choice, Guid>,
}

impl Adapters {
    /// `None` is the join engine's default.
    pub fn set_audit_interval(
        &mut self,
        now: Instant,
        interval: Option<Duration>,
        ports: &mut Ports,
    ) {
        let interval = interval.unwrap_or(mcast_core::Config::default().audit_interval);
        if std::mem::replace(&mut self.engine.audit_interval, interval) != interval {
            ports.values_mut().for_each(|port| port.sa_mut().set_audit_interval(now, interval));
        }
    }

    /// Takes the settings and the port of every TAP that exists.
    pub fn remember<'a>(
        &mut self,
        taps: impl Iterator<Item = (&'a InterfaceConfig, Option<Guid>)>,
    ) {
        self.chosen = taps.filter_map(|(config, port)| choice(config).zip(port)).collect();
    }

    /// Takes it that `config` has had this port, unless another is known.
    pub fn assume(&mut self, config: &InterfaceConfig, port: Guid) {
        if let Some(choice) = choice(config) {
            self.chosen.entry(choice).or_insert(port);
        }
    }

    /// Without `device`, settings go on meaning the port that they have had, since "the first" is
    /// another while that adapter resets. A name that no adapter has still means the one that had it,
    /// since udev may rename an adapter after it has been found.
    pub fn pick(&self, present: &[PortName], config: &InterfaceConfig) -> Result<PortName, NoPort> {
        let former = choice(config).and_then(|choice| self.chosen.get(&choice)).copied();
        let why = match (pick_port(present, config.device.as_ref(), config.port), former) {
            (_, Some(guid)) if config.device.is_none() => Diagnosis::new(
                format!("its port, {guid}, is absent"),
                "if that adapter will not return, name another with `device`",
            ),
            (Ok(port), _) => return Ok(port),
            (Err(PickError::Absent(why)), _) => why,
            (Err(other), _) => return Err(NoPort { why: other.into(), may_come: false, former }),
        };
        let port = present.iter().find(|port| Some(port.guid) == former);
        port.cloned().ok_or(NoPort { why, may_come: true, former })
    }

    /// Finds the port that `config` means, and opens it unless another interface has.
    pub fn open(
        &mut self,
        now: Instant,
        config: &InterfaceConfig,
        ports: &mut Ports,
        environment: &Environment,
    ) -> Result<Guid, NoPort> {
        let unlisted =
            |why: fabric::Error| NoPort { why: why.into(), may_come: true, former: None };
        self.open_among(
            now,
            &environment.fabric.ports().map_err(unlisted)?,
            config,
            ports,
            environment,
        )
    }

    /// The same, for a caller that has listed the ports.
    pub fn open_among(
        &mut self,
        now: Instant,
        present: &[PortName],
        config: &InterfaceConfig,
        ports: &mut Ports,
        environment: &Environment,
    ) -> Result<Guid, NoPort> {
        let name = self.pick(present, config)?;
        let (guid, choice) = (name.guid, choice(config));
        let port = ports.entry(guid).or_insert_with(|| Port::new(now, name.clone(), self.engine));
        // A device's files appear, and get their permissions, a moment after the device.
        if port.info().is_none()
            && let Err(why) = port.open(now, name, environment)
        {
            let former = choice.and_then(|choice| self.chosen.get(&choice)).copied();
            return Err(NoPort { why: why.into(), may_come: true, former });
        }
        self.chosen.extend(choice.map(|choice| (choice, guid)));
        Ok(guid)
    }
}

#[cfg(test)]
mod tests {
    use fabric::LinkLayer;

    use super::*;

    fn port(device: &str, guid: u64) -> PortName {
        let (device, guid) = (device.into(), Guid(guid));
        PortName { device, port: 1, guid, node_guid: guid, link_layer: LinkLayer::InfiniBand }
    }

    /// What settings that have had port 1 mean now, or whether they wait for it.
    fn pick(device: Option<&str>, present: &[PortName]) -> Result<u64, bool> {
        let device = device.map(|name| DeviceChoice::Name(name.into()));
        let config = InterfaceConfig { device, ..InterfaceConfig::default() };
        let mut adapters = Adapters::default();
        adapters.remember([(&config, Some(Guid(1)))].into_iter());
        adapters
            .pick(present, &config)
            .map(|port| port.guid.0)
            .map_err(|why| why.is_awaited_by(&config))
    }

    #[test]
    fn without_a_device_an_interface_waits_for_the_port_that_it_had() {
        assert_eq!(pick(None, &[port("b", 2)]), Err(true));
        assert_eq!(pick(None, &[port("b", 2), port("a", 1)]), Ok(1));
    }

    #[test]
    fn a_name_means_the_adapter_that_has_it_or_else_the_one_that_had_it() {
        assert_eq!(pick(Some("a"), &[port("renamed", 1), port("a", 2)]), Ok(2));
        assert_eq!(pick(Some("a"), &[port("renamed", 1)]), Ok(1));
        assert_eq!(pick(Some("a"), &[port("b", 2)]), Err(false));
    }
}
