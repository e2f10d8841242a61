//! Interfaces on the fabric, by the MAC that the host knows them as.

// Only the benchmark sees this from outside.
#![allow(missing_docs)]

#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use wire::{AddressVector, Gid, Guid, Lid, LinkAddr, Mac, Qpn};

use super::path::Path;
use crate::forwarder::deadlines::Deadlines;
use crate::{Neighbour, NeighbourKind, limits, macs};

/// A superseded QP's address handle is freed once nothing was sent to it for this long.
const RELEASE_AFTER: Duration = Duration::from_secs(2);
/// A superseded QP that has kept its addresses is listed for this long.
const LISTED_FOR: Duration = Duration::from_secs(60);

/// A sender's LID and QPN, which is all that a completion without a GRH gives.
pub type Source = (Lid, Qpn);

#[derive(Debug)]
pub struct Peer {
    pub mac: Mac,
    pub address: LinkAddr,
    /// The first byte of its link-layer address, which is echoed as it came (RFC 4391, 9.1.1).
    pub flags: u8,
    pub path: Path,
    /// The addresses that it claimed last, newest first.
    ips: [Option<IpAddr>; limits::PEER_ADDRESSES],
    /// The QP that sends for it, which for another ipoibd's guest is not its own.
    heard_from: Option<Source>,
    /// The path to its port's previous QP, which serves until the SA answers.
    inherited: Option<AddressVector>,
    last_heard: Instant,
    /// Set when its port shows a newer QP, and cleared when this one is heard again. This QP is
    /// then probably gone, though a port can have two interfaces. From this time on it is not
    /// listed.
    superseded: Option<Instant>,
    /// Whether the host's last reachability probe is unanswered.
    is_probed: bool,
    /// Whether something was sent to it since eviction last passed it, or its timer last ran.
    is_used: bool,
}

impl Peer {
    /// Notes that the host is probing the peer's reachability. A second probe in a row marks the
    /// path as stale, because the peer's LID may have changed.
    pub fn note_probe(&mut self) {
        if std::mem::replace(&mut self.is_probed, true) {
            self.path.mark_stale();
        }
    }

    #[inline]
    pub fn has_claimed(&self, ip: IpAddr) -> bool {
        self.ips.contains(&Some(ip))
    }

    fn entry(&self, now: Instant) -> Neighbour {
        let lid = self.path.dlid().or(self.heard_from.map(|(lid, _)| lid));
        let kind = NeighbourKind::Peer { address: self.address, lid, path: self.path.state() };
        let ips = self.ips.into_iter().flatten().collect();
        Neighbour { mac: self.mac, kind, silence: now - self.last_heard, ips }
    }
}

/// Every map gives an index of `slots`.
#[derive(Debug, Default)]
pub struct Peers {
    slots: Vec<Peer>,
    by_mac: HashMap<Mac, usize>,
    by_source: HashMap<Source, usize>,
    by_ip: HashMap<IpAddr, usize>,
    newest_by_port: HashMap<Guid, usize>,
    /// Each port's newest QP of those that send for themselves.
    sender_by_port: HashMap<Guid, usize>,
    /// Whether any QP has been seen to send for another.
    knows_guests: bool,
    /// When to check whether a superseded peer still needs its address handle.
    releases: Deadlines<usize>,
    /// The next slot to be considered for eviction.
    hand: usize,
    evicted: u64,
}

impl Peers {
    pub(crate) fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn evicted(&self) -> u64 {
        self.evicted
    }

    #[inline]
    pub fn get(&self, mac: Mac) -> Option<&Peer> {
        self.by_mac.get(&mac).map(|&slot| &self.slots[slot])
    }

    pub fn get_mut(&mut self, mac: Mac) -> Option<&mut Peer> {
        self.by_mac.get(&mac).map(|&slot| &mut self.slots[slot])
    }

    /// Looks a peer up in order to send to it.
    #[inline]
    pub fn destination(&mut self, now: Instant, mac: Mac) -> Option<&mut Peer> {
        let slot = *self.by_mac.get(&mac)?;
        let peer = &mut self.slots[slot];
        peer.is_used = true;
        if peer.superseded.is_some() && self.releases.get(slot).is_none() {
            self.releases.set(slot, now + RELEASE_AFTER);
        }
        Some(peer)
    }

