//! The daemon's state, as the reports of `status`, `groups`, `neighbours` and `stats`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use datapath::{Command, PathState};
use mcast_core::{AttachState, GroupInfo, Latency};
use tokio::sync::oneshot;
use wire::Mac;

use super::port::Owner;
use super::{Daemon, Interface, Port};
use crate::report::{
    Bucket, Counts, Group, GroupState, Groups, Histogram, Holder, InterfaceStats, InterfaceStatus,
    Neighbour, NeighbourKind, NeighbourState, Neighbours, PortStats, Stats, Status, Why,
};

impl Daemon {
    pub(super) fn status(&self) -> Status {
        let running =
            self.interfaces.values().map(|interface| interface.status(self.port_of(interface)));
        let failed = self.failed.iter().map(|(name, reason)| InterfaceStatus {
            name: name.clone(),
            reason: Some(reason.clone()),
            ..InterfaceStatus::default()
        });
        Status { interfaces: running.chain(failed).collect() }
    }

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
            for info in port.engine.groups() {
                let owners = info.handles.iter().filter_map(|&handle| port.owner(handle));
                groups.push(group(port, &info, owners.filter_map(holders).flatten().collect()));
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
            (interface.name().to_owned(), ips, ask_thread(interface, Command::Neighbours))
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
            (interface.name().to_owned(), ask_thread(interface, Command::Stats))
        };
        let asked: Vec<_> = self.interfaces.values().map(ask).collect();
        let ports = self.ports.values().map(port_stats).collect();
        tokio::spawn(async move {
            let mut interfaces = Vec::new();
            for (name, answer) in asked {
                interfaces.extend(answer.await.map(|stats| InterfaceStats {
                    name,
                    counters: counts(stats.counters.work()),
                    drops: counts(stats.counters.drops()),
                    gauges: counts(stats.tables),
                }));
            }
            reply.send(Stats { interfaces, ports })
        });
    }
}

fn ask_thread<T: Send + 'static>(
    interface: &Interface,
    command: fn(Box<dyn FnOnce(T) + Send>) -> Command,
) -> oneshot::Receiver<T> {
    let (reply, answer) = oneshot::channel();
    interface.send(command(Box::new(|value| drop(reply.send(value)))));
    answer
}

fn group(port: &Port, info: &GroupInfo, holders: Vec<Holder>) -> Group {
    let mut attachments = info.attachments.iter().map(|attachment| &attachment.state);
    let unattached = attachments.clone().find_map(|state| match state {
        AttachState::Failed(why) => Some(format!("not attached: {why}")),
        _ => None,
    });
    Group {
        device: port.name.device.clone(),
        port: port.name.port,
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
    known: Vec<datapath::Neighbour>,
) -> Vec<Neighbour> {
    let mut rows = BTreeMap::new();
    for neighbour in known {
        let row = Neighbour { interface: interface.into(), ..Neighbour::default() };
        let (row, ip) = match neighbour {
            datapath::Neighbour::Peer { mac, qpn, gid, lid, ip, path } => {
                let state = match path {
                    PathState::Unused => NeighbourState::Known,
                    PathState::Resolving => NeighbourState::Resolving,
                    PathState::Resolved => NeighbourState::Reachable,
                    PathState::Refreshing => NeighbourState::Stale,
                    PathState::Failed => NeighbourState::Failed,
                };
                (Neighbour { mac, qpn: Some(qpn), gid: Some(gid), lid, state, ..row }, ip)
            }
            datapath::Neighbour::Guest { mac, ip, .. } => (
                Neighbour { kind: NeighbourKind::Guest, mac, state: NeighbourState::Local, ..row },
                Some(ip),
            ),
        };
        ips.entry(row.mac).or_default().extend(ip);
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

fn port_stats(port: &Port) -> PortStats {
    let stats = port.engine.stats();
    let bucket = |(bound, count): (std::time::Duration, u64)| Bucket {
        le_seconds: bound.as_secs_f64(),
        count,
    };
    PortStats {
        device: port.name.device.clone(),
        port: port.name.port,
        sa: counts([
            ("requests", stats.requests),
            ("join_requests", stats.joins),
            ("leave_requests", stats.leaves),
            ("path_requests", stats.path_queries),
            ("retries", stats.retries),
            ("timeouts", stats.timeouts),
            ("busy_replies", stats.busy),
            ("refusals", stats.refusals),
            ("late_replies", stats.late),
            ("duplicate_replies", stats.duplicate),
            ("foreign_replies", stats.foreign),
            ("malformed_replies", stats.malformed),
            ("audits", stats.audits),
            ("audit_repairs", stats.repairs),
        ]),
        joins: counts(port.tallies.joins.clone()),
        paths: counts(port.tallies.paths.clone()),
        events: counts(port.tallies.events.clone()),
        sa_latency: Histogram {
            buckets: Latency::BOUNDS.into_iter().zip(stats.latency.buckets).map(bucket).collect(),
            count: stats.latency.count,
            sum_seconds: stats.latency.sum.as_secs_f64(),
        },
    }
}

fn counts(named: impl IntoIterator<Item = (&'static str, u64)>) -> Counts {
    named.into_iter().map(|(name, count)| (name.into(), count)).collect()
}
