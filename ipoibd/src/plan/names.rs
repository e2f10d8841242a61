//! The addresses of the host names in the settings, and when to ask for each again.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::{Duration, Instant};

use crate::config::template::HostName;
use crate::diagnosis::Diagnosis;

/// Each lookup holds a thread for as long as the resolver takes.
const MOST_LOOKUPS: usize = 16;
const FIRST_RETRY: Duration = Duration::from_secs(1);
const SLOWEST_RETRY: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default)]
struct Entry {
    /// Kept when a later lookup fails, because the name server may lie behind this very address.
    address: Option<IpAddr>,
    fault: Option<Diagnosis>,
    due: Option<Instant>,
    retry: Duration,
    /// Whether a lookup has ended that began after the last [`Names::refresh`].
    is_fresh: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Names {
    entries: BTreeMap<HostName, Entry>,
    in_flight: BTreeSet<HostName>,
}

impl Names {
    /// Starts from an earlier run's answers, and asks for each again.
    pub fn remembering(now: Instant, known: impl IntoIterator<Item = (HostName, IpAddr)>) -> Self {
        let entry = |address| Entry { address: Some(address), due: Some(now), ..Entry::default() };
        let entries = known.into_iter().map(|(name, address)| (name, entry(address))).collect();
        Self { entries, in_flight: BTreeSet::new() }
    }

    /// Forgets every name but these.
    pub fn want(&mut self, now: Instant, wanted: BTreeSet<HostName>) {
        self.entries.retain(|name, _| wanted.contains(name));
        for name in wanted {
            self.entries.entry(name).or_insert(Entry { due: Some(now), ..Entry::default() });
        }
    }

    /// Asks for every name again.
    pub fn refresh(&mut self, now: Instant) {
        for entry in self.entries.values_mut() {
            (entry.due, entry.retry, entry.is_fresh) = (Some(now), Duration::ZERO, false);
        }
    }

    /// The next name to look up. Its outcome must be given to [`Names::handle_answer`].
    pub fn poll_lookup(&mut self, now: Instant) -> Option<HostName> {
        if self.in_flight.len() >= MOST_LOOKUPS {
            return None;
        }
        let idle = self.entries.iter_mut().filter(|(name, _)| !self.in_flight.contains(name));
        let due = idle.filter(|(_, entry)| entry.due.is_some_and(|due| due <= now));
        let (name, entry) = due.min_by_key(|(_, entry)| entry.due)?;
        entry.due = None;
        self.in_flight.insert(name.clone());
        Some(name.clone())
    }

    pub fn handle_answer(
        &mut self,
        now: Instant,
        name: &HostName,
        answer: Result<IpAddr, Diagnosis>,
    ) {
        self.in_flight.remove(name);
        let Some(entry) = self.entries.get_mut(name) else { return };
        entry.is_fresh = entry.due.is_none();
        match answer {
            Ok(address) => (entry.address, entry.fault) = (Some(address), None),
            Err(fault) => {
                entry.fault = Some(fault);
                entry.retry = (entry.retry * 2).clamp(FIRST_RETRY, SLOWEST_RETRY);
                entry.due.get_or_insert(now + entry.retry);
            }
        }
    }

    pub fn address(&self, name: &HostName) -> Option<IpAddr> {
        self.entries.get(name)?.address
    }

    /// Why the name's last lookup failed.
    pub fn fault(&self, name: &HostName) -> Option<&Diagnosis> {
        self.entries.get(name)?.fault.as_ref()
    }

    /// Whether every name has been tried since it was wanted or refreshed.
    pub fn are_fresh(&self) -> bool {
        self.entries.values().all(|entry| entry.is_fresh)
    }

    pub fn known(&self) -> impl Iterator<Item = (&HostName, IpAddr)> {
        self.entries.iter().filter_map(|(name, entry)| Some((name, entry.address?)))
    }
}
