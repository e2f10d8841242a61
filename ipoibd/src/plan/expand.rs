//! The pure step from tables to interfaces.

use std::collections::{BTreeSet, HashSet};
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::names::Names;
use super::numbering::{NumberedPort, number_ports};
use super::takeover;
use crate::config::template::{self, AddressTemplate, HostName, Placeholders};
use crate::config::{
    DeviceChoice, HostPort, InterfaceConfig, InterfaceTable, MOST_INTERFACES, PickError,
    RouteTemplate, pick_among,
};
use crate::diagnosis::Diagnosis;

/// The facts on which a table's meaning depends.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    /// Up to its first dot.
    pub name: String,
    pub ports: Vec<HostPort>,
}

/// Where a table came from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    /// A file's path, or the word `flags`.
    Settings(String),
    Added {
        owner: Option<String>,
    },
}

impl Origin {
    pub const ADDED: &str = "add";

    /// As `status` shows it.
    pub fn source(&self) -> &str {
        match self {
            Self::Settings(source) => source,
            Self::Added { .. } => Self::ADDED,
        }
    }

    pub fn owner(&self) -> Option<String> {
        match self {
            Self::Added { owner } => owner.clone(),
            Self::Settings(_) => None,
        }
    }

    pub fn is_added(&self) -> bool {
        matches!(self, Self::Added { .. })
    }

    pub fn is_takeover(&self) -> bool {
        matches!(self, Self::Added { owner: Some(owner) } if owner == takeover::OWNER)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Table {
    pub config: InterfaceTable,
    pub origin: Origin,
}

impl Table {
    /// Whether its interfaces cannot be described before their ports are known.
    pub fn needs_ports(&self) -> bool {
        let config = &self.config;
        let addresses = config.addresses.iter().map(AddressTemplate::as_str);
        let routes = config.routes.iter().flat_map(RouteTemplate::texts);
        let mut texts = [config.name.as_str()].into_iter().chain(addresses).chain(routes);
        config.has_pattern() || texts.any(template::needs_port)
    }

    /// Whether an absent device is awaited, instead of being a failure. The daemon checks the
    /// device of an added table only when it is added.
    fn awaits_device(&self) -> bool {
        let config = &self.config;
        config.wait_for_device || config.optional || config.has_pattern() || self.origin.is_added()
    }
}

/// An interface to make.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Planned {
    /// With no pattern, placeholder or host name left.
    pub config: InterfaceConfig,
    pub origin: Origin,
    /// The name that its table gives, with any placeholders.
    pub table_name: String,
    /// Its port, if the table had to choose it.
    pub numbered: Option<NumberedPort>,
    /// Why addresses or routes are missing from `config`, or may be out of date.
    pub problems: Vec<Diagnosis>,
    /// The host names that have no address yet.
    pub unresolved: Vec<String>,
}

/// A table, or one port of it, from which no interface can be made.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unplanned {
    pub name: String,
    pub table_name: String,
    pub origin: Origin,
    pub why: Diagnosis,
    pub optional: bool,
    /// Whether it only waits for a device.
    pub is_awaited: bool,
    /// Whether the daemon may start without it.
    pub is_unattended: bool,
}

/// What the tables mean on one host, in their order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    pub interfaces: Vec<Planned>,
    pub unplanned: Vec<Unplanned>,
    /// Every host name that the interfaces use.
    pub host_names: BTreeSet<HostName>,
}

impl Plan {
    pub fn find(&self, name: &str) -> Option<&Planned> {
        self.interfaces.iter().find(|planned| planned.config.name == name)
    }

    /// The name of the interface that an added table gives.
    pub fn added_name(&self, table_name: &str) -> Option<&str> {
        let mut added = self.interfaces.iter().filter(|own| own.origin.is_added());
        Some(&added.find(|own| own.table_name == table_name)?.config.name)
    }

    pub fn has_unresolved_names(&self) -> bool {
        self.interfaces.iter().any(|planned| !planned.unresolved.is_empty())
    }

    pub fn configs(&self) -> Vec<InterfaceConfig> {
        self.interfaces.iter().map(|planned| planned.config.clone()).collect()
    }
}

/// `numbered` has the ports that the tables had before, and `earlier` the interfaces.
pub fn expand<'a>(
    tables: impl Iterator<Item = &'a Table>,
    host: &Host,
    names: &Names,
    numbered: &[NumberedPort],
    earlier: &Plan,
) -> Plan {
    let mut plan = Plan::default();
    let mut candidates = Vec::new();
    for table in tables {
        let ports: Vec<_> = if table.needs_ports() {
            number_ports(&table.config, &host.ports, numbered).into_iter().map(Some).collect()
        } else {
            vec![None]
        };
        if ports.is_empty() {
            plan.unplanned.push(without_port(table, host));
        }
        for port in ports {
            match fill(table, &host.name, port, names, &mut plan.host_names) {
                Ok(planned) => candidates.push((table, planned)),
                Err(why) => plan.unplanned.push(unplanned(table, &table.config.name, why)),
            }
        }
    }
    make_way_for_takeovers(&mut plan, &mut candidates, host);
    admit(&mut plan, candidates, earlier);
    plan
}

fn make_way_for_takeovers(plan: &mut Plan, candidates: &mut Vec<(&Table, Planned)>, host: &Host) {
    let all = candidates.iter().map(|(_, planned)| planned);
    let taken: Vec<_> = all.filter(|own| own.origin.is_takeover()).cloned().collect();
    candidates.retain(|(table, other)| {
        let Some(taken) = taken.iter().find(|own| takeover::displaces(own, other, host)) else {
            return true;
        };
        // The host may depend on the interface that was taken over, so this must not end a start.
        let left_out =
            |why| Unplanned { is_unattended: true, ..unplanned(table, &other.config.name, why) };
        plan.unplanned.extend(takeover::complaint(taken, other).map(left_out));
        false
    });
}

