//! Everything that wakes the control plane, as one queue.

use std::io;
use std::net::IpAddr;
use std::os::fd::BorrowedFd;

use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use wire::{Guid, Mac};

use super::InterfaceId;
use crate::config::Config;

pub enum Input {
    /// A port has events, or replies from the SA.
    PortReadable(Guid),
    /// The kernel has news of links, addresses or groups.
    HostChanged,
    Packets(InterfaceId, datapath::Report),
    /// The guests that another slave of the interface's bond has seen.
    InheritedGuests(InterfaceId, Vec<(IpAddr, Mac)>),
    Reload(Box<Config>),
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
