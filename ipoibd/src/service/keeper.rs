//! Keeps the link to the very end of a shutdown.
//!
//! After the last unit, systemd ends every process and only then unmounts what was busy, which
//! writes over the link. It spares a process of root's whose first argument starts with `@`. The
//! daemon must not be root's, so it forks such a process, the keeper, which sleeps until that time
//! and then runs as the daemon.

#![allow(unsafe_code)]

use std::ffi::c_char;
use std::io::{self, ErrorKind, PipeWriter, Read};
use std::os::unix::net::UnixDatagram;
use std::time::Duration;

use nix::unistd::{ForkResult, fork, getpid, getppid};

use super::memory;

unsafe extern "C" {
    /// The C library's pointer to the first argument.
    static program_invocation_name: *mut c_char;
}

/// Which process the caller has become.
pub enum Role {
    /// The daemon. When it exits this pipe closes, which wakes the keeper.
    Daemon { _alive: Option<PipeWriter> },
    /// The keeper, once both the daemon and the service manager have gone.
    Successor,
}

/// Call this before any thread is started. In the keeper it returns only at the end of a shutdown.
pub fn start() -> io::Result<Role> {
    if !is_manager_there().unwrap_or(false) {
        return Ok(Role::Daemon { _alive: None });
    }
    let (mut daemon, alive) = io::pipe()?;
    let parent = getpid();
    // SAFETY: the process has one thread, so the child may do all that the parent may.
    if let ForkResult::Parent { .. } = unsafe { fork() }? {
        return Ok(Role::Daemon { _alive: Some(alive) });
    }
    drop(alive);
    // SAFETY: the first argument is writable, is not empty under a service manager, and is not borrowed.
    unsafe { program_invocation_name.cast::<u8>().write(b'@') };
    rustix::thread::set_name(c"ipoibd-keeper")?;
    memory::become_resident();
    daemon.read_to_end(&mut Vec::new())?;
    // The daemon's locks and its TAPs are free only when its last thread has gone.
    while getppid() == parent {
        std::thread::sleep(Duration::from_millis(10));
    }
    if is_manager_there() != Some(false) {
        std::process::exit(0);
    }
    Ok(Role::Successor)
}

/// Whether systemd listens on its notification socket. It stops when it executes systemd-shutdown,
/// and starts again only after a soft reboot.
pub fn is_manager_there() -> Option<bool> {
    let path = std::env::var_os("NOTIFY_SOCKET")
        .filter(|path| path.as_encoded_bytes().starts_with(b"/"))?;
    match UnixDatagram::unbound().ok()?.connect(path).map_err(|error| error.kind()) {
        Ok(()) => Some(true),
        Err(ErrorKind::ConnectionRefused | ErrorKind::NotFound) => Some(false),
        Err(_) => None,
    }
}
