//! Keeps peers informed of which QPN each address behind the TAP is at.
//!
//! A peer caches that, and it changes with a restart, a failover or a new guest. So the stations'
//! claims are noted, and each address that its owner answers for is announced.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use wire::ipoib::solicited_node;
use wire::{LinkAddr, Mac};

use super::addresses::{AddressTimeout, Entry, State, Station};
use super::announcer::{Announcer, AnnouncerAction};
use super::conflicts::Conflicts;
use super::gateways::Gateways;
use super::guests::Silence;
use super::listeners::Evidence;
use super::requests::Requests;
use super::stations::Stations;
use crate::forwarder::deadlines::{ITEMS_PER_TURN, earliest};
use crate::forwarder::outbox::Outbox;
use crate::forwarder::peers::table::Peers;
use crate::forwarder::throttle::Throttle;
use crate::{Counter, Host, LocalAddresses, Report, macs};

/// An address is usable a second after its last DAD probe (RFC 4862, 5.4; RFC 4861, 10).
const DAD_TIME: Duration = Duration::from_millis(1100);
/// The request that follows a claim is repeated after this time.
const SECOND_REQUEST: Duration = Duration::from_millis(200);

/// What ARP or neighbour discovery from behind the TAP says about an address.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub ip: IpAddr,
    pub station: Station,
    /// Whether it is an ARP reply or an advertisement, rather than a request's sender field.
    pub is_answer: bool,
    pub is_router: Option<bool>,
    /// Whether it answers a request of ours, so that no peer has seen it.
    pub is_for_us: bool,
    /// Whether that request was an ARP probe, which no proxy answers.
    pub is_to_probe: bool,
}

#[derive(Default)]
pub struct Claims {
    pub stations: Stations,
    pub requests: Requests,
    has_link: bool,
    announcer: Announcer,
    conflicts: Conflicts,
    gateways: Gateways,
    /// The claims that we have asked about, and had no answer for. The claimant may be another
    /// daemon on the same bridge, to which our request is a claim in turn.
    unanswered: Throttle<(IpAddr, Mac)>,
    reannouncements: Throttle<IpAddr>,
    migrations: Throttle<()>,
}

/// News from the control plane and the adapter.
impl Claims {
    pub fn set_host(&mut self, now: Instant, host: Host, out: &mut Outbox) {
        let Host { mac, is_standby, is_bridged, .. } = host;
        let addresses = host.addresses.iter().copied().collect();
        let old_addresses = std::mem::replace(&mut self.stations.host_addresses, addresses);
        let old = std::mem::replace(&mut self.stations.host, host);
        self.announcer.set_active(self.has_link && !is_standby);
        for &ip in old_addresses.difference(&self.stations.host_addresses) {
            self.announcer.stop(ip);
            self.conflicts.forget(ip);
            self.requests.forget_local(ip);
        }
        let new = self.stations.host_addresses.difference(&old_addresses);
        for ip in new.copied().collect::<Vec<_>>() {
            self.forget(now, ip);
            self.requests.forget_peer(ip);
            self.requests.probes.end(ip);
            // Peers may still hold the link address that it had on ib0, or on another host.
            self.announcer.ask(now, ip);
        }
        for ip in self.stations.host.rails.addresses.clone().into_iter().map(IpAddr::from) {
            self.forget(now, ip);
            self.requests.forget_peer(ip);
        }
        if old.ipvlan_addresses != self.stations.host.ipvlan_addresses {
            self.stations.addresses.reports.note_change(now);
        }
        if old.is_standby != is_standby {
            self.conflicts.note_failover(now);
        }
        // The host may have spoken with a new MAC before we were told, and so as a guest.
        let was_guest = self.stations.guests.forget(mac, out);
        for ip in self.stations.addresses.of(Station::Guest(mac)).collect::<Vec<_>>() {
            self.restore_address(now, ip, Station::Host);
        }
        if old.is_standby && !is_standby {
            self.stations.addresses.mark_all_stale(now);
            self.announce_all(now);
        } else if was_guest || is_bridged && !old.is_bridged {
            self.announce_all(now);
        }
    }

    pub fn start_link(&mut self, now: Instant, has_new_gid: bool) {
        if !std::mem::replace(&mut self.has_link, true) {
            // An address may have moved to another host while the link was down.
            self.stations.addresses.mark_all_stale(now);
            self.stations.guests.renew_all(now);
        }
        self.announcer.set_active(!self.stations.host.is_standby);
        if has_new_gid {
            self.announcer.note_new_gid(now);
        }
        self.announce_all(now);
    }

