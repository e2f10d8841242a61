//! Listings and counters.

use std::fmt;
use std::time::Duration;

use wire::sa::{JoinState, McMemberRecord};
use wire::{Lid, Mgid};

use crate::{Handle, JoinError, QpId};

/// One group that the port wants, holds or is leaving.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct GroupInfo {
    /// The group; zero until the SA has chosen.
    pub mgid: Mgid,
    /// The last record that the SA gave.
    pub record: Option<McMemberRecord>,
    /// The states that the SA has confirmed.
    pub held: JoinState,
    /// How many handles are joined in each state of [`JoinState::EACH`].
    pub counts: [usize; 4],
    /// Where it stands.
    pub state: GroupState,
    /// Why the oldest handle that has a reason is not joined.
    pub error: Option<JoinError>,
    /// Its handles, oldest first.
    pub handles: Vec<Handle>,
    /// The QPs that are, or should be, attached.
    pub attachments: Vec<AttachmentInfo>,
}

/// Where a group stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupState {
    /// Waiting for its first answer.
    Joining,
    /// At least one handle is joined.
    Joined,
    /// Lost, and waiting for an answer.
    Rejoining,
    /// No handle is joined, for a known reason.
    Failed,
    /// No handle is left.
    Leaving,
}

impl fmt::Display for GroupState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Joining => "joining",
            Self::Joined => "joined",
            Self::Rejoining => "rejoining",
            Self::Failed => "failed",
            Self::Leaving => "leaving",
        })
    }
}

/// One QP's attachment to a group.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AttachmentInfo {
    /// The queue pair.
    pub qp: QpId,
    /// How many handles want it.
    pub count: usize,
    /// Where it stands.
    pub state: AttachState,
}

/// Where one QP's attachment to one group stands.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum AttachState {
    /// The join has not given an MLID yet.
    #[default]
    Waiting,
    /// [`crate::Output::Attach`] has no result yet.
    Attaching(Lid),
    /// The QP receives the group.
    Attached(Lid),
    /// The caller's reason. It is tried again when another attachment of the QP is freed, and by
    /// [`Engine::retry_attachments`](crate::Engine::retry_attachments).
    Failed(String),
}

/// How memberships that the SA drops with no event are found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AuditMethod {
    /// They are not: [`crate::Config::audit_interval`] is zero.
    Off,
    /// Each audit asks the SA for a table of all the port's groups.
    Table,
    /// The SA gives no such table, so each audit repeats the joins of a few groups in turn.
    Rejoin,
}

impl fmt::Display for AuditMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Off => "off",
            Self::Table => "table",
            Self::Rejoin => "rejoin",
        })
    }
}

/// An engine's counters. They only rise.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// MADs sent, of every kind, retries included.
    pub requests: u64,
    /// Of those, joins.
    pub joins: u64,
    /// Of those, leaves.
    pub leaves: u64,
    /// Of those, path queries.
    pub path_queries: u64,
    /// Of those, repeats of a request that had no answer.
    pub retries: u64,
    /// Requests that had no answer in time.
    pub timeouts: u64,
    /// Replies that said "busy", or that no SA runs on the SM's port.
    pub busy: u64,
    /// Replies with any other error status.
    pub refusals: u64,
    /// Ignored: replies to no request that is still open.
    pub late: u64,
    /// Ignored: further replies to a request that was answered.
    pub duplicate: u64,
    /// Ignored: MADs that did not come from the SM's LID.
    pub foreign: u64,
    /// Ignored: MADs that cannot be read, do not fit their request or hold impossible values.
    pub malformed: u64,
    /// Audits whose table came, or that repeated joins.
    pub audits: u64,
    /// Groups that an audit found missing or changed.
    pub repairs: u64,
    /// How long the SA took to answer.
    pub latency: Latency,
}

/// A histogram of the time from a request to its reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Latency {
    /// The replies.
    pub count: u64,
    /// Their total time.
    pub sum: Duration,
    /// The replies that took at most each of [`Latency::BOUNDS`]: cumulative, as in Prometheus.
    pub buckets: [u64; Self::BOUNDS.len()],
}

impl Latency {
    /// The upper bound of each bucket.
    pub const BOUNDS: [Duration; 6] = [
        Duration::from_micros(100),
        Duration::from_millis(1),
        Duration::from_millis(10),
        Duration::from_millis(100),
        Duration::from_secs(1),
        Duration::from_secs(10),
    ];

    pub(crate) fn record(&mut self, latency: Duration) {
        self.count += 1;
        self.sum = self.sum.saturating_add(latency);
        for (bucket, bound) in self.buckets.iter_mut().zip(Self::BOUNDS) {
            *bucket += u64::from(latency <= bound);
        }
    }
}
