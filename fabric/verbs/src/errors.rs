//! From the libraries' ways of failing to [`Error`].

use std::ffi::c_int;
use std::io;
use std::ptr::NonNull;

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
        Some(libc::ENOMEM | libc::EPERM) if getrlimit(Resource::Memlock).current.is_some() => {
            Error::LockedMemory { needed }
        }
        _ => failed(action)(cause),
    }
}
