//! Keeps a TAP's descriptors open from one run of the daemon to the next.
//!
//! A TAP can be opened only from its own network namespace, which the daemon has no right to enter.
//! So the descriptors of one that has been moved go to the holder, a process with no privilege, and
//! the next run borrows them through a socket of that TAP's. The holder ends once its daemon has
//! gone and it has no TAP left.

#![allow(unsafe_code)]

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::Duration;

use nix::unistd::{ForkResult, dup2_stderr, dup2_stdin, dup2_stdout, fork, setsid};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg, sockopt,
};

use super::accounts::Account;
use super::{memory, privileges, sandbox};

/// Either side answers at once, unless it has been stopped.
const PATIENCE: Duration = Duration::from_secs(1);
/// A TAP's deletion wakes only those who would be woken by each of its frames too.
const DELETION_POLL: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };
/// The kernel passes at most 253 descriptors in a message, and a TAP has at most 256 queues.
const PER_MESSAGE: usize = 128;
const MOST_MESSAGES: usize = 3;
const LEND: u8 = b'l';
const RELEASE: u8 = b'r';

pub enum Holder {
    Process(UnixStream),
    /// For a daemon inside another program, each TAP is held by a thread that outlives the daemon.
    Threads,
}

impl Holder {
    /// Call this before any thread is started. If there can be no such process, only
    /// [`Holder::hold`] fails.
    pub fn start(account: Option<&Account>) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        // SAFETY: the process has one thread, so the child may do all that the parent may.
        if let Ok(ForkResult::Child) = unsafe { fork() } {
            drop(ours);
            std::process::exit(detach(account).map(|()| serve(theirs)).is_err().into());
        }
        ours.set_write_timeout(Some(PATIENCE))?;
        Ok(Self::Process(ours))
    }

    /// Has the holder keep `queues`, and lend them at the socket `path`.
    pub fn hold(&self, path: &Path, queues: &[OwnedFd]) -> io::Result<()> {
        release(path);
        let listener = UnixListener::bind(path)?;
        fs::set_permissions(path, Permissions::from_mode(0o600))?;
        listener.set_nonblocking(true)?;
        let all: Vec<_> =
            [listener.as_fd()].into_iter().chain(queues.iter().map(AsFd::as_fd)).collect();
        match self {
            Self::Process(channel) => send(channel, &all),
            Self::Threads => {
                let (ours, theirs) = UnixStream::pair()?;
                std::thread::Builder::new().name("holder".into()).spawn(|| serve(theirs))?;
                send(&ours, &all)
            }
        }
    }
}

/// Copies of the descriptors that are held at `path`, by this run's holder or an earlier one's.
pub fn borrow(path: &Path) -> io::Result<Vec<OwnedFd>> {
    receive(&ask(path, LEND)?)
}

/// Returns once the descriptors that were held at `path` are closed. There need not be any.
pub fn release(path: &Path) {
    ask(path, RELEASE).and_then(|mut holder| holder.read(&mut [0])).ok();
    fs::remove_file(path).ok();
}

fn ask(path: &Path, request: u8) -> io::Result<UnixStream> {
    let mut holder = trusted(UnixStream::connect(path)?)?;
    holder.write_all(&[request])?;
    Ok(holder)
}

fn trusted(stream: UnixStream) -> io::Result<UnixStream> {
    let peer = sockopt::socket_peercred(&stream)?.uid;
    if peer != rustix::process::geteuid() && !peer.is_root() {
        return Err(ErrorKind::PermissionDenied.into());
    }
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.set_write_timeout(Some(PATIENCE))?;
    Ok(stream)
}

/// Leaves the daemon's terminal and its output, which others wait on, and gives up every privilege.
fn detach(account: Option<&Account>) -> anyhow::Result<()> {
    setsid()?;
    let null = File::options().read(true).write(true).open("/dev/null")?;
    dup2_stdin(&null).and(dup2_stdout(&null)).and(dup2_stderr(&null))?;
    std::env::set_current_dir("/")?;
    rustix::thread::set_name(c"ipoibd-holder")?;
    memory::become_resident();
    privileges::drop_all(account)?;
    Ok(sandbox::forbid_writes()?)
}

