//! What an engine consists of. The modules beside this one each add a job to it.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::Instant;

use fastrand::Rng;
use wire::sa::{JoinState, PathRecord};
use wire::{Gid, Lid, Mgid, PKey};

use crate::attachments::Attachments;
use crate::group::Group;
use crate::key::Key;
use crate::retry_timers::RetryTimers;
use crate::scheduler::Scheduler;
use crate::transaction::SaRequest;
use crate::{
    Config, Handle, JoinRequest, Output, PathId, Port, Query, QueryError, QueryId, Records, Stats,
};

/// All the multicast memberships and path queries of one port. See the [crate] for its use.
#[derive(Debug)]
pub struct Engine {
    pub(super) config: Config,
    /// The latest time that the caller gave.
    pub(super) now: Instant,
    pub(super) rng: Rng,
    pub(super) last_id: u64,
    pub(super) port: Option<Port>,
    pub(super) groups: BTreeMap<Key, Group>,
    pub(super) handles: BTreeMap<Handle, Key>,
    pub(super) retries: RetryTimers,
    /// The broadcast groups that the rest of their link waits for.
    pub(super) awaited_links: BTreeSet<Key>,
    pub(super) shared: BTreeSet<PKey>,
    pub(super) sender_state: Option<JoinState>,
    /// Whether the SA may have been replaced since it gave `sender_state`.
    pub(super) sender_state_is_old: bool,
    pub(super) attachments: Attachments,
    /// The oldest query comes first, and so has the earliest deadline.
    pub(super) paths: BTreeMap<PathId, PathQuery>,
    pub(super) queries: Queries,
    pub(super) clean_up: CleanUp,
    pub(super) audit: Audit,
    pub(super) scheduler: Scheduler,
    pub(super) outputs: VecDeque<Output>,
    pub(super) stats: Stats,
}

impl Engine {
    /// An engine whose port is down. Give each port of a subnet its own `seed`, such as its
    /// GUID, or they will all retry at the same moments.
    pub fn new(now: Instant, seed: u64, config: Config) -> Self {
        let mut rng = Rng::with_seed(seed);
        Self {
            config,
            now,
            scheduler: Scheduler::new(config.max_in_flight, rng.u32(..)),
            rng,
            last_id: 0,
            port: None,
            groups: BTreeMap::new(),
            handles: BTreeMap::new(),
            retries: RetryTimers::default(),
            awaited_links: BTreeSet::new(),
            shared: BTreeSet::new(),
            sender_state: None,
            sender_state_is_old: false,
            attachments: Attachments::default(),
            paths: BTreeMap::new(),
            queries: Queries::default(),
            clean_up: CleanUp::default(),
            audit: Audit::default(),
            outputs: VecDeque::new(),
            stats: Stats::default(),
        }
    }

    pub(super) fn advance(&mut self, now: Instant) {
        self.now = self.now.max(now);
        self.scheduler.advance(self.now);
    }

    pub(super) fn next_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

#[derive(Debug)]
pub(super) struct PathQuery {
    pub record: PathRecord,
    pub deadline: Instant,
}

impl PathQuery {
    pub fn request(&self, sgid: Gid) -> SaRequest {
        SaRequest::Path(PathRecord { sgid, ..self.record })
    }
}

#[derive(Debug, Default)]
pub(super) struct Queries {
    /// Each query and its deadline. The oldest, and so the earliest, is first.
    pub pending: BTreeMap<QueryId, (Query, Instant)>,
    pub results: VecDeque<(QueryId, Result<Records, QueryError>)>,
}

impl Queries {
    pub fn request(&self, id: QueryId) -> Option<SaRequest> {
        self.pending.get(&id).map(|(query, _)| SaRequest::Query(query.clone()))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.pending.values().next().map(|(_, deadline)| *deadline)
    }
}

#[derive(Debug, Default)]
pub(super) struct Audit {
    pub due: Option<Instant>,
    /// Set while tables are of no use on this port.
    pub fallback: Option<Fallback>,
    /// Whether this SA's tables have been seen to list the port's groups.
    pub has_good_tables: bool,
    /// Set after a table that listed none of the port's groups.
    pub canary: Option<Canary>,
    /// The groups whose joins the last audit repeated, and the MLID that each had.
    pub rejoined: Vec<(Key, Lid)>,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Fallback {
    pub audits_between_tables: u32,
    pub audits_left: u32,
}

/// A group that is joined again to test the SA's tables: one that works must then list it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Canary {
    Joining(Key),
    Joined(Key),
}

/// What to look for in the next table.
#[derive(Debug, Default)]
pub(super) struct CleanUp {
    /// The partitions to adopt.
    pub adopting: BTreeSet<PKey>,
    /// Unanswered joins of MGID 0, each of which may have made a group that we cannot name.
    pub orphans: Vec<(JoinRequest, JoinState)>,
    /// Leaves that were given up, and may only have been lost.
    pub abandoned_leaves: BTreeMap<Mgid, JoinState>,
}

impl CleanUp {
    pub fn is_pending(&self) -> bool {
        !(self.adopting.is_empty() && self.orphans.is_empty() && self.abandoned_leaves.is_empty())
    }
}
