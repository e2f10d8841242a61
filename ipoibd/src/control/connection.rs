//! One client: its requests in turn, with its events between them.

use std::io;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::{Instant, timeout, timeout_at};

use super::events::Memberships;
use super::protocol::{JoinRequest, Message, Request};
use super::{Call, ClientId, Code, Refusal, ask};
use crate::capture::Capture;

const LONGEST_REQUEST: usize = 4096;
/// How long a client may take over a line, either way, or stay silent while it holds nothing.
const PATIENCE: Duration = Duration::from_secs(10);

pub struct Connection {
    stream: BufReader<UnixStream>,
    requests: Requests,
    client: ClientId,
    calls: mpsc::Sender<Call>,
    memberships: Memberships,
    capture_slots: Arc<Semaphore>,
    /// Takes over the connection once its request is answered.
    capture: Option<(Capture, OwnedSemaphorePermit)>,
}

impl Connection {
    pub fn new(
        stream: UnixStream,
        client: ClientId,
        calls: mpsc::Sender<Call>,
        capture_slots: Arc<Semaphore>,
    ) -> Self {
        Self {
            stream: BufReader::new(stream),
            requests: Requests::default(),
            client,
            calls,
            memberships: Memberships::new(),
            capture_slots,
            capture: None,
        }
    }

    pub async fn run(mut self) {
        let ending = self.converse().await;
        if self.memberships.ever_added() {
            self.calls.send(Call::Closed(self.client)).await.ok();
        }
        let outcome = match (ending, self.capture.take()) {
            (Ok(None), Some((capture, _slot))) => capture.stream(self.stream.get_mut()).await,
            (Ok(None), None) => Ok(()),
            (Ok(Some(refusal)), _) => self.send(&Message::Error(refusal)).await,
            (Err(error), _) => Err(error),
        };
        if let Err(error) = outcome {
            tracing::debug!("control client {} is gone: {error}", self.client.0);
        }
    }

    /// Ends with the client's last request, or with the reason why it is sent away.
    async fn converse(&mut self) -> io::Result<Option<Refusal>> {
        while self.capture.is_none() {
            let may_idle = !self.memberships.is_empty();
            let message = tokio::select! {
                line = self.requests.next(&mut self.stream, may_idle) => match line {
                    Ok(Some(line)) => self.answer(&line).await.unwrap_or_else(Message::Error),
                    Ok(None) => break,
                    Err(refusal) => return Ok(Some(refusal)),
                },
                event = self.memberships.next_event() => match event {
                    Ok(event) => event,
                    Err(refusal) => return Ok(Some(refusal)),
                },
            };
            self.send(&message).await?;
        }
        Ok(None)
    }

    async fn send(&mut self, message: &Message) -> io::Result<()> {
        timeout(PATIENCE, self.stream.write_all(&encode(message)?)).await?
    }

    async fn answer(&mut self, line: &[u8]) -> Result<Message, Refusal> {
        let (client, calls) = (self.client, &self.calls);
        match Request::parse(line)? {
            Request::Status {} => return ask(calls, Call::Status).await.map(Message::Status),
            Request::Groups {} => return ask(calls, Call::Groups).await.map(Message::Groups),
            Request::Stats {} => return ask(calls, Call::Stats).await.map(Message::Stats),
            Request::Neighbours {} => {
                return ask(calls, Call::Neighbours).await.map(Message::Neighbours);
            }
            Request::Lookup { interface, group } => {
                let record = ask(calls, |reply| Call::Lookup { interface, group, reply }).await?;
                return record.map(Message::Record);
            }
            Request::Join(request) => self.join(request).await?,
            Request::Attach { id } => {
                self.memberships.check(id)?;
                ask(calls, |reply| Call::Attach { client, id, reply }).await??;
            }
            Request::Detach { id } => {
                self.memberships.check(id)?;
                ask(calls, |reply| Call::Detach { client, id, reply }).await??;
            }
            Request::Cancel { id } => {
                self.memberships.check(id)?;
                self.memberships.remove(id);
                ask(calls, |reply| Call::Cancel { client, id, reply }).await??;
            }
            Request::Capture { interface, count, sa } => {
                self.start_capture(interface, count, sa.unwrap_or(true)).await?;
            }
        }
        Ok(Message::Ok)
    }

    async fn join(&mut self, request: JoinRequest) -> Result<(), Refusal> {
        request.check()?;
        let (client, JoinRequest { id, spec, .. }) = (self.client, request);
        let events = self.memberships.add(id)?;
        // A process outside our PID namespace has the number 0.
        let pid = self.stream.get_ref().peer_cred().ok().and_then(|peer| peer.pid());
        let pid = pid.filter(|&pid| pid > 0).map(i32::unsigned_abs);
        let call = |reply| Call::Join { client, id, pid, spec, reply, events };
        let answer = ask(&self.calls, call).await.flatten();
        answer.inspect_err(|_| self.memberships.remove(id))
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
        let slot = Arc::clone(&self.capture_slots).try_acquire_owned();
        let slot = slot.map_err(|_| Refusal::new(Code::Quota, "too many captures are running"))?;
        let (capture, sink) = Capture::new(count, with_sa);
        ask(&self.calls, |reply| Call::Capture { interface, sink, reply }).await??;
        self.capture = Some((capture, slot));
        Ok(())
    }
}

pub fn encode(message: &Message) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    Ok(line)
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
        let deadline = *self.deadline.get_or_insert_with(|| Instant::now() + PATIENCE);
        let mut bounded = stream.take((LONGEST_REQUEST + 1 - self.line.len()) as u64);
        let Ok(read) = timeout_at(deadline, bounded.read_until(b'\n', &mut self.line)).await else {
            let message = format!("no complete request came in {} seconds", PATIENCE.as_secs());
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
