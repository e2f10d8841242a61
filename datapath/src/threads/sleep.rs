//! What a worker sleeps on.

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::time::{Duration, Instant};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, timerfd_create, timerfd_settime,
};

use super::lanes::LaneSet;
use crate::tap::MOST_LANES;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Source {
    Doorbell,
    Timer,
    Completions,
    Lane(usize),
}

impl Source {
    const COUNT: usize = MOST_LANES + 3;

    const fn bit(self) -> u64 {
        const OTHERS: usize = LaneSet::BITS as usize;
        1 << match self {
            Self::Lane(lane) => lane,
            Self::Doorbell => OTHERS,
            Self::Timer => OTHERS + 1,
            Self::Completions => OTHERS + 2,
        }
    }
}

/// The sources that ended a sleep.
#[derive(Clone, Copy, Default)]
pub struct Ready {
    pub lanes: LaneSet,
    pub timer: bool,
    pub completions: bool,
    /// The completion channel has been closed from the other side.
    pub device_gone: bool,
}

pub struct Poller(OwnedFd);

impl Poller {
    pub fn new() -> io::Result<Self> {
        Ok(Self(epoll::create(CreateFlags::CLOEXEC)?))
    }

    pub fn watch(&self, source: Source, fd: impl AsFd) -> io::Result<()> {
        let flags = match source {
            // Nobody reads these two, so they are edge-triggered.
            Source::Doorbell | Source::Timer => EventFlags::IN | EventFlags::ET,
            Source::Completions | Source::Lane(_) => EventFlags::IN,
        };
        Ok(epoll::add(&self.0, fd, EventData::new_u64(source.bit()), flags)?)
    }

    pub fn ignore(&self, fd: impl AsFd) {
        // This fails only if it was not watched.
        let _ = epoll::delete(&self.0, fd);
    }

    pub fn sleep(&self, at_most: Option<Duration>) -> Ready {
        let mut events = [MaybeUninit::uninit(); Source::COUNT];
        let timeout = at_most.and_then(|time| Timespec::try_from(time).ok());
        let mut ready = Ready::default();
        // A signal only ends the sleep early.
        let Ok((events, _)) = epoll::wait(&self.0, &mut events, timeout.as_ref()) else {
            return ready;
        };
        for &mut epoll::Event { flags, data, .. } in events {
            ready.lanes |= LaneSet::try_from(data.u64()).unwrap_or(0);
            ready.timer |= data.u64() == Source::Timer.bit();
            if data.u64() == Source::Completions.bit() {
                ready.completions = true;
                ready.device_gone = flags.intersects(EventFlags::ERR | EventFlags::HUP);
            }
        }
        ready
    }

    /// Whether a sleep should end now. Another thread may ask.
    pub fn has_work(&self) -> bool {
        let mut sources = [PollFd::new(&self.0, PollFlags::IN)];
        poll(&mut sources, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
    }
}

/// Wakes the first worker at a deadline that any worker may bring forward.
pub struct Timer {
    pub fd: OwnedFd,
    due: Option<Instant>,
}

impl Timer {
    pub fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK;
        Ok(Self { fd: timerfd_create(TimerfdClockId::Monotonic, flags)?, due: None })
    }

    /// Sets the timer if `deadline` is sooner. A later one leaves it as it is, to save a system
    /// call.
    #[inline]
    pub fn fire_by(&mut self, now: Instant, deadline: Option<Instant>) {
        self.due.take_if(|due| *due <= now);
        let is_sooner = |deadline: &Instant| self.due.is_none_or(|due| *deadline < due);
        let Some(deadline) = deadline.filter(is_sooner) else { return };
        self.due = Some(deadline);
        // Zero would stop the timer.
        let wait = deadline.saturating_duration_since(now).max(Duration::from_nanos(1));
        if let Ok(it_value) = wait.try_into() {
            let setting = Itimerspec { it_interval: Timespec::default(), it_value };
            // This fails only for a setting that is out of range.
            let _ = timerfd_settime(&self.fd, TimerfdTimerFlags::empty(), &setting);
        }
    }
}