    pub fn end_link(&mut self) {
        self.has_link = false;
        self.announcer.set_active(false);
    }

    pub fn restore(&mut self, now: Instant, known: LocalAddresses, out: &Outbox) {
        let LocalAddresses { guests, aliases, peers, gateways } = known;
        for address in gateways {
            self.gateways.note_use(now, macs::peer(address), address);
        }
        peers.into_iter().for_each(|(ip, mac)| self.note_peer(now, ip.into(), mac));
        let guests = guests.into_iter().map(|(ip, mac)| (ip, self.stations.station(mac, out)));
        let aliases = aliases.into_iter().map(|ip| (ip, Station::Host));
        for (ip, owner) in guests.chain(aliases).collect::<Vec<_>>() {
            if !self.stations.addresses.is_confirmed(ip) {
                self.restore_address(now, ip, owner);
            }
        }
    }

    fn restore_address(&mut self, now: Instant, ip: IpAddr, owner: Station) {
        let entry = Entry { owner, state: State::Stale, is_router: false, last_claimed: now };
        let is_free = self.is_learnable(ip) && !self.stations.is_on_another_rail(ip);
        if is_free && self.stations.addresses.set(ip, entry) {
            self.requests.forget_peer(ip);
            self.announcer.ask(now, ip);
        }
    }

    pub fn local_addresses(&self) -> LocalAddresses {
        let mut all = LocalAddresses::default();
        if self.has_other_stations() {
            all.peers = self.requests.peers.iter().collect();
            all.gateways = self.gateways.addresses().collect();
        }
        for (ip, owner) in self.stations.addresses.once_confirmed() {
            match owner {
                Station::Host => all.aliases.push(ip),
                Station::Guest(mac) => all.guests.push((ip, mac)),
            }
        }
        all
    }

    /// Announces the addresses that a guest answered for while it had no QP.
    pub fn handle_new_qp(&mut self, now: Instant, guest: Mac) {
        for ip in self.stations.addresses.of(Station::Guest(guest)) {
            if self.stations.addresses.is_confirmed(ip) {
                self.announcer.announce(now, ip);
            }
        }
    }

    /// Announces every address and queries for every group, since traffic should now come through
    /// us.
    pub fn announce_all(&mut self, now: Instant) {
        let others = self.stations.addresses.once_confirmed().map(|(ip, _)| ip);
        for ip in self.stations.host_addresses.iter().copied().chain(others).collect::<Vec<_>>() {
            self.announcer.ask(now, ip);
        }
        self.stations.listeners.querier.restart(now);
    }

    fn is_learnable(&self, ip: IpAddr) -> bool {
        !ip.is_unspecified() && !ip.is_multicast() && !self.stations.host_addresses.contains(&ip)
    }

    /// Whether there are addresses behind the TAP that are not simply the interface's.
    #[inline]
    fn has_other_stations(&self) -> bool {
        self.stations.addresses.len() + self.stations.host.ipvlan_addresses.len() > 0
    }
}

/// Frames from the TAP.
impl Claims {
    /// A host without guests needs no gateways, since it is told to resolve its neighbours again.
    #[inline]
    pub fn follow_next_hop(&mut self, now: Instant, next_hop: (Mac, IpAddr), peers: &mut Peers) {
        if self.has_other_stations() && self.gateways.follow(now, next_hop, peers) {
            self.stations.addresses.reports.note_change(now);
        }
    }

    /// A station that has finished IPv6's probing need not say so, and so is asked.
    pub fn handle_probe(&mut self, now: Instant, target: IpAddr, prober: Station) {
        self.requests.probes.note(now, target, prober);
        if target.is_ipv6() && self.is_learnable(target) {
            self.announcer.ask_briefly(now + DAD_TIME, target);
        }
    }

    /// A machine that has migrated here does not report its groups again unasked.
    pub fn handle_arrival(&mut self, now: Instant) {
        if self.migrations.admit(now, ()) {
            self.stations.listeners.querier.restart(now);
        }
    }

    pub fn handle_claim(&mut self, now: Instant, claim: Claim, peers: &Peers, out: &mut Outbox) {
        let Claim { ip, station, .. } = claim;
        self.requests.probes.end(ip);
        self.requests.forget_peer(ip);
        if let (Station::Guest(mac), true) = (station, claim.is_for_us) {
            self.stations.guests.handle_answer(now, mac, out);
        }
        let is_believed = if self.is_learnable(ip) {
            self.learn(now, claim, peers, out)
        } else {
            self.stations.owner(ip) == Some(station)
        };
        if is_believed && claim.is_answer {
            if let IpAddr::V4(ip) = ip {
                self.requests.locals.note(ip, self.stations.mac(station));
            }
            self.announcer.handle_answer(now, ip);
            self.stations.listeners.querier.handle_answer(now);
            self.conflicts.handle_answer(now, ip, out);
        }
    }

