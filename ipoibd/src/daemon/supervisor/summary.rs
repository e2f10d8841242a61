//! The answer to a reload: which parts of the files are not in force.

use tracing::{info, warn};

use crate::config::{self, Config};
use crate::control::Reloaded;
use crate::plan::{Origin, Plan};
use crate::report::Status;

/// `first` has the settings of the start, and `warnings` those that the rollout has logged.
pub fn of_reload(
    first: &Config,
    new: &Config,
    plan: &Plan,
    status: &Status,
    mut warnings: Vec<String>,
) -> Reloaded {
    let fixed = [
        ("socket", new.socket != first.socket),
        ("socket_group", new.socket_group != first.socket_group),
        ("metrics", new.metrics != first.metrics),
    ];
    let changed = fixed.into_iter().filter(|&(_, has_changed)| has_changed);
    let mut failures: Vec<_> = changed
        .map(|(key, _)| format!("`{key}` changes only when the daemon is restarted"))
        .collect();
    let doubts = config::warnings(&plan.configs());
    failures.iter().chain(&doubts).for_each(|own| warn!("{own}"));
    warnings.extend(doubts);
    for own in status.interfaces.iter().filter(|own| own.source.as_deref() != Some(Origin::ADDED)) {
        if own.device_absent {
            warnings.extend((!own.optional).then(|| own.why_down()));
        } else if own.ifindex.is_none() && own.moved.is_none() {
            failures.push(own.why_down());
        }
        failures.extend(own.problems.iter().map(|problem| format!("{}: {problem}", own.name)));
    }
    if failures.is_empty() {
        info!("reloaded the configuration");
    } else {
        warn!("reloaded the configuration, of which some is not in force; see `ipoibd status`");
    }
    Reloaded { failures, warnings }
}
