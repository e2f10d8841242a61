//! Whether to stay awake after a packet.
//!
//! Waking a thread, and the idle core beneath it, can take longer than all else in a round trip.
//! So the thread lingers, but only where that has lately paid: after a request, say, and not
//! after its reply. It yields all the while, and stops lingering on a core that others want.

use std::time::{Duration, Instant};

/// A turn that comes this late has lost the core to a busy process, which a sleeper would have
/// preempted.
const CROWDED_OUT: Duration = Duration::from_millis(2);
const CROWDED_FOR: Duration = Duration::from_secs(1);

/// After lingering in vain, the worker passes over twice as many chances as last time, up to this.
/// A yield does not make way for a process of lower priority, which may be the very one to answer.
const MOST_SKIPS: u16 = 256;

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
    /// Whether it has lingered since the last packet.
    has_lingered: bool,
    /// For each kind of work, the chances still to pass over, and how many that was at first.
    skips: [(u16, u16); 2],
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
            has_lingered: false,
            skips: [(0, 0); 2],
        }
    }

    #[inline]
    pub fn worked(&mut self, now: Instant, work: Work) {
        self.notice_crowding(now);
        if let Some(since) = self.idle_since.take() {
            let came_soon = now - since < self.limit;
            let (left, all) = &mut self.skips[self.last as usize];
            match (std::mem::take(&mut self.has_lingered), came_soon) {
                (true, true) => *all /= 2,
                (true, false) => {
                    *left = *all;
                    *all = (*all * 2).clamp(1, MOST_SKIPS);
                }
                (false, _) => *left = left.saturating_sub(1),
            }
            self.pays[self.last as usize] = came_soon && *left == 0;
        }
        self.last = work;
    }

    /// After a turn with nothing to do: whether to yield and look again, rather than sleep.
    #[inline]
    pub fn stays_awake(&mut self, now: Instant) -> bool {
        self.notice_crowding(now);
        // Whoever a delivery has woken may be waiting for this very core.
        let hands_over = self.last == Work::Received && self.idle_since.is_none();
        let idle = now - *self.idle_since.get_or_insert(now);
        let pays = self.pays[self.last as usize];
        let stays = (hands_over || pays)
            && idle < self.limit
            && self.abstains_until.is_none_or(|until| now >= until);
        self.has_lingered |= stays && pays;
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
        linger.worked(*now, work);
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
    fn it_all_but_stops_where_lingering_is_what_delays_the_packet() {
        let (mut linger, mut now) = (Linger::new(LIMIT), Instant::now());
        let in_vain = (0..1000).filter(|_| {
            let stays = step(&mut linger, &mut now, Work::Sent, LIMIT / 10);
            now += LIMIT * u32::from(stays);
            stays
        });
        assert_eq!(in_vain.count(), 12);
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
