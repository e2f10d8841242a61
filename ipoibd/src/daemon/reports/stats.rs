//! The report of `stats`.

use std::time::{SystemTime, UNIX_EPOCH};

use datapath::Command;
use tokio::sync::oneshot;

use crate::daemon::links::Links;
use crate::daemon::links::interface::Interface;
use crate::daemon::links::port::Port;
use crate::daemon::supervisor::Progress;
use crate::report::{Counts, DaemonStats, InterfaceStats, Stats};

pub fn stats(
    links: &Links,
    progress: &Progress,
    started: SystemTime,
) -> impl Future<Output = Stats> + use<> {
    let ask = |interface: &Interface| {
        let (reply, answer) = oneshot::channel();
        interface.send(Command::Stats(Box::new(|stats| drop(reply.send(stats)))));
        (interface.name().to_owned(), interface.observed().tap.carrier_changes, answer)
    };
    let asked: Vec<_> = links.interfaces().values().map(ask).collect();
    let ports = links.ports().values().map(Port::stats).collect();
    let daemon = DaemonStats {
        start_time_seconds: started.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
        reload_failed: progress.reload_failed,
        log_lines_lost: crate::logging::lost_lines(),
    };
    async move {
        let mut interfaces = Vec::new();
        for (name, carrier_changes, answer) in asked {
            let own = [("carrier_changes", carrier_changes)];
            interfaces.extend(answer.await.map(|stats| InterfaceStats {
                name,
                counters: counts(stats.counters.events().chain(own)),
                drops: counts(stats.counters.drops()),
                gauges: counts(stats.tables),
            }));
        }
        Stats { interfaces, ports, daemon }
    }
}

fn counts(named: impl IntoIterator<Item = (&'static str, u64)>) -> Counts {
    named.into_iter().map(|(name, count)| (name.into(), count)).collect()
}
