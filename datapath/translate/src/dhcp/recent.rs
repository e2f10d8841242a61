//! A bounded map whose entries expire.

use std::collections::HashMap;
use std::hash::Hash;
use std::mem;
use std::time::{Duration, Instant};

/// Clients ask again within 64 seconds (RFC 2131, 4.1), which renews the entry.
const LIFETIME: Duration = Duration::from_secs(120);
const GENERATION_LEN: usize = 2048;

/// Keeps two generations. When the young one fills, the old one goes whole, so a flood costs
/// no search for the oldest entry.
#[derive(Debug)]
pub struct Recent<K, V> {
    young: HashMap<K, (Instant, V)>,
    old: HashMap<K, (Instant, V)>,
}

impl<K, V> Default for Recent<K, V> {
    fn default() -> Self {
        Self { young: HashMap::new(), old: HashMap::new() }
    }
}

impl<K: Eq + Hash, V> Recent<K, V> {
    pub fn get(&self, now: Instant, key: &K) -> Option<&V> {
        let (inserted, value) = self.young.get(key).or_else(|| self.old.get(key))?;
        (now.saturating_duration_since(*inserted) < LIFETIME).then_some(value)
    }

    pub fn insert(&mut self, now: Instant, key: K, value: V) {
        if self.young.len() == GENERATION_LEN {
            mem::swap(&mut self.young, &mut self.old);
            self.young.clear();
        }
        self.young.insert(key, (now, value));
    }
}
