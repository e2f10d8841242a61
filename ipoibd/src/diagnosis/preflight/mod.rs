//! What a file that is not running yet would do on this host, as far as local facts tell.
//! `check-config --this-host` and `doctor --config` share these checks.

mod addresses;
mod names;
mod routes;
#[cfg(test)]
mod tests;

use std::time::Instant;

use fabric::{Fabric, PortInfo, PortName};
use netlink::{Netlink, Route, SavedRoute, Snapshot};
use wire::{Guid, PKey};

use super::Diagnosis;
use super::findings::Findings;
use super::inventory::{self, HostLink, Role};
use crate::config::{Config, InterfaceConfig, PickError, pick_among};
use crate::plan::record::Record;
use crate::plan::{Host, Planned, Planner, Unplanned, system};

/// The interfaces that a file gives this host, and those that the host has now.
pub struct Preflight {
    pub candidates: Vec<Candidate>,
    pub unplanned: Vec<Unplanned>,
    pub links: Vec<HostLink>,
    /// Whether the sysctls let a new interface have IPv6.
    new_links_have_ipv6: bool,
}

/// An interface of the file, and its port.
pub struct Candidate {
    pub planned: Planned,
    pub port: Result<PortName, PickError>,
    /// The port's attributes, if there is a port.
    pub info: Option<Result<PortInfo, Diagnosis>>,
    /// The static routes of its [predecessor](Preflight::predecessor).
    old_routes: Vec<Route>,
}

impl Preflight {
    /// Plans as a daemon would after a boot. It sends nothing on the fabric.
    pub fn new(config: &Config, fabric: &dyn Fabric) -> anyhow::Result<Self> {
        let host = system::host(fabric)?;
        let ports: Vec<_> = host.ports.iter().map(|port| port.name.clone()).collect();
        let netlink = Netlink::open()?;
        let links = inventory::read(&netlink, &ports)?;
        let sysctl = std::fs::read("/proc/sys/net/ipv6/conf/default/disable_ipv6");
        let has_ipv6 = sysctl.is_ok_and(|text| text == b"0\n");
        let mut preflight = Self::on(config, &host, fabric, links, has_ipv6);
        for at in 0..preflight.candidates.len() {
            let Some(old) = preflight.predecessor(&preflight.candidates[at]) else { continue };
            let mut routes = Snapshot::take(&netlink, &old.link)?.routes;
            routes.retain(|route| route.is_static() && !route.is_automatic());
            preflight.candidates[at].old_routes = routes.iter().map(SavedRoute::summary).collect();
        }
        Ok(preflight)
    }

    fn on(
        config: &Config,
        host: &Host,
        fabric: &dyn Fabric,
        links: Vec<HostLink>,
        new_links_have_ipv6: bool,
    ) -> Self {
        let now = Instant::now();
        let mut planner = Planner::new(now, host.clone(), Record::default());
        planner.set_tables(now, &config.interfaces, None);
        planner.replan(now);
        while let Some(name) = planner.names_mut().poll_lookup(now) {
            planner.names_mut().handle_answer(now, &name, system::look_up(&name));
        }
        let plan = planner.replan(now).clone();
        let candidate = |planned: Planned| {
            let port = pick_among(&host.ports, planned.config.device.as_ref(), planned.config.port);
            let read = |port: &PortName| Ok(fabric.open(&port.device, port.port)?.info()?);
            Candidate { info: port.as_ref().ok().map(read), planned, port, old_routes: Vec::new() }
        };
        let candidates = plan.interfaces.into_iter().map(candidate).collect();
        Self { candidates, unplanned: plan.unplanned, links, new_links_have_ipv6 }
    }

    pub fn configs(&self) -> Vec<InterfaceConfig> {
        self.candidates.iter().map(|own| own.config().clone()).collect()
    }

    /// Why the interface could not exist as the file has it, given the rest of the file.
    pub fn obstacles(&self, own: &Candidate) -> Vec<(&'static str, Diagnosis)> {
        let name = &own.config().name;
        let mut earlier = self.candidates.iter().take_while(|other| other.config().name != *name);
        let guid = |of: &Candidate| of.port.as_ref().ok().map(|port| port.guid);
        let rival = earlier.find(|other| {
            guid(own).is_some() && (guid(other), other.pkey()) == (guid(own), own.pkey())
        });
        let rival = rival.map(|other| {
            let other = &other.config().name;
            let cause = format!("{other} and {name} are on the same port and partition");
            ("file", Diagnosis::new(cause, "give each its own `pkey`, `port` or `device`"))
        });
        let problems = own.planned.problems.iter().map(|problem| ("addresses", problem.clone()));
        problems.chain(rival).collect()
    }

    /// Compares one interface with what the host has now, and with the kernel's rules for routes.
    pub fn examine(&self, own: &Candidate, findings: &mut Findings) {
        names::examine(self, own, findings);
        addresses::examine(self, own, findings);
        // An address that is missing for want of a host name would make sound routes look wrong.
        if self.candidates.iter().all(|own| own.planned.problems.is_empty()) {
            routes::examine(self, own, findings);
        }
    }

    /// The interface that has this one's name now.
    pub fn namesake(&self, own: &Candidate) -> Option<&HostLink> {
        self.links.iter().find(|other| other.link.name == own.config().name)
    }

    /// The kernel's interface that this one is to replace, or the TAP that has taken that over.
    pub fn predecessor(&self, own: &Candidate) -> Option<&HostLink> {
        self.namesake(own).filter(|old| matches!(old.role, Role::Kernel(_) | Role::Replacement(_)))
    }

    /// Whether an interface of the file would take this one's place.
    fn replaces(&self, link: &HostLink) -> bool {
        self.candidates.iter().any(|own| own.config().name == link.link.name)
    }
}

impl Candidate {
    pub fn config(&self) -> &InterfaceConfig {
        &self.planned.config
    }

    /// Whether `wait`, and so the boot, would pass over it.
    pub fn is_passed_over(&self) -> bool {
        self.config().optional && self.port.is_err()
    }

    /// The port's attributes, once a subnet manager has filled its P_Key table.
    pub fn active_port(&self) -> Option<&PortInfo> {
        self.info.as_ref()?.as_ref().ok().filter(|info| super::port_active(info).is_ok())
    }

    fn pkey(&self) -> Option<PKey> {
        let first = || self.active_port()?.pkeys.first().filter(|pkey| pkey.is_valid()).copied();
        self.config().pkey.or_else(first).map(PKey::full)
    }

    /// Whether it is on this port and partition. While index 0 is unknown, any partition may be.
    pub fn is_at(&self, place: Option<(Guid, PKey)>) -> bool {
        place.is_some_and(|(guid, pkey)| {
            self.port.as_ref().is_ok_and(|port| port.guid == guid)
                && self.pkey().is_none_or(|own| own == pkey)
        })
    }
}
