//! What the servers ask of the daemon.

use std::time::Duration;

use tokio::sync::{mpsc, oneshot};

use super::events::EventSink;
use super::protocol::{
    Added, GroupName, GroupRecord, JoinSpec, MembershipId, Refusal, Reloaded, Transferred,
};
use crate::capture::CaptureSink;
use crate::config::InterfaceTable;
use crate::report::{Groups, Neighbours, Reachability, Stats, Status, Target};

/// One connection. No number is used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub u64);

/// Where the answer goes to a call that can be refused.
pub type Reply<T = ()> = oneshot::Sender<Result<T, Refusal>>;

/// What a client wants of the daemon. Each client waits for one call at most, and names only
/// memberships that it holds. When it hangs up, the channel for the reply is closed.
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
        pid: Option<u32>,
        spec: JoinSpec,
        reply: Reply,
        events: EventSink,
    },
    /// Attaches the interface's QP to the group, or detaches it.
    SetAttached {
        client: ClientId,
        id: MembershipId,
        attached: bool,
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
    /// Answered once the link and the SA have been asked, which can take many seconds.
    Diagnose {
        target: Target,
        interface: Option<String>,
        reply: Reply<Reachability>,
    },
    /// Feed `sink` from one interface and its port, or from all, until it is closed.
    Capture {
        interface: Option<String>,
        sink: CaptureSink,
        reply: Reply,
    },
    /// Release all that the client holds. Sent, last, for each client that asked to join.
    Closed(ClientId),
    /// Comes only from root or the daemon's user.
    Change(Change),
}

/// A change to the daemon's set of interfaces. Each is answered once it has been carried out,
/// and is carried out even if its client has hung up.
#[derive(Debug)]
pub enum Change {
    /// Read the files again. Only with `force` may that cut guests off, or move them.
    Reload {
        force: bool,
        reply: Reply<Reloaded>,
    },
    /// `owner` is a label by which a program knows its own interfaces in `status`.
    Add {
        interface: Box<InterfaceTable>,
        owner: Option<String>,
        reply: Reply<Added>,
    },
    Remove {
        name: String,
        force: bool,
        reply: Reply,
    },
    /// All is put back unless the link and the neighbours come within `patience`.
    Takeover {
        name: String,
        patience: Duration,
        force: bool,
        reply: Reply<Transferred>,
    },
    Handback {
        name: String,
        reply: Reply<Transferred>,
    },
}

/// Makes a call and awaits its answer, unless the daemon is stopping.
pub(crate) async fn ask<C, T>(
    calls: &mpsc::Sender<C>,
    call: impl FnOnce(oneshot::Sender<T>) -> C,
) -> Result<T, Refusal> {
    let (reply, answer) = oneshot::channel();
    calls.send(call(reply)).await.map_err(|_| Refusal::stopping())?;
    answer.await.map_err(|_| Refusal::stopping())
}
