//! The tables that `ipoibd takeover` adds, and what they mean for the others.

use super::expand::{Host, Origin, Planned};
use crate::config::pick_among;
use crate::diagnosis::Diagnosis;

pub const OWNER: &str = "takeover";

/// The name of the TAP for a kernel interface with this index, while that still has its own.
pub fn trial_name(index: u32) -> String {
    format!("ib.new{index:x}")
}

pub fn is_trial_name(name: &str) -> bool {
    name.strip_prefix("ib.new").is_some_and(|index| u32::from_str_radix(index, 16).is_ok())
}

/// Whether `taken` keeps an interface of the settings from being made, as one on its port and
/// partition. The default settings have such an interface.
pub(super) fn displaces(taken: &Planned, other: &Planned, host: &Host) -> bool {
    let port = |Planned { config, .. }: &Planned| {
        pick_among(&host.ports, config.device.as_ref(), config.port).ok().map(|port| port.guid)
    };
    matches!(other.origin, Origin::Settings(_))
        && other.config.pkey == taken.config.pkey
        && port(taken).is_some_and(|guid| port(other) == Some(guid))
}

/// What to tell the operator of a displaced interface, if the host would miss it.
pub(super) fn complaint(
    taken: &Planned,
    Planned { config, unresolved, .. }: &Planned,
) -> Option<Diagnosis> {
    let name = &taken.config.name;
    let is_missed =
        !(config.addresses.is_empty() && config.routes.is_empty() && unresolved.is_empty());
    (is_missed && !is_trial_name(name)).then(|| {
        let cause = format!("{name} has been taken over on that port and partition");
        Diagnosis::new(cause, format!("name this table {name}, or run `ipoibd handback {name}`"))
    })
}
