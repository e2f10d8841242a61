//! The TAP's side: the host and its guests, and which of them has which address.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use foldhash::HashSet;
use translate::membership::Interest;
use wire::{LinkAddr, Mac};

use super::listeners::Listeners;
use super::names::{NOBODY, Names};
use super::outbox::Outbox;
use super::service::Service;
use crate::machines::announcer::{self, Announcer};
use crate::machines::askers::Askers;
use crate::machines::conflicts::{Conflict, Conflicts};
use crate::machines::guests::{self, Evidence, Guests};
use crate::machines::pacer::Pacer;
use crate::machines::throttle::Throttle;
use crate::machines::{STEPS_PER_TURN, earliest};
use crate::{Counter, Host, LocalAddresses, Neighbour, NeighbourKind, Report};

/// What ARP or neighbour discovery from behind the TAP says about an address.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub ip: IpAddr,
    pub mac: Mac,
    /// Whether it is an ARP reply or an advertisement, rather than a question's sender field.
    pub is_answer: bool,
    pub is_router: Option<bool>,
    /// Whether it answers a question of ours, so that no peer has heard it.
    pub is_for_us: bool,
}

#[derive(Default)]
pub struct Stations {
    pub host: Host,
    host_addresses: HashSet<IpAddr>,
    pub guests_only: bool,
    has_link: bool,
    pub guests: Guests,
    /// What the host claims besides the interface's addresses: those of `lo` or a dummy device,
    /// and those that it is a proxy for. They are kept and announced as a guest's are.
    aliases: Guests,
    pub names: Names,
    pub listeners: Listeners,
    pub askers: Askers,
    announcer: Announcer,
    conflicts: Conflicts,
    searches: Throttle<IpAddr>,
    guest_list: Pacer,
}

impl Stations {
    pub fn set_host(&mut self, now: Instant, host: Host) {
        let old = std::mem::replace(&mut self.host, host);
        let addresses = self.host.addresses.iter().copied().collect();
        let old_addresses = std::mem::replace(&mut self.host_addresses, addresses);
        for &ip in old_addresses.difference(&self.host_addresses) {
            self.announcer.stop(ip);
            self.conflicts.forget(ip);
            self.names.forget_local(ip);
        }
        for ip in self.host_addresses.difference(&old_addresses).copied().collect::<Vec<_>>() {
            self.forget(now, ip);
            self.names.forget_peer(ip);
            self.askers.end_probe(ip);
            // Peers may still hold the link address that it had on ib0, or on another host.
            self.confirm_and_announce(now, ip);
        }
        for ip in self.host.rails.addresses.clone().into_iter().map(IpAddr::from) {
            self.forget(now, ip);
            self.names.forget_peer(ip);
        }
        if old.ipvlan_addresses != self.host.ipvlan_addresses {
            self.guest_list.note_change(now);
        }
        if old.is_standby != self.host.is_standby {
            self.conflicts.note_failover(now);
            self.announcer.stop_all();
        }
        if old.is_standby && !self.host.is_standby {
            self.doubt_all(now);
            self.draw_traffic(now);
        } else if self.host.is_bridged && !old.is_bridged {
            self.draw_traffic(now);
        }
    }

    pub fn start_link(&mut self, now: Instant, has_new_gid: bool) {
        if !std::mem::replace(&mut self.has_link, true) {
            // A guest's address may have moved to another host while we could not hear.
            self.doubt_all(now);
        }
        if has_new_gid {
            self.announcer.note_new_gid(now);
        }
        self.draw_traffic(now);
    }

    pub fn end_link(&mut self) {
        self.has_link = false;
        self.announcer.stop_all();
    }

    fn doubt_all(&mut self, now: Instant) {
        self.guests.doubt_all(now);
        self.aliases.doubt_all(now);
    }

    /// Makes every address and group known anew, since traffic should now come through us.
    fn draw_traffic(&mut self, now: Instant) {
        let others = self.guests.claimed().chain(self.aliases.claimed()).map(|(ip, _)| ip);
        for ip in self.host_addresses.iter().copied().chain(others).collect::<Vec<_>>() {
            self.confirm_and_announce(now, ip);
        }
        self.listeners.querier.restart(now);
    }

