//! What an engine tells its caller.

use std::fmt;
use std::time::Duration;

use wire::sa::{Mad, McMemberRecord, PathRecord, Status};
use wire::{Lid, Mgid, Mtu, PKey};

use crate::{Field, PortEvent};

/// One user's claim on a group. An engine never gives the same one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Handle(pub(crate) u64);

/// One path query. An engine never gives the same one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PathId(pub(crate) u64);

/// The caller's name for a queue pair.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct QpId(pub u32);

/// Something for the caller to do or to know. Act on outputs in their order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Output {
    /// Send this to the SA, once. A send that fails needs no report: it times out.
    SendMad {
        /// The request.
        mad: Box<Mad>,
        /// How long the kernel should keep the request open. The engine may ask again sooner,
        /// under another transaction ID, and takes whichever reply comes first.
        timeout: Duration,
    },
    /// A request timed out. The SM may have moved with no event, so read the port again and
    /// call [`crate::Engine::set_port`].
    ReadPort,
    /// News for a handle that has not been released.
    Event {
        /// Whom it is for.
        handle: Handle,
        /// What happened.
        event: Event,
    },
    /// Attach the QP, then call [`crate::Engine::handle_attach_result`].
    Attach {
        /// The queue pair.
        qp: QpId,
        /// The group.
        mgid: Mgid,
        /// Its MLID.
        mlid: Lid,
    },
    /// Undo an attachment that succeeded.
    Detach {
        /// The queue pair.
        qp: QpId,
        /// The group.
        mgid: Mgid,
        /// The MLID that it was attached with.
        mlid: Lid,
    },
    /// The one outcome of a path query that has not been cancelled.
    Path {
        /// The query.
        id: PathId,
        /// The path, or why there is none.
        result: Result<PathRecord, PathError>,
    },
}

/// A step in a handle's life, which reads `(Failed* Joined Lost)*` and may stop anywhere.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The port is a member. The record holds until the next `Lost`.
    Joined(McMemberRecord),
    /// The port is not a member. The engine keeps trying, and repeats this only for a new cause.
    Failed(JoinError),
    /// The membership can no longer be relied on. The engine is rejoining, and QPs stay attached.
    Lost(Loss),
}

/// Why a membership can no longer be relied on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loss {
    /// Something happened to the whole port.
    Port(PortEvent),
    /// The port has another GID.
    GidChange,
    /// The partition's key moved in the port's table, changed or went.
    PKeyChange,
    /// The SA turned out not to have the membership.
    Dropped,
    /// The group has another MLID or other attributes.
    GroupChanged,
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Port(PortEvent::PortError) => "the port went down",
            Self::Port(PortEvent::LidChange) => "the port's LID changed",
            Self::Port(PortEvent::SmChange) => "the subnet manager changed",
            Self::Port(PortEvent::Reregister) => "the subnet manager asked for reregistration",
            Self::GidChange => "the port's GID changed",
            Self::PKeyChange => "the partition's key changed in the port's table",
            Self::Dropped => "the subnet administrator dropped the membership",
            Self::GroupChanged => "the group's MLID or attributes changed",
        })
    }
}

pub(crate) const PORT_DOWN: &str =
    "the port is not active; check its cable, and that a subnet manager runs";
pub(crate) const NO_ANSWER: &str =
    "the subnet administrator does not answer; check that a subnet manager runs (sminfo)";

/// Why a handle is not joined. Each prints as "cause; cure".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum JoinError {
    /// The port is not active.
    #[error("{PORT_DOWN}")]
    PortDown,
    /// The port's table has no key of the group's partition.
    #[error("the port is not in partition {0}; add it in the subnet manager's partition file")]
    NotInPartition(PKey),
    /// Several requests in a row went unanswered.
    #[error("{NO_ANSWER}")]
    NoAnswer,
    /// The group is absent, and the request cannot create it.
    #[error(
        "the subnet administrator has no such group; create it or, if it is a broadcast group, \
         mark its partition `ipoib` in the subnet manager's partition file"
    )]
    NoSuchGroup,
    /// The SA refused an MTU that is above the port's.
    #[error("the MTU {asked} is above the port's {port}; use a group with a lower MTU")]
    MtuTooLarge {
        /// The request's.
        asked: Mtu,
        /// The port's active one.
        port: Mtu,
    },
    /// The SA refused for another reason.
    #[error("the subnet administrator refused the join: {0}; {cure}", cure = cure(*.0))]
    Refused(Status),
    /// The group's record does not satisfy the request.
    #[error("the group exists with another {0}; ask for the group's own, or leave it unspecified")]
    Mismatch(Field),
    /// The request can never succeed.
    #[error("the request is invalid; give a multicast GID or zero, and at least one join state")]
    Invalid,
}

fn cure(status: Status) -> &'static str {
    match status {
        Status::NO_RESOURCES => "it is out of multicast LIDs, so leave other groups",
        Status::INVALID_REQUEST => {
            "check that the group exists or can be created with these attributes, and that the \
             port has its MTU, rate and partition"
        }
        _ => "see the subnet manager's log",
    }
}

/// Why there is no path. Each prints as "cause; cure".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PathError {
    /// The port is not active.
    #[error("{PORT_DOWN}")]
    PortDown,
    /// No reply came in time. A path that was known before may still work.
    #[error("{NO_ANSWER}")]
    NoAnswer,
    /// The SA knows no such path.
    #[error("the subnet administrator has no path; check that the peer is up and in the partition")]
    NotFound,
    /// The SA refused for another reason.
    #[error("the subnet administrator refused the path query: {0}; see the subnet manager's log")]
    Refused(Status),
    /// [`crate::Config::max_paths`] are pending already.
    #[error("too many path queries are pending; try again later")]
    TooMany,
}
