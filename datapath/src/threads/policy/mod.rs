//! How a worker waits when it has run out of work. This reads no clock and makes no system call.
//!
//! | Way | The worker | Pays while |
//! |---|---|---|
//! | Nap | Sleeps for a moment, and nothing wakes it | The sender goes on meanwhile |
//! | Defer | Lets the program on its core finish first | More comes before the last is answered |
//! | Poll | Stays awake, and yields | The next packet comes soon |
//! | Sleep | Takes the core as soon as it is woken | |
//!
//! It takes the first way that the traffic invites and that has paid lately. Each is judged by the
//! datagrams that came of it and by the time that they took, and never by what they hold.

mod account;
mod pace;
#[cfg(test)]
mod tests;

use std::mem;
use std::time::{Duration, Instant};

use self::account::Account;
use self::pace::Pace;
use super::lanes::Quota;
use super::options::PacketOptions;

/// So many datagrams at once, in one direction, invite a nap.
const BURST: u32 = 32;
/// A nap breaks even if so many come meanwhile. Half as many again earn the most that it can, so
/// two naps in three must be of use.
const NAPS_WORTH: u32 = 8;
/// A burst the other way shows that the two ends take turns, and costs as much as so many naps.
const REVERSAL_NAPS: u32 = 16;
/// After so many naps in a row with nothing to do, the worker sleeps until it is woken.
const EMPTY_NAPS: u32 = 2;
/// Fewer frames than this for a wake-up are no batch.
const SMALLEST_BATCH: u32 = 3;
/// A wait is fair if the work that follows takes one part in this many of it. A longer one was a
/// pause, or the core went to a program that has nothing to do with the link.
const FAIR_WAIT: u32 = 16;
/// Two ticks of most kernels' clocks. A packet after so long a pause must not wait for another.
const LONGEST_DEFERRAL: Duration = Duration::from_millis(8);
/// A worker that never runs out of work is judged after so many datagrams.
const LONGEST_SPELL: u32 = 256;

/// One pass over the CQ and the TAP.
#[derive(Clone, Copy, Debug)]
pub struct Turn {
    pub start: Instant,
    pub end: Instant,
    /// Those sent, and those received.
    pub datagrams: [u32; 2],
    /// The frames that they made on the TAP, where many datagrams may be one frame.
    pub frames: u32,
    /// Whether it left work undone.
    pub has_more: bool,
}

/// How a worker stands towards the programs on its core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rank {
    /// It has its nice value, and takes the core as it wakes.
    Ahead,
    /// It has its nice value, but takes the core only when the program sleeps or at a clock tick.
    Next,
    /// It is their equal. The scheduler ignores the yields of a thread that outweighs them.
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
enum Way {
    Nap,
    Defer,
    Poll,
    Sleep,
}

/// A wait, and the turns after it until the work runs out again.
#[derive(Clone, Copy, Debug, Default)]
struct Spell {
    /// From the last work to this.
    gap: Duration,
    /// How much of that the worker spent in its chosen way, before it fell back on sleep.
    waited: Duration,
    /// The longest that it went without a turn meanwhile.
    absence: Duration,
    work: Duration,
    datagrams: [u32; 2],
    frames: u32,
}

impl Spell {
    fn total(&self) -> u32 {
        self.datagrams[0] + self.datagrams[1]
    }
}

#[derive(Debug)]
pub struct Policy {
    busy_poll: Option<Duration>,
    batches: bool,
    pace: Pace,
    way: Way,
    nap: Duration,
    /// Whether the last wait was in that way.
    keeps_way: bool,
    /// Those of the ways before `Sleep`.
    accounts: [Account; 3],
    spell: Spell,
    last_turn: Instant,
    last_work: Instant,
    /// The direction in which the last spell moved more, and that of the last burst.
    direction: usize,
    burst_direction: usize,
    /// For each direction, whether more work came soon after the last such spell. A reply does
    /// after a request, and the next request may not after the reply.
    is_followed: [bool; 2],
    /// The most frames that a spell has had lately. While that is few, the core is probably free.
    largest_batch: u32,
}

