//! The report of `status`: each interface's own, with what the plan knows of it.

use std::collections::HashMap;

use super::interface::Interface;
use super::state::Daemon;
use crate::config::InterfaceConfig;
use crate::plan::{Origin, Planned, Unplanned};
use crate::report::{InterfaceStatus, Status};

impl Daemon {
    /// In the order of the settings, with added interfaces last.
    pub(super) fn status(&self) -> Status {
        let plan = self.planning.plan();
        let mut running: HashMap<_, _> =
            self.interfaces.values().map(|own| (&own.config.name, own)).collect();
        let present = std::cell::LazyCell::new(|| self.environment.fabric.ports());
        let lacks_device = |config: &InterfaceConfig| {
            let pick = |ports: &Vec<_>| self.planning.planner().pick_port(ports, config);
            present.as_ref().is_ok_and(|ports| pick(ports).is_err())
        };
        let mut interfaces = Vec::new();
        for planned in &plan.interfaces {
            let interface = running.remove(&planned.config.name);
            let mut status = self.planned_status(planned, interface);
            // An interface with a GID has its adapter, which spares a look at sysfs.
            status.device_absent =
                status.gid.is_none() && interface.is_some_and(|own| lacks_device(&own.config));
            interfaces.push(status);
        }
        // An optional table with no port stands for no interface.
        let unplanned = plan.unplanned.iter().filter(|own| !(own.optional && own.is_awaited));
        interfaces.extend(unplanned.map(unplanned_status));
        // These are about to be removed.
        interfaces.extend(running.values().map(|own| own.status(self.port_of(own))));
        Status { interfaces }
    }

    fn planned_status(&self, planned: &Planned, interface: Option<&Interface>) -> InterfaceStatus {
        let Planned { config, origin, problems, unresolved, .. } = planned;
        let failure = self.rollout.failures.get(&config.name);
        let Some(interface) = interface else {
            return InterfaceStatus {
                name: config.name.clone(),
                reason: failure.map(|why| format!("{why}; reload the daemon when it is mended")),
                optional: config.optional,
                guests_only: config.guests_only,
                ..with_origin(InterfaceStatus::default(), origin)
            };
        };
        let mut status = with_origin(interface.status(self.port_of(interface)), origin);
        status.reason = status.reason.or_else(|| problems.first().map(ToString::to_string));
        status.problems.extend(problems.iter().chain(failure).cloned());
        status.unresolved.clone_from(unresolved);
        status
    }
}

fn unplanned_status(own: &Unplanned) -> InterfaceStatus {
    let waiting = if own.is_awaited { "waiting for the device: " } else { "" };
    InterfaceStatus {
        name: own.name.clone(),
        reason: Some(format!("{waiting}{}", own.why)),
        optional: own.optional,
        device_absent: own.is_awaited,
        ..with_origin(InterfaceStatus::default(), &own.origin)
    }
}

fn with_origin(status: InterfaceStatus, origin: &Origin) -> InterfaceStatus {
    let owner = match origin {
        Origin::Added { owner } => owner.clone(),
        Origin::Settings(_) => None,
    };
    InterfaceStatus { source: Some(origin.source().into()), owner, ..status }
}
