//! A worker's place with the kernel's scheduler.
//!
//! A kernel driver moves packets ahead of every process. A worker has to compete with them, and
//! packets wait while it does.

#![allow(unsafe_code)]

use std::io;

use rustix::process::{getpriority_process, setpriority_process};
use rustix::thread::{CpuSet, sched_setaffinity};

/// The shortest time slice that Linux grants, in nanoseconds.
const SLICE: u64 = 100_000;

pub fn pin_to(cpu: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        set.set(cpu);
    }
    sched_setaffinity(None, &set).map_err(|_| {
        io::Error::other(format!(
            "CPU {cpu} does not exist or is closed to this process; `nproc` counts the usable ones"
        ))
    })
}

/// Gives the calling thread a nice value, and returns the one that it has then.
pub fn set_nice(nice: Option<i8>) -> i32 {
    if let Some(nice) = nice {
        // Without CAP_SYS_NICE or room in RLIMIT_NICE it stays as it is.
        let _ = setpriority_process(None, nice.into());
    }
    getpriority_process(None).unwrap_or(0)
}

/// From Linux 6.12, a waking thread with a short slice preempts one with a longer slice. It gets
/// no more time than before, so this needs no privilege. Earlier kernels ignore it.
pub fn shorten_slice(nice: i32) {
    // SAFETY: the call takes no pointer.
    if unsafe { libc::sched_getscheduler(0) } != libc::SCHED_OTHER {
        return;
    }
    let attributes = libc::sched_attr {
        size: 48,
        sched_policy: libc::SCHED_OTHER.cast_unsigned(),
        sched_flags: 0,
        sched_nice: nice,
        sched_priority: 0,
        sched_runtime: SLICE,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the call reads one sched_attr, which outlives it.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}

const _: () = assert!(size_of::<libc::sched_attr>() == 48);
