//! From a destination to an address handle, asking the control plane on a miss.

use std::time::Instant;

use fabric::{Address, QueuePair};
use wire::{LinkAddr, Mac, Mgid, Qpn};

use super::Reporter;
use crate::tables::{Awaited, Groups, Peers};
use crate::{DropReason, PathOutcome, Report, limits};

#[derive(Clone, Copy, Debug)]
pub enum Destination {
    Peer(Mac),
    Group(Mgid),
}

pub struct Target<'a> {
    pub address: &'a Address,
    pub remote: LinkAddr,
}

pub enum Miss {
    Wait(Awaited),
    Drop(DropReason),
}

#[derive(Default)]
pub struct Router {
    pub peers: Peers,
    pub groups: Groups,
    path_queries: usize,
}

impl Router {
    #[inline]
    pub fn route(
        &mut self,
        now: Instant,
        destination: Destination,
        report: &Reporter,
    ) -> Result<Target<'_>, Miss> {
        match destination {
            Destination::Peer(mac) => self.route_to_peer(now, mac, report),
            Destination::Group(mgid) => self.route_to_group(now, mgid, report),
        }
    }

    #[inline]
    fn route_to_peer(
        &mut self,
        now: Instant,
        mac: Mac,
        report: &Reporter,
    ) -> Result<Target<'_>, Miss> {
        let peer = self.peers.get_mut(mac).ok_or(Miss::Wait(Awaited::Peer(mac)))?;
        let mut backlogged = false;
        if peer.use_path(now) {
            backlogged = self.path_queries >= limits::PATH_QUERIES;
            if !backlogged {
                self.path_queries += 1;
                peer.start_query();
                report(Report::NeedPath(peer.address));
            }
        }
        match peer.route.address() {
            Some(address) => Ok(Target { address, remote: peer.address }),
            None if peer.is_querying() => Err(Miss::Wait(Awaited::Path(mac))),
            None if backlogged => Err(Miss::Drop(DropReason::TxBacklogFull)),
            None if peer.route.is_known() => Err(Miss::Drop(DropReason::TxNoAddressHandle)),
            None => Err(Miss::Drop(DropReason::TxNoPath)),
        }
    }

    fn route_to_group(
        &mut self,
        now: Instant,
        mgid: Mgid,
        report: &Reporter,
    ) -> Result<Target<'_>, Miss> {
        let group = self.groups.use_group(now, mgid, || report(Report::NeedGroup(mgid)));
        let group = group.ok_or(Miss::Drop(DropReason::TxBacklogFull))?;
        let remote = LinkAddr { qpn: Qpn::MULTICAST, gid: mgid.into() };
        match group.route.address() {
            Some(address) => Ok(Target { address, remote }),
            None if !group.answered => Err(Miss::Wait(Awaited::Group(mgid))),
            None if group.route.is_known() => Err(Miss::Drop(DropReason::TxNoAddressHandle)),
            None => Err(Miss::Drop(DropReason::TxNoGroup)),
        }
    }

    /// Records the end of a path query. Returns the peer's MAC, unless it has been evicted.
    pub fn end_path_query(
        &mut self,
        now: Instant,
        address: LinkAddr,
        outcome: PathOutcome,
        queue_pair: Option<&mut QueuePair>,
    ) -> Option<Mac> {
        self.path_queries = self.path_queries.saturating_sub(1);
        let mac = self.peers.mac_of(address)?;
        let peer = self.peers.get_mut(mac)?;
        peer.end_query(now, outcome);
        if queue_pair.is_none_or(|queue_pair| peer.route.prepare(queue_pair, address.qpn).is_err())
        {
            // Asking again is what brings the next attempt at a handle.
            peer.end_query(now, PathOutcome::Unanswered);
        }
        Some(mac)
    }
}
