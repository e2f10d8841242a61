//! Finds a destination's address handle. On a miss it keeps the frame, and asks for a path or a
//! join.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use fabric::Address;
use wire::{AddressVector, LinkAddr, Mac, Mgid, Qpn};

use super::groups::{Groups, Quota};
use super::route::Route;
use super::table::Peers;
use super::waiting::{Awaited, Waiting};
use crate::forwarder::deadlines::{ITEMS_PER_TURN, earliest};
use crate::forwarder::local::requests::Requests;
use crate::forwarder::outbox::{AddressRequest, Destination, Outbox, Output};
use crate::forwarder::throttle::Throttle;
use crate::limits::{self, Pool, Priority};
use crate::{Counter, PathOutcome, Report};

/// A burst of stale MACs shares one report.
const REPORT_DELAY: Duration = Duration::from_millis(10);

/// A frame that needs a route.
pub struct RouteRequest<'a> {
    pub destination: Destination,
    /// The IP address to resolve if the destination MAC is one that we have forgotten.
    pub next_hop: IpAddr,
    pub pool: Pool,
    pub quota: Quota,
    pub queue: usize,
    pub frame: &'a [u8],
}

#[derive(Default)]
pub struct Router {
    pub peers: Peers,
    pub groups: Groups,
    pub waiting: Waiting,
    path_queries: usize,
    searches: Throttle<Mac>,
    stale_macs: Option<(Instant, Vec<Mac>)>,
}

impl Router {
    /// Gives the handle and the remote address, or `None` if the frame now waits for them.
    #[inline]
    pub fn route(
        &mut self,
        now: Instant,
        request: &RouteRequest<'_>,
        requests: &Requests,
        out: &mut Outbox,
    ) -> Result<Option<(&Address, LinkAddr)>, Counter> {
        let RouteRequest { destination, pool, queue, frame, .. } = *request;
        let (route, remote, awaited, miss) = match destination {
            Destination::Peer(mac) if self.peers.get(mac).is_none() => {
                self.search(now, mac, request.next_hop, requests, out);
                return self
                    .waiting
                    .hold(now, Awaited::Peer(mac), queue, pool, frame)
                    .map(|()| None);
            }
            Destination::Peer(mac) => {
                let peer = self.peers.destination(now, mac).ok_or(Counter::TxUnknownPeer)?;
                let mut miss = Counter::TxNoPath;
                if peer.path.needs_query(now) {
                    let shares = if pool.priority == Priority::Essential { 2 } else { 1 };
                    if self.path_queries < shares * limits::PATH_QUERIES {
                        self.path_queries += 1;
                        peer.path.start_query();
                        out.report(Report::NeedPath(peer.address));
                    } else {
                        miss = Counter::TxBacklogFull;
                    }
                }
                let miss = (!peer.path.is_querying()).then_some(miss);
                (&mut peer.path.route, peer.address, Awaited::Path(mac), miss)
            }
            Destination::Group(mgid) => {
                if !self.groups.contains(mgid) {
                    self.admit(now, mgid, request.quota, out)?;
                }
                let group = self.groups.destination(now, mgid).ok_or(Counter::TxNoGroup)?;
                let remote = LinkAddr { qpn: Qpn::MULTICAST, gid: mgid.into() };
                let miss = group.is_answered.then_some(Counter::TxNoGroup);
                (&mut group.route, remote, Awaited::Group(mgid), miss)
            }
        };
        request_handle(now, route, destination, remote.qpn, out);
        match (route.handle(), route.vector(), miss) {
            (Some(handle), ..) => Ok(Some((handle, remote))),
            (None, Some(_), _) if !route.awaits_handle() => Err(Counter::TxNoAddressHandle),
            (None, None, Some(reason)) => Err(reason),
            _ => self.waiting.hold(now, awaited, queue, pool, frame).map(|()| None),
        }
    }

    #[cold]
    fn admit(
        &mut self,
        now: Instant,
        mgid: Mgid,
        quota: Quota,
        out: &mut Outbox,
    ) -> Result<(), Counter> {
        let admitted = self.groups.admit(now, mgid, quota).ok_or(Counter::TxBacklogFull)?;
        if let Some(evicted) = admitted.evicted {
            self.release_group(evicted, out);
        }
        out.report(Report::NeedGroup(mgid));
        Ok(())
    }

