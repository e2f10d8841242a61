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
    retry: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct Names {
    entries: BTreeMap<HostName, Entry>,
    /// The lookups to come. A name that is in flight is not among them.
    queue: BTreeSet<(Instant, HostName)>,
    /// Each with whether [`Names::refresh`] has come since it began, so that it must be repeated.
    in_flight: BTreeMap<HostName, bool>,
    /// The names that have not been tried since they were wanted or refreshed.
    untried: BTreeSet<HostName>,
}

impl Names {
    /// Starts from an earlier run's answers, and asks for each again.
    pub fn remembering(now: Instant, known: impl IntoIterator<Item = (HostName, IpAddr)>) -> Self {
        let entry = |address| Entry { address: Some(address), ..Entry::default() };
        let entries = known.into_iter().map(|(name, address)| (name, entry(address))).collect();
        let mut names = Self { entries, ..Self::default() };
        names.refresh(now);
        names
    }

    /// Forgets every name but these.
    pub fn want(&mut self, now: Instant, wanted: &BTreeSet<HostName>) {
        self.entries.retain(|name, _| wanted.contains(name));
        self.queue.retain(|(_, name)| wanted.contains(name));
        self.untried.retain(|name| wanted.contains(name));
        for name in wanted {
            if !self.entries.contains_key(name) {
                self.entries.insert(name.clone(), Entry::default());
                self.ask_again(now, name.clone());
            }
        }
    }

    /// Asks for every name again.
    pub fn refresh(&mut self, now: Instant) {
        self.queue.clear();
        self.entries.values_mut().for_each(|entry| entry.retry = Duration::ZERO);
        for name in self.entries.keys().cloned().collect::<Vec<_>>() {
            self.ask_again(now, name);
        }
    }

    fn ask_again(&mut self, now: Instant, name: HostName) {
        self.untried.insert(name.clone());
        match self.in_flight.get_mut(&name) {
            Some(is_outdated) => *is_outdated = true,
            None => _ = self.queue.insert((now, name)),
        }
    }

    /// The next name to look up. Its outcome must be given to [`Names::handle_answer`].
    pub fn poll_lookup(&mut self, now: Instant) -> Option<HostName> {
        self.queue.first().filter(|(due, _)| *due <= now && self.in_flight.len() < MOST_LOOKUPS)?;
        let (_, name) = self.queue.pop_first()?;
        self.in_flight.insert(name.clone(), false);
        Some(name)
    }

    /// Returns whether the answer differs from the last one.
    pub fn handle_answer(
        &mut self,
        now: Instant,
        name: &HostName,
        answer: Result<IpAddr, Diagnosis>,
    ) -> bool {
        let is_outdated = self.in_flight.remove(name) == Some(true);
        let Some(entry) = self.entries.get_mut(name) else { return false };
        let earlier = entry.fault.take().map(Err).or(entry.address.map(Ok));
        let is_news = earlier.as_ref() != Some(&answer);
        match answer {
            Ok(address) => entry.address = Some(address),
            Err(fault) => entry.fault = Some(fault),
        }
        if is_outdated {
            self.queue.insert((now, name.clone()));
            return is_news;
        }
        self.untried.remove(name);
        if entry.fault.is_some() {
            entry.retry = (entry.retry * 2).clamp(FIRST_RETRY, SLOWEST_RETRY);
            self.queue.insert((now + entry.retry, name.clone()));
        }
        is_news
    }

    pub fn address(&self, name: &HostName) -> Option<IpAddr> {
        self.entries.get(name)?.address
    }

    /// Why the name's last lookup failed.
    pub fn fault(&self, name: &HostName) -> Option<&Diagnosis> {
        self.entries.get(name)?.fault.as_ref()
    }

    /// Whether every name has been tried since it was wanted or refreshed.
    pub fn are_tried(&self) -> bool {
        self.untried.is_empty()
    }

    pub fn is_asking(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Whether no lookup is running or to come.
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty() && self.in_flight.is_empty()
    }

    pub fn known(&self) -> impl Iterator<Item = (&HostName, IpAddr)> {
        self.entries.iter().filter_map(|(name, entry)| Some((name, entry.address?)))
    }
}
