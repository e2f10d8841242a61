//! Keeps the daemon in memory. Its code may be on a file system, and its swap on a device, that
//! only the link leads to. Where the system refuses a step, the daemon runs without it.

#![allow(unsafe_code)]

use std::ffi::c_void;
use std::fs;

use nix::libc;
use rustix::mm::{MlockAllFlags, mlock, mlockall, munlockall};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// From `linux/prctl.h`, since Linux 5.6.
const PR_SET_IO_FLUSHER: libc::c_int = 57;

/// Call this before any thread is started, and before capabilities are dropped.
pub fn become_resident() {
    // An allocation in one of our system calls must not wait for pages to be written over the link.
    // SAFETY: the request takes only numbers.
    unsafe { libc::prctl(PR_SET_IO_FLUSHER, 1_usize, 0_usize, 0_usize, 0_usize) };
    // Under a limit, locking future mappings would make allocations fail.
    if may_lock_without_limit() {
        mlockall(MlockAllFlags::CURRENT | MlockAllFlags::FUTURE | MlockAllFlags::ONFAULT).ok();
    }
    lock_code();
}

/// A process in a user namespace can have CAP_IPC_LOCK to no effect, so this tries a lock
/// under a limit of zero.
fn may_lock_without_limit() -> bool {
    let limit = getrlimit(Resource::Memlock);
    if limit.current.is_none() {
        return true;
    }
    let lowered = setrlimit(Resource::Memlock, Rlimit { current: Some(0), ..limit });
    let is_exempt =
        lowered.and_then(|()| mlockall(MlockAllFlags::CURRENT | MlockAllFlags::ONFAULT));
    munlockall().ok();
    setrlimit(Resource::Memlock, limit).ok();
    is_exempt.is_ok()
}

/// Reads in and locks the program and its libraries, with the parts that only a recovery runs.
/// Call it again once an adapter's provider may have been loaded.
pub fn lock_code() {
    let maps = fs::read("/proc/self/maps").unwrap_or_default();
    for (start, end) in String::from_utf8_lossy(&maps).lines().filter_map(mapped_file) {
        // SAFETY: locking changes no contents, and the kernel refuses a range that is not mapped.
        unsafe { mlock(start as *mut c_void, end - start) }.ok();
    }
}

/// The range of a line of `maps`, if it is a readable and private copy of a file.
fn mapped_file(line: &str) -> Option<(usize, usize)> {
    let [range, mode, _, _, _, path] =
        *line.split_whitespace().collect::<Vec<_>>().first_chunk()?;
    let (start, end) = range.split_once('-')?;
    let address = |digits| usize::from_str_radix(digits, 16).ok();
    let is_wanted = mode.starts_with('r') && mode.ends_with('p') && path.starts_with('/');
    address(start).zip(address(end)).filter(|_| is_wanted)
}
