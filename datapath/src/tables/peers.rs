//! Interfaces on the fabric, by the MAC that the host knows them as.

// Only the benchmark sees this from outside.
#![allow(missing_docs)]

use std::collections::VecDeque;
use std::net::IpAddr;
use std::time::{Duration, Instant};

use foldhash::{HashMap, HashSet};
use wire::{Gid, Guid, Lid, LinkAddr, Mac, Qpn};

use super::Route;
use crate::{Neighbour, PathOutcome, PathState, limits, macs};

/// The least time between two queries for one path.
const QUERY_INTERVAL: Duration = Duration::from_millis(500);

/// All that a completion tells of a sender.
pub type Source = (Lid, Qpn);

#[derive(Debug)]
pub struct Peer {
    pub address: LinkAddr,
    pub route: Route,
    heard_from: Option<Lid>,
    ip: Option<IpAddr>,
    /// Whether the path is to be asked for at its next use, from `next_query` on.
    stale: bool,
    next_query: Option<Instant>,
    querying: bool,
    /// Whether the host's last reachability probe is unanswered.
    probed: bool,
    /// Whether something was sent to it since eviction last passed it.
    used: bool,
}

impl Peer {
    pub fn is_querying(&self) -> bool {
        self.querying
    }

    /// Notes a send, and says whether the path should be asked for.
    #[inline]
    pub fn use_path(&mut self, now: Instant) -> bool {
        self.used = true;
        self.stale && !self.querying && self.next_query.is_none_or(|next| now >= next)
    }

    pub fn start_query(&mut self) {
        (self.stale, self.querying) = (false, true);
    }

    pub fn end_query(&mut self, now: Instant, outcome: PathOutcome) {
        self.querying = false;
        self.next_query = Some(now + QUERY_INTERVAL);
        self.stale |= !matches!(outcome, PathOutcome::Found(_));
        match outcome {
            PathOutcome::Found(vector) => self.route.set(Some(vector)),
            PathOutcome::Refused => self.route.set(None),
            PathOutcome::Unanswered => {}
        }
    }

    /// Notes that the host is checking on the peer. A second probe in a row casts doubt on the
    /// path: the peer's LID may have changed.
    pub fn probe(&mut self) {
        self.stale |= self.probed;
        self.probed = true;
    }

    fn refresh(&mut self) {
        (self.stale, self.next_query) = (true, None);
    }

    fn forget_path(&mut self) {
        self.route.set(None);
        self.refresh();
    }

    fn path_state(&self) -> PathState {
        match (self.route.is_known(), self.querying, self.next_query) {
            (true, false, _) => PathState::Resolved,
            (true, true, _) => PathState::Refreshing,
            (false, true, _) => PathState::Resolving,
            (false, false, Some(_)) => PathState::Failed,
            (false, false, None) => PathState::Unused,
        }
    }
}

#[derive(Debug)]
pub struct Peers {
    by_mac: HashMap<Mac, Peer>,
    by_source: HashMap<Source, Mac>,
    newest_by_port: HashMap<Guid, Mac>,
    /// Peers not heard since their port got a newer QP, and so most likely dead.
    superseded: HashSet<Mac>,
    /// Every MAC, the next to be considered for eviction first.
    clock: VecDeque<Mac>,
    capacity: usize,
    evicted: u64,
}

impl Default for Peers {
    fn default() -> Self {
        Self::with_capacity(limits::PEERS)
    }
}

