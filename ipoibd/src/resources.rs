//! Names the limit that the system has enforced, wherever the refusal came to light.

use std::fmt::Display;

use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Each interface and each client needs descriptors, and the usual soft limit of 1,024 exists only
/// for the sake of `select`.
pub fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    // If this is refused, a later failure names the limit.
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).ok();
}

/// The cure, if `message` tells of a resource that has run out. The libraries' errors carry the
/// system's number only in their text.
pub fn cure(message: &str) -> Option<String> {
    let has = |errno: Errno| message.contains(&format!("(os error {})", errno.raw_os_error()));
    if message.contains("; raise the ") {
        // The daemon has given its own limit, which may not be this process's.
        None
    } else if has(Errno::MFILE) {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        Some(format!("raise the limit of {limit} open files with `ulimit -n` or LimitNOFILE="))
    } else if has(Errno::NFILE) {
        Some("raise the whole system's limit on open files, fs.file-max".into())
    } else if has(Errno::AGAIN) && message.contains("thread") {
        Some("raise the limit on threads with `ulimit -u` or TasksMax=, or free memory".into())
    } else {
        None
    }
}

/// An error with its causes on one line, and with the cure for a resource that has run out.
pub fn explain(error: &impl Display) -> String {
    let message = format!("{error:#}");
    match cure(&message) {
        Some(cure) => format!("{message}; {cure}"),
        None => message,
    }
}