    fn confirm_and_announce(&mut self, now: Instant, ip: IpAddr) {
        if self.has_link && !self.host.is_standby {
            self.announcer.ask(now, ip);
        }
    }

    pub fn expect(
        &mut self,
        now: Instant,
        LocalAddresses { guests, aliases, peers }: LocalAddresses,
    ) {
        peers.into_iter().for_each(|(ip, mac)| self.note_peer(now, ip.into(), mac));
        let guests = guests.into_iter().map(|(ip, mac)| (ip, Some(mac)));
        for (ip, mac) in guests.chain(aliases.into_iter().map(|ip| (ip, None))) {
            let is_free = self.could_be_a_guests(ip) && !self.is_on_another_rail(ip);
            let table = if mac.is_some() { &mut self.guests } else { &mut self.aliases };
            if is_free && table.expect(now, ip, mac.unwrap_or_default()) {
                self.names.forget_peer(ip);
                self.confirm_and_announce(now, ip);
                self.guest_list.note_change(now);
            }
        }
    }

    pub fn local_addresses(&self) -> LocalAddresses {
        let guests: Vec<_> = self.guests.claimed().collect();
        let aliases: Vec<_> = self.aliases.claimed().map(|(ip, _)| ip).collect();
        let peers = self.names.peers.iter().filter(|_| self.asks_as_peers()).collect();
        LocalAddresses { guests, aliases, peers }
    }

    fn asks_as_peers(&self) -> bool {
        self.guests.len() + self.aliases.len() + self.host.ipvlan_addresses.len() > 0
    }

    fn could_be_a_guests(&self, ip: IpAddr) -> bool {
        !ip.is_unspecified() && !ip.is_multicast() && !self.host_addresses.contains(&ip)
    }

    pub fn is_hosts(&self, ip: Ipv4Addr) -> bool {
        self.host_addresses.contains(&ip.into())
    }

    /// Whether `ip` belongs to another of the host's interfaces on this link.
    pub fn is_on_another_rail(&self, ip: IpAddr) -> bool {
        matches!(ip, IpAddr::V4(ip) if self.host.rails.addresses.contains(&ip))
    }

    #[inline]
    fn is_guest(&self, mac: Mac, out: &Outbox) -> bool {
        mac != self.host.mac && mac != out.service.mac && !mac.is_multicast()
    }

    /// Where packets for `ip` go.
    #[inline]
    pub fn owner(&self, ip: IpAddr) -> Option<Mac> {
        if self.host_addresses.contains(&ip) {
            return Some(self.host.mac);
        }
        self.guests.get(ip).map(|guest| guest.mac)
    }

    /// Who has `ip` as its own, and does not just route for it.
    pub fn holder(&self, ip: IpAddr) -> Option<Mac> {
        self.owner(ip)
            .filter(|_| self.guests.get(ip).is_none_or(|g| g.claim != guests::Claim::None))
    }

    /// Gives the owner of `ip`. If that is unknown we ask, for the next packet's sake.
    #[inline]
    pub fn find_owner(&mut self, now: Instant, ip: IpAddr, out: &mut Outbox) -> Option<Mac> {
        let owner = self.owner(ip);
        if owner.is_none() && self.aliases.get(ip).is_none() {
            self.search(now, ip, out);
        }
        owner
    }

    #[cold]
    fn search(&mut self, now: Instant, ip: IpAddr, out: &mut Outbox) {
        if self.searches.admit(now, ip) {
            self.ask(now, ip, None, out);
        }
    }

