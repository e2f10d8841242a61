//! One client: its requests in turn, with its events between them.

use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{Instant, timeout, timeout_at};

use super::call::{Call, Change, ClientId, Reply, ask};
use super::events::{MOST_MEMBERSHIPS_IN_ALL, Memberships};
use super::hang_up::hang_up;
use super::listings::{Kind, Listing, Listings};
use super::protocol::{Code, JoinSpec, MembershipId, Message, Refusal, Request};
use super::quota::{Quota, Slot};
use crate::capture::Capture;
use crate::diagnosis::Diagnosis;
use crate::report::{Reachability, Target};

const LONGEST_REQUEST: usize = 4096;
/// How long a client may take over a line, either way, or stay silent while it holds nothing.
const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
const MOST_CLIENTS: usize = 256;
/// A client that waits for a diagnosis or a change counts against one of these in place of
/// [`MOST_CLIENTS`], so that slow requests cannot keep others out.
const MOST_DIAGNOSES: usize = 256;
const MOST_CHANGES: usize = 256;
/// Each has up to three queries open, of the 64 that a port allows.
const MOST_RUNNING_DIAGNOSES: usize = 16;
const MOST_CAPTURES: usize = 4;

/// What all connections have in common.
#[derive(Clone)]
pub struct Shared {
    calls: mpsc::Sender<Call>,
    listings: Listings,
    membership_slots: Arc<Semaphore>,
    clients: Quota,
    captures: Quota,
    changes: Quota,
    diagnoses: Quota,
    running_diagnoses: Arc<Semaphore>,
}

impl Shared {
    pub fn new(calls: mpsc::Sender<Call>) -> Self {
        Self {
            listings: Listings::start(&calls),
            calls,
            membership_slots: Arc::new(Semaphore::new(MOST_MEMBERSHIPS_IN_ALL)),
            clients: Quota::new(MOST_CLIENTS, "clients"),
            captures: Quota::new(MOST_CAPTURES, "captures"),
            changes: Quota::new(MOST_CHANGES, "requests for a change"),
            diagnoses: Quota::new(MOST_DIAGNOSES, "requests for a diagnosis"),
            running_diagnoses: Arc::new(Semaphore::new(MOST_RUNNING_DIAGNOSES)),
        }
    }

    /// Counts one more client.
    pub fn admit(&self) -> Result<Slot, Refusal> {
        self.clients.take()
    }
}

enum Answer {
    Own(Message),
    Shared(Arc<Listing>),
}

impl From<Message> for Answer {
    fn from(message: Message) -> Self {
        Self::Own(message)
    }
}

pub struct Connection {
    stream: BufReader<UnixStream>,
    requests: Requests,
    client: ClientId,
    /// Its share of the quota of clients, or of the quota of the slow request that it has made.
    slot: Slot,
    /// Set when a slow request has found its quota full.
    is_surplus: bool,
    shared: Shared,
    memberships: Memberships,
    /// Takes over the connection once its request is answered.
    capture: Option<(Capture, Slot)>,
}

impl Connection {
    pub fn new(stream: UnixStream, client: ClientId, slot: Slot, shared: Shared) -> Self {
        Self {
            stream: BufReader::new(stream),
            requests: Requests::default(),
            client,
            slot,
            is_surplus: false,
            memberships: Memberships::new(Arc::clone(&shared.membership_slots)),
            shared,
            capture: None,
        }
    }

    pub async fn run(mut self) {
        let ending = self.serve_requests().await;
        if self.memberships.ever_added() {
            self.shared.calls.send(Call::Closed(self.client)).await.ok();
        }
        let outcome = match (ending, self.capture.take()) {
            (Ok(None), Some((capture, _slot))) => capture.stream(self.stream.get_mut()).await,
            (Ok(None), None) => Ok(()),
            (Ok(Some(refusal)), _) => self.send(Message::Error(refusal).into()).await,
            (Err(error), _) => Err(error),
        };
        if let Err(error) = outcome {
            tracing::debug!("control client {} is gone: {error}", self.client.0);
        }
    }

