//! Looks for the kernel's IPoIB on a port, and has the join engine keep out of its way.

use std::collections::BTreeSet;
use std::time::Instant;

use netlink::KernelIpoib;
use tracing::debug;
use wire::{Mgid, PKey};

use super::sharing::{KernelUse, Listing, Repair};
use super::state::Port;
use crate::daemon::environment::Environment;

/// How many times as long as a listing of queue pairs took, no other is made.
const REST_AFTER_LISTING: u32 = 20;

impl Port {
    pub fn kernel_use(&self, pkey: PKey) -> KernelUse {
        self.sharing.use_of(pkey)
    }

    /// Says that an interface is in the partition, and whether its settings forbid any leave.
    pub fn set_shared(&mut self, now: Instant, pkey: PKey, is_forced: bool) {
        self.sharing.add_partition(pkey, is_forced);
        self.tell_engine_of_sharing(now);
    }

    /// Someone else on the port has said that it leaves the group.
    pub fn defend_group(&mut self, now: Instant, mgid: Mgid) {
        if self.engine.lookup(mgid).is_some() {
            self.sharing.repeat(now, Repair::RejoinGroup(mgid));
        }
    }

    /// `went_down` is given if the kernel has had news of its interfaces in this namespace.
    pub fn look_for_kernel(
        &mut self,
        now: Instant,
        went_down: Option<&BTreeSet<u32>>,
        environment: &Environment,
    ) {
        let was_shared: Vec<_> = self.sharing.shared_partitions().collect();
        self.count_kernels_objects(now);
        if let Some(listing) = self.list_kernels_interfaces(went_down.is_some(), environment) {
            self.sharing.set_listing(now, listing, went_down.unwrap_or(&BTreeSet::new()));
            self.has_news = true;
        }
        if self.sharing.suspects_hidden() && now >= self.next_queue_pair_listing {
            self.list_kernels_queue_pairs(now);
        }
        self.has_news |= !self.sharing.shared_partitions().eq(was_shared);
        self.tell_engine_of_sharing(now);
    }

    /// An interface in another namespace may have come up since the last look.
    pub(super) fn look_before_leaving(&mut self, now: Instant) {
        if !self.sharing.has_fresh_count(now) {
            self.count_kernels_objects(now);
            self.tell_engine_of_sharing(now);
        }
    }

    fn count_kernels_objects(&mut self, now: Instant) {
        let objects = match &mut self.adapter {
            Some(adapter) => adapter.handle.kernel_ipoib_objects(),
            None => Ok(Vec::new()),
        };
        let objects = objects.inspect_err(|error| debug!(parent: &self.span, %error, "no count"));
        self.sharing.set_objects(now, objects.ok());
    }

    fn list_kernels_queue_pairs(&mut self, now: Instant) {
        let (start, Some(adapter)) = (Instant::now(), &mut self.adapter) else { return };
        self.sharing
            .set_queue_pairs(now, adapter.handle.kernel_ipoib_queue_pairs().unwrap_or_default());
        self.next_queue_pair_listing = now + start.elapsed() * REST_AFTER_LISTING;
    }

    /// Gives `None` if nothing can have changed. Whatever cannot be listed counts as hidden.
    fn list_kernels_interfaces(
        &self,
        has_news: bool,
        environment: &Environment,
    ) -> Option<Listing> {
        let Environment { fabric, netlink, observer, .. } = environment;
        let known = &self.sharing.listing().foreign;
        let namespaces: BTreeSet<_> = known.iter().map(|&(id, _)| id).collect();
        let is_as_known = || {
            netlink
                .kernel_ipoib_in(namespaces)
                .is_ok_and(|found| known.iter().all(|ib| found.contains(ib)))
        };
        if !has_news && !self.sharing.needs_listing() && is_as_known() {
            return None;
        }
        let mut ports = fabric.ports().unwrap_or_default();
        ports.retain(|port| port.device == self.name.device);
        let is_on_adapter = |ib: &KernelIpoib| {
            ib.guid == self.guid() || ports.iter().any(|port| port.guid == ib.guid)
        };
        let own: Vec<_> = observer.kernel_ipoib().filter(|ib| is_on_adapter(ib)).cloned().collect();
        let mut foreign = Vec::new();
        if self.sharing.interfaces_on_adapter().is_none_or(|all| all > own.len()) {
            foreign = netlink.foreign_kernel_ipoib().unwrap_or_default();
            foreign.retain(|(_, ib)| is_on_adapter(ib));
        }
        Some(Listing { own, foreign })
    }

    fn tell_engine_of_sharing(&mut self, now: Instant) {
        for (pkey, is_shared) in self.sharing.verdicts() {
            self.span.in_scope(|| self.engine.set_shared(now, pkey, is_shared));
        }
    }

    pub(super) fn repair_memberships(&mut self, now: Instant) {
        let _in_span = self.span.enter();
        while let Some(repair) = self.sharing.poll_repair(now) {
            match repair {
                Repair::Check(pkey) => self.engine.check_partition(now, pkey),
                Repair::Rejoin(pkey) => self.engine.rejoin_partition(now, pkey),
                Repair::RejoinGroup(mgid) => self.engine.rejoin_group(now, mgid),
            }
        }
    }
}