    /// Looks a datagram's sender up, and notes that it is alive. One QP may send for many peers,
    /// which only their IP addresses tell apart.
    #[inline]
    pub fn sender(&mut self, now: Instant, source: Source, ip: IpAddr) -> Option<Mac> {
        let claimant = self.knows_guests.then(|| self.by_ip.get(&ip)).flatten();
        let claimant = claimant.filter(|&&slot| self.slots[slot].heard_from == Some(source));
        let peer = &mut self.slots[*claimant.or_else(|| self.by_source.get(&source))?];
        peer.last_heard = now;
        peer.superseded = None;
        Some(peer.mac)
    }

    /// When the peer that has claimed `ip` was last heard.
    pub fn last_heard_at(&self, ip: IpAddr) -> Option<Instant> {
        self.by_ip.get(&ip).map(|&slot| self.slots[slot].last_heard)
    }

    pub fn address_of_source(&self, source: Source) -> Option<LinkAddr> {
        self.by_source.get(&source).map(|&slot| self.slots[slot].address)
    }

    pub fn mac_of(&self, address: LinkAddr) -> Option<Mac> {
        let identity = |address: LinkAddr| (address.gid.guid(), address.qpn);
        macs::peer_candidates(address).find(|&mac| {
            self.get(mac).is_some_and(|peer| identity(peer.address) == identity(address))
        })
    }

    /// Adds the peer if it is new, and notes its claim to `ip`. Gives `None` if every MAC that it
    /// could have is taken.
    pub fn learn(
        &mut self,
        now: Instant,
        address: LinkAddr,
        ip: Option<IpAddr>,
    ) -> Option<&mut Peer> {
        let slot = match self.mac_of(address) {
            Some(mac) => self.by_mac[&mac],
            None => self.insert(now, address)?,
        };
        if let Some(ip) = ip {
            self.claim(now, slot, ip);
        }
        let peer = &mut self.slots[slot];
        if std::mem::replace(&mut peer.address, address) != address {
            peer.path.mark_stale();
        }
        Some(peer)
    }

    fn claim(&mut self, now: Instant, slot: usize, ip: IpAddr) {
        if let Some(former) = self.by_ip.insert(ip, slot) {
            let ips = &mut self.slots[former].ips;
            if let Some(index) = ips.iter().position(|&known| known == Some(ip)) {
                ips[index] = None;
                ips[index..].rotate_left(1);
            }
            let port = |slot: usize| self.slots[slot].address.gid.guid();
            if former != slot && port(former) == port(slot) {
                self.supersede(now, former, now);
            }
        }
        let ips = &mut self.slots[slot].ips;
        ips.rotate_right(1);
        if let Some(oldest) = ips[0].replace(ip) {
            self.by_ip.remove(&oldest);
        }
    }

    fn supersede(&mut self, now: Instant, slot: usize, listed_until: Instant) {
        let until = self.slots[slot].superseded.get_or_insert(listed_until);
        *until = listed_until.min(*until);
        self.releases.set(slot, now + RELEASE_AFTER);
    }

    fn insert(&mut self, now: Instant, address: LinkAddr) -> Option<usize> {
        let mac = macs::peer_candidates(address).find(|mac| !self.by_mac.contains_key(mac))?;
        let previous = self.newest_by_port.get(&address.gid.guid()).map(|&slot| &self.slots[slot]);
        let peer = Peer {
            mac,
            address,
            flags: 0,
            path: Path::default(),
            ips: Default::default(),
            heard_from: None,
            inherited: previous.and_then(|peer| peer.path.route.vector().or(peer.inherited)),
            last_heard: now,
            superseded: None,
            is_probed: false,
            is_used: false,
        };
        let slot = if self.len() < limits::PEERS {
            self.slots.push(peer);
            self.len() - 1
        } else {
            let slot = self.evict();
            self.slots[slot] = peer;
            slot
        };
        self.by_mac.insert(mac, slot);
        self.newest_by_port.insert(address.gid.guid(), slot);
        Some(slot)
    }