    /// Ends with the client's last request, or with the reason why it is sent away.
    async fn serve_requests(&mut self) -> io::Result<Option<Refusal>> {
        while self.capture.is_none() {
            let may_idle = !self.memberships.is_empty();
            let answer = tokio::select! {
                line = self.requests.next(&mut self.stream, may_idle) => match line {
                    Ok(Some(line)) => match self.answer_unless_gone(&line).await? {
                        Ok(answer) => answer,
                        // Left open, it would hold a client's slot with nothing to wait for.
                        Err(refusal) if self.is_surplus && !may_idle => return Ok(Some(refusal)),
                        Err(refusal) => Message::Error(refusal).into(),
                    },
                    Ok(None) => break,
                    Err(refusal) => return Ok(Some(refusal)),
                },
                event = self.memberships.next_event() => match event {
                    Ok(event) => event.into(),
                    Err(refusal) => return Ok(Some(refusal)),
                },
            };
            self.send(answer).await?;
        }
        Ok(None)
    }

    async fn send(&mut self, answer: Answer) -> io::Result<()> {
        let write = async {
            match answer {
                Answer::Own(message) => self.stream.write_all(&message.encode()?).await,
                Answer::Shared(listing) => listing.write_to(&mut self.stream).await,
            }
        };
        timeout(CLIENT_TIMEOUT, write).await?
    }

    /// Fails as soon as the client hangs up, which drops all that its request holds or waits for.
    async fn answer_unless_gone(&mut self, line: &[u8]) -> io::Result<Result<Answer, Refusal>> {
        let hang_up = hang_up(self.stream.get_ref());
        self.is_surplus = false;
        let answer = tokio::select! {
            // A change is begun even if its client has gone before the request was read.
            biased;
            answer = self.answer(line) => answer,
            () = hang_up => return Err(io::ErrorKind::BrokenPipe.into()),
        };
        // After a slow request it counts as a client again, as soon as there is room.
        if let Ok(slot) = self.shared.admit() {
            self.slot = slot;
        }
        Ok(answer)
    }

    async fn answer(&mut self, line: &[u8]) -> Result<Answer, Refusal> {
        let (client, calls) = (self.client, &self.shared.calls);
        let list = async |kind| self.shared.listings.get(kind).await.map(Answer::Shared);
        match Request::parse(line)? {
            Request::Status {} => return list(Kind::Status).await,
            Request::Groups {} => return list(Kind::Groups).await,
            Request::Stats {} => return list(Kind::Stats).await,
            Request::Neighbours {} => return list(Kind::Neighbours).await,
            Request::Lookup { interface, group } => {
                let record = ask(calls, |reply| Call::Lookup { interface, group, reply }).await??;
                return Ok(Message::Record(record).into());
            }
            Request::Diagnose { target, interface } => {
                return Ok(Message::Diagnosis(self.diagnose(target, interface).await?).into());
            }
            Request::Join(spec) => self.join(spec).await?,
            Request::Attach { id } => self.set_attached(id, true).await?,
            Request::Detach { id } => self.set_attached(id, false).await?,
            Request::Cancel { id } => {
                self.memberships.check(id)?;
                self.memberships.remove(id);
                ask(calls, |reply| Call::Cancel { client, id, reply }).await??;
            }
            Request::Capture { interface, count, sa } => {
                self.start_capture(interface, count, sa.unwrap_or(true)).await?;
            }
            Request::Reload { force } => {
                let force = force.unwrap_or(false);
                let reloaded = self.change(move |reply| Change::Reload { force, reply }).await?;
                return Ok(Message::Reloaded(reloaded).into());
            }
            Request::Add { interface, owner } => {
                let added =
                    self.change(move |reply| Change::Add { interface, owner, reply }).await?;
                return Ok(Message::Added(added).into());
            }
            Request::Remove { name, force } => {
                let force = force.unwrap_or(false);
                self.change(move |reply| Change::Remove { name, force, reply }).await?;
            }
            Request::Takeover { name, timeout, force } => {
                let (patience, force) = (takeover_patience(timeout)?, force.unwrap_or(false));
                let change = move |reply| Change::Takeover { name, patience, force, reply };
                return Ok(Message::Transferred(self.change(change).await?).into());
            }
            Request::Handback { name } => {
                let change = move |reply| Change::Handback { name, reply };
                return Ok(Message::Transferred(self.change(change).await?).into());
            }
        }
        Ok(Message::Ok.into())
    }

    /// Moves the connection from the quota of clients to that of a slow request.
    fn count_against(&mut self, quota: &Quota) -> Result<(), Refusal> {
        self.slot = quota.take().inspect_err(|_| self.is_surplus = true)?;
        Ok(())
    }

    async fn diagnose(
        &mut self,
        target: Target,
        interface: Option<String>,
    ) -> Result<Reachability, Refusal> {
        self.count_against(&self.shared.diagnoses.clone())?;
        let _turn = self.shared.running_diagnoses.acquire().await;
        ask(&self.shared.calls, |reply| Call::Diagnose { target, interface, reply }).await?
    }

