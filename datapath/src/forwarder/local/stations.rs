//! The stations behind the TAP, which are the host and its guests, and which has which address.

use std::net::{IpAddr, Ipv4Addr};
use std::time::Instant;

use foldhash::HashSet;
use translate::membership::Interest;
use wire::{LinkAddr, Mac};

use super::announcer::{Announcer, AnnouncerAction};
use super::arp_senders::{ArpSenders, DUMMY_ADDRESS};
use super::conflicts::{Conflict, Conflicts};
use super::guests::{ClaimState, Evidence, GuestTimeout, Guests};
use super::listeners::Listeners;
use super::pacer::Pacer;
use super::recent_requests::RecentRequests;
use crate::forwarder::daemon_station::DaemonStation;
use crate::forwarder::deadlines::{ITEMS_PER_TURN, earliest};
use crate::forwarder::outbox::Outbox;
use crate::forwarder::throttle::Throttle;
use crate::{Counter, Host, LocalAddresses, Neighbour, NeighbourKind, Report};

/// What ARP or neighbour discovery from behind the TAP says about an address.
#[derive(Clone, Copy, Debug)]
pub struct Claim {
    pub ip: IpAddr,
    pub mac: Mac,
    /// Whether it is an ARP reply or an advertisement, rather than a request's sender field.
    pub is_answer: bool,
    pub is_router: Option<bool>,
    /// Whether it answers a request of ours, so that no peer has seen it.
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
    pub arp_senders: ArpSenders,
    pub listeners: Listeners,
    pub recent_requests: RecentRequests,
    announcer: Announcer,
    conflicts: Conflicts,
    searches: Throttle<IpAddr>,
    address_reports: Pacer,
}

impl Stations {
    pub fn set_host(&mut self, now: Instant, host: Host) {
        let old = std::mem::replace(&mut self.host, host);
        let addresses = self.host.addresses.iter().copied().collect();
        let old_addresses = std::mem::replace(&mut self.host_addresses, addresses);
        for &ip in old_addresses.difference(&self.host_addresses) {
            self.announcer.stop(ip);
            self.conflicts.forget(ip);
            self.arp_senders.forget_local(ip);
        }
        for ip in self.host_addresses.difference(&old_addresses).copied().collect::<Vec<_>>() {
            self.forget(now, ip);
            self.arp_senders.forget_peer(ip);
            self.recent_requests.end_probe(ip);
            // Peers may still hold the link address that it had on ib0, or on another host.
            self.confirm_and_announce(now, ip);
        }
        for ip in self.host.rails.addresses.clone().into_iter().map(IpAddr::from) {
            self.forget(now, ip);
            self.arp_senders.forget_peer(ip);
        }
        if old.ipvlan_addresses != self.host.ipvlan_addresses {
            self.address_reports.note_change(now);
        }
        if old.is_standby != self.host.is_standby {
            self.conflicts.note_failover(now);
            self.announcer.stop_all();
        }
        if old.is_standby && !self.host.is_standby {
            self.mark_all_stale(now);
            self.announce_all(now);
        } else if self.host.is_bridged && !old.is_bridged {
            self.announce_all(now);
        }
    }

    pub fn start_link(&mut self, now: Instant, has_new_gid: bool) {
        if !std::mem::replace(&mut self.has_link, true) {
            // A guest's address may have moved to another host while the link was down.
            self.mark_all_stale(now);
        }
        if has_new_gid {
            self.announcer.note_new_gid(now);
        }
        self.announce_all(now);
    }

    pub fn end_link(&mut self) {
        self.has_link = false;
        self.announcer.stop_all();
    }

    fn mark_all_stale(&mut self, now: Instant) {
        self.guests.mark_all_stale(now);
        self.aliases.mark_all_stale(now);
    }

