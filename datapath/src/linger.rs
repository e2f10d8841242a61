//! Whether to stay awake after a packet.
//!
//! Waking a thread, and the idle core beneath it, can take longer than all else in a round trip.
//! So the thread lingers, but only where that has lately paid: after a request, say, and not
//! after its reply. It yields all the while, and stops lingering on a core that others want.
//!
//! A flood in one direction is the opposite case: nobody waits for a reply, and a wake-up for
//! each packet costs the sender dearly. There the thread naps, and finds a batch.

use std::time::{Duration, Instant};

/// A turn that comes this late has lost the core to a busy process, which a sleeper would have
/// preempted.
const CROWDED_OUT: Duration = Duration::from_millis(2);
const CROWDED_FOR: Duration = Duration::from_secs(1);

/// This many datagrams in one direction, all within this time, are a flood.
const FLOOD: usize = 64;
const FLOOD_WITHIN: Duration = Duration::from_micros(1500);
/// The most that one turn counts for. TCP's super-packets come in runs too, but their sender does
/// wait for replies.
const FLOOD_PER_TURN: usize = 8;

/// What the last packet did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Work {
    Sent,
    Received,
}

#[derive(Debug)]
pub struct Linger {
    limit: Duration,
    last: Work,
    /// The first turn that found nothing to do since.
    idle_since: Option<Instant>,
    last_yield: Option<Instant>,
    /// For each kind of work, whether the next came within the limit last time.
    pays: [bool; 2],
    abstains_until: Option<Instant>,
    /// The datagrams since the direction changed or a flood was last confirmed, and that time.
    streak: (usize, Option<Instant>),
    flood_until: Option<Instant>,
}

impl Linger {
    pub fn new(limit: Duration) -> Self {
        Self {
            limit,
            last: Work::Sent,
            idle_since: None,
            last_yield: None,
            pays: [false; 2],
            abstains_until: None,
            streak: (0, None),
            flood_until: None,
        }
    }

    #[inline]
    pub fn worked(&mut self, now: Instant, work: Work, datagrams: usize) {
        self.notice_crowding(now);
        if let Some(since) = self.idle_since.take() {
            self.pays[self.last as usize] = now - since < self.limit;
        }
        self.notice_flood(now, work, datagrams);
        self.last = work;
    }

    fn notice_flood(&mut self, now: Instant, work: Work, datagrams: usize) {
        if work != self.last {
            (self.streak, self.flood_until) = ((0, None), None);
        }
        let since = *self.streak.1.get_or_insert(now);
        self.streak.0 += datagrams.min(FLOOD_PER_TURN);
        if self.streak.0 >= FLOOD {
            self.flood_until = (now - since < FLOOD_WITHIN).then(|| now + FLOOD_WITHIN);
            self.streak = (0, None);
        }
    }

    /// After a turn with nothing to do: whether to let a batch build up, deaf to wake-ups.
    #[inline]
    pub fn naps(&self, now: Instant) -> bool {
        !self.limit.is_zero() && self.flood_until.is_some_and(|until| now < until)
    }

    /// After a turn with nothing to do: whether to yield and look again, rather than sleep.
    #[inline]
    pub fn stays_awake(&mut self, now: Instant) -> bool {
        self.notice_crowding(now);
        // Whoever a delivery has woken may be waiting for this very core.
        let hands_over = self.last == Work::Received && self.idle_since.is_none();
        let idle = now - *self.idle_since.get_or_insert(now);
        let stays = (hands_over || self.pays[self.last as usize])
            && idle < self.limit
            && self.abstains_until.is_none_or(|until| now >= until);
        self.last_yield = stays.then_some(now);
        stays
    }

    fn notice_crowding(&mut self, now: Instant) {
        if self.last_yield.take().is_some_and(|yielded| now - yielded >= CROWDED_OUT) {
            self.abstains_until = Some(now + CROWDED_FOR);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: Duration = Duration::from_micros(200);

    /// Does `work` and waits for `pause`. Returns whether it lingered beyond one yield.
    fn step(linger: &mut Linger, now: &mut Instant, work: Work, pause: Duration) -> bool {
        linger.worked(*now, work, 1);
        let stays = linger.stays_awake(*now) && linger.stays_awake(*now);
        *now += pause;
        stays
    }

    #[test]
    fn it_learns_to_wait_for_a_reply_and_not_for_the_next_request() {
        let (mut linger, mut now) = (Linger::new(LIMIT), Instant::now());
        let mut ping = || {
            let after_request = step(&mut linger, &mut now, Work::Sent, LIMIT / 2);
            [after_request, step(&mut linger, &mut now, Work::Received, 5 * LIMIT)]
        };
        assert_eq!([ping(), ping(), ping()], [[false, false], [true, false], [true, false]]);
    }

    #[test]
    fn it_naps_only_while_a_flood_lasts_in_one_direction() {
        let naps_after = |pause: u64, alternates: bool| {
            let (mut linger, mut now) = (Linger::new(LIMIT), Instant::now());
            for turn in 0..2 * FLOOD {
                let work = if alternates && turn % 2 == 0 { Work::Received } else { Work::Sent };
                step(&mut linger, &mut now, work, Duration::from_micros(pause));
            }
            [linger.naps(now), linger.naps(now + FLOOD_WITHIN)]
        };
        assert_eq!(naps_after(10, false), [true, false]);
        assert_eq!(naps_after(10, true), [false, false]);
        assert_eq!(naps_after(100, false), [false, false]);
    }

    #[test]
    fn it_never_outstays_the_limit() {
        let (mut linger, mut now) = (Linger::new(LIMIT), Instant::now());
        step(&mut linger, &mut now, Work::Sent, LIMIT / 2);
        assert!(step(&mut linger, &mut now, Work::Sent, LIMIT));
        assert!(!linger.stays_awake(now));
    }

    #[test]
    fn it_sleeps_for_a_while_once_a_yield_has_lost_the_core() {
        let (mut linger, mut now) = (Linger::new(LIMIT), Instant::now());
        step(&mut linger, &mut now, Work::Sent, LIMIT / 2);
        assert!(step(&mut linger, &mut now, Work::Sent, CROWDED_OUT));
        let start = now;
        while !step(&mut linger, &mut now, Work::Sent, LIMIT / 2) {}
        assert_eq!(now - start, CROWDED_FOR + LIMIT / 2);
    }
}
