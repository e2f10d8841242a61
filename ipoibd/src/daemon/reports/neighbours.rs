//! The report of `neighbours`: whom the packet threads and the host know, and what the SA calls them.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::IpAddr;

use datapath::{Command, PathState};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use wire::Mac;

use crate::daemon::links::Links;
use crate::daemon::links::interface::Interface;
use crate::daemon::links::sa_reader::SaReader;
use crate::report::{Neighbour, NeighbourKind, NeighbourState, Neighbours};

pub fn neighbours(links: &Links) -> impl Future<Output = Neighbours> + use<> {
    let environment = links.environment();
    let ask = |interface: &Interface| {
        let mut ips = HashMap::<_, BTreeSet<_>>::new();
        for known in environment.netlink.neighbours(interface.host().top.index).unwrap_or_default()
        {
            ips.entry(known.mac).or_default().insert(known.ip);
        }
        let (reply, answer) = oneshot::channel();
        interface.send(Command::Neighbours(Box::new(|known| drop(reply.send(known)))));
        (interface.name().to_owned(), interface.port_guid(), ips, answer)
    };
    let asked: Vec<_> = links.interfaces().values().map(ask).collect();
    let caches: Vec<_> =
        links.ports().iter().map(|(&guid, port)| (guid, port.node_descriptions())).collect();
    let inbox = environment.inbox.clone();
    async move {
        let mut neighbours = Vec::new();
        let mut peers = BTreeMap::<_, BTreeSet<_>>::new();
        for (name, port, ips, answer) in asked {
            let rows = merge_neighbours(&name, ips, answer.await.unwrap_or_default());
            peers
                .entry(port)
                .or_default()
                .extend(rows.iter().filter_map(|row| Some(row.gid?.guid())));
            neighbours.extend(rows);
        }
        let mut lookups = JoinSet::new();
        for (port, cache) in caches {
            let peers = peers.remove(&Some(port)).unwrap_or_default();
            lookups.spawn(cache.of(peers, SaReader::new(&inbox, port)));
        }
        let found: HashMap<_, _> = lookups.join_all().await.into_iter().flatten().collect();
        for row in &mut neighbours {
            row.node_description = row.gid.and_then(|gid| found.get(&gid.guid()).cloned());
        }
        Neighbours { neighbours }
    }
}

/// One row for each MAC, with the addresses that either we or the host know it by.
fn merge_neighbours(
    interface: &str,
    mut ips: HashMap<Mac, BTreeSet<IpAddr>>,
    known: Vec<datapath::Neighbour>,
) -> Vec<Neighbour> {
    let mut rows = BTreeMap::new();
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
            datapath::NeighbourKind::Guest { qpn } => {
                Neighbour { qpn, kind: NeighbourKind::Guest, state: NeighbourState::Local, ..row }
            }
        };
        ips.entry(row.mac).or_default().extend(entry.ips);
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
