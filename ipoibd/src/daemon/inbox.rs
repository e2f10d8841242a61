//! Everything that wakes the event loop, as one queue. Tasks and threads reach [`Links`] only so.

use std::io;
use std::os::fd::BorrowedFd;
use std::time::Instant;

use datapath::{Command, Report};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;
use wire::Guid;

use super::ids::InterfaceId;
use super::links::Links;

pub enum Input {
    /// A port has events, or replies from the SA.
    PortReadable(Guid),
    /// The kernel has news of links, addresses or groups.
    HostChanged,
    Packets(InterfaceId, Report),
    /// A task, such as the supervisor, has something for the loop to do.
    Call(Call),
}

type Call = Box<dyn FnOnce(&mut Links, Instant) + Send>;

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

    /// Has the loop make this call in its next turn, whether or not the result is awaited.
    pub fn call<T: Send + 'static, F>(&self, call: F) -> impl Future<Output = T> + use<T, F>
    where
        F: FnOnce(&mut Links, Instant) -> T + Send + 'static,
    {
        let (reply, result) = oneshot::channel();
        self.send(Input::Call(Box::new(|links, now| drop(reply.send(call(links, now))))));
        async {
            match result.await {
                Ok(value) => value,
                // The loop has been dropped, and the tasks are about to be.
                Err(_) => std::future::pending().await,
            }
        }
    }

    /// Sends a command to an interface's packet thread, unless the interface has gone.
    pub fn command(&self, id: InterfaceId, command: Command) {
        drop(self.call(move |links, _| links.interfaces().get(&id).map(|own| own.send(command))));
    }

    /// Asks an interface's packet thread. The answer is `None` if the interface has gone.
    pub async fn ask<T: Send + 'static>(
        &self,
        id: InterfaceId,
        command: impl FnOnce(Box<dyn FnOnce(T) + Send>) -> Command,
    ) -> Option<T> {
        let (reply, answer) = oneshot::channel();
        self.command(id, command(Box::new(|value| drop(reply.send(value)))));
        answer.await.ok()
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
