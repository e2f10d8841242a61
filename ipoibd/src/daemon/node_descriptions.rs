//! Adds each peer's node description to the answer to `neighbours`.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use tokio::sync::oneshot;

use super::sa_reader::SaReader;
use super::state::Daemon;
use crate::report::Neighbours;

impl Daemon {
    /// Where to send a listing, so that it reaches `reply` with its descriptions.
    pub(super) fn with_node_descriptions(
        &self,
        reply: oneshot::Sender<Neighbours>,
    ) -> oneshot::Sender<Neighbours> {
        let port_of: HashMap<_, _> = (self.interfaces.values())
            .filter_map(|interface| Some((interface.name().to_owned(), interface.port_guid()?)))
            .collect();
        let inbox = self.environment.inbox.clone();
        let caches: Vec<_> =
            self.ports.iter().map(|(guid, port)| (*guid, port.node_descriptions())).collect();
        let (sender, listing) = oneshot::channel::<Neighbours>();
        tokio::spawn(async move {
            let Ok(mut listing) = listing.await else { return };
            let mut peers = BTreeMap::<_, BTreeSet<_>>::new();
            for row in &listing.neighbours {
                if let Some((port, gid)) = port_of.get(&row.interface).zip(row.gid) {
                    peers.entry(*port).or_default().insert(gid.guid());
                }
            }
            let mut lookups = tokio::task::JoinSet::new();
            for (port, cache) in caches {
                let peers = peers.remove(&port).unwrap_or_default();
                lookups.spawn(cache.of(peers, SaReader::new(&inbox, port)));
            }
            let found: HashMap<_, _> = lookups.join_all().await.into_iter().flatten().collect();
            for row in &mut listing.neighbours {
                row.node_description = row.gid.and_then(|gid| found.get(&gid.guid()).cloned());
            }
            drop(reply.send(listing));
        });
        sender
    }
}
