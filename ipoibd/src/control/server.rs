//! Accepts clients, each on a task of its own.

use std::io::{self, Write};
use std::sync::Arc;
use std::time::Duration;

use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc};
use tokio::task::JoinSet;

use super::connection::{self, Connection};
pub use super::listener::Listener;
use super::protocol::Message;
use super::{Call, ClientId, Code, Refusal};

const MOST_CLIENTS: usize = 256;
const MOST_CAPTURES: usize = 4;

/// Serves clients until the receiver of `calls` is gone. Dropping the future closes them all
/// and removes the socket.
pub async fn serve(listener: Listener, calls: mpsc::Sender<Call>) -> io::Result<()> {
    let socket = listener.register()?;
    let captures = Arc::new(Semaphore::new(MOST_CAPTURES));
    let mut clients = JoinSet::new();
    for client in (1..).map(ClientId) {
        let accepted = tokio::select! {
            accepted = socket.accept() => accepted,
            () = calls.closed() => break,
        };
        while clients.try_join_next().is_some() {}
        match accepted {
            Ok((stream, _)) if clients.len() < MOST_CLIENTS => {
                let connection = Connection::new(stream, client, calls.clone(), captures.clone());
                clients.spawn(connection.run());
            }
            Ok((stream, _)) => turn_away(stream),
            Err(error) => pause_after(&error).await,
        }
    }
    Ok(())
}

/// A failed `accept`, as for want of descriptors, would fail again at once.
pub(crate) async fn pause_after(error: &io::Error) {
    tracing::warn!("cannot accept a connection: {error}");
    tokio::time::sleep(Duration::from_secs(1)).await;
}

fn turn_away(stream: UnixStream) {
    let message = format!("the daemon serves at most {MOST_CLIENTS} clients at once");
    let line = connection::encode(&Message::Error(Refusal::new(Code::Quota, message)));
    // A new socket has room for one line, and if the client has left there is nobody to tell.
    stream.into_std().and_then(|mut stream| stream.write_all(&line?)).ok();
}
