//! One UD QP and the verbs objects that serve it: how they are made, and the order of their
//! destruction.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};
use std::mem;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use fabric::memory::Region;
use fabric::raw::{QpHints, QueueSizes};
use fabric::{Error, Result};
use rdma_sys::{self as sys, ibv_qp_create_flags, ibv_qp_init_attr_mask as InitMask};
use slab::Slab;
use wire::{Lid, Mgid};

use crate::chain::Chains;
use crate::context::{Context, Owned};
use crate::domain::{Domain, Registration};
use crate::errors::{check, failed_to_pin};
use crate::qp::Qp;

/// Enough for ARP, a ping or a TCP acknowledgement, which then need no DMA read.
const WANTED_INLINE: u32 = 128;

/// The fields are in the order of their destruction.
pub struct Objects {
    qp: Qp,
    addresses: Mutex<Slab<Owned<sys::ibv_ah>>>,
    registration: Registration,
    max_inline: u32,
    /// The kernel destroys no QP that has attachments, and will not list them.
    detach_on_drop: Mutex<BTreeSet<(Mgid, Lid)>>,
}

// SAFETY: libibverbs lets several threads use an object at once, and the rest is behind locks.
unsafe impl Sync for Objects {}

impl Objects {
    pub fn new(
        context: &Arc<Context>,
        port: u8,
        memory: Arc<Region>,
        sizes: QueueSizes,
        hints: QpHints,
    ) -> Result<Self> {
        let size = memory.size();
        let longest = sizes.send.max(sizes.receive);
        let most = context.max_qp_wr()?;
        if longest > most {
            return Err(Error::QueueTooLong { most });
        }
        let domain = Domain::new(context, sizes, hints.cpu, size)?;
        let registration = Registration::new(&domain, memory)?;
        // No attribute says whether an adapter has either feature: ask, and do without if refused.
        let create = |inline, blocks| create_qp(&domain, sizes, inline, blocks);
        let (qp, max_inline) = create(WANTED_INLINE, hints.block_own_multicast)
            .or_else(|_| create(WANTED_INLINE, false))
            .or_else(|_| create(0, false))
            .map_err(|cause| match cause.raw_os_error() {
                // mlx5 may state its limit in blocks, of which a send takes two or four.
                Some(libc::EINVAL) if sizes.send > most / 4 => {
                    Error::QueueTooLong { most: sizes.send.next_power_of_two() / 2 }
                }
                _ => failed_to_pin("create a UD QP with queues of this size", size)(cause),
            })?;

        let qp = Qp::new(qp, port);
        domain.label(qp.qpn());
        let (addresses, detach_on_drop) = Default::default();
        Ok(Self { qp, addresses, registration, max_inline, detach_on_drop })
    }

    pub fn domain(&self) -> &Arc<Domain> {
        self.registration.domain()
    }

    pub fn qp(&self) -> &Qp {
        &self.qp
    }

    pub fn max_inline(&self) -> u32 {
        self.max_inline
    }

    /// Arrays in which one thread builds its work requests.
    pub fn new_chains(&self) -> Chains {
        self.registration.new_chains(self.max_inline)
    }

    /// The address handles. The sender holds this lock to post, so nobody may sleep with it.
    pub fn addresses(&self) -> MutexGuard<'_, Slab<Owned<sys::ibv_ah>>> {
        lock(&self.addresses)
    }

    /// Returns the new handle's index in [`Objects::addresses`].
    pub fn create_address(&self, mut attributes: sys::ibv_ah_attr) -> io::Result<usize> {
        // SAFETY: the domain is alive, and outlives the handles.
        let handle = unsafe {
            let handle = sys::ibv_create_ah(self.domain().pd(), &raw mut attributes);
            self.domain().context().own(handle, sys::ibv_destroy_ah)
        }?;
        Ok(self.addresses().insert(handle))
    }

    pub fn attach(&self, mgid: Mgid, mlid: Lid) -> io::Result<()> {
        let gid = sys::ibv_gid { raw: mgid.0 };
        // SAFETY: the QP is alive.
        check(unsafe { sys::ibv_attach_mcast(self.qp.as_ptr(), &raw const gid, mlid.0) })?;
        lock(&self.detach_on_drop).insert((mgid, mlid));
        Ok(())
    }

    pub fn detach(&self, mgid: Mgid, mlid: Lid) -> io::Result<()> {
        let gid = sys::ibv_gid { raw: mgid.0 };
        // SAFETY: the QP is alive.
        check(unsafe { sys::ibv_detach_mcast(self.qp.as_ptr(), &raw const gid, mlid.0) })?;
        lock(&self.detach_on_drop).remove(&(mgid, mlid));
        Ok(())
    }
}

impl Drop for Objects {
    fn drop(&mut self) {
        let attachments = mem::take(&mut *lock(&self.detach_on_drop));
        for (mgid, mlid) in attachments {
            let _ = self.detach(mgid, mlid);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Returns the QP, and how many bytes it sends inline.
fn create_qp(
    domain: &Domain,
    sizes: QueueSizes,
    max_inline_data: u32,
    blocks_own_multicast: bool,
) -> io::Result<(Owned<sys::ibv_qp>, u32)> {
    let context = domain.context();
    let mut attributes = sys::ibv_qp_init_attr_ex {
        send_cq: domain.cq(),
        recv_cq: domain.cq(),
        cap: sys::ibv_qp_cap {
            max_send_wr: sizes.send,
            max_recv_wr: sizes.receive,
            max_send_sge: 2,
            max_recv_sge: 1,
            max_inline_data,
        },
        qp_type: sys::ibv_qp_type::IBV_QPT_UD,
        comp_mask: (InitMask::IBV_QP_INIT_ATTR_PD | InitMask::IBV_QP_INIT_ATTR_CREATE_FLAGS).0,
        pd: domain.pd(),
        create_flags: ibv_qp_create_flags::IBV_QP_CREATE_BLOCK_SELF_MCAST_LB.0,
        // SAFETY: the structure holds only integers and raw pointers.
        ..unsafe { mem::zeroed() }
    };
    // SAFETY: the context, the domain and the CQ are alive. The classic attributes are the leading
    // fields of the extended ones.
    let qp = unsafe {
        let qp = if blocks_own_multicast {
            create_qp_ex(context.as_ptr(), &raw mut attributes).ok_or(ErrorKind::Unsupported)?
        } else {
            sys::ibv_create_qp(domain.pd(), (&raw mut attributes).cast())
        };
        context.own(qp, sys::ibv_destroy_qp)
    }?;
    Ok((qp, attributes.cap.max_inline_data))
}

/// `ibv_create_qp_ex`, which is inline in C. The copy in rdma-sys never finds the extended verbs.
///
/// # Safety
/// The context must be open, and the attributes valid.
unsafe fn create_qp_ex(
    context: *mut sys::ibv_context,
    attributes: *mut sys::ibv_qp_init_attr_ex,
) -> Option<*mut sys::ibv_qp> {
    type Extended = sys::verbs_context;
    let needed = size_of::<Extended>() - mem::offset_of!(Extended, create_qp_ex);
    // SAFETY: a context that is marked as extended is the last field of a table of verbs. That
    // table grows at its start, and `sz` says how much of it the library has.
    unsafe {
        ((*context).abi_compat.addr() == usize::MAX).then_some(())?;
        let extended: *mut Extended =
            context.wrapping_byte_sub(mem::offset_of!(Extended, context)).cast();
        ((*extended).sz >= needed).then_some(())?;
        Some((*extended).create_qp_ex?(context, attributes))
    }
}
