//! What the node does when time passes, rather than when a packet comes.

use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use fabric::QueuePair;
use translate::membership::Interest;
use wire::Mac;
use wire::ipoib::ALL_NODES;

use super::{Fate, Node};
use crate::tables::Listeners;
use crate::{DropReason, Link, Report, limits};

const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// The pace of errands, which lets a burst of them share one report.
const ERRAND_INTERVAL: Duration = Duration::from_millis(10);

/// A switch learns of our join only after the SA has confirmed it, so a DAD probe waits longer.
const DAD_SETTLE: Duration = Duration::from_millis(50);
/// The prober gives the address a second; a probe that is any later finds nothing in time.
const DAD_PATIENCE: Duration = Duration::from_millis(800);

const EXTRA_QUERIES: u8 = 3;

struct DadProbe {
    since: Instant,
    group: Ipv6Addr,
    frame: Vec<u8>,
}

pub struct Agenda {
    next_sweep: Instant,
    next_guest_check: Instant,
    /// How many of the next sweeps query the guests.
    extra_queries: u8,
    next_errands: Option<Instant>,
    dad_probes: Vec<DadProbe>,
    stale_macs: Vec<Mac>,
    host_groups_changed: bool,
}

impl Agenda {
    pub fn new(now: Instant) -> Self {
        Self {
            next_sweep: now + SWEEP_INTERVAL,
            next_guest_check: now + Listeners::QUERY_INTERVAL,
            extra_queries: 0,
            next_errands: None,
            dad_probes: Vec::new(),
            stale_macs: Vec::new(),
            host_groups_changed: false,
        }
    }

    pub fn plan_errands(&mut self, now: Instant) {
        self.next_errands.get_or_insert(now + ERRAND_INTERVAL);
    }
}

impl Node {
    #[inline]
    pub fn next_upkeep(&self) -> Instant {
        self.agenda.next_errands.unwrap_or(self.agenda.next_sweep).min(self.agenda.next_sweep)
    }

    #[cold]
    pub fn keep_up(&mut self, queue_pair: Option<&mut QueuePair>) {
        if self.agenda.next_errands.take_if(|due| *due <= self.now).is_some() {
            self.run_errands();
        }
        if self.agenda.next_sweep <= self.now {
            self.agenda.next_sweep = self.now + SWEEP_INTERVAL;
            self.sweep();
            if let Some(queue_pair) = queue_pair {
                queue_pair.destroy_dropped_addresses();
                self.router.groups.prepare_routes(queue_pair);
            }
        }
    }

    fn sweep(&mut self) {
        self.waiting.expire(self.now, &mut self.ledger.counters);
        self.ledger.dismiss_finished_observers();
        self.router.peers.release_superseded();
        self.sought_peers.reset();
        self.sought_guests.reset();
        for mgid in self.router.groups.take_idle(self.now) {
            (self.report)(Report::GroupIdle(mgid));
        }
        for group in self.listeners.take_expired(self.now) {
            (self.report)(Report::GuestLeft(group));
        }
        if let Some(left) = self.agenda.extra_queries.checked_sub(1) {
            self.agenda.extra_queries = left;
            self.query_listeners(None);
        }
        if self.agenda.next_guest_check <= self.now {
            self.agenda.next_guest_check = self.now + Listeners::QUERY_INTERVAL;
            self.check_on_guests();
        }
    }

    fn run_errands(&mut self) {
        if std::mem::take(&mut self.agenda.host_groups_changed) {
            self.report(Report::HostGroupsChanged);
        }
        if !self.agenda.stale_macs.is_empty() {
            (self.report)(Report::StaleMacs(std::mem::take(&mut self.agenda.stale_macs)));
        }
        self.release_dad_probes();
        self.send_announcements();
        if !self.announcements.is_empty() || !self.agenda.dad_probes.is_empty() {
            self.agenda.plan_errands(self.now);
        }
    }

    /// Queries the guests at the next few sweeps. Now would be too soon: carrier is not on yet,
    /// and a bridge takes up to a second more to open its port.
    pub(super) fn seek_listeners(&mut self) {
        self.agenda.extra_queries = EXTRA_QUERIES;
    }

    pub(super) fn note_stale(&mut self, mac: Mac) {
        self.agenda.stale_macs.push(mac);
        self.agenda.plan_errands(self.now);
    }

    pub(super) fn note_host_groups_changed(&mut self) {
        self.agenda.host_groups_changed = true;
        self.agenda.plan_errands(self.now);
    }

    /// Keeps a DAD probe until we can hear both a rival's probe and a holder's defence.
    pub(super) fn defer_dad_probe(&mut self, prober: Mac, group: Ipv6Addr, frame: &[u8]) -> Fate {
        let largest = self.link.map_or(0, |link| super::PACKET_START + link.mtu);
        if frame.len() > largest {
            return Err(DropReason::TxOverMtu);
        }
        if self.agenda.dad_probes.len() >= limits::WAITING_DAD_PROBES {
            return Err(DropReason::TxBacklogFull);
        }
        self.note_interest(prober, group.into(), Interest::Listening);
        self.agenda.dad_probes.push(DadProbe { since: self.now, group, frame: frame.to_vec() });
        self.agenda.plan_errands(self.now);
        Ok(())
    }

    fn release_dad_probes(&mut self) {
        let mut probes = std::mem::take(&mut self.agenda.dad_probes);
        let is_due = |probe: &mut DadProbe| {
            self.now - probe.since >= DAD_PATIENCE
                || self.link.is_none_or(|link| {
                    self.hears(&link, probe.group) && self.hears(&link, ALL_NODES)
                })
        };
        for probe in probes.extract_if(.., is_due).collect::<Vec<_>>() {
            self.send_own_frame(probe.frame);
        }
        self.agenda.dad_probes = probes;
    }

    fn hears(&self, link: &Link, group: Ipv6Addr) -> bool {
        let since = self.router.groups.attached_since(link.partition.group(group.into()));
        since.is_some_and(|since| self.now - since >= DAD_SETTLE)
    }
}
