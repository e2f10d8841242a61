//! Keeps traffic from provoking a flood of requests.

use std::hash::Hash;
use std::time::{Duration, Instant};

use foldhash::HashSet;

use crate::limits;

/// Admits each key once a second, and only so many keys.
#[derive(Debug)]
pub struct Throttle<K> {
    admitted: HashSet<K>,
    until: Option<Instant>,
}

impl<K> Default for Throttle<K> {
    fn default() -> Self {
        Self { admitted: HashSet::default(), until: None }
    }
}

impl<K: Eq + Hash> Throttle<K> {
    pub fn admit(&mut self, now: Instant, key: K) -> bool {
        if self.until.is_none_or(|until| now >= until) {
            self.admitted.clear();
            self.until = Some(now + Duration::from_secs(1));
        }
        self.admitted.len() < limits::SEARCHES_PER_SECOND && self.admitted.insert(key)
    }

    /// Admits `key` unless it is a repeat. A full table is emptied, so a flood keeps no key out.
    pub fn admit_new(&mut self, now: Instant, key: K) -> bool {
        self.until.take_if(|_| self.admitted.len() >= limits::SEARCHES_PER_SECOND);
        self.admit(now, key)
    }

    pub fn forget(&mut self, key: &K) {
        self.admitted.remove(key);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::at;

    #[test]
    fn each_second_admits_a_key_once_and_256_keys_in_all() {
        let mut throttle = Throttle::default();
        assert!(throttle.admit(at(0), 0) && !throttle.admit(at(999), 0));
        assert_eq!((0..1000).filter(|&key| throttle.admit(at(1000), key)).count(), 256);
    }
}
