//! One UD QP and the verbs objects that serve it: how they are made, and the order of their
//! destruction.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

use fabric::memory::Region;
use fabric::raw::{QpHints, QueueSizes};
use fabric::{Error, Result};
use rdma_sys::{self as sys, ibv_qp_create_flags, ibv_qp_init_attr_mask as InitMask};
use slab::Slab;
use wire::{Lid, Mgid, Qpn};

use crate::chain::Chains;
use crate::context::{Context, Owned, set_nonblocking};
use crate::errors::{check, failed, failed_to_pin};

/// Enough for ARP, a ping or a TCP acknowledgement, which then need no DMA read.
const WANTED_INLINE: u32 = 128;

/// The fields are in the order of their destruction.
pub struct Objects {
    qp: Owned<sys::ibv_qp>,
    addresses: Mutex<Slab<Owned<sys::ibv_ah>>>,
    cq: Owned<sys::ibv_cq>,
    channel: Owned<sys::ibv_comp_channel>,
    registration: Owned<sys::ibv_mr>,
    memory: Arc<Region>,
    domain: Owned<sys::ibv_pd>,
    context: Arc<Context>,
    max_inline: u32,
    /// The kernel destroys no QP that has attachments, and will not list them.
    detach_on_drop: Mutex<BTreeSet<(Mgid, Lid)>>,
}

// SAFETY: libibverbs lets several threads use an object at once, and the rest is behind locks.
unsafe impl Sync for Objects {}

