//! Timers by key, in the order of their deadlines.

use std::collections::BTreeSet;
use std::hash::Hash;
use std::time::Instant;

use foldhash::HashMap;

/// How many of one table's due items are handled before packets get their turn again.
pub const ITEMS_PER_TURN: usize = 32;

#[inline]
pub fn earliest<const N: usize>(deadlines: [Option<Instant>; N]) -> Option<Instant> {
    deadlines.into_iter().flatten().min()
}

#[derive(Debug)]
pub struct Deadlines<K> {
    by_key: HashMap<K, Instant>,
    in_order: BTreeSet<(Instant, K)>,
}

impl<K> Default for Deadlines<K> {
    fn default() -> Self {
        Self { by_key: HashMap::default(), in_order: BTreeSet::new() }
    }
}

impl<K: Copy + Hash + Ord> Deadlines<K> {
    pub fn len(&self) -> usize {
        self.by_key.len()
    }

    pub fn get(&self, key: K) -> Option<Instant> {
        self.by_key.get(&key).copied()
    }

    /// Starts the key's timer, or moves it.
    pub fn set(&mut self, key: K, deadline: Instant) {
        if let Some(old) = self.by_key.insert(key, deadline) {
            self.in_order.remove(&(old, key));
        }
        self.in_order.insert((deadline, key));
    }

    /// Moves each timer that would end after `deadline` to that time.
    pub fn shorten_all(&mut self, deadline: Instant) {
        self.by_key.values_mut().for_each(|own| *own = deadline.min(*own));
        self.in_order = self.by_key.iter().map(|(&key, &own)| (own, key)).collect();
    }

    pub fn remove(&mut self, key: K) {
        if let Some(old) = self.by_key.remove(&key) {
            self.in_order.remove(&(old, key));
        }
    }

    #[inline]
    pub fn next(&self) -> Option<Instant> {
        self.in_order.first().map(|&(deadline, _)| deadline)
    }

    /// Removes the key whose deadline is the earliest, if that has come.
    pub fn pop_due(&mut self, now: Instant) -> Option<K> {
        let &(_, key) = self.in_order.first().filter(|(deadline, _)| *deadline <= now)?;
        self.remove(key);
        Some(key)
    }
}
