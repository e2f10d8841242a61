//! How a worker waits when it has run out of work. This reads no clock and makes no system call.
//!
//! | Strategy | The worker | Pays while |
//! |---|---|---|
//! | Nap | Sleeps for a moment, and nothing wakes it | The sender goes on meanwhile |
//! | Defer | Lets the program on its core finish first | More comes before the last is answered |
//! | Poll | Stays awake, and yields | The next packet comes soon |
//! | Sleep | Takes the core as soon as it is woken | |
//!
//! The worker uses the first strategy that suits the traffic and has paid lately. Each is measured
//! by how many datagrams followed it and how long they took, and never by their contents.

mod account;
#[cfg(test)]
mod tests;
mod time_scale;

use std::mem;
use std::time::{Duration, Instant};

use self::account::Account;
use self::time_scale::TimeScale;
use super::lanes::Budget;
use super::options::PacketOptions;

/// A nap is tried after this many datagrams at once, in one direction.
const BURST: u32 = 32;
/// A nap breaks even if this many datagrams come meanwhile. Its gain is capped at one and a half
/// times that, so two naps in three must be useful.
const NAP_BREAK_EVEN: u32 = 8;
/// A burst in the other direction shows that the two ends take turns, so that naps delay them. It
/// counts as the loss of this many naps.
const REVERSAL_NAPS: u32 = 16;
/// After so many naps in a row with nothing to do, the worker sleeps until it is woken.
const EMPTY_NAPS: u32 = 2;
/// Fewer frames than this for a wake-up are no batch.
const SMALLEST_BATCH: u32 = 3;
/// A wait is acceptable if it is at most this many times as long as the work that follows. A longer
/// one was a pause in the traffic, or the core went to an unrelated program.
const FAIR_WAIT: u32 = 16;
/// Two ticks of most kernels' clocks. A packet after so long a pause must not wait for another.
const LONGEST_DEFERRAL: Duration = Duration::from_millis(8);
/// If a worker never runs out of work, its strategy is evaluated after this many datagrams.
const LONGEST_CYCLE: u32 = 256;

/// One pass over the CQ and the TAP.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub start: Instant,
    pub end: Instant,
    /// The datagrams sent, and those received.
    pub datagrams: [u32; 2],
    /// The frames that they made on the TAP, where many datagrams may be one frame.
    pub frames: u32,
    /// Whether it left work undone.
    pub has_more: bool,
}

/// A worker's scheduling priority, relative to the programs on its core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rank {
    /// It has its nice value, and takes the core as it wakes.
    Ahead,
    /// It has its nice value, but takes the core only when the program sleeps or at a clock tick.
    Next,
    /// It has the same nice value as they do, because the scheduler ignores the yields of a thread
    /// with a higher weight.
    Equal,
}

