//! Whether to let a batch build up, as an adapter's interrupt moderation does.
//!
//! In a stream or a flood, a wake-up for each frame costs the sender and the worker more than the
//! frame itself. So the worker sleeps for a moment without being woken. It does not when the two
//! ends take turns, because each would then wait for the other's nap.

use std::mem;
use std::time::{Duration, Instant};

/// The traffic is judged anew after this many datagrams, or this many turns in one direction only.
const WINDOW: u32 = 256;
const FLOOD_TURNS: u32 = 64;
/// Traffic is heavy if datagrams come this close, or keep the worker busy for an eighth of its time.
const HEAVY_GAP: Duration = Duration::from_micros(24);
const HEAVY_SHARE: u32 = 8;
/// A bare TCP acknowledgement over IPv6, with timestamps and one selective block, fits in this.
const LARGEST_ACK: u64 = 88;
/// A few messages against the stream, such as pings, do not make it a conversation.
const MOST_INTERJECTIONS: u32 = 2;
/// A nap lasts as long as it takes to handle this many datagrams, which is as many as a socket's
/// default buffer holds. Longer naps delay other flows, and gain a stream nothing.
const BATCH: u32 = 48;
/// In a flood no sender waits for the nap to end.
const FLOOD_BATCH: u32 = 2 * BATCH;
const LONGEST: Duration = Duration::from_millis(1);
/// The kernel adds about this much to a sleep.
const TIMER_SLACK: Duration = Duration::from_micros(50);
/// After so many naps with nothing to do, the worker sleeps until it is woken. A flood's sender
/// that had to wake it would draw it onto its own core, so there it holds out for longer.
const EMPTY_NAPS: u8 = 2;
const FLOOD_EMPTY_NAPS: u8 = 16;
/// The traffic has ended after a pause this long. A sender that lost its core is back sooner.
const LONGEST_PAUSE: Duration = Duration::from_millis(20);

/// What one turn moved in one direction.
#[derive(Clone, Copy, Debug, Default)]
pub struct Moved {
    pub datagrams: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Direction {
    datagrams: u32,
    /// The turns that moved more than acknowledgements.
    messages: u32,
}

/// The traffic since it was last judged.
#[derive(Debug)]
struct Window {
    start: Instant,
    end: Instant,
    busy: Duration,
    turns: u32,
    directions: [Direction; 2],
}

impl Window {
    fn new(start: Instant) -> Self {
        Self { start, end: start, busy: Duration::ZERO, turns: 0, directions: Default::default() }
    }

    /// The direction with fewer datagrams, and then the other.
    #[inline]
    fn back_and_forth(&self) -> [Direction; 2] {
        let [one, other] = self.directions;
        if one.datagrams <= other.datagrams { [one, other] } else { [other, one] }
    }

    #[inline]
    fn is_complete(&self) -> bool {
        let [back, forth] = self.back_and_forth();
        forth.datagrams >= WINDOW || back.datagrams == 0 && self.turns >= FLOOD_TURNS
    }

    /// The time that one datagram takes, if this traffic should have naps.
    fn judge(&self) -> Option<Duration> {
        let ([back, forth], elapsed) = (self.back_and_forth(), self.end - self.start);
        let is_heavy = elapsed < HEAVY_GAP * forth.datagrams || self.busy * HEAVY_SHARE >= elapsed;
        // A receiver acknowledges about every second segment (RFC 5681, 4.2).
        let is_one_way = back.datagrams * 3 <= forth.datagrams * 2
            && back.messages * WINDOW <= MOST_INTERJECTIONS * forth.datagrams;
        (is_heavy && is_one_way).then(|| self.busy / forth.datagrams)
    }
}

#[derive(Debug, Default)]
pub struct Naps {
    window: Option<Window>,
    /// `None` while no naps are due.
    datagram_time: Option<Duration>,
    empty_naps: u8,
}

impl Naps {
    /// Notes a turn that began at `start` and ended at `end`, and moved at least one datagram.
    #[inline]
    pub fn worked(&mut self, start: Instant, end: Instant, moved: [Moved; 2]) {
        if self.window.take_if(|window| start - window.end >= LONGEST_PAUSE).is_some() {
            self.datagram_time = None;
        }
        self.empty_naps = 0;
        let window = self.window.get_or_insert_with(|| Window::new(start));
        (window.end, window.busy, window.turns) =
            (end, window.busy + (end - start), window.turns + 1);
        for (direction, Moved { datagrams, bytes }) in window.directions.iter_mut().zip(moved) {
            direction.datagrams += u32::try_from(datagrams).unwrap_or(WINDOW);
            direction.messages += u32::from(bytes > datagrams * LARGEST_ACK);
        }
        // A conversation that follows a stream must not wait for a whole window.
        let [back, forth] = window.back_and_forth();
        if back.messages > 2 * MOST_INTERJECTIONS
            || back.datagrams >= 8 && back.datagrams == forth.datagrams
        {
            self.datagram_time = None;
        }
        if window.is_complete() {
            self.datagram_time = mem::replace(window, Window::new(end)).judge();
        }
    }

