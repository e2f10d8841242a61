//! Keeps the forwarder's timers to a third of a worker's time.
//!
//! The forwarder's timers send bursts at fixed intervals. On a slow processor the next burst is due
//! before the last has ended, and a worker that never sleeps keeps every ordinary process from its
//! core.

use std::time::{Duration, Instant};

const REST_FACTOR: u32 = 2;
/// A run that took very long was probably preempted, and must not hold up the timers as long again.
const LONGEST_REST: Duration = Duration::from_millis(100);

#[derive(Debug, Default)]
pub struct DutyCycle {
    rests_until: Option<Instant>,
}

impl DutyCycle {
    pub fn note_run(&mut self, start: Instant, end: Instant) {
        self.rests_until = Some(end + ((end - start) * REST_FACTOR).min(LONGEST_REST));
    }

    /// When work that is due at `deadline` may run.
    #[inline]
    pub fn defer(&self, deadline: Option<Instant>) -> Option<Instant> {
        deadline.map(|due| self.rests_until.map_or(due, |rested| rested.max(due)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::at;

    /// The starts of four bursts that each take `cost` ms, and want to be 10 ms apart.
    fn starts(cost: u64) -> [u128; 4] {
        let (mut duty_cycle, mut due) = (DutyCycle::default(), at(0));
        [(); 4].map(|()| {
            let start = duty_cycle.defer(Some(due)).unwrap();
            duty_cycle.note_run(start, start + Duration::from_millis(cost));
            due = start + Duration::from_millis(10);
            (start - at(0)).as_millis()
        })
    }

    #[test]
    fn cheap_bursts_keep_their_pace() {
        assert_eq!(starts(3), [0, 10, 20, 30]);
    }

    #[test]
    fn costly_bursts_get_a_third_of_the_time() {
        assert_eq!(starts(20), [0, 60, 120, 180]);
    }

    #[test]
    fn a_preempted_burst_delays_the_next_only_briefly() {
        assert_eq!(starts(1000), [0, 1100, 2200, 3300]);
    }

    #[test]
    fn a_rest_sets_no_timer_of_its_own() {
        let mut duty_cycle = DutyCycle::default();
        duty_cycle.note_run(at(0), at(20));
        assert_eq!(duty_cycle.defer(None), None);
    }
}