impl Peers {
    fn with_capacity(capacity: usize) -> Self {
        let (by_mac, by_source, newest_by_port, superseded, clock) = Default::default();
        Self { by_mac, by_source, newest_by_port, superseded, clock, capacity, evicted: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.by_mac.len()
    }

    pub fn evicted(&self) -> u64 {
        self.evicted
    }

    pub fn get(&self, mac: Mac) -> Option<&Peer> {
        self.by_mac.get(&mac)
    }

    #[inline]
    pub fn get_mut(&mut self, mac: Mac) -> Option<&mut Peer> {
        self.by_mac.get_mut(&mac)
    }

    #[inline]
    pub fn mac_of_source(&self, source: Source) -> Option<Mac> {
        self.by_source.get(&source).copied()
    }

    pub fn mac_of(&self, address: LinkAddr) -> Option<Mac> {
        let identity = |address: LinkAddr| (address.gid.guid(), address.qpn);
        macs::peer_candidates(address).find(|&mac| {
            self.get(mac).is_some_and(|peer| identity(peer.address) == identity(address))
        })
    }

    /// The peer's MAC, which it is given if it is new. `None` if all its candidates are taken.
    pub fn learn(&mut self, address: LinkAddr, ip: Option<IpAddr>) -> Option<Mac> {
        let mac = self.mac_of(address).or_else(|| self.insert(address))?;
        let peer = self.by_mac.get_mut(&mac)?;
        if peer.address != address {
            peer.address = address;
            peer.stale = true;
        }
        peer.ip = ip.or(peer.ip);
        Some(mac)
    }

    fn insert(&mut self, address: LinkAddr) -> Option<Mac> {
        let mac = macs::peer_candidates(address).find(|mac| !self.by_mac.contains_key(mac))?;
        if self.len() >= self.capacity {
            self.evict();
        }
        let peer = Peer {
            address,
            route: Route::default(),
            heard_from: None,
            ip: None,
            stale: true,
            next_query: None,
            querying: false,
            probed: false,
            used: false,
        };
        self.by_mac.insert(mac, peer);
        self.clock.push_back(mac);
        self.superseded.extend(self.newest_by_port.insert(address.gid.guid(), mac));
        Some(mac)
    }

    /// Second chance: a peer that was sent to since the last round stays for another.
    fn evict(&mut self) {
        while let Some(mac) = self.clock.pop_front() {
            if self.get_mut(mac).is_some_and(|peer| std::mem::take(&mut peer.used)) {
                self.clock.push_back(mac);
                continue;
            }
            self.forget_source(mac);
            let port = self.by_mac.remove(&mac).map(|peer| peer.address.gid.guid());
            if let Some(port) = port.filter(|port| self.newest_by_port.get(port) == Some(&mac)) {
                self.newest_by_port.remove(&port);
            }
            self.superseded.remove(&mac);
            self.evicted += 1;
            return;
        }
    }

    fn forget_source(&mut self, mac: Mac) {
        let source = self.get(mac).and_then(|peer| Some((peer.heard_from?, peer.address.qpn)));
        if let Some(source) = source.filter(|&source| self.mac_of_source(source) == Some(mac)) {
            self.by_source.remove(&source);
        }
    }

    /// Notes that the peer itself sent ARP or neighbour discovery from `lid`.
    pub fn hear(&mut self, mac: Mac, lid: Lid) {
        self.forget_source(mac);
        let Some(peer) = self.by_mac.get_mut(&mac) else { return };
        self.superseded.remove(&mac);
        peer.probed = false;
        // A port may have several LIDs, so only one that is new to us says that it has moved.
        let is_new = peer.heard_from.replace(lid) != Some(lid);
        peer.stale |= is_new && peer.route.dlid().is_some_and(|dlid| dlid != lid);
        self.by_source.insert((lid, peer.address.qpn), mac);
    }

    /// Frees the address handles of superseded peers that nothing was sent to since the last call.
    pub fn release_superseded(&mut self) {
        for mac in &self.superseded {
            if let Some(peer) = self.by_mac.get_mut(mac)
                && !std::mem::take(&mut peer.used)
            {
                peer.forget_path();
            }
        }
    }

    pub fn refresh_paths(&mut self) {
        self.by_mac.values_mut().for_each(Peer::refresh);
    }

    pub fn forget_paths(&mut self) {
        self.by_mac.values_mut().for_each(Peer::forget_path);
    }

    /// Follows a change of the subnet's prefix, which moves every port on it alike.
    pub fn change_prefix(&mut self, old: u64, new: u64) {
        for peer in self.by_mac.values_mut().filter(|peer| peer.address.gid.prefix() == old) {
            peer.address.gid = Gid::new(new, peer.address.gid.guid());
        }
    }

    pub fn list(&self) -> impl Iterator<Item = Neighbour> {
        self.by_mac.iter().map(|(&mac, peer)| Neighbour::Peer {
            mac,
            qpn: peer.address.qpn,
            gid: peer.address.gid,
            lid: peer.route.dlid().or(peer.heard_from),
            ip: peer.ip,
            path: peer.path_state(),
        })
    }
}

#[cfg(test)]
mod tests {
    use wire::AddressVector;

    use super::*;

    fn address(port: u64) -> LinkAddr {
        LinkAddr { qpn: Qpn(0x48), gid: Gid::new(Gid::DEFAULT_PREFIX, Guid(port)) }
    }

    #[test]
    fn a_flood_of_senders_does_not_evict_a_peer_in_use() {
        let mut peers = Peers::with_capacity(8);
        let in_use = peers.learn(address(1), None).unwrap();
        for port in 2..1000 {
            peers.get_mut(in_use).unwrap().use_path(Instant::now());
            let mac = peers.learn(address(port), None).unwrap();
            peers.hear(mac, Lid(port as u16));
        }
        assert_eq!(peers.mac_of(address(1)), Some(in_use));
        assert_eq!((peers.len(), peers.by_source.len(), peers.evicted()), (8, 7, 991));
    }

    #[test]
    fn a_peer_whose_mac_is_taken_gets_the_next() {
        let mut peers = Peers::default();
        let first = peers.learn(address(1), None).unwrap();
        peers.get_mut(first).unwrap().address = address(2);
        let second = peers.learn(address(1), None).unwrap();
        assert_ne!(second, first);
        assert_eq!(peers.mac_of(address(1)), Some(second));
    }

    #[test]
    fn a_ports_older_qp_keeps_its_path_only_while_it_is_used_or_heard() {
        for (is_heard, keeps_path) in [(false, false), (true, true)] {
            let (mut peers, now) = (Peers::default(), Instant::now());
            let older = peers.learn(address(1), None).unwrap();
            peers.get_mut(older).unwrap().route.set(Some(AddressVector::default()));
            peers.learn(LinkAddr { qpn: Qpn(0x49), ..address(1) }, None);
            peers.get_mut(older).unwrap().use_path(now);
            peers.release_superseded();
            assert!(peers.get(older).unwrap().route.is_known());
            if is_heard {
                peers.hear(older, Lid(4));
            }
            peers.release_superseded();
            assert_eq!(peers.get(older).unwrap().route.is_known(), keeps_path);
        }
    }

    #[test]
    fn only_a_new_lid_casts_doubt_on_a_path() {
        let mut peers = Peers::default();
        let mut now = Instant::now();
        let mac = peers.learn(address(1), None).unwrap();
        let path = PathOutcome::Found(AddressVector { dlid: Lid(4), ..Default::default() });
        for (heard, doubted) in [(4, false), (5, true), (5, false)] {
            let peer = peers.get_mut(mac).unwrap();
            peer.start_query();
            peer.end_query(now, path);
            now += QUERY_INTERVAL;
            peers.hear(mac, Lid(heard));
            assert_eq!(peers.get_mut(mac).unwrap().use_path(now), doubted, "LID {heard}");
        }
    }
}
