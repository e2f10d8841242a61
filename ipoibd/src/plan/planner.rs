//! The tables in force, and what has been learnt about the host since they were read.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::Path;
use std::time::Instant;

use fabric::PortName;
use wire::Guid;

use super::expand::{Host, Origin, Plan, Table, expand};
use super::names::Names;
use super::numbering::NumberedPort;
use super::record::Record;
use crate::config::template::HostName;
use crate::config::{DeviceChoice, InterfaceConfig, InterfaceTable, PickError, pick_port};
use crate::diagnosis::Diagnosis;

/// Its inputs take effect at the next [`Planner::replan`].
#[derive(Clone, Debug)]
pub struct Planner {
    configured: Vec<Table>,
    added: Vec<Table>,
    pub host: Host,
    names: Names,
    numbered: Vec<NumberedPort>,
    /// The port that each device's name and port number in the settings has stood for.
    named: BTreeMap<(String, u8), Guid>,
    plan: Plan,
}

impl Planner {
    /// Goes on from an earlier run's record, which is empty after a boot.
    pub fn new(now: Instant, host: Host, record: Record) -> Self {
        let mut planner = Self {
            configured: Vec::new(),
            added: Vec::new(),
            host,
            names: Names::remembering(now, record.names),
            numbered: record.ports.into_iter().map(|(_, port)| port).collect(),
            named: record.devices,
            plan: Plan::default(),
        };
        record.added.into_iter().for_each(|(config, owner)| planner.add(config, owner));
        planner
    }

    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// Takes the tables of `file`, or of the flags, and looks up every host name again.
    pub fn set_tables(&mut self, now: Instant, tables: &[InterfaceTable], file: Option<&Path>) {
        let table = |config: &InterfaceTable| {
            let file = config.included_from.as_deref().or(file);
            let source = file.map_or("flags".into(), |file| file.display().to_string());
            Table { config: config.clone(), origin: Origin::Settings(source) }
        };
        self.configured = tables.iter().map(table).collect();
        self.names.refresh(now);
    }

    pub fn add(&mut self, config: InterfaceTable, owner: Option<String>) {
        self.added.push(Table { config, origin: Origin::Added { owner } });
    }

    /// The added table with this name, as it was written.
    pub fn added(&self, table_name: &str) -> Option<&Table> {
        self.added.iter().find(|table| table.config.name == table_name)
    }

    pub fn remove(&mut self, table_name: &str) {
        self.added.retain(|table| table.config.name != table_name);
    }

    /// The port that `config` means. A name that no adapter has still means the one that had it,
    /// since udev may rename an adapter after it has been found.
    pub fn pick_port<A, R>(
        &self,
        present: &[PortName],
        config: &InterfaceConfig<A, R>,
    ) -> Result<PortName, PickError> {
        let picked = pick_port(present, config.device.as_ref(), config.port);
        let (Err(PickError::Absent(_)), Some(DeviceChoice::Name(name))) = (&picked, &config.device)
        else {
            return picked;
        };
        let mut former = self.named.iter().filter(|((old, number), _)| {
            old == name && config.port.is_none_or(|own| own == *number)
        });
        let renamed = former.find_map(|(_, guid)| present.iter().find(|port| port.guid == *guid));
        renamed.cloned().map_or(picked, Ok)
    }

    /// Takes the outcome of [`Planner::pick_port`], and returns whether it is news.
    pub fn note_pick<A, R>(&mut self, config: &InterfaceConfig<A, R>, port: &PortName) -> bool {
        config.device == Some(DeviceChoice::Name(port.device.clone()))
            && self.named.insert((port.device.clone(), port.port), port.guid) != Some(port.guid)
    }

    /// Whether a port that appears could change the plan.
    pub fn follows_ports(&self) -> bool {
        self.added.iter().chain(&self.configured).any(Table::needs_ports)
    }

    pub fn replan(&mut self, now: Instant) -> &Plan {
        // An added interface comes first, so that a restart gives a name to whoever had it.
        let tables = self.added.iter().chain(&self.configured);
        let mut plan = expand(tables, &self.host, &self.names, &self.numbered, &self.plan);
        plan.interfaces.sort_by_key(|planned| planned.origin.is_added());
        self.numbered = plan.interfaces.iter().filter_map(|own| own.numbered.clone()).collect();
        self.named.retain(|(name, _), _| {
            let device = Some(DeviceChoice::Name(name.clone()));
            plan.interfaces.iter().any(|own| own.config.device == device)
        });
        self.names.want(now, plan.host_names.clone());
        self.plan = plan;
        &self.plan
    }

    /// The next name to look up. Its outcome must be given to [`Planner::handle_answer`].
    pub fn poll_lookup(&mut self, now: Instant) -> Option<HostName> {
        self.names.poll_lookup(now)
    }

    /// Returns whether the answer differs from the last one.
    pub fn handle_answer(
        &mut self,
        now: Instant,
        name: &HostName,
        answer: Result<IpAddr, Diagnosis>,
    ) -> bool {
        let earlier = self.names.fault(name).map(|fault| Err(fault.to_owned()));
        let is_news = earlier.or(self.names.address(name).map(Ok)).as_ref() != Some(&answer);
        self.names.handle_answer(now, name, answer);
        is_news
    }

    /// Whether every host name has been tried since the tables were set.
    pub fn has_tried_names(&self) -> bool {
        self.names.are_fresh()
    }

    /// What the next run needs in order to make the same interfaces.
    pub fn record(&self) -> Record {
        let added = self.added.iter().filter_map(|table| match &table.origin {
            Origin::Added { owner } => Some((table.config.clone(), owner.clone())),
            Origin::Settings(_) => None,
        });
        let interfaces = self.plan.interfaces.iter();
        Record {
            added: added.collect(),
            ports: interfaces
                .filter_map(|own| Some((own.config.name.clone(), own.numbered.clone()?)))
                .collect(),
            devices: self.named.clone(),
            names: self.names.known().map(|(name, address)| (name.clone(), address)).collect(),
        }
    }
}
