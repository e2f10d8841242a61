//! Turns the failures of libibverbs and libibumad into [`Error`]s.

use std::ffi::c_int;
use std::ptr::NonNull;
use std::{fs, io};

use fabric::Error;
use rustix::process::{Resource, getrlimit};

/// The outcome of a verb. Providers return an error number, its negative, or -1 with `errno`.
pub fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        -1 => Err(io::Error::last_os_error()),
        _ => Err(io::Error::from_raw_os_error(code.saturating_abs())),
    }
}

/// The outcome of a verb that makes an object.
pub fn created<T>(object: *mut T) -> io::Result<NonNull<T>> {
    NonNull::new(object).ok_or_else(io::Error::last_os_error)
}

/// Explains a failure to do `action`.
pub fn failed(action: &'static str) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.raw_os_error() {
        Some(libc::EIO | libc::ENODEV | libc::ENXIO) => Error::DeviceGone,
        _ => Error::system(action, cause),
    }
}

/// Explains the failure of an `action` that pins memory, as queues do on most adapters.
pub fn failed_to_pin(action: &'static str, needed: usize) -> impl Fn(io::Error) -> Error {
    move |cause| match cause.raw_os_error() {
        // A limit of zero gives EPERM.
        Some(libc::ENOMEM | libc::EPERM) if exceeds_locked_memory(needed) => {
            Error::LockedMemory { needed }
        }
        _ => failed(action)(cause),
    }
}

fn exceeds_locked_memory(needed: usize) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let limit = getrlimit(Resource::Memlock).current;
    limit.is_some_and(|limit| is_beyond(limit, needed as u64, &status))
}

/// Whether `limit` keeps the process whose proc_pid_status(5) is `status` from pinning more.
fn is_beyond(limit: u64, needed: u64, status: &str) -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let field = |name, radix| {
        let line = status.lines().find_map(|line| line.strip_prefix(name))?;
        u64::from_str_radix(line.split_whitespace().next()?, radix).ok()
    };
    let is_exempt = field("CapEff:", 16).is_some_and(|held| held & CAP_IPC_LOCK != 0);
    // The kernel counts whole pages, of up to 64 KiB.
    !is_exempt && field("VmPin:", 10).unwrap_or(0) * 1024 + needed.next_multiple_of(1 << 16) > limit
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_limit_is_blamed_only_where_it_applies_and_is_reached() {
        let blames = |pinned_kib: u64, capabilities: &str| {
            let status = format!("VmPin:\t  {pinned_kib} kB\nCapEff:\t{capabilities}\n");
            super::is_beyond(8 << 20, 5 << 20, &status)
        };
        assert_eq!(
            [blames(5120, "3000"), blames(0, "3000"), blames(5120, "7000")],
            [true, false, false]
        );
    }
}