    /// Announces every address and queries for every group, since traffic should now come through
    /// us.
    fn announce_all(&mut self, now: Instant) {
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

    pub fn restore(
        &mut self,
        now: Instant,
        LocalAddresses { guests, aliases, peers }: LocalAddresses,
    ) {
        peers.into_iter().for_each(|(ip, mac)| self.note_peer(now, ip.into(), mac));
        let guests = guests.into_iter().map(|(ip, mac)| (ip, Some(mac)));
        for (ip, mac) in guests.chain(aliases.into_iter().map(|ip| (ip, None))) {
            let is_free = self.is_learnable(ip) && !self.is_on_another_rail(ip);
            let table = if mac.is_some() { &mut self.guests } else { &mut self.aliases };
            if is_free && table.restore(now, ip, mac.unwrap_or_default()) {
                self.arp_senders.forget_peer(ip);
                self.confirm_and_announce(now, ip);
                self.address_reports.note_change(now);
            }
        }
    }

    pub fn local_addresses(&self) -> LocalAddresses {
        let guests: Vec<_> = self.guests.claimed().collect();
        let aliases: Vec<_> = self.aliases.claimed().map(|(ip, _)| ip).collect();
        let peers = self.arp_senders.peers.iter().filter(|_| self.needs_peer_senders()).collect();
        LocalAddresses { guests, aliases, peers }
    }

    fn needs_peer_senders(&self) -> bool {
        self.guests.len() + self.aliases.len() + self.host.ipvlan_addresses.len() > 0
    }

    fn is_learnable(&self, ip: IpAddr) -> bool {
        !ip.is_unspecified() && !ip.is_multicast() && !self.host_addresses.contains(&ip)
    }

    pub fn is_host_address(&self, ip: Ipv4Addr) -> bool {
        self.host_addresses.contains(&ip.into())
    }

    /// Whether `ip` belongs to another of the host's interfaces on this link.
    pub fn is_on_another_rail(&self, ip: IpAddr) -> bool {
        matches!(ip, IpAddr::V4(ip) if self.host.rails.addresses.contains(&ip))
    }

    #[inline]
    fn is_guest(&self, mac: Mac, out: &Outbox) -> bool {
        mac != self.host.mac && mac != out.daemon.mac && !mac.is_multicast()
    }

    /// The MAC that packets for `ip` go to.
    #[inline]
    pub fn owner(&self, ip: IpAddr) -> Option<Mac> {
        if self.host_addresses.contains(&ip) {
            return Some(self.host.mac);
        }
        self.guests.get(ip).map(|guest| guest.mac)
    }

    /// Who has `ip` as its own, and does not just route for it.
    pub fn holder(&self, ip: IpAddr) -> Option<Mac> {
        self.owner(ip).filter(|_| self.guests.get(ip).is_none_or(|g| g.claim != ClaimState::None))
    }

    /// Gives the owner of `ip`. If that is unknown, it sends a request, so that the next packet
    /// finds it.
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
        let is_ipvlan_address = self.host.ipvlan_addresses.contains(&ip);
        out.write_to_host(match ip {
            IpAddr::V4(ip) if self.is_host_address(ip) && !is_ipvlan_address => {
                let sender = (Ipv4Addr::UNSPECIFIED, self.host.port_mac);
                out.daemon.arp_request(sender, ip, owner)
            }
            IpAddr::V4(v4) => match self.arp_senders.choose_peer(v4) {
                // A bridge learns where to send the answer from the frame's source.
                Some(peer) => DaemonStation { mac: peer.1 }.arp_request(peer, v4, owner),
                // Only a probe is sure to pass the host's reverse-path filter. The ipvlan has
                // finished probing for this address, so ours cannot be taken for a conflict.
                None if is_ipvlan_address && self.recent_requests.find(now, ip, None).is_none() => {
                    out.daemon.address_request(ip, Ipv4Addr::UNSPECIFIED, owner)
                }
                None => out.daemon.address_request(ip, DUMMY_ADDRESS, owner),
            },
            // The host is solicited by multicast, as peers do it, since its firewall may match on
            // the group.
            IpAddr::V6(ip) => {
                out.daemon.solicitation(ip, owner.filter(|&mac| mac != self.host.mac))
            }
        });
    }

    /// Learns from a packet's source address. That is weak evidence, because a router forwards the
    /// packets of others.
    #[inline]
    pub fn handle_traffic(&mut self, now: Instant, ip: IpAddr, mac: Mac, out: &mut Outbox) {
        if self.is_guest(mac, out)
            && self.is_learnable(ip)
            && self.guests.learn(now, ip, mac, Evidence::Traffic)
        {
            self.listeners.querier.keep_querying(now);
            self.search(now, ip, out);
        }
    }

    pub fn handle_claim(&mut self, now: Instant, claim: Claim, out: &mut Outbox) {
        let Claim { ip, mac, is_answer, is_router, is_for_us } = claim;
        if mac == out.daemon.mac || ip.is_unspecified() {
            return;
        }
        self.recent_requests.end_probe(ip);
        self.arp_senders.forget_peer(ip);
        let evidence = Evidence::Claim { is_router };
        if mac == self.host.mac {
            self.forget_guest(now, ip);
            // A reply to our own request adds no alias, since a proxy answers for all that it
            // routes.
            let is_seen_by_peers = !is_for_us || self.aliases.get(ip).is_some();
            if is_seen_by_peers
                && self.is_learnable(ip)
                && self.aliases.learn(now, ip, Mac::default(), evidence)
            {
                self.address_reports.note_change(now);
            }
        } else if self.is_guest(mac, out)
            && self.is_learnable(ip)
            && self.guests.learn(now, ip, mac, evidence)
        {
            self.aliases.forget(ip);
            // The guest may have moved here, or our QP may be new, and peers would not know.
            self.confirm_and_announce(now, ip);
            self.listeners.querier.keep_querying(now);
            self.address_reports.note_change(now);
        }
        if is_answer {
            if let (IpAddr::V4(ip), Some(_)) = (ip, self.owner(ip)) {
                self.arp_senders.locals.note(ip, mac);
            }
            self.announcer.handle_answer(now, ip);
            self.listeners.querier.handle_answer(now);
            if let Some(conflict) = self.conflicts.handle_answer(now, ip) {
                report_conflict(ip, conflict, out);
            }
        }
    }

