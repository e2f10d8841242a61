//! Whether the traffic is a flood: heavy, in one direction, and never answered.
//!
//! Nothing slows a flood down. A worker that runs ahead of every process then fills the
//! receiver's socket while the receiver waits for a core, and the datagrams are lost there. So it
//! gives up its priority for the time, as a kernel driver does when it defers to `ksoftirqd`.

use std::time::{Duration, Instant};

/// A flood is confirmed after so many datagrams. TCP is acknowledged long before.
const UNANSWERED: u64 = 1024;
/// It is over this long after it was last confirmed.
const LONGEST_UNCONFIRMED: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub struct Flood {
    /// For each direction, the datagrams since the other one had any, or since the last verdict.
    unanswered: [u64; 2],
    /// The direction of the last verdict, and when that expires.
    confirmed: Option<(usize, Instant)>,
}

impl Flood {
    /// Notes the datagrams that a turn moved in each direction.
    #[inline]
    pub fn worked(&mut self, now: Instant, datagrams: [u64; 2], is_heavy: bool) {
        for (direction, [forth, back]) in
            [datagrams, [datagrams[1], datagrams[0]]].into_iter().enumerate()
        {
            let unanswered = &mut self.unanswered[direction];
            *unanswered = if back > 0 { 0 } else { *unanswered + forth };
            self.confirmed.take_if(|(flooding, _)| *flooding == direction && back > 0);
            if *unanswered >= UNANSWERED {
                *unanswered = 0;
                // A worker that has waited for its core may take a flood for light traffic.
                if is_heavy {
                    self.confirmed = Some((direction, now + LONGEST_UNCONFIRMED));
                }
            }
        }
    }

    /// How much longer the flood lasts if nothing more comes, or `None` if there is none.
    #[inline]
    pub fn remaining(&self, now: Instant) -> Option<Duration> {
        self.confirmed.filter(|&(_, end)| now < end).map(|(_, end)| end - now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::machines::clock::at;

    const OUT: [u64; 2] = [64, 0];
    const IN: [u64; 2] = [0, 64];

    fn after(turns: &[[u64; 2]], is_heavy: bool) -> Flood {
        let mut flood = Flood::default();
        turns.iter().for_each(|&turn| flood.worked(at(0), turn, is_heavy));
        flood
    }

    #[test]
    fn only_heavy_traffic_that_goes_unanswered_is_a_flood() {
        let stream = [[OUT; 15].as_slice(), &[[0, 1]]].concat().repeat(8);
        let cases = [
            ("out", after(&[OUT; 16], true), true),
            ("in", after(&[IN; 16], true), true),
            ("a burst", after(&[OUT; 15], true), false),
            ("a trickle", after(&[OUT; 64], false), false),
            ("an acknowledged stream", after(&stream, true), false),
            ("both ways at once", after(&[[64, 64]; 64], true), false),
        ];
        for (what, flood, expected) in cases {
            assert_eq!(flood.remaining(at(0)).is_some(), expected, "{what}");
        }
    }

    #[test]
    fn one_datagram_the_other_way_ends_it() {
        for (forth, back) in [(OUT, [0, 1]), (IN, [1, 0]), (OUT, [64, 1])] {
            let mut flood = after(&[forth; 16], true);
            flood.worked(at(1), back, true);
            assert_eq!(flood.remaining(at(1)), None);
        }
    }

    #[test]
    fn it_ends_by_itself_unless_it_goes_on() {
        let mut flood = after(&[IN; 16], true);
        let remaining = |flood: &Flood, ms| flood.remaining(at(ms)).map(|time| time.as_millis());
        assert_eq!([50, 250].map(|ms| remaining(&flood, ms)), [Some(200), None]);
        flood.worked(at(200), [0, UNANSWERED], true);
        flood.worked(at(240), [0, UNANSWERED], false);
        assert_eq!(remaining(&flood, 250), Some(200));
    }
}
