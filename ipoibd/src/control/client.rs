//! The commands' end of the control socket. It blocks.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;
use socket2::{Domain, SockAddr, Socket, Type};

use super::protocol::{Message, Request, VERSION};
use crate::diagnosis::Diagnosis;

/// How long a command waits for an answer.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(10);

/// Marks the error of finding nothing that listens at the socket.
#[derive(Debug, thiserror::Error)]
#[error("no daemon is running at {}", .0.display())]
pub struct NoDaemon(PathBuf);

/// Marks the error of a daemon that listens, and says nothing in time.
#[derive(Debug, thiserror::Error)]
#[error("the daemon at {} does not answer", .0.display())]
pub struct Unanswered(PathBuf);

pub struct Client {
    path: PathBuf,
    stream: BufReader<UnixStream>,
    interrupted: Arc<AtomicBool>,
}

/// Asks one question on a connection of its own.
pub fn query<T: DeserializeOwned>(path: &Path, request: &Request, timeout: Duration) -> Result<T> {
    Client::connect(path, timeout)?.request(request)
}

impl Client {
    pub fn connect(path: &Path, timeout: Duration) -> Result<Self> {
        let connect = || -> io::Result<UnixStream> {
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
            // This also bounds `connect`, which blocks on a stopped daemon's full backlog.
            socket.set_write_timeout(Some(timeout))?;
            socket.set_read_timeout(Some(timeout))?;
            socket.connect(&SockAddr::unix(path)?)?;
            Ok(OwnedFd::from(socket).into())
        };
        let stream = BufReader::new(connect().map_err(|error| explain(path, &error))?);
        Ok(Self { path: path.into(), stream, interrupted: Arc::default() })
    }

    /// Sends a request and reads its answer. A refusal is an error.
    pub fn request<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        let mut fields = serde_json::Map::deserialize(serde_json::to_value(request)?)?;
        // The daemon runs on after an upgrade, and refuses a newer field even if that is null.
        fields.retain(|_, value| !value.is_null());
        fields.insert("version".into(), VERSION.into());
        let line = serde_json::to_string(&fields)? + "\n";
        // A daemon that turns us away says why and closes, so read even if this fails.
        let sent = self.stream.get_mut().write_all(line.as_bytes());
        let answer = self.receive()?;
        sent.map_err(|error| explain(&self.path, &error))?;
        answer.ok_or_else(|| self.closed())
    }

    /// The next line, or `None` when the daemon has closed the connection.
    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        let mut line = String::new();
        self.stream.read_line(&mut line).map_err(|error| explain(&self.path, &error))?;
        if !line.ends_with('\n') {
            return Ok(None);
        }
        if let Ok(Message::Error(refusal)) = serde_json::from_str(&line) {
            return Err(refusal.into());
        }
        let unreadable = || format!("cannot read the answer from {}", self.path.display());
        let cure = "if ipoibd has been upgraded, restart the daemon";
        let answer = serde_json::from_str(&line);
        answer
            .map(Some)
            .map_err(|why| Diagnosis::new(why.to_string(), cure))
            .with_context(unreadable)
    }

    /// Lifts the time limit on reading. SIGINT or SIGTERM then asks the daemon to finish, so
    /// that the stream ends in good order; a second signal ends the process.
    pub fn follow_until_interrupted(&self) -> Result<()> {
        let stream = self.stream.get_ref().try_clone()?;
        stream.set_read_timeout(None)?;
        let interrupted = Arc::clone(&self.interrupted);
        let mut signals = Signals::new([SIGINT, SIGTERM])?;
        std::thread::spawn(move || {
            for _ in signals.forever() {
                if interrupted.swap(true, Ordering::SeqCst) {
                    std::process::exit(1);
                }
                stream.shutdown(Shutdown::Write).ok();
            }
        });
        Ok(())
    }

    /// At the end of the stream: an error, unless we asked for that.
    pub fn finish(&self) -> Result<()> {
        if self.interrupted.load(Ordering::SeqCst) { Ok(()) } else { Err(self.closed()) }
    }

    /// What follows the answer to a capture.
    pub fn raw(&mut self) -> &mut impl BufRead {
        &mut self.stream
    }

    fn closed(&self) -> anyhow::Error {
        anyhow!("the daemon at {} closed the connection", self.path.display())
    }
}

fn explain(path: &Path, error: &io::Error) -> anyhow::Error {
    let because = |cure| anyhow::Error::new(Diagnosis::of_error(error).or_cure(cure));
    let socket = path.display();
    match error.kind() {
        ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
            because("start one with `ipoibd run`, or name its socket with --socket")
                .context(NoDaemon(path.into()))
        }
        ErrorKind::PermissionDenied => because("run as root, or join the socket's group")
            .context(format!("cannot connect to the daemon at {socket}")),
        ErrorKind::WouldBlock => Unanswered(path.into()).into(),
        _ => because("see the daemon's log").context(format!("lost the daemon at {socket}")),
    }
}
