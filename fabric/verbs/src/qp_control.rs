//! The calls on a UD QP that enter the kernel, and may sleep there.

#![allow(unsafe_code)]

use std::io::ErrorKind;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use fabric::memory::Region;
use fabric::raw::{
    AddressId, QpHints, QpState, QueueSizes, RawQpControl, RawQueuePair, Transition,
};
use fabric::{Error, Result};
use rdma_sys::{self as sys, ibv_qp_attr_mask as Mask, ibv_qp_state};
use wire::{AddressVector, Lid, Mgid, QKey, Qpn, Rate};

use crate::attributes;
use crate::errors::{check, failed};
use crate::objects::Objects;
use crate::work_queues::{ReceiveQueue, SendQueue};

struct QpControl {
    objects: Arc<Objects>,
    /// This serves only to empty the CQ after a reset.
    receives: ReceiveQueue,
    port: u8,
    /// The link's speed when the port was last queried. A query is a command to the firmware,
    /// and so too slow to repeat for each address handle.
    port_mbps: Arc<AtomicU32>,
}

/// Shares a new QP's objects among its three parts.
pub fn into_parts(objects: Objects, port: u8, port_mbps: Arc<AtomicU32>) -> RawQueuePair {
    let objects = Arc::new(objects);
    RawQueuePair {
        sends: Box::new(SendQueue::new(&objects)),
        receives: Box::new(ReceiveQueue::new(&objects)),
        control: Box::new(QpControl {
            receives: ReceiveQueue::new(&objects),
            objects,
            port,
            port_mbps,
        }),
    }
}

impl QpControl {
    /// The arguments of `ibv_modify_qp`.
    fn describe(&self, transition: Transition) -> (sys::ibv_qp_attr, Mask) {
        // SAFETY: the structure holds only integers.
        let mut attributes: sys::ibv_qp_attr = unsafe { mem::zeroed() };
        let (state, mask) = match transition {
            Transition::Reset => (ibv_qp_state::IBV_QPS_RESET, Mask(0)),
            Transition::Init { pkey_index, qkey } => {
                attributes.pkey_index = pkey_index;
                attributes.port_num = self.port;
                attributes.qkey = qkey.0;
                let mask = Mask::IBV_QP_PKEY_INDEX | Mask::IBV_QP_PORT | Mask::IBV_QP_QKEY;
                (ibv_qp_state::IBV_QPS_INIT, mask)
            }
            Transition::Rtr => (ibv_qp_state::IBV_QPS_RTR, Mask(0)),
            Transition::Rts => (ibv_qp_state::IBV_QPS_RTS, Mask::IBV_QP_SQ_PSN),
            Transition::Resume { qkey } => {
                attributes.qkey = qkey.0;
                (ibv_qp_state::IBV_QPS_RTS, Mask::IBV_QP_QKEY)
            }
            Transition::Error => (ibv_qp_state::IBV_QPS_ERR, Mask(0)),
        };
        attributes.qp_state = state;
        (attributes, mask | Mask::IBV_QP_STATE)
    }
}

impl RawQpControl for QpControl {
    fn qpn(&self) -> Qpn {
        self.objects.qpn()
    }

    fn state(&self) -> Result<QpState> {
        // SAFETY: both structures hold only integers and raw pointers.
        let (mut now, mut initial): (sys::ibv_qp_attr, _) = unsafe { mem::zeroed() };
        let mask = Mask::IBV_QP_STATE.0.cast_signed();
        // SAFETY: the QP is alive, and both structures are writable.
        check(unsafe {
            sys::ibv_query_qp(self.objects.qp(), &raw mut now, mask, &raw mut initial)
        })
        .map_err(failed("query the QP"))?;
        Ok(attributes::qp_state(now.qp_state))
    }

    fn modify(&mut self, transition: Transition) -> Result<()> {
        if matches!(transition, Transition::Resume { .. }) {
            // Drivers modify from the state that they last saw, but the adapter enters SQE without
            // telling them. A query brings them up to date.
            self.state()?;
        }
        let (mut attributes, mask) = self.describe(transition);
        let qkey = QKey(attributes.qkey);
        // SAFETY: the QP is alive, and the attributes are initialised.
        check(unsafe {
            sys::ibv_modify_qp(self.objects.qp(), &raw mut attributes, mask.0.cast_signed())
        })
        .map_err(|cause| match cause.raw_os_error() {
            Some(libc::EPERM) if qkey.is_controlled() => Error::ControlledQKey(qkey),
            _ => failed("change the QP's state")(cause),
        })?;
        if transition == Transition::Reset {
            // Only some providers empty the CQ themselves.
            self.receives.discard_completions();
        }
        Ok(())
    }

    fn create_address(&mut self, vector: &AddressVector) -> Result<AddressId> {
        let rate = static_rate(vector.rate, self.port_mbps.load(Relaxed));
        let attributes = attributes::address(&AddressVector { rate, ..*vector }, self.port);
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

    fn create_checksum_qp(&self, memory: Arc<Region>, sizes: QueueSizes) -> Option<RawQueuePair> {
        let context = Some(self.objects.context()).filter(|context| context.claims_checksums())?;
        let objects = Objects::new(context, memory, sizes, QpHints::default()).ok()?;
        Some(into_parts(objects, self.port, Arc::clone(&self.port_mbps)))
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