/// Gives each name to one interface. One that exists keeps its name, whatever comes before it in
/// the files.
fn admit(plan: &mut Plan, candidates: Vec<(&Table, Planned)>, earlier: &Plan) {
    fn identity(of: &Planned) -> (&str, &str, bool, Option<usize>) {
        let is_added = of.origin.is_added();
        (&of.config.name, &of.table_name, is_added, of.numbered.as_ref().map(|port| port.n))
    }
    let existing: HashSet<_> = earlier.interfaces.iter().map(identity).collect();
    let mut candidates: Vec<_> = candidates.into_iter().enumerate().collect();
    candidates.sort_by_key(|(_, (_, planned))| !existing.contains(&identity(planned)));
    let mut taken = HashSet::new();
    let mut admitted = Vec::new();
    for (place, (table, planned)) in candidates {
        let name = &planned.config.name;
        let why = if taken.contains(name) {
            let cure = "give each its own `name`, with {n} in it if `device` is a pattern, or \
                        remove the one that `ipoibd add` made";
            Diagnosis::new(format!("two interfaces are named {name}"), cure)
        } else if taken.len() == MOST_INTERFACES {
            Diagnosis::new(format!("the daemon has {MOST_INTERFACES} interfaces"), "remove some")
        } else {
            taken.insert(name.clone());
            admitted.push((place, planned));
            continue;
        };
        // The name itself is another's, and `status` must not list one name twice.
        let label = match &planned.numbered {
            Some(own) => format!("{name} on {}", own.port.name),
            None => format!("{name} (table {})", place + 1),
        };
        plan.unplanned.push(unplanned(table, &label, why));
    }
    admitted.sort_by_key(|&(place, _)| place);
    plan.interfaces = admitted.into_iter().map(|(_, planned)| planned).collect();
}

fn unplanned(table: &Table, name: &str, why: Diagnosis) -> Unplanned {
    Unplanned {
        name: name.into(),
        table_name: table.config.name.clone(),
        origin: table.origin.clone(),
        why,
        optional: table.config.optional,
        is_awaited: false,
        is_unattended: table.awaits_device(),
    }
}

fn without_port(table: &Table, host: &Host) -> Unplanned {
    let config = &table.config;
    let (why, may_come) = match pick_among(&host.ports, config.device.as_ref(), config.port) {
        Err(PickError::Absent(why)) => (why, true),
        Err(other) => (other.into(), config.has_pattern() || config.optional),
        Ok(port) => {
            let cure = "give the virtual function a port GUID on its host";
            (Diagnosis::new(format!("{port} has no GUID"), cure), true)
        }
    };
    let is_awaited = may_come && table.awaits_device();
    Unplanned { is_awaited, ..unplanned(table, &config.name, why) }
}

/// One interface of `table`. A fault in an address or a route costs only that entry.
fn fill(
    table: &Table,
    hostname: &str,
    numbered: Option<NumberedPort>,
    names: &Names,
    host_names: &mut BTreeSet<HostName>,
) -> Result<Planned, Diagnosis> {
    let mut config = table.config.clone().with_entries(Vec::new(), Vec::new());
    let mut values = Placeholders { hostname, device: "", port: 0, n: 0 };
    if let Some(NumberedPort { n, port: HostPort { name, .. }, .. }) = &numbered {
        values = Placeholders { hostname, device: &name.device, port: name.port, n: *n };
        config.device = Some(DeviceChoice::Guid(name.guid));
        config.port = Some(name.port);
    }
    config.name = values.fill_name(&config.name)?;
    config.wait_for_device = table.awaits_device();
    config.included_from = None;

    let mut resolver = Resolver { names, host_names, problems: vec![], unresolved: vec![] };
    for template in &table.config.addresses {
        let address = template.resolve(&values, |host| resolver.look_up(host));
        config.addresses.extend(resolver.or_problem(address));
    }
    for template in &table.config.routes {
        let route = template.resolve(&values, |host| resolver.look_up(host));
        config.routes.extend(resolver.or_problem(route));
    }
    Ok(Planned {
        config,
        origin: table.origin.clone(),
        table_name: table.config.name.clone(),
        numbered,
        problems: resolver.problems,
        unresolved: resolver.unresolved,
    })
}

/// Answers one interface's host names from `names`, and notes why any entry is missing.
struct Resolver<'a> {
    names: &'a Names,
    host_names: &'a mut BTreeSet<HostName>,
    problems: Vec<Diagnosis>,
    unresolved: Vec<String>,
}

impl Resolver<'_> {
    fn or_problem<T>(&mut self, entry: Result<Option<T>, Diagnosis>) -> Option<T> {
        entry.map_err(|why| self.problems.push(why)).ok().flatten()
    }

    fn look_up(&mut self, host: HostName) -> Option<IpAddr> {
        let (name, address) = (&host.name, self.names.address(&host));
        match (address, self.names.fault(&host)) {
            (Some(_), None) => {}
            (Some(old), Some(Diagnosis { cause, cure })) => {
                let cause = format!("{cause}; {old} stays in use meanwhile");
                self.problems.push(Diagnosis::new(cause, cure));
            }
            (None, fault) => {
                let pending =
                    || format!("the resolver has not yet answered for the name {name}").into();
                // The first problems are those of `unresolved`, in the same order.
                self.problems.insert(self.unresolved.len(), fault.cloned().unwrap_or_else(pending));
                self.unresolved.push(name.clone());
            }
        }
        self.host_names.insert(host);
        address
    }
}
