//! The socket's file: made safely, and removed with its owner.

use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, PermissionsExt};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use nix::errno::Errno;
use socket2::{Domain, SockAddr, Socket, Type};

use crate::diagnosis::Diagnosis;

const BACKLOG: i32 = 128;
const LONGEST_TURN: Duration = Duration::from_secs(2);

/// The listening control socket. Dropping it removes its file.
#[derive(Debug)]
pub struct Listener {
    socket: Socket,
    file: SocketFile,
}

/// Dropping it removes the file.
#[derive(Debug)]
pub(super) struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
}

impl Listener {
    /// Listens at `path`, for our own user, root and `group` (a name or a number) alone.
    pub fn bind(path: &Path, group: Option<&str>) -> anyhow::Result<Self> {
        Self::try_bind(path, group)
            .map_err(explain)
            .with_context(|| format!("cannot listen on {}", path.display()))
    }

    fn try_bind(path: &Path, group: Option<&str>) -> anyhow::Result<Self> {
        let gid = group.map(find_group).transpose()?;
        let address = SockAddr::unix(path)?;
        if let Some(directory) = path.parent() {
            DirBuilder::new().recursive(true).mode(0o755).create(directory)?;
        }
        let _turn = await_turn(path);
        remove_stale(path, &address)?;
        let socket = stream_socket()?;
        socket.bind(&address)?;
        let listener =
            Self { socket, file: SocketFile { path: path.into(), identity: identity(path)? } };
        // Nobody can connect before `listen`, so the mode that `bind` gave never counts.
        std::os::unix::fs::lchown(path, None, gid).map_err(|error| {
            let cause = format!("it cannot be given to the group {}", group.unwrap_or_default());
            Diagnosis::from(error).context(cause).or_cure("add the daemon's user to that group")
        })?;
        fs::set_permissions(path, Permissions::from_mode(0o660))?;
        listener.socket.listen(BACKLOG)?;
        Ok(listener)
    }

    pub(super) fn register(self) -> io::Result<(tokio::net::UnixListener, SocketFile)> {
        Ok((UnixListener::from(OwnedFd::from(self.socket)).try_into()?, self.file))
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        // If someone removed our file, the one there now is another daemon's.
        if identity(&self.path).is_ok_and(|file| file == self.identity) {
            fs::remove_file(&self.path).ok();
        }
    }
}

/// A socket that does not listen yet looks stale, so daemons that start together take turns.
/// Anyone can lock a directory, and so the wait is limited.
fn await_turn(path: &Path) -> Option<File> {
    let directory = File::open(Path::new(".").join(path).parent()?).ok()?;
    let start = Instant::now();
    while matches!(directory.try_lock(), Err(TryLockError::WouldBlock))
        && start.elapsed() < LONGEST_TURN
    {
        std::thread::sleep(Duration::from_millis(1));
    }
    Some(directory)
}

fn identity(path: &Path) -> io::Result<(u64, u64)> {
    fs::symlink_metadata(path).map(|file| (file.dev(), file.ino()))
}

fn stream_socket() -> io::Result<Socket> {
    Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)
}

pub(super) fn find_group(group: &str) -> anyhow::Result<u32> {
    if let Some(gid) = crate::service::accounts::local_group(group) {
        return Ok(gid);
    }
    let cure = "create it with `groupadd --system`, or change `socket_group`";
    let found = nix::unistd::Group::from_name(group);
    // Some name services report an unknown group as one of these errors.
    let found = match found {
        Err(Errno::ENOENT | Errno::ESRCH) => None,
        found => found.map_err(io::Error::from).context("cannot look up the group")?,
    };
    Ok(found.ok_or(Diagnosis::new(format!("there is no group named {group}"), cure))?.gid.as_raw())
}

fn remove_stale(path: &Path, address: &SockAddr) -> anyhow::Result<()> {
    let Ok(file) = fs::symlink_metadata(path) else { return Ok(()) };
    ensure!(
        file.file_type().is_socket(),
        Diagnosis::new("it exists and is not a socket", "remove it, or give another --socket")
    );
    match stream_socket()?.connect(address) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(fs::remove_file(path)?),
        Err(error) if error.kind() != ErrorKind::WouldBlock => Err(error.into()),
        _ => bail!(Diagnosis::new(
            "the socket is in use: another daemon is already running there",
            "stop it, add the interface to its configuration file, or give another --socket"
        )),
    }
}

fn explain(error: anyhow::Error) -> anyhow::Error {
    match error.downcast_ref().map(io::Error::kind) {
        Some(ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem) => {
            let cure = "run as root, or give a --socket in a directory that you can write to";
            Diagnosis::of(&error).or_cure(cure).into()
        }
        _ => error,
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;
    use std::thread;

    use super::*;

    #[test]
    fn of_daemons_that_start_together_one_gets_the_socket() {
        let directory = tempfile::tempdir().unwrap();
        let (path, barrier) = (directory.path().join("control"), Barrier::new(4));
        for _ in 0..200 {
            let bind = || {
                barrier.wait();
                Listener::bind(&path, None).ok()
            };
            let outcomes = thread::scope(|scope| {
                [(); 4].map(|()| scope.spawn(bind)).map(|rival| rival.join().unwrap())
            });
            assert_eq!(outcomes.iter().flatten().count(), 1);
        }
    }
}