    /// Frees a slot with the clock algorithm: a peer that was sent to since the last round stays.
    fn evict(&mut self) -> usize {
        while std::mem::take(&mut self.slots[self.hand].is_used) {
            self.hand = (self.hand + 1) % limits::PEERS;
        }
        let slot = self.hand;
        self.hand = (slot + 1) % limits::PEERS;
        self.forget_source(slot);
        let peer = &self.slots[slot];
        self.by_mac.remove(&peer.mac);
        for ip in peer.ips.iter().flatten() {
            self.by_ip.remove(ip);
        }
        for by_port in [&mut self.newest_by_port, &mut self.sender_by_port] {
            if by_port.get(&peer.address.gid.guid()) == Some(&slot) {
                by_port.remove(&peer.address.gid.guid());
            }
        }
        self.releases.remove(slot);
        self.evicted += 1;
        slot
    }

    fn forget_source(&mut self, slot: usize) {
        let source = self.slots[slot].heard_from;
        if let Some(source) = source.filter(|source| self.by_source.get(source) == Some(&slot)) {
            self.by_source.remove(&source);
        }
    }

    /// Notes that the peer's own ARP or neighbour discovery has come from `source`.
    pub fn confirm(&mut self, now: Instant, mac: Mac, source @ (lid, qpn): Source) {
        let Some(&slot) = self.by_mac.get(&mac) else { return };
        self.forget_source(slot);
        let peer = &mut self.slots[slot];
        peer.last_heard = now;
        peer.superseded = None;
        peer.is_probed = false;
        let inherited = peer.inherited.take().filter(|vector| vector.dlid == lid);
        peer.path.route.set(peer.path.route.vector().or(inherited));
        // A port may have several LIDs, so only one that is new to us says that it has moved.
        let earlier = peer.heard_from.replace(source);
        let is_new = earlier.is_none_or(|(earlier, _)| earlier != lid);
        if is_new && peer.path.dlid().is_some_and(|dlid| dlid != lid) {
            peer.path.mark_stale();
        }
        if qpn != peer.address.qpn {
            self.knows_guests = true;
            return;
        }
        self.by_source.insert(source, slot);
        if earlier.is_none()
            && let Some(older) = self.sender_by_port.insert(peer.address.gid.guid(), slot)
        {
            self.supersede(now, older, now + LISTED_FOR);
        }
    }

    pub fn refresh_paths(&mut self) {
        self.slots.iter_mut().for_each(|peer| peer.path.refresh());
    }

    pub fn forget_paths(&mut self) {
        for peer in &mut self.slots {
            peer.inherited = None;
            peer.path.forget();
        }
    }

    /// Follows a change of the subnet's prefix, which moves every port on it alike.
    pub fn change_prefix(&mut self, old: u64, new: u64) {
        for peer in self.slots.iter_mut().filter(|peer| peer.address.gid.prefix() == old) {
            peer.address.gid = Gid::new(new, peer.address.gid.guid());
        }
    }

    /// Lists the peers, except QPs that their ports have replaced.
    pub fn list(&self, now: Instant) -> impl Iterator<Item = Neighbour> {
        let is_listed = move |peer: &&Peer| peer.superseded.is_none_or(|until| now < until);
        self.slots.iter().filter(is_listed).map(move |peer| peer.entry(now))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.releases.next()
    }

    /// Frees the address handles of superseded peers that are not sent to. Their paths stay, so
    /// that one that is alive after all can be reached while the SA is silent.
    pub fn handle_timeout(&mut self, now: Instant) {
        while let Some(slot) = self.releases.pop_due(now) {
            let peer = &mut self.slots[slot];
            if peer.superseded.is_none() {
                continue;
            }
            if std::mem::take(&mut peer.is_used) || peer.path.is_querying() {
                self.releases.set(slot, now + RELEASE_AFTER);
            } else {
                peer.path.route.release_handle();
            }
        }
    }
}