struct Held {
    listener: UnixListener,
    queues: Vec<OwnedFd>,
}

fn serve(daemon: UnixStream) {
    let (mut daemon, mut taps) = (Some(daemon), Vec::<Held>::new());
    while daemon.is_some() || !taps.is_empty() {
        let listeners = taps.iter().map(|tap| tap.listener.as_fd());
        let sockets = listeners.chain(daemon.as_ref().map(AsFd::as_fd));
        let mut sockets: Vec<_> =
            sockets.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        poll(&mut sockets, (!taps.is_empty()).then_some(&DELETION_POLL)).ok();
        let has_spoken = sockets.get(taps.len()).is_some_and(|own| !own.revents().is_empty());
        taps.retain_mut(Held::attend);
        match daemon.as_ref().filter(|_| has_spoken).map(receive) {
            Some(Ok(mut queues)) => {
                let listener = queues.remove(0).into();
                taps.push(Held { listener, queues });
            }
            Some(Err(_)) => daemon = None,
            None => {}
        }
    }
}

impl Held {
    /// Answers a request if there is one. Returns whether the TAP is still to be held.
    fn attend(&mut self) -> bool {
        let mut request = [0];
        if let Ok(mut client) = self.listener.accept().and_then(|(client, _)| trusted(client))
            && client.read_exact(&mut request).is_ok()
        {
            match request {
                [RELEASE] => self.queues.clear(),
                _ => _ = send(&client, &self.queues.iter().map(AsFd::as_fd).collect::<Vec<_>>()),
            }
        }
        self.queues.first().is_some_and(|queue| {
            // The descriptor of a TAP that has been deleted has an error.
            let mut queue = [PollFd::new(queue, PollFlags::empty())];
            poll(&mut queue, Some(&Timespec::default())) != Ok(1)
        })
    }
}

/// Each message is one byte, which says whether another follows.
fn send(to: &UnixStream, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
    let mut parts = descriptors.chunks(PER_MESSAGE).peekable();
    while let Some(part) = parts.next() {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(PER_MESSAGE))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(part));
        let has_more = [parts.peek().is_some().into()];
        sendmsg(to, &[IoSlice::new(&has_more)], &mut control, SendFlags::NOSIGNAL)?;
    }
    Ok(())
}

/// Gives at least one descriptor.
fn receive(from: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let mut descriptors = Vec::new();
    for _ in 0..MOST_MESSAGES {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(PER_MESSAGE))];
        let (mut control, mut has_more) = (RecvAncillaryBuffer::new(&mut space), [0]);
        let data = &mut [IoSliceMut::new(&mut has_more)];
        let message = recvmsg(from, data, &mut control, RecvFlags::CMSG_CLOEXEC)?;
        for part in control.drain() {
            if let RecvAncillaryMessage::ScmRights(part) = part {
                descriptors.extend(part);
            }
        }
        let is_cut = message.bytes == 0 || message.flags.contains(ReturnFlags::CTRUNC);
        if is_cut || descriptors.is_empty() {
            break;
        } else if has_more == [0] {
            return Ok(descriptors);
        }
    }
    Err(ErrorKind::UnexpectedEof.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn all_queues_of_the_largest_tap_are_lent_in_order_until_they_are_released() {
        super::super::raise_descriptor_limit();
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("held");
        let pairs = (0..256).map(|_| UnixStream::pair().unwrap());
        let (queues, mut far_ends): (Vec<OwnedFd>, Vec<_>) =
            pairs.map(|(near, far)| (near.into(), far)).unzip();
        Holder::Threads.hold(&path, &queues).unwrap();
        drop(queues);
        for _ in 0..2 {
            for (number, queue) in (0..=u8::MAX).zip(borrow(&path).unwrap()) {
                UnixStream::from(queue).write_all(&[number]).unwrap();
            }
        }
        release(&path);
        assert_eq!(borrow(&path).unwrap_err().kind(), ErrorKind::NotFound);
        for (number, far_end) in (0..=u8::MAX).zip(&mut far_ends) {
            let mut heard = Vec::new();
            far_end.read_to_end(&mut heard).unwrap();
            assert_eq!(heard, [number; 2]);
        }
    }
}