impl Policy {
    pub fn new(options: &PacketOptions, now: Instant) -> Self {
        Self {
            busy_poll: options.busy_poll,
            batches: options.naps && options.busy_poll != Some(Duration::ZERO),
            pace: Pace::default(),
            way: Way::Sleep,
            nap: Pace::nap(Duration::ZERO, 1),
            keeps_way: false,
            accounts: Default::default(),
            spell: Spell::default(),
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
    pub fn quota(&self) -> Quota {
        self.pace.quota()
    }

    /// Whether the next turn is likely to find several frames.
    #[inline]
    pub fn expects_batch(&self) -> bool {
        matches!(self.way, Way::Nap | Way::Defer) || self.spell.total() > 0
    }

    #[inline]
    pub fn after(&mut self, turn: &Turn) -> (Rank, Wait) {
        // Work often brings more, such as an acknowledgement, which must not wait out a nap.
        let goes_on = turn.has_more || self.way == Way::Nap && turn.datagrams != [0; 2];
        self.add_to_spell(turn);
        if self.spell.total() >= if goes_on { LONGEST_SPELL } else { 1 } {
            let spell = mem::take(&mut self.spell);
            self.judge(&spell);
            self.way = self.choose(&spell);
            if spell.total() >= BURST / 2 {
                self.nap = Pace::nap(spell.work, spell.total());
            }
        }
        let idle = turn.end - self.last_work;
        self.keeps_way = match self.way {
            Way::Nap => idle < self.nap * EMPTY_NAPS,
            Way::Defer => idle < LONGEST_DEFERRAL,
            Way::Poll => idle < self.longest_poll(),
            Way::Sleep => false,
        };
        let (rank, wait) = match if self.keeps_way { self.way } else { Way::Sleep } {
            Way::Nap => (Rank::Ahead, Wait::Nap(self.nap)),
            Way::Defer if idle < self.longest_glance() => (Rank::Next, Wait::Yield),
            Way::Defer => (Rank::Next, Wait::Sleep(Some(LONGEST_DEFERRAL))),
            Way::Poll => (Rank::Equal, Wait::Yield),
            Way::Sleep => (Rank::Ahead, Wait::Sleep(None)),
        };
        (rank, if goes_on { Wait::Nothing } else { wait })
    }

    #[inline]
    fn longest_poll(&self) -> Duration {
        self.busy_poll.unwrap_or_else(|| self.pace.poll())
    }

    /// How long a worker that defers looks for more before it sleeps.
    #[inline]
    fn longest_glance(&self) -> Duration {
        let is_core_free = self.largest_batch <= 2 * SMALLEST_BATCH;
        if is_core_free { self.pace.glance().min(self.longest_poll()) } else { Duration::ZERO }
    }

    #[inline]
    fn add_to_spell(&mut self, turn: &Turn) {
        let (spell, last_turn) = (&mut self.spell, mem::replace(&mut self.last_turn, turn.end));
        if spell.total() == 0 {
            spell.gap = turn.start - self.last_work;
            if self.keeps_way {
                spell.waited = spell.gap;
                spell.absence = spell.absence.max(turn.start - last_turn);
            }
        }
        let [sent, received] = turn.datagrams;
        if sent + received > 0 {
            let work = self.pace.work(turn.end - turn.start, sent + received);
            if sent.max(received) == 1 {
                self.pace.learn(work / (sent + received), turn.start - self.last_work);
            }
            spell.work += work;
            spell.datagrams = [spell.datagrams[0] + sent, spell.datagrams[1] + received];
            spell.frames += turn.frames;
            self.last_work = turn.end;
        }
    }

    /// Books what the way of waiting that preceded `spell` has gained and lost.
    #[inline]
    fn judge(&mut self, spell: &Spell) {
        let worth = spell.work * FAIR_WAIT;
        let fair = worth.max(self.longest_poll());
        let has_lost_core = spell.absence >= worth.max(self.pace.poll());
        self.is_followed[self.direction] = spell.gap < fair;
        let [sent, received] = spell.datagrams;
        let direction = usize::from(received > sent);
        let is_an_answer =
            mem::replace(&mut self.direction, direction) != direction || sent == received;
        let continued = spell.datagrams[self.burst_direction];
        let has_reversed = spell.datagrams[direction] >= BURST
            && mem::replace(&mut self.burst_direction, direction) != direction;
        self.largest_batch = spell.frames.max(self.largest_batch.saturating_sub(1));

        self.accounts.iter_mut().for_each(|account| account.work_off(spell.work));
        let (gain, loss) = match self.way {
            Way::Nap => {
                let nap = self.nap;
                let naps = u32::try_from(spell.waited.as_nanos() / nap.as_nanos());
                let naps = naps.unwrap_or(u32::MAX).min(EMPTY_NAPS);
                let gain = nap * continued.min(NAPS_WORTH * 3 / 2) / NAPS_WORTH;
                (gain, nap * (naps + if has_reversed { REVERSAL_NAPS } else { 0 }))
            }
            // Nothing more could have come before this was passed on.
            Way::Defer if is_an_answer && spell.frames < SMALLEST_BATCH => {
                (Duration::ZERO, spell.waited + worth / 2)
            }
            Way::Defer => (worth, spell.waited.min(LONGEST_DEFERRAL)),
            Way::Poll if spell.waited < fair && !has_lost_core => (spell.work, Duration::ZERO),
            Way::Poll => (spell.work, spell.waited),
            Way::Sleep => return,
        };
        self.accounts[self.way as usize].book(gain, loss);
    }

    #[inline]
    fn choose(&self, spell: &Spell) -> Way {
        let is_burst = spell.datagrams[self.direction] >= BURST;
        let is_followed = self.is_followed[self.direction];
        let invitations = [
            (Way::Nap, self.batches && (self.way == Way::Nap || is_burst)),
            (Way::Defer, self.batches && (self.way == Way::Defer || is_followed)),
            (Way::Poll, is_followed && !self.longest_poll().is_zero()),
        ];
        let mut open = invitations
            .into_iter()
            .filter(|&(way, is_invited)| is_invited && self.accounts[way as usize].is_open());
        open.next().map_or(Way::Sleep, |(way, _)| way)
    }
}