    fn ask(&mut self, now: Instant, ip: IpAddr, owner: Option<Mac>, out: &mut Outbox) {
        let is_ipvlans = self.host.ipvlan_addresses.contains(&ip);
        out.write_to_host(match ip {
            IpAddr::V4(ip) if self.is_hosts(ip) && !is_ipvlans => {
                let sender = (Ipv4Addr::UNSPECIFIED, self.host.port_mac);
                out.service.arp_request(sender, ip, owner)
            }
            IpAddr::V4(v4) => match self.names.borrow_peer(v4) {
                // A bridge learns where to send the answer from the frame's source.
                Some(peer) => Service { mac: peer.1 }.arp_request(peer, v4, owner),
                // Only a probe is sure to pass the host's filter, and this address is past its own.
                None if is_ipvlans && self.askers.find(now, ip, None).is_none() => {
                    out.service.question(ip, Ipv4Addr::UNSPECIFIED, owner)
                }
                None => out.service.question(ip, NOBODY, owner),
            },
            // The host is solicited as peers do it, since its filter may match the group.
            IpAddr::V6(ip) => {
                out.service.solicitation(ip, owner.filter(|&mac| mac != self.host.mac))
            }
        });
    }

    /// Learns from a packet's source address, which a router has only borrowed.
    #[inline]
    pub fn handle_traffic(&mut self, now: Instant, ip: IpAddr, mac: Mac, out: &mut Outbox) {
        if self.is_guest(mac, out)
            && self.could_be_a_guests(ip)
            && self.guests.learn(now, ip, mac, Evidence::Traffic)
        {
            self.listeners.querier.keep_querying(now);
            self.search(now, ip, out);
        }
    }

    pub fn handle_claim(&mut self, now: Instant, claim: Claim, out: &mut Outbox) {
        let Claim { ip, mac, is_answer, is_router, is_for_us } = claim;
        if mac == out.service.mac || ip.is_unspecified() {
            return;
        }
        self.askers.end_probe(ip);
        self.names.forget_peer(ip);
        let evidence = Evidence::Claim { is_router };
        if mac == self.host.mac {
            self.forget_guest(now, ip);
            // A proxy would answer our searches for all that it routes.
            let is_heard = !is_for_us || self.aliases.get(ip).is_some();
            if is_heard
                && self.could_be_a_guests(ip)
                && self.aliases.learn(now, ip, Mac::default(), evidence)
            {
                self.guest_list.note_change(now);
            }
        } else if self.is_guest(mac, out)
            && self.could_be_a_guests(ip)
            && self.guests.learn(now, ip, mac, evidence)
        {
            self.aliases.forget(ip);
            // It may have moved here, or outlived a QP, with peers none the wiser.
            self.confirm_and_announce(now, ip);
            self.listeners.querier.keep_querying(now);
            self.guest_list.note_change(now);
        }
        if is_answer {
            if let (IpAddr::V4(ip), Some(_)) = (ip, self.owner(ip)) {
                self.names.locals.note(ip, mac);
            }
            self.announcer.handle_answer(now, ip);
            self.listeners.querier.handle_answer(now);
            if let Some(conflict) = self.conflicts.handle_answer(now, ip) {
                report_conflict(ip, conflict, out);
            }
        }
    }

    /// An interface on the fabric says that `ip` is its own.
    pub fn handle_peers_claim(
        &mut self,
        now: Instant,
        ip: IpAddr,
        (peer, mac): (LinkAddr, Mac),
        out: &mut Outbox,
    ) {
        // A bond's spare hears the claims of its active port.
        if self.host.is_standby {
            self.forget(now, ip);
        } else if self.host_addresses.contains(&ip) {
            self.conflicts.handle_claim(now, ip, peer);
        } else if ip.is_ipv6() && self.askers.find(now, ip, None) == Some(self.host.mac) {
            // The host's duplicate address detection is about to fail (RFC 4862, 5.4.4).
            report_conflict(ip, self.conflicts.record(now, ip, peer), out);
        } else {
            self.forget(now, ip);
            self.note_peer(now, ip, mac);
        }
    }

    /// The kernel's interface in this host has asked in the name of an address of ours, and so has
    /// drawn the traffic for it.
    pub fn take_back(&mut self, now: Instant, ip: IpAddr) {
        if self.searches.admit(now, ip) {
            self.confirm_and_announce(now, ip);
        }
    }

