//! Decides what happens to each packet, as an IPoIB node with an Ethernet host behind it.
//!
//! The [`Forwarder`] does no I/O, reads no clock and makes no pass over a payload. Its calls are
//! short, so several workers can share it. After a call, drain [`Forwarder::poll_output`]; before
//! sleeping, read [`Forwarder::next_deadline`].
//!
//! The tables are in `peers` for the fabric's side and in `local` for the TAP's. Each is bounded.
//! One that has timers offers `next_deadline`, and `poll`, which yields what has become due.

mod admission;
mod daemon_station;
mod deadlines;
mod fragments;
mod inbound;
mod local;
mod outbound;
mod outbox;
mod peers;
mod tap_frame;
#[cfg(test)]
mod tests;
mod throttle;

use std::net::IpAddr;
use std::time::Instant;

use fabric::Address;
use translate::ip::Kind;
use translate::membership::{self, Interest, Purpose};
use translate::{dhcp, ethernet};
use wire::{AddressVector, Lid, LinkAddr, Mac, Mgid, Qpn};

use crate::counters::Losses;
use crate::packets::{Inbound, Outbound, PACKET_START, ReceiveInfo};
use crate::{
    Counter, Host, LinkConfig, LocalAddresses, Neighbour, PathOutcome, ProbeError, ProbeReply,
    Report, Stats,
};
use admission::{Admission, Verdict};
use daemon_station::DaemonStation;
use deadlines::ITEMS_PER_TURN;
pub use deadlines::earliest;
use inbound::Ingress;
pub use inbound::Shield;
use local::claims::Claims;
use local::dad::DadProbes;
use local::hairpin::Hairpin;
use local::port_claims::PortClaims;
use outbound::Egress;
pub use outbound::{FrameOrigin, Transmission};
use outbox::Outbox;
pub use outbox::{AddressRequest, Output};
use peers::prober::{ProbeAction, Prober};
use peers::router::Router;
pub use peers::table::Peers;
use peers::waiting::Awaited;
use tap_frame::TapFrame;
use throttle::Throttle;

/// Where the packet at [`PACKET_START`] goes.
#[derive(Debug, Default)]
pub struct Routing<'a> {
    pub fabric: Option<Transmission<'a>>,
    /// The header with which it is turned back to the TAP. Such a packet is never translated.
    pub hairpin: Option<ethernet::Header>,
}

#[derive(Default)]
pub struct Forwarder {
    link: Option<LinkConfig>,
    /// The last link, even after it has ended, to find what a new one changes.
    last_link: Option<LinkConfig>,
    router: Router,
    claims: Claims,
    hairpin: Hairpin,
    dhcp: dhcp::Translator,
    dad_probes: DadProbes,
    port_claims: PortClaims,
    prober: Prober<ProbeReply>,
    port_leaves: Throttle<IpAddr>,
    /// The packet that an outbound translation makes.
    translated: Vec<u8>,
    out: Outbox,
}

/// Packets.
impl Forwarder {
    #[inline]
    pub fn link(&self) -> Option<LinkConfig> {
        self.link
    }

