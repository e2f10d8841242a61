//! The node's response to each command.

use fabric::QueuePair;
use wire::{AddressVector, Lid, LinkAddr, Mgid, Qpn};

use super::Node;
use super::announce::Series;
use crate::tables::Awaited;
use crate::{Counter, Host, Link, Neighbour, Observer, PathOutcome, Report, Stats, macs};

impl Node {
    pub fn start_link(&mut self, link: Link, queue_pair: Option<&mut QueuePair>) {
        let outcome = present(queue_pair).and_then(|queue_pair| queue_pair.set_keys(link.keys));
        match outcome {
            Ok(()) => self.enter(link),
            Err(_) => self.end_link(),
        }
        self.report(Report::LinkSet(link, outcome));
    }

    fn enter(&mut self, link: Link) {
        let has_new_gid = self.last_link.is_some_and(|last| last.address.gid != link.address.gid);
        if let Some(last) = self.last_link.replace(link) {
            if last.partition != link.partition {
                self.end_link();
                self.router.peers.forget_paths();
            }
            let (old, new) = (last.address.gid.prefix(), link.address.gid.prefix());
            if old != new {
                self.router.peers.change_prefix(old, new);
            }
            // The LID, SL or traffic class of any path may have changed with ours.
            self.router.peers.refresh_paths();
        }
        let before = self.link.replace(link);
        self.service_mac = macs::service(link.address);
        if before.is_none() {
            // A guest's address may have moved to another host while we could not hear.
            self.guests.doubt_all();
        }
        if before.is_none_or(|before| (before.address, before.lid) != (link.address, link.lid)) {
            self.draw_traffic(if has_new_gid { Series::AnnounceNewGid } else { Series::Announce });
        }
    }

    /// For when traffic should start to come through us, and nobody may know that yet.
    fn draw_traffic(&mut self, series: Series) {
        self.announce_everything(series);
        self.seek_listeners();
    }

    pub fn end_link(&mut self) {
        self.link = None;
        self.waiting.release_all();
        for mgid in self.router.groups.take_all() {
            (self.report)(Report::GroupIdle(mgid));
        }
    }

    pub fn lose_queue_pair(&mut self) {
        self.end_link();
        self.router.peers.forget_paths();
        self.router.groups.detached_all();
    }

    pub fn set_host(&mut self, host: Host) {
        self.dhcp.set_identity(host.mac, host.dhcp_identity.clone());
        let known =
            std::mem::replace(&mut self.host_addresses, host.addresses.iter().copied().collect());
        let added: Vec<_> = self.host_addresses.difference(&known).copied().collect();
        for &ip in &added {
            self.guests.forget(ip);
        }
        let newly_bridged = host.is_bridged && !self.host.is_bridged;
        let takes_over = self.host.is_standby && !host.is_standby;
        self.host = host;
        // Peers may still hold the link address that the address had on ib0, or on another host.
        self.begin(Series::Announce, added);
        if takes_over {
            self.guests.doubt_all();
            self.draw_traffic(Series::Announce);
        } else if newly_bridged {
            self.seek_listeners();
        }
    }

    pub fn attach(&mut self, mgid: Mgid, mlid: Lid, queue_pair: Option<&mut QueuePair>) {
        let outcome = present(queue_pair).and_then(|queue_pair| queue_pair.attach(mgid, mlid));
        if outcome.is_ok() {
            self.router.groups.attached(self.now, mgid, mlid);
        }
        self.report(Report::Attached(mgid, mlid, outcome));
    }

    pub fn detach(&mut self, mgid: Mgid, mlid: Lid, queue_pair: Option<&mut QueuePair>) {
        // It fails only where there is nothing to detach: the attach failed, or the QP is gone.
        let _ = present(queue_pair).and_then(|queue_pair| queue_pair.detach(mgid, mlid));
        self.router.groups.detached(mgid, mlid);
    }

    pub fn route_group(
        &mut self,
        mgid: Mgid,
        vector: Option<AddressVector>,
        queue_pair: Option<&mut QueuePair>,
    ) {
        if let (Some(group), Some(queue_pair)) = (self.router.groups.get_mut(mgid), queue_pair) {
            group.answered = true;
            group.route.set(vector);
            // Sends count a failure, and upkeep tries again.
            let _ = group.route.prepare(queue_pair, Qpn::MULTICAST);
            self.waiting.release(Awaited::Group(mgid));
        }
    }

    pub fn forget_group(&mut self, mgid: Mgid) {
        if self.router.groups.remove(mgid) {
            self.report(Report::GroupIdle(mgid));
            self.waiting.release(Awaited::Group(mgid));
        }
    }

    pub fn route_peer(
        &mut self,
        peer: LinkAddr,
        outcome: PathOutcome,
        queue_pair: Option<&mut QueuePair>,
    ) {
        if let Some(mac) = self.router.end_path_query(self.now, peer, outcome, queue_pair) {
            self.waiting.release(Awaited::Path(mac));
            if outcome == PathOutcome::Refused {
                self.note_stale(mac);
            }
        }
    }

    pub fn refresh_paths(&mut self) {
        self.router.peers.refresh_paths();
    }

    pub fn observe(&mut self, observer: Observer) {
        self.ledger.observers.push(observer);
    }

    pub fn neighbours(&self) -> Vec<Neighbour> {
        self.router.peers.list().chain(self.guests.list()).collect()
    }

    pub fn stats(&self) -> Stats {
        let mut counters = self.ledger.counters.clone();
        counters[Counter::PeersEvicted] = self.router.peers.evicted();
        let tables = [
            ("peers", self.router.peers.len()),
            ("groups_sent_to", self.router.groups.len()),
            ("guest_addresses", self.guests.len()),
            ("guest_groups", self.listeners.len()),
            ("waiting_frames", self.waiting.len()),
        ];
        Stats { counters, tables: tables.map(|(name, len)| (name, len as u64)).into() }
    }
}

fn present(queue_pair: Option<&mut QueuePair>) -> fabric::Result<&mut QueuePair> {
    queue_pair.ok_or(fabric::Error::DeviceGone)
}
