//! A worker's CPU affinity, scheduling policy and priority.
//!
//! A kernel driver moves packets ahead of every process. A worker has to compete with them, and
//! packets wait while it does.

#![allow(unsafe_code)]

use std::num::NonZero;
use std::{io, mem};

use rustix::process::{getpriority_process, setpriority_process};
use rustix::thread::{CpuSet, sched_setaffinity, set_current_timer_slack};

use super::policy::Rank;

/// The shortest time slice that Linux grants, in nanoseconds, and what asks for its default.
/// From Linux 6.12, a waking thread with a short slice preempts one with a longer slice.
const SHORTEST_SLICE: u64 = 100_000;
const DEFAULT_SLICE: u64 = 0;

pub fn pin_to(cpu: usize) -> io::Result<()> {
    let mut set = CpuSet::new();
    if cpu < CpuSet::MAX_CPU {
        set.set(cpu);
    }
    Ok(sched_setaffinity(None, &set)?)
}

/// The calling thread's policy, nice value and time slice.
#[derive(Debug)]
pub struct Priority {
    usual: i32,
    /// The nice value while polling: the daemon's own, or `usual` if that is the lower priority.
    ordinary: i32,
    /// `None` if the operator has chosen a scheduling policy, which then stays.
    rank: Option<Rank>,
}

impl Priority {
    /// Gives the calling thread a nice value, if it may take it.
    pub fn take(nice: Option<i8>) -> Self {
        let inherited = getpriority_process(None).unwrap_or(0);
        // Without CAP_SYS_NICE or room in RLIMIT_NICE it stays as it is.
        let taken = nice.map(i32::from).filter(|&nice| setpriority_process(None, nice).is_ok());
        let usual = taken.unwrap_or(inherited);
        // By default the kernel may add 50 µs to a nap, which can be as long again.
        let _ = set_current_timer_slack(NonZero::new(1000));
        // SAFETY: the call takes no pointer.
        let is_ours = unsafe { libc::sched_getscheduler(0) } == libc::SCHED_OTHER;
        let rank = is_ours.then_some(Rank::Equal);
        let mut priority = Self { usual, ordinary: usual.max(inherited), rank };
        priority.set(Rank::Ahead);
        priority
    }

    pub fn usual(&self) -> i32 {
        self.usual
    }

    #[inline]
    pub fn set(&mut self, rank: Rank) {
        if self.rank.as_mut().is_some_and(|present| mem::replace(present, rank) != rank) {
            match rank {
                Rank::Ahead => schedule(libc::SCHED_OTHER, self.usual, SHORTEST_SLICE),
                Rank::Next => schedule(libc::SCHED_BATCH, self.usual, DEFAULT_SLICE),
                Rank::Equal => schedule(libc::SCHED_OTHER, self.ordinary, DEFAULT_SLICE),
            }
        }
    }
}

/// The thread has had each nice value before, so it may have it again.
fn schedule(policy: i32, nice: i32, slice: u64) {
    let attributes = libc::sched_attr {
        size: 48,
        sched_policy: policy.cast_unsigned(),
        sched_flags: 0,
        sched_nice: nice,
        sched_priority: 0,
        sched_runtime: slice,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the call reads one sched_attr, which outlives it.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) };
}

const _: () = assert!(size_of::<libc::sched_attr>() == 48);