    /// Routes the frame at the start of `buffer`, and translates it there if it needs that. A
    /// frame that goes nowhere has been consumed, kept for later, or dropped and counted.
    #[inline]
    pub fn route_frame(
        &mut self,
        now: Instant,
        from: FrameOrigin,
        outbound: &Outbound,
        buffer: &mut [u8],
    ) -> Routing<'_> {
        let Self {
            router, claims, hairpin, dhcp, dad_probes, port_claims, translated, out, ..
        } = self;
        let Some(link) = out.counters.count(self.link.as_ref().ok_or(Counter::TxNoLink)) else {
            return Routing::default();
        };
        let sender = claims.stations.station(outbound.header.source, out);
        let parsed = TapFrame::parse(outbound, buffer, sender).map_err(|_| Counter::TxMalformed);
        let Some(frame) = out.counters.count(parsed) else { return Routing::default() };
        let mut admission = Admission { now, link, peers: &mut router.peers, claims, hairpin, out };
        let admitted = admission.admit(&frame, from.has_waited);
        let Verdict { is_for_fabric, hairpin } = out.counters.count(admitted).unwrap_or_default();
        let egress = Egress {
            now,
            link,
            from,
            router,
            claims,
            dhcp,
            dad_probes,
            port_claims,
            translated,
            out,
        };
        let (fabric, translation) = is_for_fabric.then(|| egress.route(&frame)).flatten().unzip();
        if let Some(packet) = translation.flatten() {
            buffer[PACKET_START..][..packet.len()].copy_from_slice(packet);
        }
        Routing { fabric, hairpin }
    }

    /// The next frame that is to be routed ahead of what the TAP's `queue` has. The forwarder's
    /// own frames leave by queue 0.
    #[inline]
    pub fn next_waiting(&mut self, queue: usize) -> Option<Vec<u8>> {
        self.router.waiting.next_ready(queue).map(|frame| frame.bytes)
    }

    /// Whether [`Forwarder::next_waiting`] has a frame.
    #[inline]
    pub fn has_waiting(&self, queue: usize) -> bool {
        self.router.waiting.has_ready(queue)
    }

    /// The header for a run of `packets` that need no translation, of which `inbound` is the
    /// first. Gives `None` if they have been dropped and counted.
    #[inline]
    pub fn header_for(
        &mut self,
        now: Instant,
        info: &ReceiveInfo,
        inbound: &Inbound<'_>,
        packets: usize,
    ) -> Option<ethernet::Header> {
        if inbound.ip.is_some_and(|ip| ip.kind == Kind::Membership) {
            self.snoop_membership(now, info, inbound.packet);
        }
        self.ingress(now, info)?.header_for(inbound, packets)
    }

    /// Notes a router's query, and reports the groups that another QP of our port leaves. That ends
    /// our membership too, and only the leaver's IGMP or MLD shows it.
    #[cold]
    fn snoop_membership(&mut self, now: Instant, info: &ReceiveInfo, packet: &[u8]) {
        let Ok(report) = membership::parse(packet) else { return };
        if report.purpose() == Purpose::Query {
            self.claims.stations.listeners.querier.handle_other_query(now);
        }
        let is_own_port =
            |(gid, link): (wire::Gid, LinkConfig)| gid.guid() == link.address.gid.guid();
        if info.sender.zip(self.link).is_some_and(is_own_port) {
            for (group, interest) in report {
                if interest == Interest::MaybeLeft && self.port_leaves.admit(now, group) {
                    self.out.report(Report::PortLeaves(group));
                }
            }
        }
    }

    /// Puts a packet's Ethernet form in `translated`, and gives its header. Gives `None` if the
    /// packet has been consumed, or dropped and counted.
    pub fn translate(
        &mut self,
        now: Instant,
        info: &ReceiveInfo,
        inbound: &Inbound<'_>,
        translated: &mut Vec<u8>,
    ) -> Option<ethernet::Header> {
        translated.clear();
        let delivery = self.ingress(now, info)?.translate(inbound, translated);
        self.out.counters.count(delivery)?
    }

    #[inline]
    fn ingress<'a>(&'a mut self, now: Instant, info: &'a ReceiveInfo) -> Option<Ingress<'a>> {
        let Self { link, router, claims, dhcp, prober, out, .. } = self;
        let link = out.counters.count(link.as_ref().ok_or(Counter::RxNoLink))?;
        Some(Ingress { now, link, info, router, claims, dhcp, prober, out })
    }

    /// The multicast that must not be merged, because it is copied to each guest.
    #[inline]
    pub fn shield(&self) -> Shield {
        Shield::of(&self.claims.stations)
    }

    /// Who sent a datagram. The GID is zero where it is unknown.
    pub fn sender_of(&self, info: &ReceiveInfo) -> LinkAddr {
        let known = || Some(self.router.peers.address_of_source((info.lid, info.qpn))?.gid);
        LinkAddr { qpn: info.qpn, gid: info.sender.or_else(known).unwrap_or_default() }
    }
}

