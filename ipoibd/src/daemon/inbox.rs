//! Everything that wakes the control plane, as one queue.

use std::io;
use std::os::fd::BorrowedFd;

use mcast_core::{Query, QueryError, Records};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use wire::Guid;

use super::ids::InterfaceId;
use crate::config::Config;
use crate::control::{Reloaded, Reply};

pub type QueryReply = oneshot::Sender<Result<Records, QueryError>>;

pub enum Input {
    /// A port has events, or replies from the SA.
    PortReadable(Guid),
    /// The kernel has news of links, addresses or groups.
    HostChanged,
    Packets(InterfaceId, datapath::Report),

    /// Those whom another port of the interface's bond has seen.
    Inherited(InterfaceId, datapath::LocalAddresses),
    /// New settings for a daemon that has no files.
    Reload(Box<Config>, Reply<Reloaded>),
    /// A thread has finished reading the files, or looking up a name.
    Wake,
    /// A task has a query for a port's SA.
    Query(Guid, Query, QueryReply),
    /// A task has a command for an interface's packet thread.
    Command(InterfaceId, datapath::Command),
    Stop,
}

/// Never makes a sender wait. A packet thread's tables bound what it can have on the way.
#[derive(Clone)]
pub struct Inbox(mpsc::UnboundedSender<Input>);

impl Inbox {
    pub fn new() -> (Self, mpsc::UnboundedReceiver<Input>) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), receiver)
    }

    pub fn send(&self, input: Input) {
        // Nobody listens once the daemon has stopped.
        let _ = self.0.send(input);
    }

    /// Sends an input whenever `fd` becomes readable or fails. The receiver must drain `fd`.
    pub fn watch(
        &self,
        fd: BorrowedFd<'_>,
        input: impl Fn() -> Input + Send + 'static,
    ) -> io::Result<Watch> {
        let interest = Interest::READABLE | Interest::ERROR;
        let fd = fd.try_clone_to_owned()?;
        #[allow(unsafe_code)]
        // SAFETY: the `AsyncFd` owns the descriptor, and nothing replaces it.
        let fd = unsafe { AsyncFd::register_with_interest(fd, interest) }?;
        let inbox = self.clone();
        Ok(Watch(tokio::spawn(async move {
            while let Ok(mut readiness) = fd.ready(interest).await {
                let is_final = readiness.ready().is_read_closed();
                readiness.clear_ready();
                inbox.send(input());
                if is_final {
                    break;
                }
            }
        })))
    }
}

/// Dropping it ends the watch.
pub struct Watch(JoinHandle<()>);

impl Drop for Watch {
    fn drop(&mut self) {
        self.0.abort();
    }
}