impl Objects {
    pub fn new(
        context: &Arc<Context>,
        memory: Arc<Region>,
        sizes: QueueSizes,
        hints: QpHints,
    ) -> Result<Self> {
        let device = context.as_ptr();
        let size = memory.size();
        let longest = sizes.send.max(sizes.receive);
        let most = context.max_qp_wr()?;
        if longest > most {
            return Err(Error::QueueTooLong { most });
        }
        // SAFETY: the context is open. Each object below is paired with its own destructor, and
        // on an early return they are dropped newest first.
        let domain = unsafe { context.own(sys::ibv_alloc_pd(device), sys::ibv_dealloc_pd) }
            .map_err(failed("allocate a protection domain"))?;
        let registration =
            register(context, &domain, &memory).map_err(failed_to_pin("register memory", size))?;
        // SAFETY: as above.
        let channel = unsafe {
            context.own(sys::ibv_create_comp_channel(device), sys::ibv_destroy_comp_channel)
        }
        .map_err(failed("create a completion channel"))?;
        let cq = create_cq(context, &channel, sizes, hints.cpu)
            .map_err(failed_to_pin("create a CQ", size))?;
        // No attribute says whether an adapter has either feature: ask, and do without if refused.
        let create = |inline, blocks| create_qp(context, &domain, &cq, sizes, inline, blocks);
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

        let objects = Self {
            qp,
            addresses: Mutex::default(),
            cq,
            channel,
            registration,
            memory,
            domain,
            context: Arc::clone(context),
            max_inline,
            detach_on_drop: Mutex::default(),
        };
        context.label(&objects.cq, objects.qpn());
        set_nonblocking(objects.notification_fd())?;
        Ok(objects)
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub fn qp(&self) -> *mut sys::ibv_qp {
        self.qp.as_ptr()
    }

    pub fn cq(&self) -> *mut sys::ibv_cq {
        self.cq.as_ptr()
    }

    pub fn channel(&self) -> *mut sys::ibv_comp_channel {
        self.channel.as_ptr()
    }

    pub fn qpn(&self) -> Qpn {
        // SAFETY: the QP is alive, and its number never changes.
        Qpn(unsafe { (*self.qp()).qp_num })
    }

    pub fn notification_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open, and unchanged, until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.channel()).fd) }
    }

    /// Arrays in which one thread builds its work requests.
    pub fn new_chains(&self) -> Chains {
        // SAFETY: the registration is alive, and nothing writes to it.
        let registration = unsafe { &*self.registration.as_ptr() };
        Chains::new(Arc::clone(&self.memory), registration, self.max_inline)
    }

    /// The address handles. The sender holds this lock to post, so nobody may sleep with it.
    pub fn addresses(&self) -> MutexGuard<'_, Slab<Owned<sys::ibv_ah>>> {
        lock(&self.addresses)
    }

    /// Returns the new handle's index in [`Objects::addresses`].
    pub fn create_address(&self, mut attributes: sys::ibv_ah_attr) -> io::Result<usize> {
        // SAFETY: the domain is alive, and outlives the handles.
        let handle = unsafe {
            let handle = sys::ibv_create_ah(self.domain.as_ptr(), &raw mut attributes);
            self.context.own(handle, sys::ibv_destroy_ah)
        }?;
        Ok(self.addresses().insert(handle))
    }

    pub fn attach(&self, mgid: Mgid, mlid: Lid) -> io::Result<()> {
        let gid = sys::ibv_gid { raw: mgid.0 };
        // SAFETY: the QP is alive.
        check(unsafe { sys::ibv_attach_mcast(self.qp(), &raw const gid, mlid.0) })?;
        lock(&self.detach_on_drop).insert((mgid, mlid));
        Ok(())
    }

    pub fn detach(&self, mgid: Mgid, mlid: Lid) -> io::Result<()> {
        let gid = sys::ibv_gid { raw: mgid.0 };
        // SAFETY: the QP is alive.
        check(unsafe { sys::ibv_detach_mcast(self.qp(), &raw const gid, mlid.0) })?;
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

fn register(
    context: &Arc<Context>,
    domain: &Owned<sys::ibv_pd>,
    memory: &Region,
) -> io::Result<Owned<sys::ibv_mr>> {
    let base = memory.pointer(0..memory.size()).ok_or(ErrorKind::InvalidInput)?.as_ptr();
    let access = sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0.cast_signed();
    // SAFETY: the domain is alive, and the range is the region's mapping.
    unsafe {
        let registration = sys::ibv_reg_mr(domain.as_ptr(), base.cast(), memory.size(), access);
        context.own(registration, sys::ibv_dereg_mr)
    }
}

fn create_cq(
    context: &Arc<Context>,
    channel: &Owned<sys::ibv_comp_channel>,
    sizes: QueueSizes,
    cpu: Option<usize>,
) -> io::Result<Owned<sys::ibv_cq>> {
    let entries = c_int::try_from(sizes.send.saturating_add(sizes.receive)).unwrap_or(c_int::MAX);
    // SAFETY: the context and the channel are alive.
    unsafe {
        let vector = completion_vector(cpu, (*context.as_ptr()).num_comp_vectors);
        let device = context.as_ptr();
        let channel = channel.as_ptr();
        let cq = sys::ibv_create_cq(device, entries, ptr::null_mut(), channel, vector);
        context.own(cq, sys::ibv_destroy_cq)
    }
}

/// Each completion vector is an interrupt, and drivers assign one to each processor as far as they
/// go. CQs with no chosen processor take the vectors in turn, so that they do not all share one.
fn completion_vector(cpu: Option<usize>, vectors: c_int) -> c_int {
    static NEXT: AtomicUsize = AtomicUsize::new(0);
    let wanted = cpu.unwrap_or_else(|| NEXT.fetch_add(1, Relaxed));
    c_int::try_from(wanted).ok().and_then(|wanted| wanted.checked_rem(vectors)).unwrap_or(0)
}

/// Returns the QP, and how many bytes it sends inline.
fn create_qp(
    context: &Arc<Context>,
    domain: &Owned<sys::ibv_pd>,
    cq: &Owned<sys::ibv_cq>,
    sizes: QueueSizes,
    max_inline_data: u32,
    blocks_own_multicast: bool,
) -> io::Result<(Owned<sys::ibv_qp>, u32)> {
    let mut attributes = sys::ibv_qp_init_attr_ex {
        send_cq: cq.as_ptr(),
        recv_cq: cq.as_ptr(),
        cap: sys::ibv_qp_cap {
            max_send_wr: sizes.send,
            max_recv_wr: sizes.receive,
            max_send_sge: 2,
            max_recv_sge: 1,
            max_inline_data,
        },
        qp_type: sys::ibv_qp_type::IBV_QPT_UD,
        comp_mask: (InitMask::IBV_QP_INIT_ATTR_PD | InitMask::IBV_QP_INIT_ATTR_CREATE_FLAGS).0,
        pd: domain.as_ptr(),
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
            sys::ibv_create_qp(domain.as_ptr(), (&raw mut attributes).cast())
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_completion_vector_follows_the_cpu_within_those_that_exist() {
        assert_eq!([5, 63, 70].map(|cpu| completion_vector(Some(cpu), 64)), [5, 63, 6]);
        assert_eq!([1, 0].map(|vectors| completion_vector(Some(5), vectors)), [0, 0]);
        assert_ne!(completion_vector(None, 64), completion_vector(None, 64));
    }
}
