//! The daemon's state, as the reports of `groups`, `neighbours` and `stats`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;
use std::time::UNIX_EPOCH;

use datapath::{Command, PathState};
use mcast_core::{AttachState, GroupInfo};
use tokio::sync::oneshot;
use wire::Mac;

use super::interface::Interface;
use super::port::{Owner, Port};
use super::state::Daemon;
use crate::report::{
    Counts, DaemonStats, Group, GroupState, Groups, Holder, InterfaceStats, Neighbour,
    NeighbourKind, NeighbourState, Neighbours, Stats, Why,
};

impl Daemon {
    pub(super) fn groups(&self) -> Groups {
        let reasons: BTreeMap<_, _> = self
            .interfaces
            .iter()
            .map(|(id, interface)| (id, interface.reasons_for_groups()))
            .collect();
        let holders = |owner| {
            let (id, whys) = match owner {
                Owner::Interface(id, mgid) => (id, reasons.get(&id)?(mgid)),
                Owner::Client(key) => self
                    .clients
                    .get(key)
                    .map(|held| (held.interface, vec![Why::Client { pid: held.pid }]))?,
            };
            let name = self.interfaces.get(&id)?.name();
            Some(whys.into_iter().map(move |why| Holder { interface: name.into(), why }))
        };
        let mut groups = Vec::new();
        for port in self.ports.values() {
            for (info, owners) in port.groups() {
                let holders = owners.into_iter().filter_map(holders).flatten().collect();
                groups.push(group(port, &info, holders));
            }
        }
        Groups { groups }
    }

    /// The answer comes from the packet threads, which the control plane does not wait for.
    pub(super) fn send_neighbours(&self, reply: oneshot::Sender<Neighbours>) {
        let ask = |interface: &Interface| {
            let mut ips = HashMap::<_, BTreeSet<_>>::new();
            for known in
                self.environment.netlink.neighbours(interface.host_index()).unwrap_or_default()
            {
                ips.entry(known.mac).or_default().insert(known.ip);
            }
            let (reply, answer) = oneshot::channel();
            interface.send(Command::Neighbours(Box::new(|known| drop(reply.send(known)))));
            (interface.name().to_owned(), ips, answer)
        };
        let asked: Vec<_> = self.interfaces.values().map(ask).collect();
        tokio::spawn(async move {
            let mut neighbours = Vec::new();
            for (name, ips, answer) in asked {
                neighbours.extend(merge_neighbours(&name, ips, answer.await.unwrap_or_default()));
            }
            reply.send(Neighbours { neighbours })
        });
    }

    pub(super) fn send_stats(&self, reply: oneshot::Sender<Stats>) {
        let ask = |interface: &Interface| {
            let (reply, answer) = oneshot::channel();
            interface.send(Command::Stats(Box::new(|stats| drop(reply.send(stats)))));
            (interface.name().to_owned(), interface.carrier_changes(), answer)
        };
        let asked: Vec<_> = self.interfaces.values().map(ask).collect();
        let ports = self.ports.values().map(Port::stats).collect();
        let daemon = DaemonStats {
            start_time_seconds: self
                .started
                .duration_since(UNIX_EPOCH)
                .unwrap_or_default()
                .as_secs_f64(),
            reload_failed: self.changes.last_reload_failed,
            log_lines_lost: crate::logging::lost_lines(),
        };
        tokio::spawn(async move {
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
            reply.send(Stats { interfaces, ports, daemon })
        });
    }
}

fn group(port: &Port, info: &GroupInfo, holders: Vec<Holder>) -> Group {
    let mut attachments = info.attachments.iter().map(|attachment| &attachment.state);
    let unattached = attachments.clone().find_map(|state| match state {
        AttachState::Failed(why) => Some(format!("not attached: {why}")),
        _ => None,
    });
    Group {
        device: port.name().device.clone(),
        port: port.name().port,
        mgid: info.mgid,
        mlid: info.record.map(|record| record.mlid),
        state: match info.state {
            mcast_core::GroupState::Joining | mcast_core::GroupState::Rejoining => {
                GroupState::Joining
            }
            mcast_core::GroupState::Joined => GroupState::Joined,
            mcast_core::GroupState::Failed => GroupState::Failed,
            mcast_core::GroupState::Leaving => GroupState::Leaving,
        },
        join_state: info.held,
        attached: attachments.any(|state| matches!(state, AttachState::Attached(_))),
        reason: info.error.map(|error| error.to_string()).or(unattached),
        holders,
    }
}

/// One row for each MAC, with the addresses that either we or the host know it by.
fn merge_neighbours(
    interface: &str,
    mut ips: HashMap<Mac, BTreeSet<IpAddr>>,
    mut known: Vec<datapath::Neighbour>,
) -> Vec<Neighbour> {
    let mut rows = BTreeMap::new();
    // A guest has an entry for each address. The one that was heard last makes its row.
    known.sort_by_key(|entry| std::cmp::Reverse(entry.silence));
    for entry in known {
        let last_heard_seconds = Some(entry.silence.as_secs());
        let row = Neighbour {
            interface: interface.into(),
            mac: entry.mac,
            last_heard_seconds,
            ..Neighbour::default()
        };
        let row = match entry.kind {
            datapath::NeighbourKind::Peer { address, lid, path } => {
                let state = match path {
                    PathState::Unused => NeighbourState::Known,
                    PathState::Resolving => NeighbourState::Resolving,
                    PathState::Resolved => NeighbourState::Reachable,
                    PathState::Refreshing => NeighbourState::Stale,
                    PathState::Failed => NeighbourState::Failed,
                };
                Neighbour { qpn: Some(address.qpn), gid: Some(address.gid), lid, state, ..row }
            }
            datapath::NeighbourKind::Guest { .. } => {
                Neighbour { kind: NeighbourKind::Guest, state: NeighbourState::Local, ..row }
            }
        };
        ips.entry(row.mac).or_default().extend(entry.ips());
        rows.insert(row.mac, row);
    }
    let with_ips = |row: Neighbour| Neighbour {
        ips: ips.remove(&row.mac).unwrap_or_default().into_iter().collect(),
        ..row
    };
    let mut rows: Vec<_> = rows.into_values().map(with_ips).collect();
    rows.sort_by_key(|row| row.ips.first().copied());
    rows
}

fn counts(named: impl IntoIterator<Item = (&'static str, u64)>) -> Counts {
    named.into_iter().map(|(name, count)| (name.into(), count)).collect()
}
