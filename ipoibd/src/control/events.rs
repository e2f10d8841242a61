//! Carries membership events from the daemon to one client, without ever waiting for it.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use super::protocol::{Code, MembershipEvent, MembershipId, Message, Refusal};
use crate::diagnosis::Diagnosis;

const MOST_MEMBERSHIPS: usize = 1024;
/// For all clients together. A subnet has 16,383 multicast LIDs.
pub const MOST_MEMBERSHIPS_IN_ALL: usize = 16_384;
/// An SM restart sends a few events to every membership at once, and must fit.
const MOST_EVENTS: usize = 8 * MOST_MEMBERSHIPS;

/// A client may reuse an id, so the serial number says which join an event belongs to.
#[derive(Clone, Copy, Debug)]
struct Ticket {
    id: MembershipId,
    serial: u64,
}

/// Where one membership's events go.
#[derive(Clone, Debug)]
pub struct EventSink {
    ticket: Ticket,
    queue: mpsc::Sender<(Ticket, MembershipEvent)>,
    overflowed: Arc<AtomicBool>,
}

impl EventSink {
    /// Never blocks. A client that has fallen too far behind is closed with an error, and an
    /// event for a cancelled membership is discarded.
    pub fn send(&self, event: MembershipEvent) {
        if self.queue.try_send((self.ticket, event)).is_err() {
            self.overflowed.store(true, Ordering::Relaxed);
        }
    }
}

/// One client's memberships, and their unread events.
pub struct Memberships {
    /// Each membership's serial number, and its share of `slots`.
    serials: HashMap<MembershipId, (u64, OwnedSemaphorePermit)>,
    /// What all clients have left of [`MOST_MEMBERSHIPS_IN_ALL`].
    slots: Arc<Semaphore>,
    /// The model for the next sink.
    next: EventSink,
    events: mpsc::Receiver<(Ticket, MembershipEvent)>,
}

impl Memberships {
    pub fn new(slots: Arc<Semaphore>) -> Self {
        let (queue, events) = mpsc::channel(MOST_EVENTS);
        let ticket = Ticket { id: 0, serial: 0 };
        let next = EventSink { ticket, queue, overflowed: Arc::default() };
        Self { serials: HashMap::new(), slots, next, events }
    }

    pub fn is_empty(&self) -> bool {
        self.serials.is_empty()
    }

    pub fn ever_added(&self) -> bool {
        self.next.ticket.serial != 0
    }

    pub fn add(&mut self, id: MembershipId) -> Result<EventSink, Refusal> {
        if self.serials.contains_key(&id) {
            return Err(Refusal::new(Code::BadRequest, format!("membership {id} already exists")));
        }
        if self.serials.len() == MOST_MEMBERSHIPS {
            let message = format!("a client may hold at most {MOST_MEMBERSHIPS} memberships");
            return Err(Refusal::new(Code::Quota, message));
        }
        let slot = Arc::clone(&self.slots).try_acquire_owned().map_err(|_| {
            let cause = format!(
                "the daemon's clients may hold at most {MOST_MEMBERSHIPS_IN_ALL} memberships in all"
            );
            Refusal::new(Code::Quota, Diagnosis::new(cause, "`ipoibd groups` shows who holds them"))
        })?;
        self.next.ticket = Ticket { id, serial: self.next.ticket.serial + 1 };
        self.serials.insert(id, (self.next.ticket.serial, slot));
        Ok(self.next.clone())
    }

    pub fn check(&self, id: MembershipId) -> Result<(), Refusal> {
        let unknown = || Refusal::new(Code::NotFound, format!("there is no membership {id}"));
        self.serials.contains_key(&id).then_some(()).ok_or_else(unknown)
    }

    pub fn remove(&mut self, id: MembershipId) {
        self.serials.remove(&id);
    }

    /// The oldest event of a membership that is still held. Safe to cancel.
    pub async fn next_event(&mut self) -> Result<Message, Refusal> {
        // The queue is full when the flag is set, so this does not sleep through it.
        while let Some((Ticket { id, serial }, event)) = self.events.recv().await
            && !self.next.overflowed.load(Ordering::Relaxed)
        {
            if self.serials.get(&id).is_some_and(|(current, _)| *current == serial) {
                return Ok(Message::Event { id, event });
            }
        }
        Err(Refusal::new(Code::Overflow, format!("more than {MOST_EVENTS} events were not read")))
    }
}