    fn note_peer(&mut self, now: Instant, ip: IpAddr, mac: Mac) {
        if let IpAddr::V4(v4) = ip
            && self.owner(ip).is_none()
            && !self.is_on_another_rail(ip)
            && self.names.peers.note(v4, mac)
            && self.asks_as_peers()
        {
            self.guest_list.note_change(now);
        }
    }

    fn forget_guest(&mut self, now: Instant, ip: IpAddr) {
        if self.guests.forget(ip) {
            self.note_departure(now, ip);
        }
    }

    fn forget(&mut self, now: Instant, ip: IpAddr) {
        if self.guests.forget(ip) | self.aliases.forget(ip) {
            self.note_departure(now, ip);
        }
    }

    fn note_departure(&mut self, now: Instant, ip: IpAddr) {
        self.announcer.stop(ip);
        self.names.forget_local(ip);
        self.guest_list.note_change(now);
    }

    pub fn handle_interest(
        &mut self,
        now: Instant,
        listener: Mac,
        group: IpAddr,
        interest: Interest,
        out: &mut Outbox,
    ) {
        if self.is_guest(listener, out) {
            self.listeners.handle_guests_report(now, group, interest, out);
        } else {
            self.listeners.handle_hosts_report(now);
        }
    }

    pub fn list(&self, now: Instant) -> impl Iterator<Item = Neighbour> {
        self.guests.iter().map(move |(ip, guest)| Neighbour {
            mac: guest.mac,
            kind: NeighbourKind::Guest { is_claimed: guest.claim != guests::Claim::None },
            silence: now - guest.last_heard,
            ips: std::array::from_fn(|index| (index == 0).then_some(ip)),
        })
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        earliest([
            // Without a link no guest can answer, so none is given up.
            self.guests.next_deadline().filter(|_| self.has_link),
            self.aliases.next_deadline().filter(|_| self.has_link),
            self.listeners.next_deadline(),
            self.announcer.next_deadline(),
            self.conflicts.next_deadline(),
            self.guest_list.next_deadline(),
        ])
    }

    /// Does what has become due, and passes the frames that are for the fabric to `send`.
    pub fn handle_timeout(
        &mut self,
        now: Instant,
        out: &mut Outbox,
        mut send: impl FnMut(Vec<u8>, &mut Outbox),
    ) {
        while let Some(step) = self.announcer.poll(now) {
            match step {
                // A broadcast for each address would be flooded to every guest.
                announcer::Step::Ask(ip) => self.ask(now, ip, self.owner(ip), out),
                announcer::Step::Announce(ip) => {
                    let known = self.guests.get(ip).or(self.aliases.get(ip));
                    let is_router = known.map_or(self.host.is_router, |known| known.is_router);
                    out.counters[Counter::Announcements] += 1;
                    send(out.service.announcement(ip, is_router), out);
                }
            }
        }
        for _ in 0..STEPS_PER_TURN {
            if let Some(ip) = self.conflicts.poll(now) {
                self.ask(now, ip, Some(self.host.mac), out);
            }
            let step =
                self.has_link.then(|| self.guests.poll(now).or_else(|| self.aliases.poll(now)));
            match step.flatten() {
                Some(guests::Step::Ask(ip, _)) => self.ask(now, ip, self.owner(ip), out),
                Some(guests::Step::Forgotten(ip)) => self.note_departure(now, ip),
                None => {}
            }
        }
        let expects_guests = self.host.is_bridged || self.guests.len() > 0;
        self.listeners.handle_timeout(now, self.has_link, expects_guests, out);
        if self.guest_list.next_deadline().is_some_and(|due| due <= now) {
            let local_addresses = self.local_addresses();
            self.guest_list
                .note_sent(now, local_addresses.guests.len() + local_addresses.aliases.len());
            out.report(Report::LocalAddresses(local_addresses));
        }
    }
}

fn report_conflict(ip: IpAddr, Conflict { rival, is_news }: Conflict, out: &mut Outbox) {
    out.counters[Counter::AddressConflicts] += 1;
    if is_news {
        out.report(Report::AddressConflict { ip, rival });
    }
}