    /// After a turn with nothing to do: how long to sleep, deaf to wake-ups.
    #[inline]
    pub fn take(&mut self, is_flood: bool) -> Option<Duration> {
        let (batch, most_empty) =
            if is_flood { (FLOOD_BATCH, FLOOD_EMPTY_NAPS) } else { (BATCH, EMPTY_NAPS) };
        let length = self.datagram_time.filter(|_| self.empty_naps < most_empty)? * batch;
        self.empty_naps += 1;
        Some(length.min(LONGEST).saturating_sub(TIMER_SLACK).max(Duration::from_micros(1)))
    }

    /// Whether the traffic is heavy and goes one way.
    #[inline]
    pub fn are_due(&self) -> bool {
        self.datagram_time.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOTHING: Moved = Moved { datagrams: 0, bytes: 0 };
    const ACK: Moved = Moved { datagrams: 1, bytes: 56 };
    const SMALL: Moved = Moved { datagrams: 1, bytes: 150 };
    const SUPER_PACKET: Moved = Moved { datagrams: 32, bytes: 65_536 };

    /// Repeats a turn that takes `busy` microseconds in every `period`.
    fn after(moved: [Moved; 2], busy: u64, period: u64) -> Naps {
        let (mut naps, start) = (Naps::default(), Instant::now());
        for turn in 0..u64::from(WINDOW) {
            let at = |offset| start + Duration::from_micros(turn * period + offset);
            naps.worked(at(0), at(busy), moved);
        }
        naps
    }

    #[test]
    fn a_nap_is_as_long_as_a_batch_takes_on_this_processor() {
        let length =
            |moved, busy, period| after(moved, busy, period).take(false).unwrap() + TIMER_SLACK;
        assert_eq!(length([SUPER_PACKET, ACK], 60, 100), Duration::from_micros(90));
        assert_eq!(length([ACK, SUPER_PACKET], 900, 2000), LONGEST);
        assert_eq!(length([SMALL, NOTHING], 10, 40), Duration::from_micros(480));
    }

    #[test]
    fn light_traffic_and_conversations_get_no_naps() {
        let cases = [
            ("a trickle", [SMALL, NOTHING], 3, 100),
            ("a slow stream", [SUPER_PACKET, ACK], 40, 1000),
            ("tiny requests and replies", [ACK, ACK], 5, 10),
            ("requests for blocks", [SMALL, SUPER_PACKET], 40, 100),
        ];
        for (what, moved, busy, period) in cases {
            assert_eq!(after(moved, busy, period).take(false), None, "{what}");
        }
    }

    #[test]
    fn a_flood_gets_longer_naps_and_more_of_them() {
        let mut naps = after([SMALL, NOTHING], 10, 40);
        let lengths: Vec<_> = std::iter::from_fn(|| naps.take(true)).collect();
        assert_eq!(lengths, [Duration::from_micros(960) - TIMER_SLACK; 16]);
    }

    #[test]
    fn naps_outlast_a_short_pause_but_not_a_long_one_or_a_conversation() {
        let naps_after = |pause, turns: &[[Moved; 2]]| {
            let mut naps = after([SMALL, NOTHING], 2, 5);
            assert_eq!(std::iter::from_fn(|| naps.take(false)).count(), EMPTY_NAPS.into());
            let now = naps.window.as_ref().unwrap().end + pause;
            turns.iter().for_each(|&moved| naps.worked(now, now, moved));
            naps.take(false).is_some()
        };
        assert!(naps_after(LONGEST_PAUSE / 2, &[[SMALL, NOTHING]]));
        assert!(!naps_after(LONGEST_PAUSE, &[[SMALL, NOTHING]]));
        assert!(!naps_after(Duration::ZERO, &[[SMALL, SMALL]; 5]));
    }
}
