//! The tables in force, and what has been learnt about the host since they were read.

use std::borrow::Cow;
use std::path::Path;
use std::time::Instant;

use fabric::Fabric;

use super::expand::{Host, Origin, Plan, Table, expand};
use super::names::Names;
use super::numbering::{NumberedPort, follow_renames};
use super::record::Record;
use super::system;
use crate::config::InterfaceTable;

/// Its inputs take effect at the next [`Planner::replan`].
#[derive(Clone, Debug, Default)]
pub struct Planner {
    configured: Vec<Table>,
    added: Vec<Table>,
    pub host: Host,
    names: Names,
    numbered: Vec<NumberedPort>,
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

    /// The names of the tables that takeovers have added.
    pub fn taken_over(&self) -> Vec<String> {
        let tables = self.added.iter().filter(|table| table.origin.is_takeover());
        tables.map(|table| table.config.name.clone()).collect()
    }

    pub fn remove(&mut self, table_name: &str) {
        self.added.retain(|table| table.config.name != table_name);
    }

    /// Whether a port that appears could change the plan.
    pub fn follows_ports(&self) -> bool {
        self.added.iter().chain(&self.configured).any(Table::needs_ports)
    }

    fn expand(&self, host: &Host) -> Plan {
        // An added interface comes first, so that a restart gives a name to whoever had it.
        let tables = self.added.iter().chain(&self.configured);
        let mut plan = expand(tables, host, &self.names, &self.numbered, &self.plan);
        plan.interfaces.sort_by_key(|planned| planned.origin.is_added());
        plan
    }

    pub fn replan(&mut self, now: Instant) -> &Plan {
        let tables = self.added.iter().chain(&self.configured).filter(|own| own.needs_ports());
        follow_renames(tables.map(|own| &own.config), &mut self.numbered);
        let plan = self.expand(&self.host);
        self.numbered = plan.interfaces.iter().filter_map(|own| own.numbered.clone()).collect();
        self.names.want(now, &plan.host_names);
        self.plan = plan;
        &self.plan
    }

    /// The plan as it would be with the ports that are present now.
    pub fn plan_with_ports_of(&self, fabric: &dyn Fabric) -> Cow<'_, Plan> {
        let ports = self.follows_ports().then(|| system::ports(fabric).ok()).flatten();
        match ports.filter(|ports| *ports != self.host.ports) {
            Some(ports) => Cow::Owned(self.expand(&Host { ports, ..self.host.clone() })),
            None => Cow::Borrowed(&self.plan),
        }
    }

    pub fn names(&self) -> &Names {
        &self.names
    }

    pub fn names_mut(&mut self) -> &mut Names {
        &mut self.names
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
            names: self.names.known().map(|(name, address)| (name.clone(), address)).collect(),
        }
    }
}