/// What a worker does between two turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    Nothing,
    Yield,
    /// It sleeps for this long, whatever comes.
    Nap(Duration),
    /// It sleeps until something comes, or at most this long.
    Sleep(Option<Duration>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Strategy {
    Nap,
    Defer,
    Poll,
    Sleep,
}

/// A wait, and the turns after it until the work runs out again.
#[derive(Clone, Copy, Debug, Default)]
struct Cycle {
    /// The time from the end of the last work to the start of this.
    gap: Duration,
    /// How much of `gap` the worker spent in its chosen strategy, before it fell back on sleep.
    waited: Duration,
    /// The longest that it went without a turn meanwhile.
    longest_absence: Duration,
    work: Duration,
    datagrams: [u32; 2],
    frames: u32,
}

impl Cycle {
    fn total(&self) -> u32 {
        self.datagrams[0] + self.datagrams[1]
    }
}

#[derive(Debug)]
pub struct Policy {
    busy_poll: Option<Duration>,
    batches: bool,
    scale: TimeScale,
    strategy: Strategy,
    nap: Duration,
    /// Whether the last wait used `strategy`, and had not fallen back on sleep.
    keeps_strategy: bool,
    /// One account for each strategy but `Sleep`.
    accounts: [Account; 3],
    cycle: Cycle,
    last_turn: Instant,
    last_work: Instant,
    /// The direction in which the last cycle moved more datagrams, and that of the last burst.
    direction: usize,
    burst_direction: usize,
    /// For each direction, whether more work came soon after the last such cycle. A reply soon
    /// follows a request, but the next request may not soon follow the reply.
    is_followed: [bool; 2],
    /// The most frames that a cycle has had lately. While that is few, the core is probably free.
    largest_batch: u32,
}

impl Policy {
    pub fn new(options: &PacketOptions, now: Instant) -> Self {
        Self {
            busy_poll: options.busy_poll,
            batches: options.naps && options.busy_poll != Some(Duration::ZERO),
            scale: TimeScale::default(),
            strategy: Strategy::Sleep,
            nap: TimeScale::nap(Duration::ZERO, 1),
            keeps_strategy: false,
            accounts: Default::default(),
            cycle: Cycle::default(),
            last_turn: now,
            last_work: now,
            direction: 0,
            burst_direction: 0,
            is_followed: [false; 2],
            largest_batch: 0,
        }
    }

    /// How much the next turn may read.
    #[inline]
    pub fn budget(&self) -> Budget {
        self.scale.budget()
    }

    /// Whether the next turn is likely to find several frames.
    #[inline]
    pub fn expects_batch(&self) -> bool {
        matches!(self.strategy, Strategy::Nap | Strategy::Defer) || self.cycle.total() > 0
    }

    #[inline]
    pub fn after(&mut self, turn: &Turn) -> (Rank, Wait) {
        // Work often brings more, such as an acknowledgement, which must not wait out a nap.
        let goes_on = turn.has_more || self.strategy == Strategy::Nap && turn.datagrams != [0; 2];
        self.add_to_cycle(turn);
        if self.cycle.total() >= if goes_on { LONGEST_CYCLE } else { 1 } {
            let cycle = mem::take(&mut self.cycle);
            self.evaluate(&cycle);
            self.strategy = self.choose(&cycle);
            if cycle.total() >= BURST / 2 {
                self.nap = TimeScale::nap(cycle.work, cycle.total());
            }
        }
        let idle = turn.end - self.last_work;
        self.keeps_strategy = match self.strategy {
            Strategy::Nap => idle < self.nap * EMPTY_NAPS,
            Strategy::Defer => idle < LONGEST_DEFERRAL,
            Strategy::Poll => idle < self.longest_poll(),
            Strategy::Sleep => false,
        };
        let (rank, wait) = match if self.keeps_strategy { self.strategy } else { Strategy::Sleep } {
            Strategy::Nap => (Rank::Ahead, Wait::Nap(self.nap)),
            Strategy::Defer if idle < self.longest_spin() => (Rank::Next, Wait::Yield),
            Strategy::Defer => (Rank::Next, Wait::Sleep(Some(LONGEST_DEFERRAL))),
            Strategy::Poll => (Rank::Equal, Wait::Yield),
            Strategy::Sleep => (Rank::Ahead, Wait::Sleep(None)),
        };
        (rank, if goes_on { Wait::Nothing } else { wait })
    }

    #[inline]
    fn longest_poll(&self) -> Duration {
        self.busy_poll.unwrap_or_else(|| self.scale.poll())
    }

    /// How long a worker that defers looks for more before it sleeps.
    #[inline]
    fn longest_spin(&self) -> Duration {
        let is_core_free = self.largest_batch <= 2 * SMALLEST_BATCH;
        if is_core_free { self.scale.spin().min(self.longest_poll()) } else { Duration::ZERO }
    }

    #[inline]
    fn add_to_cycle(&mut self, turn: &Turn) {
        let cycle = &mut self.cycle;
        let last_turn = mem::replace(&mut self.last_turn, turn.end);
        if cycle.total() == 0 {
            cycle.gap = turn.start - self.last_work;
            if self.keeps_strategy {
                cycle.waited = cycle.gap;
                cycle.longest_absence = cycle.longest_absence.max(turn.start - last_turn);
            }
        }
        let [sent, received] = turn.datagrams;
        if sent + received > 0 {
            let work = self.scale.work(turn.end - turn.start, sent + received);
            if sent.max(received) == 1 {
                self.scale.learn(work / (sent + received), turn.start - self.last_work);
            }
            cycle.work += work;
            cycle.datagrams = [cycle.datagrams[0] + sent, cycle.datagrams[1] + received];
            cycle.frames += turn.frames;
            self.last_work = turn.end;
        }
    }

    /// Records what the strategy that preceded `cycle` has gained and lost.
    #[inline]
    fn evaluate(&mut self, cycle: &Cycle) {
        let worth = cycle.work * FAIR_WAIT;
        let fair = worth.max(self.longest_poll());
        let has_lost_core = cycle.longest_absence >= worth.max(self.scale.poll());
        self.is_followed[self.direction] = cycle.gap < fair;
        let [sent, received] = cycle.datagrams;
        let direction = usize::from(received > sent);
        let is_reply =
            mem::replace(&mut self.direction, direction) != direction || sent == received;
        let continued = cycle.datagrams[self.burst_direction];
        let has_reversed = cycle.datagrams[direction] >= BURST
            && mem::replace(&mut self.burst_direction, direction) != direction;
        self.largest_batch = cycle.frames.max(self.largest_batch.saturating_sub(1));

        self.accounts.iter_mut().for_each(|account| account.repay(cycle.work));
        let (gain, loss) = match self.strategy {
            Strategy::Nap => {
                let nap = self.nap;
                let naps = u32::try_from(cycle.waited.as_nanos() / nap.as_nanos());
                let naps = naps.unwrap_or(u32::MAX).min(EMPTY_NAPS);
                let gain = nap * continued.min(NAP_BREAK_EVEN * 3 / 2) / NAP_BREAK_EVEN;
                (gain, nap * (naps + if has_reversed { REVERSAL_NAPS } else { 0 }))
            }
            // The other end was waiting for this reply, so deferring could not have gathered a
            // batch.
            Strategy::Defer if is_reply && cycle.frames < SMALLEST_BATCH => {
                (Duration::ZERO, cycle.waited + worth / 2)
            }
            Strategy::Defer => (worth, cycle.waited.min(LONGEST_DEFERRAL)),
            Strategy::Poll if cycle.waited < fair && !has_lost_core => (cycle.work, Duration::ZERO),
            Strategy::Poll => (cycle.work, cycle.waited),
            Strategy::Sleep => return,
        };
        self.accounts[self.strategy as usize].record(gain, loss);
    }

    #[inline]
    fn choose(&self, cycle: &Cycle) -> Strategy {
        let is_burst = cycle.datagrams[self.direction] >= BURST;
        let is_followed = self.is_followed[self.direction];
        let candidates = [
            (Strategy::Nap, self.batches && (self.strategy == Strategy::Nap || is_burst)),
            (Strategy::Defer, self.batches && (self.strategy == Strategy::Defer || is_followed)),
            (Strategy::Poll, is_followed && !self.longest_poll().is_zero()),
        ];
        let mut open = candidates.into_iter().filter(|&(strategy, suits_traffic)| {
            suits_traffic && self.accounts[strategy as usize].is_paid_up()
        });
        open.next().map_or(Strategy::Sleep, |(strategy, _)| strategy)
    }
}