    /// Sends an ARP request or a solicitation for a forgotten peer, which gets the same MAC when it
    /// is heard again. That does not find a gateway, whose IP address is not in the frame. So the
    /// MAC is also reported as stale, and the host resolves it again.
    #[cold]
    fn search(
        &mut self,
        now: Instant,
        mac: Mac,
        ip: IpAddr,
        requests: &Requests,
        out: &mut Outbox,
    ) {
        if self.searches.admit(now, mac) {
            self.send(requests.for_fabric(ip, None, out.daemon), out);
            self.note_stale(now, mac);
        }
    }

    /// Queues ARP or neighbour discovery for the fabric.
    pub fn send(&mut self, frame: Vec<u8>, out: &mut Outbox) {
        out.counters.count(self.waiting.send(frame));
    }

    fn note_stale(&mut self, now: Instant, mac: Mac) {
        self.stale_macs.get_or_insert((now + REPORT_DELAY, Vec::new())).1.push(mac);
    }

    pub fn handle_path(
        &mut self,
        now: Instant,
        address: LinkAddr,
        outcome: PathOutcome,
        out: &mut Outbox,
    ) {
        self.path_queries = self.path_queries.saturating_sub(1);
        let peer = self.peers.mac_of(address).and_then(|mac| self.peers.get_mut(mac));
        let Some(peer) = peer else { return };
        let mac = peer.mac;
        peer.path.end_query(now, outcome);
        if !request_handle(now, &mut peer.path.route, Destination::Peer(mac), address.qpn, out) {
            self.waiting.release(Awaited::Path(mac));
        }
        if outcome == PathOutcome::Refused {
            self.note_stale(now, mac);
        }
    }

    pub fn handle_group_route(
        &mut self,
        now: Instant,
        mgid: Mgid,
        vector: Option<AddressVector>,
        out: &mut Outbox,
    ) {
        let Some(group) = self.groups.get_mut(mgid) else { return };
        group.is_answered = true;
        group.route.set(vector);
        if !request_handle(now, &mut group.route, Destination::Group(mgid), Qpn::MULTICAST, out) {
            self.waiting.release(Awaited::Group(mgid));
        }
    }

    pub fn handle_address(
        &mut self,
        now: Instant,
        request: AddressRequest,
        handle: Option<Address>,
    ) {
        let (route, awaited) = match request.destination {
            Destination::Peer(mac) => {
                (self.peers.get_mut(mac).map(|peer| &mut peer.path.route), Awaited::Path(mac))
            }
            Destination::Group(mgid) => {
                (self.groups.get_mut(mgid).map(|group| &mut group.route), Awaited::Group(mgid))
            }
        };
        if route.is_some_and(|route| route.set_handle(now, request.vector, handle)) {
            self.waiting.release(awaited);
        }
    }

    pub fn forget_group(&mut self, mgid: Mgid, out: &mut Outbox) {
        if self.groups.remove(mgid) {
            self.release_group(mgid, out);
        }
    }

    fn release_group(&mut self, mgid: Mgid, out: &mut Outbox) {
        out.report(Report::GroupIdle(mgid));
        self.waiting.release(Awaited::Group(mgid));
    }

    pub fn end_link(&mut self, out: &mut Outbox) {
        self.waiting.release_all();
        self.groups.remove_all().for_each(|mgid| out.report(Report::GroupIdle(mgid)));
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        earliest([
            self.peers.next_deadline(),
            self.groups.next_deadline(),
            self.waiting.next_deadline(),
            self.stale_macs.as_ref().map(|&(due, _)| due),
        ])
    }

    pub fn handle_timeout(&mut self, now: Instant, out: &mut Outbox) {
        self.peers.handle_timeout(now);
        for mgid in std::iter::from_fn(|| self.groups.poll(now)).take(ITEMS_PER_TURN) {
            out.report(Report::GroupIdle(mgid));
        }
        while let Some((reason, frames)) = self.waiting.poll(now) {
            out.counters[reason] += frames;
        }
        if let Some((_, macs)) = self.stale_macs.take_if(|(due, _)| *due <= now) {
            out.report(Report::StaleMacs(macs));
        }
    }
}

/// Asks for the route's address handle if it needs one. Returns whether one is on its way.
#[inline]
fn request_handle(
    now: Instant,
    route: &mut Route,
    destination: Destination,
    qpn: Qpn,
    out: &mut Outbox,
) -> bool {
    if let Some(vector) = route.request_handle(now) {
        out.outputs.push_back(Output::MakeAddress(AddressRequest { destination, vector, qpn }));
    }
    route.awaits_handle()
}
