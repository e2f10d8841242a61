//! What the peers' nodes call themselves, for `neighbours`.
//!
//! OpenSM searches all its nodes for each NodeRecord, so none is asked for until somebody looks.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use mcast_core::Query;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};
use wire::Guid;
use wire::sa::NodeRecord;

use crate::daemon::links::sa_reader::SaReader;

/// A node usually gets its name some time after it has booted.
const LIFETIME: Duration = Duration::from_secs(600);
/// How long one listing waits for the SA. The next listing goes on where it stopped.
const PATIENCE: Duration = Duration::from_secs(1);
/// How long an SA that gave no record in that time is left alone.
const REST: Duration = Duration::from_secs(60);
const QUERIES_AT_ONCE: usize = 8;

/// The descriptions that one port has read. Clones share them.
#[derive(Clone, Default)]
pub struct NodeDescriptions(Arc<Mutex<Cache>>);

#[derive(Default)]
struct Cache {
    /// Each port's description, if the SA has one, and when it was read.
    entries: HashMap<Guid, (Option<String>, Instant)>,
    resting_until: Option<Instant>,
}

impl NodeDescriptions {
    /// The descriptions of those `peers` that have one. All other ports are forgotten.
    pub async fn of(self, peers: BTreeSet<Guid>, sa: SaReader) -> HashMap<Guid, String> {
        let mut cache = self.0.lock().await;
        let now = Instant::now();
        cache.entries.retain(|guid, _| peers.contains(guid));
        let read_at = |guid: &Guid| cache.entries.get(guid).map(|(_, at)| *at);
        let is_due = |guid: &Guid| read_at(guid).is_none_or(|at| at + LIFETIME <= now);
        let mut due: Vec<_> = peers.into_iter().filter(is_due).collect();
        due.sort_by_key(read_at);
        if !due.is_empty() && cache.resting_until.is_none_or(|until| until <= now) {
            timeout_at(now + PATIENCE, cache.read(&due, &sa)).await.ok();
            let has_read_any = cache.entries.values().any(|(_, at)| *at >= now);
            cache.resting_until = (!has_read_any).then(|| now + REST);
        }
        cache.entries.iter().filter_map(|(guid, (text, _))| Some((*guid, text.clone()?))).collect()
    }
}

impl Cache {
    async fn read(&mut self, ports: &[Guid], sa: &SaReader) {
        for batch in ports.chunks(QUERIES_AT_ONCE) {
            let answers: Vec<_> = batch.iter().map(|guid| sa.read(Query::node(*guid))).collect();
            for (guid, answer) in batch.iter().zip(answers) {
                let Ok(records) = answer.await else { return };
                let node = records.first().and_then(|bytes| NodeRecord::parse(bytes).ok());
                self.entries.insert(*guid, (node.map(|node| node.description), Instant::now()));
            }
        }
    }
}
