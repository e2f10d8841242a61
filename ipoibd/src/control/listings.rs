//! The answers to `status`, `groups`, `neighbours` and `stats`, which can be megabytes long.
//!
//! All clients that are waiting for one kind share one listing, which is made after the last of
//! them asked. The time and the memory therefore do not grow with the number of clients.

use std::collections::VecDeque;
use std::io;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::{mpsc, watch};

use super::call::{Call, Reply, ask};
use super::protocol::{Code, Message, Refusal};

/// For all listings that clients have yet to read.
const MOST_UNREAD_BYTES: usize = 32 << 20;
/// A client that hangs up leaves its entry behind, so the quota of clients is no bound on these.
const QUEUE_LEN: usize = 1024;
const LONGEST_REST: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub enum Kind {
    Status,
    Groups,
    Neighbours,
    Stats,
}

/// One answer, encoded.
pub struct Listing {
    line: Vec<u8>,
    /// Set when newer listings need the room.
    withdrawn: watch::Sender<bool>,
}

impl Listing {
    pub async fn write_to(&self, stream: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        let mut withdrawn = self.withdrawn.subscribe();
        tokio::select! {
            biased;
            written = stream.write_all(&self.line) => written,
            _ = withdrawn.wait_for(|&is_withdrawn| is_withdrawn) => {
                Err(io::Error::other("it did not read its answer"))
            }
        }
    }
}

/// The queues of waiting clients, one for each [`Kind`], so that a slow kind delays no other.
#[derive(Clone)]
pub struct Listings([mpsc::Sender<Reply<Arc<Listing>>>; 4]);

impl Listings {
    /// The tasks end when the last clone is dropped.
    pub fn start(calls: &mpsc::Sender<Call>) -> Self {
        let unread = Arc::default();
        Self([Kind::Status, Kind::Groups, Kind::Neighbours, Kind::Stats].map(|kind| {
            let (queue, waiting) = mpsc::channel(QUEUE_LEN);
            tokio::spawn(serve(kind, waiting, calls.clone(), Arc::clone(&unread)));
            queue
        }))
    }

    pub async fn get(&self, kind: Kind) -> Result<Arc<Listing>, Refusal> {
        ask(&self.0[kind as usize], |reply| reply).await?
    }
}

async fn serve(
    kind: Kind,
    mut waiting: mpsc::Receiver<Reply<Arc<Listing>>>,
    calls: mpsc::Sender<Call>,
    unread: Arc<Mutex<Unread>>,
) {
    let mut clients = Vec::new();
    while waiting.recv_many(&mut clients, usize::MAX).await > 0 {
        clients.retain(|client| !client.is_closed());
        if clients.is_empty() {
            continue;
        }
        let start = Instant::now();
        let listing = make(kind, &calls)
            .await
            .map(|line| unread.lock().unwrap_or_else(PoisonError::into_inner).admit(line));
        clients.drain(..).for_each(|client| drop(client.send(listing.clone())));
        drop(listing);
        // Resting as long as the work took leaves the control plane half of its time.
        tokio::time::sleep(start.elapsed().min(LONGEST_REST)).await;
    }
}

async fn make(kind: Kind, calls: &mpsc::Sender<Call>) -> Result<Vec<u8>, Refusal> {
    let message = match kind {
        Kind::Status => Message::Status(ask(calls, Call::Status).await?),
        Kind::Groups => Message::Groups(ask(calls, Call::Groups).await?),
        Kind::Neighbours => Message::Neighbours(ask(calls, Call::Neighbours).await?),
        Kind::Stats => Message::Stats(ask(calls, Call::Stats).await?),
    };
    message.encode().map_err(|error| Refusal::new(Code::Failed, error))
}

/// The listings that some client is still being sent, oldest first.
#[derive(Default)]
struct Unread(VecDeque<Weak<Listing>>);

impl Unread {
    /// Makes room by closing the clients of the oldest listings, so that a client that does not
    /// read can never keep another from its answer.
    fn admit(&mut self, mut line: Vec<u8>) -> Arc<Listing> {
        let mut held: VecDeque<_> = self.0.iter().filter_map(Weak::upgrade).collect();
        if let Some(same) = held.back().filter(|newest| newest.line == line) {
            return Arc::clone(same);
        }
        let mut bytes = line.len() + held.iter().map(|listing| listing.line.len()).sum::<usize>();
        while bytes > MOST_UNREAD_BYTES
            && let Some(oldest) = held.pop_front()
        {
            bytes -= oldest.line.len();
            oldest.withdrawn.send_replace(true);
        }
        line.shrink_to_fit();
        let listing = Arc::new(Listing { line, withdrawn: watch::Sender::new(false) });
        self.0 = held.iter().chain([&listing]).map(Arc::downgrade).collect();
        listing
    }
}
