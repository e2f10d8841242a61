//! The report of `status`: each interface's own, with what the plan knows of it.

use std::cell::LazyCell;
use std::collections::HashMap;

use crate::daemon::links::Links;
use crate::daemon::links::interface::Interface;
use crate::daemon::supervisor::Progress;
use crate::diagnosis::Diagnosis;
use crate::plan::{Origin, Planned, Unplanned};
use crate::report::{InterfaceStatus, Status};

/// In the order of the settings, with added interfaces last.
pub fn status(links: &Links, progress: &Progress) -> Status {
    let fabric = &*links.environment().fabric;
    // `ipoibd wait` must not overlook an adapter that has come since the supervisor last looked.
    let plan = progress.planner.plan_with_ports_of(fabric);
    let present = LazyCell::new(|| fabric.ports());
    let status_of = |own: &Interface| {
        let view = own.view(links.port_of(own));
        let mut status = view.status();
        status.addresses = view.addresses(&links.environment().netlink);
        // An interface with a GID has its adapter, which spares a look at sysfs.
        status.device_absent = status.gid.is_none()
            && present
                .as_ref()
                .is_ok_and(|ports| links.adapters().pick(ports, own.config()).is_err());
        status
    };
    let mut running: HashMap<_, _> =
        links.interfaces().values().map(|own| (&own.config().name, own)).collect();
    let mut interfaces = Vec::new();
    for planned in &plan.interfaces {
        let name = &planned.config.name;
        let mut status = planned_status(
            planned,
            running.remove(name).map(status_of),
            progress.failures.get(name),
        );
        if let Some(moved) = progress.out_of_reach.get(name) {
            let cure = "the daemon cannot open it there, so move it back or stop the container";
            (status.reason, status.moved) = (Some(format!("{moved}; {cure}")), Some(moved.clone()));
        }
        interfaces.push(with_origin(status, &planned.origin));
    }
    // An optional table with no port stands for no interface.
    let unplanned = plan.unplanned.iter().filter(|own| !(own.optional && own.is_awaited));
    interfaces.extend(unplanned.map(unplanned_status));
    // The rest are kept for their guests, or are about to be renamed or removed.
    for own in links.interfaces().values().filter(|own| running.contains_key(&own.config().name)) {
        let mut status = status_of(own);
        status.problems.extend(progress.kept.get(&own.config().name).cloned());
        interfaces.push(status);
    }
    Status { interfaces }
}

fn planned_status(
    planned: &Planned,
    running: Option<InterfaceStatus>,
    failure: Option<&Diagnosis>,
) -> InterfaceStatus {
    let Planned { config, problems, unresolved, .. } = planned;
    let Some(mut status) = running else {
        return InterfaceStatus {
            name: config.name.clone(),
            reason: failure.map(|why| format!("{why}; reload the daemon when it is mended")),
            optional: config.optional,
            guests_only: config.guests_only,
            ..InterfaceStatus::default()
        };
    };
    status.reason = status.reason.or_else(|| problems.first().map(ToString::to_string));
    status.problems.extend(problems.iter().chain(failure).cloned());
    status.unresolved.clone_from(unresolved);
    status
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
    InterfaceStatus { source: Some(origin.source().into()), owner: origin.owner(), ..status }
}
