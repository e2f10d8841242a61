//! Whether an interface could have its name.

use netlink::KernelIpoib;

use super::{Candidate, Preflight};
use crate::daemon::kernel_names;
use crate::diagnosis::Diagnosis;
use crate::diagnosis::findings::Findings;
use crate::diagnosis::inventory::Role;

const STEP: &str = "name";

pub fn examine(preflight: &Preflight, own: &Candidate, findings: &mut Findings) {
    let name = &own.config().name;
    match preflight.namesake(own).map(|other| &other.role) {
        None => findings.ok(STEP, format!("{name} is free")),
        Some(Role::Replacement(_) | Role::Tap(_)) => {
            findings.ok(STEP, format!("{name} is ipoibd's already"));
        }
        Some(Role::Other) => {
            let cause = format!("the name {name} is in use by an interface that is not ours");
            findings.fault(STEP, &Diagnosis::new(cause, "choose another `name`"));
        }
        Some(Role::Kernel(kernel)) if !own.is_at(Some((kernel.guid, kernel.pkey))) => {
            let (guid, pkey) = (kernel.guid, kernel.pkey);
            let cause = format!("the kernel's {name} has the name, on another port or partition");
            let cure = format!(
                "to replace it, set device = \"{guid}\" and pkey = \"{pkey}\"; otherwise choose \
                 another `name`"
            );
            findings.fault(STEP, &Diagnosis::new(cause, cure));
        }
        Some(Role::Kernel(kernel)) => examine_handover(preflight, kernel, findings),
    }
    let others = preflight.links.iter().filter(|other| !preflight.replaces(other));
    let taps = others.filter(|other| matches!(other.role, Role::Replacement(_) | Role::Tap(_)));
    for other in taps.filter(|other| own.is_at(other.role.place())) {
        let text = format!(
            "ipoibd's {} is on this port and partition now, and only one of the two can be",
            other.link.name
        );
        findings.note(STEP, text);
    }
}

/// The kernel's interface on the same port and partition has the name.
fn examine_handover(preflight: &Preflight, kernel: &KernelIpoib, findings: &mut Findings) {
    let (name, new_name) = (&kernel.name, kernel_names::spare(&kernel.name, kernel.index));
    if preflight.links.iter().any(|other| other.link.name == new_name) {
        let cause = format!("the kernel's {name} cannot be renamed {new_name}, which is in use");
        findings.fault(STEP, &Diagnosis::new(cause, format!("rename or delete {new_name}")));
    } else if kernel.up {
        let text = format!(
            "the kernel's {name} is up, and keeps the name until `ipoibd takeover {name}`, or a \
             boot that leaves it down"
        );
        findings.note(STEP, text);
    } else {
        findings.note(STEP, format!("the kernel's {name} is down, and will be renamed {new_name}"));
    }
}