/// Inputs from the control plane and the queue pair.
impl Forwarder {
    /// Starts or changes the link, once the QP has its keys.
    pub fn start_link(&mut self, now: Instant, link: LinkConfig) {
        let last = self.last_link.replace(link);
        if let Some(last) = last {
            if last.partition != link.partition {
                self.end_link();
                self.router.peers.forget_paths();
            }
            self.router.peers.change_prefix(last.address.gid.prefix(), link.address.gid.prefix());
            // The LID, SL or traffic class of any path may have changed with ours.
            self.router.peers.refresh_paths();
        }
        self.out.daemon = DaemonStation::of(link.address);
        let before = self.link.replace(link);
        if before.is_none_or(|before| (before.address, before.lid) != (link.address, link.lid)) {
            self.claims
                .start_link(now, last.is_some_and(|last| last.address.gid != link.address.gid));
        }
    }

    pub fn end_link(&mut self) {
        self.link = None;
        self.router.end_link(&mut self.out);
        self.claims.end_link();
    }

    /// Ends the link, and drops every address handle and every guest's QP.
    pub fn lose_queue_pair(&mut self) {
        self.end_link();
        self.router.peers.forget_paths();
        self.dad_probes.detached_all();
        self.claims.stations.guests.lose_qps();
    }

    pub fn attached(&mut self, now: Instant, mgid: Mgid, mlid: Lid) {
        self.dad_probes.attached(now, mgid, mlid);
    }

    pub fn detached(&mut self, mgid: Mgid, mlid: Lid) {
        self.dad_probes.detached(mgid, mlid);
    }

    pub fn set_host(&mut self, now: Instant, host: Host) {
        self.dhcp.set_identity(host.mac, host.dhcp_identity.clone());
        self.claims.set_host(now, host, &mut self.out);
    }

    pub fn restore(&mut self, now: Instant, local_addresses: LocalAddresses) {
        self.claims.restore(now, local_addresses, &self.out);
    }

    pub fn restore_peers(&mut self, now: Instant, peers: &[(IpAddr, LinkAddr)]) {
        for &(ip, address) in peers {
            self.router.peers.learn(now, address, Some(ip));
        }
    }

    pub fn announce(&mut self, now: Instant) {
        self.claims.announce_all(now);
    }

    pub fn local_addresses(&self) -> LocalAddresses {
        self.claims.local_addresses()
    }

    pub fn confirmed_aliases(&self) -> Vec<IpAddr> {
        let mut aliases = self.local_addresses().aliases;
        aliases.retain(|&ip| self.claims.stations.addresses.is_confirmed(ip));
        aliases
    }

    pub fn handle_path(&mut self, now: Instant, peer: LinkAddr, outcome: PathOutcome) {
        self.router.handle_path(now, peer, outcome, &mut self.out);
    }

    pub fn refresh_paths(&mut self) {
        self.router.peers.refresh_paths();
    }

    pub fn handle_group_route(&mut self, now: Instant, mgid: Mgid, vector: Option<AddressVector>) {
        self.router.handle_group_route(now, mgid, vector, &mut self.out);
    }

    pub fn forget_group(&mut self, mgid: Mgid) {
        self.router.forget_group(mgid, &mut self.out);
    }

    /// Takes the answer to [`Output::MakeAddress`]. `None` says that the adapter refused.
    pub fn handle_address(
        &mut self,
        now: Instant,
        request: AddressRequest,
        handle: Option<Address>,
    ) {
        self.router.handle_address(now, request, handle);
    }