    /// Returns whether the claim is believed. A new one needs an answer to our own request, since we
    /// will repeat it to the whole partition.
    fn learn(&mut self, now: Instant, claim: Claim, peers: &Peers, out: &mut Outbox) -> bool {
        let Claim { ip, station: owner, is_for_us, .. } = claim;
        let (mac, known) = (self.stations.mac(owner), self.stations.addresses.get(ip));
        let own = known.filter(|known| known.owner == owner);
        let is_router = claim.is_router.or(own.map(|own| own.is_router)).unwrap_or(false);
        let confirmed = Entry { owner, state: State::Confirmed, is_router, last_claimed: now };
        if own.is_some_and(|own| own.state == State::Confirmed) {
            return self.stations.addresses.set(ip, confirmed);
        }
        let claimed = Entry { state: State::Claimed, ..confirmed };
        let is_new = known.is_none() || own.is_some_and(|own| own.state == State::Claimed);
        if owner == Station::Host && is_new && (ip.is_ipv4() || !is_for_us) {
            // Many hosts may answer for such an address, and a proxy does for all that it routes. So
            // it is only noted, and announced later only if a peer has seen the claim. A silent
            // ipvlan is noted for the hairpin's sake.
            if claim.is_to_probe {
                self.stations.addresses.set(ip, claimed);
            }
            return !is_for_us && self.stations.addresses.set(ip, confirmed);
        }
        let is_admitted = owner == Station::Host || self.stations.guests.contains(mac);
        if !is_for_us {
            if self.unanswered.admit_new(now, (ip, mac)) {
                self.requests.ask(now, (ip, Some(mac)), &self.stations, out);
            }
            if known.is_none() && is_admitted && self.stations.addresses.set(ip, claimed) {
                self.announcer.ask_briefly(now + SECOND_REQUEST, ip);
            }
            return false;
        }
        self.unanswered.forget(&(ip, mac));
        if !is_admitted || !self.stations.addresses.set(ip, confirmed) {
            return false;
        }
        self.announcer.stop(ip);
        self.announcer.announce(now, ip);
        if let IpAddr::V6(ip) = ip {
            let membership = (solicited_node(ip).into(), mac);
            self.stations.listeners.handle_join(now, membership, Evidence::Trusted, out);
        }
        if own.is_none_or(|own| own.state == State::Claimed) {
            // The host may be asking for it, and the guests may know it by a former MAC.
            let Stations { host, guests, guests_only, .. } = &self.stations;
            let has_moved = peers.last_heard_at(ip).is_some() || known.is_some() && own.is_none();
            let guests = has_moved.then(|| guests.macs()).into_iter().flatten();
            let is_told = !guests_only && (has_moved || !host.is_bridged);
            let others = guests.chain(is_told.then_some(host.mac)).filter(|&other| other != mac);
            out.copy_to(now, out.daemon.announcement(ip, mac, is_router), others.collect());
        }
        true
    }
}

/// Packets from the fabric.
impl Claims {
    /// Takes the claim of an interface on the fabric that `ip` is its own.
    pub fn handle_peer_claim(
        &mut self,
        now: Instant,
        ip: IpAddr,
        (peer, mac): (LinkAddr, Mac),
        out: &mut Outbox,
    ) {
        // A bond's standby port receives the claims of its active port.
        if self.stations.host.is_standby {
            self.forget(now, ip);
        } else if self.stations.host_addresses.contains(&ip) {
            self.conflicts.handle_claim(now, ip, peer);
        } else if ip.is_ipv6() && self.requests.probes.prober(now, ip) == Some(Station::Host) {
            // The host's duplicate address detection is about to fail (RFC 4862, 5.4.4).
            self.conflicts.record(now, ip, peer, out);
        } else {
            if matches!(self.stations.owner(ip), Some(Station::Guest(_))) {
                self.gateways.handle_departure(now);
            }
            self.forget(now, ip);
            self.note_peer(now, ip, mac);
        }
    }

    /// Announces an address of ours that the kernel's interface in this host has used as the sender
    /// of a request. Peers that saw the request now send its traffic to that interface.
    pub fn reannounce(&mut self, now: Instant, ip: IpAddr) {
        if self.reannouncements.admit(now, ip) {
            self.announcer.ask(now, ip);
        }
    }