    /// The socket's group may look and join, but making interfaces takes an administrator.
    async fn change<T: Send + 'static>(
        &mut self,
        change: impl FnOnce(Reply<T>) -> Change + Send + 'static,
    ) -> Result<T, Refusal> {
        let own_user = rustix::process::geteuid().as_raw();
        let peer = self.stream.get_ref().peer_cred();
        if !peer.is_ok_and(|peer| [0, own_user].contains(&peer.uid())) {
            let cause = "only root and the daemon's user may change its interfaces";
            return Err(Refusal::new(Code::Forbidden, Diagnosis::new(cause, "run as root")));
        }
        self.count_against(&self.shared.changes.clone())?;
        let calls = self.shared.calls.clone();
        let slot = Arc::clone(&self.slot);
        // The change outlasts a hang-up, and keeps its slot so that the daemon's queue is bounded.
        let outcome = tokio::spawn(async move {
            let _slot = slot;
            ask(&calls, |reply| Call::Change(change(reply))).await?
        });
        outcome.await.map_err(|_| Refusal::stopping())?
    }

    async fn join(&mut self, spec: JoinSpec) -> Result<(), Refusal> {
        spec.check()?;
        let id = spec.id;
        let events = self.memberships.add(id)?;
        // A process outside our PID namespace has the number 0.
        let pid = self.stream.get_ref().peer_cred().ok().and_then(|peer| peer.pid());
        let pid = pid.filter(|&pid| pid > 0).map(i32::unsigned_abs);
        let call = |reply| Call::Join { client: self.client, pid, spec, reply, events };
        let answer = ask(&self.shared.calls, call).await.flatten();
        answer.inspect_err(|_| self.memberships.remove(id))
    }

    async fn set_attached(&self, id: MembershipId, attached: bool) -> Result<(), Refusal> {
        self.memberships.check(id)?;
        let call = |reply| Call::SetAttached { client: self.client, id, attached, reply };
        ask(&self.shared.calls, call).await?
    }

    async fn start_capture(
        &mut self,
        interface: Option<String>,
        count: Option<NonZeroU64>,
        with_sa: bool,
    ) -> Result<(), Refusal> {
        if !self.memberships.is_empty() {
            return Err(Refusal::new(Code::BadRequest, "a capture needs its own connection"));
        }
        let slot = self.shared.captures.take()?;
        let (capture, sink) = Capture::new(count, with_sa);
        ask(&self.shared.calls, |reply| Call::Capture { interface, sink, reply }).await??;
        self.capture = Some((capture, slot));
        Ok(())
    }
}

/// Other changes wait for a takeover, and the host may be cut off meanwhile.
fn takeover_patience(seconds: Option<f64>) -> Result<Duration, Refusal> {
    let seconds =
        Some(seconds.unwrap_or(20.0)).filter(|&seconds| seconds > 0.0 && seconds <= 600.0);
    let refusal =
        || Refusal::new(Code::BadRequest, "the timeout must be above 0, and at most 600 seconds");
    seconds.map(Duration::from_secs_f64).ok_or_else(refusal)
}

/// Splits a stream into lines that are bounded in length and in time.
#[derive(Default)]
struct Requests {
    line: Vec<u8>,
    deadline: Option<Instant>,
}

impl Requests {
    /// The next line, or `None` when the client has finished. Safe to cancel.
    async fn next(
        &mut self,
        stream: &mut BufReader<UnixStream>,
        may_idle: bool,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        if may_idle && self.line.is_empty() && stream.fill_buf().await.is_err() {
            return Ok(None);
        }
        let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + CLIENT_TIMEOUT);
        let mut bounded = stream.take((LONGEST_REQUEST + 1 - self.line.len()) as u64);
        let Ok(read) = timeout_at(deadline, bounded.read_until(b'\n', &mut self.line)).await else {
            let message =
                format!("no complete request came in {} seconds", CLIENT_TIMEOUT.as_secs());
            return Err(Refusal::new(Code::Timeout, message));
        };
        if self.line.len() > LONGEST_REQUEST {
            let message = format!("a request may have at most {LONGEST_REQUEST} bytes");
            return Err(Refusal::new(Code::Quota, message));
        }
        let line = std::mem::take(self).line;
        Ok((read.is_ok() && !line.is_empty()).then_some(line))
    }
}
