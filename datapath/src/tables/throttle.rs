//! Keeps traffic from provoking a flood of searches.

use std::hash::Hash;

use foldhash::HashSet;

use crate::limits;

/// Admits each key once, and only so many keys, until it is reset.
#[derive(Debug)]
pub struct Throttle<K>(HashSet<K>);

impl<K> Default for Throttle<K> {
    fn default() -> Self {
        Self(HashSet::default())
    }
}

impl<K: Eq + Hash> Throttle<K> {
    pub fn admit(&mut self, key: K) -> bool {
        self.0.len() < limits::SEARCHES_PER_SECOND && self.0.insert(key)
    }

    pub fn reset(&mut self) {
        self.0.clear();
    }
}