    /// A machine has announced itself behind another port. If it was our guest, it must be told of
    /// its old neighbours, which it knows by their own MACs. Returns the frames for the fabric.
    pub fn handle_departure(&mut self, now: Instant, mac: Mac, out: &mut Outbox) -> Vec<Vec<u8>> {
        let requests = self.search(now, mac, out);
        if !requests.is_empty() && self.migrations.admit(now, ()) {
            self.announce_all(now);
        }
        requests
    }

    fn search(&mut self, now: Instant, guest: Mac, out: &mut Outbox) -> Vec<Vec<u8>> {
        if !self.announcer.is_active() {
            return Vec::new();
        }
        self.requests.search(now, guest, &self.stations, out)
    }

    fn note_peer(&mut self, now: Instant, ip: IpAddr, mac: Mac) {
        if let IpAddr::V4(v4) = ip
            && self.stations.owner(ip).is_none()
            && !self.stations.is_on_another_rail(ip)
            && self.requests.peers.note(v4, mac)
            && self.has_other_stations()
        {
            self.stations.addresses.reports.note_change(now);
        }
    }

    fn forget(&mut self, now: Instant, ip: IpAddr) {
        if self.stations.addresses.forget(now, ip) {
            self.handle_address_gone(ip);
        }
    }

    fn handle_address_gone(&mut self, ip: IpAddr) {
        self.announcer.stop(ip);
        self.requests.forget_local(ip);
    }
}

/// Timers.
impl Claims {
    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        earliest([
            // Without a link no guest can answer, so none is given up.
            self.stations.guests.next_deadline().filter(|_| self.has_link),
            self.stations.addresses.next_deadline().filter(|_| self.has_link),
            self.stations.listeners.next_deadline(),
            self.announcer.next_deadline(),
            self.conflicts.next_deadline(),
            self.gateways.next_deadline(),
            self.stations.addresses.reports.next_deadline(),
        ])
    }

    /// Does what has become due, and returns the frames for the fabric.
    pub fn handle_timeout(
        &mut self,
        now: Instant,
        peers: &Peers,
        out: &mut Outbox,
    ) -> Vec<Vec<u8>> {
        let gateways = self.gateways.poll(now).into_iter().filter(|&mac| peers.get(mac).is_some());
        let mut frames: Vec<_> = gateways.map(|mac| out.daemon.introduction(mac)).collect();
        while let Some(action) = self.announcer.poll(now) {
            match action {
                AnnouncerAction::Ask(ip) => self.requests.ask_owner(now, ip, &self.stations, out),
                AnnouncerAction::Announce(ip) => frames.extend(self.announcement(ip, out)),
            }
        }
        for _ in 0..ITEMS_PER_TURN {
            if let Some(ip) = self.conflicts.poll(now) {
                self.requests.ask_owner(now, ip, &self.stations, out);
            }
            if self.has_link {
                frames.extend(self.check_stations(now, out));
            }
        }
        let Stations { listeners, host, guests, .. } = &mut self.stations;
        listeners.handle_timeout(now, self.has_link, host, guests, out);
        let entries = self.stations.addresses.len();
        if self.stations.addresses.reports.poll(now, entries) {
            out.report(Report::LocalAddresses(self.local_addresses()));
        }
        frames
    }

    fn check_stations(&mut self, now: Instant, out: &mut Outbox) -> Vec<Vec<u8>> {
        match self.stations.addresses.poll(now) {
            Some(AddressTimeout::Ask(ip)) => self.requests.ask_owner(now, ip, &self.stations, out),
            Some(AddressTimeout::Forgotten(ip)) => self.handle_address_gone(ip),
            None => {}
        }
        match self.stations.guests.poll(now, out) {
            Some(Silence::Missing(mac)) => return self.search(now, mac, out),
            Some(Silence::Ask(mac)) => self.requests.ask_guest(now, mac, &self.stations, out),
            None => {}
        }
        Vec::new()
    }

    fn announcement(&self, ip: IpAddr, out: &mut Outbox) -> Option<Vec<u8>> {
        let Stations { host, guests, addresses, .. } = &self.stations;
        let owner = match self.stations.owner(ip)? {
            Station::Host => host.mac,
            Station::Guest(mac) => guests.qpn(mac).map(|_| mac)?,
        };
        let is_router = addresses.get(ip).map_or(host.is_router, |known| known.is_router);
        out.counters[Counter::Announcements] += 1;
        Some(out.daemon.announcement(ip, owner, is_router))
    }
}
