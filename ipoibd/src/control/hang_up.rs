//! Tells a client that has closed its connection from one that has only finished writing.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use tokio::io::Interest;
use tokio::net::UnixStream;

/// Completes at `POLLHUP`, which a Unix socket has only once both directions are shut down
/// (`unix_poll` in Linux's `net/unix/af_unix.c`).
///
/// The wait clears the readiness for writing, on which the stream's own writes depend, so it uses
/// a second descriptor. If there is none to be had, the hang-up shows when the answer is written.
pub fn hang_up(stream: &UnixStream) -> impl Future<Output = ()> + use<> {
    let socket = stream.as_fd().try_clone_to_owned();
    async move {
        if wait(socket).await.is_err() {
            std::future::pending().await
        }
    }
}

async fn wait(socket: io::Result<OwnedFd>) -> io::Result<()> {
    let socket = UnixStream::from_std(socket?.into())?;
    while !socket.ready(Interest::WRITABLE).await?.is_write_closed() {
        // This clears the readiness, so that the next wait lasts until the socket's next event.
        socket.try_io(Interest::WRITABLE, || Err::<(), _>(io::ErrorKind::WouldBlock.into())).ok();
    }
    Ok(())
}
