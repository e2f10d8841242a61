//! The calls on a UD QP that enter the kernel, and may sleep there.

#![allow(unsafe_code)]

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use fabric::memory::Region;
use fabric::raw::{
    AddressId, QpHints, QpState, QueueSizes, RawQp, RawQpControl, RawQueuePair, RawSrq, Transition,
};
use fabric::{Error, Result};
use wire::{AddressVector, Lid, Mgid, Qpn, Rate};

use crate::errors::failed;
use crate::objects::Objects;
use crate::work_queues::{ReceiveQueue, SendQueue};
use crate::{attributes, srq};

struct QpControl {
    objects: Arc<Objects>,
    /// The link's speed when the port was last queried. A query is a command to the firmware,
    /// and so too slow to repeat for each address handle.
    port_mbps: Arc<AtomicU32>,
}

/// Shares a new QP's objects among its three parts.
pub fn into_parts(objects: Objects, port_mbps: Arc<AtomicU32>) -> RawQueuePair {
    let objects = Arc::new(objects);
    RawQueuePair {
        sends: Box::new(SendQueue::new(&objects)),
        receives: Box::new(ReceiveQueue::new(&objects)),
        control: Box::new(QpControl { objects, port_mbps }),
    }
}

impl RawQp for QpControl {
    fn qpn(&self) -> Qpn {
        self.objects.qp().qpn()
    }

    fn state(&self) -> Result<QpState> {
        self.objects.qp().state()
    }

    fn modify(&mut self, transition: Transition) -> Result<()> {
        self.objects.qp().modify(transition)
    }
}

impl RawQpControl for QpControl {
    fn create_address(&mut self, vector: &AddressVector) -> Result<AddressId> {
        let rate = static_rate(vector.rate, self.port_mbps.load(Relaxed));
        let attributes =
            attributes::address(&AddressVector { rate, ..*vector }, self.objects.qp().port());
        let id = self
            .objects
            .create_address(attributes)
            .and_then(|index| u32::try_from(index).map_err(|_| ErrorKind::OutOfMemory.into()));
        id.map(AddressId).map_err(failed("create an address handle"))
    }

    unsafe fn destroy_address(&mut self, address: AddressId) {
        // The handle is destroyed after the table is unlocked, so that no send waits for it.
        let handle = self.objects.addresses().try_remove(address.0 as usize);
        drop(handle);
    }

    fn attach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()> {
        self.objects.attach(mgid, mlid).map_err(|cause| match cause.raw_os_error() {
            Some(libc::ENOMEM | libc::ENOSPC | libc::EAGAIN) => Error::AttachmentsExhausted,
            _ => failed("attach the QP to a group")(cause),
        })
    }

    fn detach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()> {
        self.objects.detach(mgid, mlid).map_err(failed("detach the QP from a group"))
    }

    fn max_inline(&self) -> u32 {
        self.objects.max_inline()
    }

    fn create_checksum_qp(&self, memory: Arc<Region>, sizes: QueueSizes) -> Option<RawQueuePair> {
        let context =
            Some(self.objects.domain().context()).filter(|context| context.claims_checksums())?;
        let objects =
            Objects::new(context, self.objects.qp().port(), memory, sizes, QpHints::default())
                .ok()?;
        Some(into_parts(objects, Arc::clone(&self.port_mbps)))
    }

    fn create_srq(&self, memory: Arc<Region>, size: u32) -> Result<RawSrq> {
        srq::create(self.objects.domain(), self.objects.qp(), memory, size)
    }
}

/// The static rate for a path. Code 0 is the port's own rate, and is safe on every adapter. The
/// mlx4 provider passes on codes that its adapters lack, and hfi1 refuses those it does not know.
fn static_rate(path: Rate, port_mbps: u32) -> Rate {
    if path.mbps().is_some_and(|mbps| mbps < port_mbps) { path } else { Rate(0) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_static_rate_is_set_only_for_a_path_that_is_slower_than_the_port() {
        let (sdr, fdr, edr, unknown) = (Rate(3), Rate(12), Rate(16), Rate(63));
        let on_fdr = [sdr, fdr, edr, unknown].map(|path| static_rate(path, 56_000));
        assert_eq!(on_fdr, [sdr, Rate(0), Rate(0), Rate(0)]);
    }
}