    /// Takes the claim of an interface on the fabric that `ip` is its own.
    pub fn handle_peer_claim(
        &mut self,
        now: Instant,
        ip: IpAddr,
        (peer, mac): (LinkAddr, Mac),
        out: &mut Outbox,
    ) {
        // A bond's standby port receives the claims of its active port.
        if self.host.is_standby {
            self.forget(now, ip);
        } else if self.host_addresses.contains(&ip) {
            self.conflicts.handle_claim(now, ip, peer);
        } else if ip.is_ipv6() && self.recent_requests.find(now, ip, None) == Some(self.host.mac) {
            // The host's duplicate address detection is about to fail (RFC 4862, 5.4.4).
            report_conflict(ip, self.conflicts.record(now, ip, peer), out);
        } else {
            self.forget(now, ip);
            self.note_peer(now, ip, mac);
        }
    }

    /// Announces an address of ours that the kernel's interface in this host has used as the sender
    /// of a request. Peers that saw the request now send its traffic to that interface.
    pub fn reannounce(&mut self, now: Instant, ip: IpAddr) {
        if self.searches.admit(now, ip) {
            self.confirm_and_announce(now, ip);
        }
    }

    fn note_peer(&mut self, now: Instant, ip: IpAddr, mac: Mac) {
        if let IpAddr::V4(v4) = ip
            && self.owner(ip).is_none()
            && !self.is_on_another_rail(ip)
            && self.arp_senders.peers.note(v4, mac)
            && self.needs_peer_senders()
        {
            self.address_reports.note_change(now);
        }
    }

    fn forget_guest(&mut self, now: Instant, ip: IpAddr) {
        if self.guests.forget(ip) {
            self.handle_address_gone(now, ip);
        }
    }

    fn forget(&mut self, now: Instant, ip: IpAddr) {
        if self.guests.forget(ip) | self.aliases.forget(ip) {
            self.handle_address_gone(now, ip);
        }
    }

    fn handle_address_gone(&mut self, now: Instant, ip: IpAddr) {
        self.announcer.stop(ip);
        self.arp_senders.forget_local(ip);
        self.address_reports.note_change(now);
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
            self.listeners.handle_guest_report(now, group, interest, out);
        } else {
            self.listeners.handle_host_report(now);
        }
    }

    pub fn list(&self, now: Instant) -> impl Iterator<Item = Neighbour> {
        self.guests.iter().map(move |(ip, guest)| Neighbour {
            mac: guest.mac,
            kind: NeighbourKind::Guest { is_claimed: guest.claim != ClaimState::None },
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
            self.address_reports.next_deadline(),
        ])
    }

    /// Does what has become due, and passes the frames that are for the fabric to `send`.
    pub fn handle_timeout(
        &mut self,
        now: Instant,
        out: &mut Outbox,
        mut send: impl FnMut(Vec<u8>, &mut Outbox),
    ) {
        while let Some(action) = self.announcer.poll(now) {
            match action {
                // A broadcast for each address would be flooded to every guest.
                AnnouncerAction::Ask(ip) => self.ask(now, ip, self.owner(ip), out),
                AnnouncerAction::Announce(ip) => {
                    let known = self.guests.get(ip).or(self.aliases.get(ip));
                    let is_router = known.map_or(self.host.is_router, |known| known.is_router);
                    out.counters[Counter::Announcements] += 1;
                    send(out.daemon.announcement(ip, is_router), out);
                }
            }
        }
        for _ in 0..ITEMS_PER_TURN {
            if let Some(ip) = self.conflicts.poll(now) {
                self.ask(now, ip, Some(self.host.mac), out);
            }
            let action =
                self.has_link.then(|| self.guests.poll(now).or_else(|| self.aliases.poll(now)));
            match action.flatten() {
                Some(GuestTimeout::Ask(ip, _)) => self.ask(now, ip, self.owner(ip), out),
                Some(GuestTimeout::Forgotten(ip)) => self.handle_address_gone(now, ip),
                None => {}
            }
        }
        let expects_guests = self.host.is_bridged || self.guests.len() > 0;
        self.listeners.handle_timeout(now, self.has_link, expects_guests, out);
        if self.address_reports.next_deadline().is_some_and(|due| due <= now) {
            let local_addresses = self.local_addresses();
            self.address_reports
                .note_sent(now, local_addresses.guests.len() + local_addresses.aliases.len());
            out.report(Report::LocalAddresses(local_addresses));
        }
    }
}

fn report_conflict(ip: IpAddr, Conflict { rival, should_report }: Conflict, out: &mut Outbox) {
    out.counters[Counter::AddressConflicts] += 1;
    if should_report {
        out.report(Report::AddressConflict { ip, rival });
    }
}
