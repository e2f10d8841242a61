//! Accepts clients, each on a task of its own.

use std::io::{self, Write};
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::call::{Call, ClientId};
use super::connection::{Connection, Shared};
pub use super::listener::Listener;
use super::protocol::{Message, Refusal};
use crate::diagnosis::Diagnosis;

/// Serves clients until the receiver of `calls` is gone. Dropping the future closes them all
/// and removes the socket.
pub async fn serve(listener: Listener, calls: mpsc::Sender<Call>) -> io::Result<()> {
    let (socket, _file) = listener.register()?;
    let shared = Shared::new(calls.clone());
    let mut clients = JoinSet::new();
    for client in (1..).map(ClientId) {
        let accepted = tokio::select! {
            accepted = socket.accept() => accepted,
            () = calls.closed() => break,
        };
        while clients.try_join_next().is_some() {}
        match accepted {
            Ok((stream, _)) => match shared.admit() {
                Ok(slot) => {
                    clients.spawn(Connection::new(stream, client, slot, shared.clone()).run());
                }
                Err(refusal) => turn_away(stream, refusal),
            },
            Err(error) => pause_after(&error).await,
        }
        // A burst must not fill the quota with clients whose requests have not been read yet.
        tokio::task::yield_now().await;
    }
    Ok(())
}

/// A failed `accept`, as for want of descriptors, would fail again at once.
pub(crate) async fn pause_after(error: &io::Error) {
    tracing::warn!("cannot accept a connection: {}", Diagnosis::of_error(error));
    tokio::time::sleep(Duration::from_secs(1)).await;
}

fn turn_away(stream: UnixStream, refusal: Refusal) {
    let line = Message::Error(refusal).encode();
    // A new socket has room for one line, and if the client has left there is nobody to tell.
    stream.into_std().and_then(|mut stream| stream.write_all(&line?)).ok();
}
