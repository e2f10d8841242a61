//! The control socket. The daemon sees only [`Call`]s; `docs/control-protocol.md` has the rest.

pub(crate) mod client;
mod connection;
mod events;
mod listener;
pub(crate) mod protocol;
pub mod server;

use tokio::sync::{mpsc, oneshot};

pub use events::EventSink;
pub use protocol::{Code, GroupName, GroupRecord, JoinSpec, MembershipEvent, Refusal};

use crate::capture::CaptureSink;
use crate::report::{Groups, Neighbours, Stats, Status};

/// One connection. No number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub u64);

/// A client's own number for one of its memberships.
pub type MembershipId = u64;

/// Where the answer goes to a call that can be refused.
pub type Reply<T = ()> = oneshot::Sender<Result<T, Refusal>>;

/// What a client wants of the daemon. Each client has one call outstanding at most, and names
/// only memberships that it holds.
#[derive(Debug)]
pub enum Call {
    Status(oneshot::Sender<Status>),
    Groups(oneshot::Sender<Groups>),
    Neighbours(oneshot::Sender<Neighbours>),
    Stats(oneshot::Sender<Stats>),
    /// Answered at once, without waiting for the SA. Once accepted, the membership is held
    /// until it is cancelled or its client is closed, even if it fails.
    Join {
        client: ClientId,
        id: MembershipId,
        pid: Option<u32>,
        spec: JoinSpec,
        reply: Reply,
        events: EventSink,
    },
    Attach {
        client: ClientId,
        id: MembershipId,
        reply: Reply,
    },
    Detach {
        client: ClientId,
        id: MembershipId,
        reply: Reply,
    },
    /// The membership is gone for the client, whatever the answer.
    Cancel {
        client: ClientId,
        id: MembershipId,
        reply: Reply,
    },
    /// The record of a held group or, with no `group`, the one that a new group would get.
    Lookup {
        interface: Option<String>,
        group: Option<GroupName>,
        reply: Reply<GroupRecord>,
    },
    /// Feed `sink` from one interface and its port, or from all, until it is closed.
    Capture {
        interface: Option<String>,
        sink: CaptureSink,
        reply: Reply,
    },
    /// Release all that the client holds. Sent, last, for each client that asked to join.
    Closed(ClientId),
}

/// Makes a call and awaits its answer, unless the daemon is stopping.
pub(crate) async fn ask<T>(
    calls: &mpsc::Sender<Call>,
    call: impl FnOnce(oneshot::Sender<T>) -> Call,
) -> Result<T, Refusal> {
    let stopping = || Refusal::new(Code::Unavailable, "the daemon is stopping");
    let (reply, answer) = oneshot::channel();
    calls.send(call(reply)).await.map_err(|_| stopping())?;
    answer.await.map_err(|_| stopping())
}