    /// Takes the answer to [`Output::AddGuest`].
    pub fn handle_guest_qp(&mut self, now: Instant, guest: Mac, outcome: fabric::Result<Qpn>) {
        let gid = self.last_link.map(|link| link.address.gid).unwrap_or_default();
        let outcome = outcome.map(|qpn| LinkAddr { qpn, gid });
        self.claims.stations.guests.handle_qp(now, guest, outcome, &mut self.out);
        self.router.waiting.release(Awaited::QueuePair(guest));
        self.claims.handle_new_qp(now, guest);
    }

    pub fn recheck_listeners(&mut self, now: Instant) {
        self.claims.stations.listeners.querier.recheck(now);
    }

    pub fn set_guests_only(&mut self, guests_only: bool) {
        self.claims.stations.guests_only = guests_only;
    }

    pub fn resolve_port_claims(&mut self, is_ours: bool) {
        for frame in self.port_claims.resolve(is_ours) {
            self.router.send(frame, &mut self.out);
        }
    }

    pub fn probe(&mut self, now: Instant, target: IpAddr, reply: ProbeReply) {
        if self.link.is_none() {
            reply(Err(ProbeError::LinkDown));
        } else if let Err(reply) = self.prober.start(now, target, reply) {
            reply(Err(ProbeError::Busy));
        }
    }
}

/// Outputs and timers.
impl Forwarder {
    #[inline]
    pub fn poll_output(&mut self) -> Option<Output> {
        self.out.outputs.pop_front()
    }

    /// When [`Forwarder::handle_timeout`] is due. An idle interface has no timer, unless it has
    /// [`LocalAddresses`].
    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        earliest([
            self.router.next_deadline(),
            self.claims.next_deadline(),
            self.hairpin.next_deadline(),
            self.out.copies.next_deadline(),
            self.dad_probes.next_deadline(),
            self.prober.next_deadline(),
        ])
    }

    /// Does a bounded part of what is due. If more is left, the next deadline has already passed.
    #[cold]
    pub fn handle_timeout(&mut self, now: Instant) {
        let Self { router, out, .. } = self;
        router.handle_timeout(now, out);
        for frame in self.claims.handle_timeout(now, &router.peers, out) {
            router.send(frame, out);
        }
        self.hairpin.handle_timeout(now, &self.claims, &router.peers, out);
        let copies = std::iter::from_fn(|| out.copies.pop()).take(ITEMS_PER_TURN);
        out.outputs.extend(copies.map(Output::ToHost));
        for frame in std::iter::from_fn(|| self.dad_probes.poll(now)).take(ITEMS_PER_TURN) {
            router.send(frame, out);
        }
        while let Some(action) = self.prober.poll(now) {
            match action {
                ProbeAction::Ask(ip) => {
                    router.send(self.claims.requests.for_fabric(ip, None, out.daemon), out);
                }
                ProbeAction::Finish(reply, answers) => reply(Ok(answers)),
            }
        }
    }

    pub fn neighbours(&self, now: Instant) -> impl Iterator<Item = Neighbour> {
        self.router.peers.list(now).chain(self.claims.stations.list(now))
    }

    #[inline]
    pub(crate) fn losses(&self) -> Losses {
        self.out.counters.losses()
    }

    /// The tables' sizes, and what the forwarder itself has counted.
    pub fn stats(&self) -> Stats {
        let mut counters = self.out.counters.clone();
        counters[Counter::PeersEvicted] = self.router.peers.evicted();
        let tables = [
            ("peers", self.router.peers.len()),
            ("groups_sent_to", self.router.groups.len()),
            ("guests", self.claims.stations.guests.len()),
            ("guest_addresses", self.claims.stations.addresses.of_guests()),
            ("guest_groups", self.claims.stations.listeners.querier.len()),
            ("waiting_frames", self.router.waiting.len()),
        ];
        Stats { counters, tables: tables.map(|(name, len)| (name, len as u64)).into() }
    }
}
