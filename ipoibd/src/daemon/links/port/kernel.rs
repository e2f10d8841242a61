//! Looks for the kernel's IPoIB on a port. [`Sharing`] judges what is found.

use std::collections::BTreeSet;
use std::time::Instant;

use fabric::PortName;
use netlink::KernelIpoib;
use tracing::debug;
use wire::Guid;

use super::adapter::Adapter;
use super::sharing::{Listing, Sharing};
use crate::daemon::environment::Environment;

/// After a listing of queue pairs, none is made for this many times as long as it took.
const REST_AFTER_LISTING: u32 = 20;

pub struct KernelWatch {
    sharing: Sharing,
    next_queue_pair_listing: Instant,
}

impl KernelWatch {
    pub fn new(now: Instant, port: Guid) -> Self {
        Self { sharing: Sharing::new(port), next_queue_pair_listing: now }
    }

    pub fn sharing(&self) -> &Sharing {
        &self.sharing
    }

    pub fn sharing_mut(&mut self) -> &mut Sharing {
        &mut self.sharing
    }

    /// Returns whether the kernel's use of the port may have changed.
    pub fn look(
        &mut self,
        now: Instant,
        port: &PortName,
        mut adapter: Option<&mut Adapter>,
        went_down: Option<&BTreeSet<u32>>,
        environment: &Environment,
    ) -> bool {
        let was_shared: Vec<_> = self.sharing.shared_partitions().collect();
        self.count_objects(now, adapter.as_deref_mut());
        let must_list =
            went_down.is_some() || self.sharing.needs_listing() || !self.is_as_listed(environment);
        if must_list {
            let listing = self.list_interfaces(port, environment);
            self.sharing.set_listing(now, listing, went_down.unwrap_or(&BTreeSet::new()));
        }
        if let Some(adapter) = adapter
            && self.sharing.suspects_hidden()
            && now >= self.next_queue_pair_listing
        {
            let start = Instant::now();
            let queue_pairs = adapter.handle_mut().kernel_ipoib_queue_pairs().unwrap_or_default();
            self.sharing.set_queue_pairs(now, queue_pairs);
            self.next_queue_pair_listing = now + start.elapsed() * REST_AFTER_LISTING;
        }
        must_list || !self.sharing.shared_partitions().eq(was_shared)
    }

    pub fn count_objects(&mut self, now: Instant, adapter: Option<&mut Adapter>) {
        let objects = adapter.map_or(Ok(Vec::new()), |own| own.handle_mut().kernel_ipoib_objects());
        let objects =
            objects.inspect_err(|error| debug!(%error, "cannot count the kernel's objects"));
        self.sharing.set_objects(now, objects.ok());
    }

    /// Whether the interfaces in other namespaces are as they were, since they raise no event.
    fn is_as_listed(&self, environment: &Environment) -> bool {
        let known = &self.sharing.listing().foreign;
        let namespaces: BTreeSet<_> = known.iter().map(|&(id, _)| id).collect();
        let found = environment.netlink.kernel_ipoib_in(namespaces);
        found.is_ok_and(|found| known.iter().all(|ib| found.contains(ib)))
    }

    /// Whatever cannot be listed counts as hidden.
    fn list_interfaces(&self, port: &PortName, environment: &Environment) -> Listing {
        let Environment { fabric, netlink, observer, .. } = environment;
        let mut ports = fabric.ports().unwrap_or_default();
        ports.retain(|other| other.device == port.device);
        let is_on_adapter = |ib: &KernelIpoib| {
            ib.guid == port.guid || ports.iter().any(|other| other.guid == ib.guid)
        };
        let own: Vec<_> = observer.kernel_ipoib().filter(|ib| is_on_adapter(ib)).cloned().collect();
        let mut foreign = Vec::new();
        if self.sharing.interfaces_on_adapter().is_none_or(|all| all > own.len()) {
            foreign = netlink.foreign_kernel_ipoib().unwrap_or_default();
            foreign.retain(|(_, ib)| is_on_adapter(ib));
        }
        Listing { own, foreign }
    }
}
