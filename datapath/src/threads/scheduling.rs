//! A worker's place with the kernel's scheduler.
//!
//! A kernel driver moves packets ahead of every process. A worker has to compete with them, and
//! packets wait while it does.

#![allow(unsafe_code)]

use std::{io, mem};

use rustix::process::{getpriority_process, setpriority_process};
use rustix::thread::{CpuSet, sched_setaffinity};

/// The shortest time slice that Linux grants, in nanoseconds, and what asks for its default.
const SHORTEST_SLICE: u64 = 100_000;
const DEFAULT_SLICE: u64 = 0;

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

/// The calling thread's nice value and time slice.
#[derive(Debug)]
pub struct Priority {
    usual: i32,
    /// What it has while it makes way: the daemon's own value, unless that is the stronger.
    ordinary: i32,
    is_making_way: bool,
}

impl Priority {
    /// Gives the calling thread a nice value, if it may take it.
    pub fn take(nice: Option<i8>) -> Self {
        let inherited = getpriority_process(None).unwrap_or(0);
        // Without CAP_SYS_NICE or room in RLIMIT_NICE it stays as it is.
        let taken = nice.map(i32::from).filter(|&nice| setpriority_process(None, nice).is_ok());
        let usual = taken.unwrap_or(inherited);
        set_slice(usual, SHORTEST_SLICE);
        Self { usual, ordinary: usual.max(inherited), is_making_way: false }
    }

    pub fn usual(&self) -> i32 {
        self.usual
    }

    #[inline]
    pub fn make_way(&mut self, is_wanted: bool) {
        if mem::replace(&mut self.is_making_way, is_wanted) != is_wanted {
            let (nice, slice) = if is_wanted {
                (self.ordinary, DEFAULT_SLICE)
            } else {
                (self.usual, SHORTEST_SLICE)
            };
            // The thread has gone from the one value to the other before, so it may again.
            let _ = setpriority_process(None, nice);
            set_slice(nice, slice);
        }
    }
}

/// From Linux 6.12, a waking thread with a short slice preempts one with a longer slice. It gets
/// no more time than before, so this needs no privilege. Earlier kernels ignore it.
fn set_slice(nice: i32, nanoseconds: u64) {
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
        sched_runtime: nanoseconds,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the call reads one sched_attr, which outlives it.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}

const _: () = assert!(size_of::<libc::sched_attr>() == 48);
