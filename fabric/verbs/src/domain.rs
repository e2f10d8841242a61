//! The protection domain and the CQ, which an interface's QP shares with those of its guests.

#![allow(unsafe_code)]

use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fabric::Result;
use fabric::memory::Region;
use fabric::raw::QueueSizes;
use rdma_sys as sys;
use wire::Qpn;

use crate::chain::Chains;
use crate::context::{Context, Owned, set_nonblocking};
use crate::errors::{failed, failed_to_pin};

/// The fields are in the order of their destruction.
pub struct Domain {
    cq: Owned<sys::ibv_cq>,
    channel: Owned<sys::ibv_comp_channel>,
    pd: Owned<sys::ibv_pd>,
    context: Arc<Context>,
}

// SAFETY: libibverbs lets several threads use an object at once.
unsafe impl Sync for Domain {}

impl Domain {
    /// `pinned` is the size of the rings, to which a want of locked memory is put down.
    pub fn new(
        context: &Arc<Context>,
        sizes: QueueSizes,
        cpu: Option<usize>,
        pinned: usize,
    ) -> Result<Arc<Self>> {
        let device = context.as_ptr();
        // SAFETY: the context is open. Each object below is paired with its own destructor, and
        // on an early return they are dropped newest first.
        let pd = unsafe { context.own(sys::ibv_alloc_pd(device), sys::ibv_dealloc_pd) }
            .map_err(failed("allocate a protection domain"))?;
        // SAFETY: as above.
        let channel = unsafe {
            context.own(sys::ibv_create_comp_channel(device), sys::ibv_destroy_comp_channel)
        }
        .map_err(failed("create a completion channel"))?;
        let cq = create_cq(context, &channel, sizes, cpu)
            .map_err(failed_to_pin("create a CQ", pinned))?;
        let domain = Self { cq, channel, pd, context: Arc::clone(context) };
        set_nonblocking(domain.notification_fd())?;
        Ok(Arc::new(domain))
    }

    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    pub fn pd(&self) -> *mut sys::ibv_pd {
        self.pd.as_ptr()
    }

    pub fn cq(&self) -> *mut sys::ibv_cq {
        self.cq.as_ptr()
    }

    pub fn channel(&self) -> *mut sys::ibv_comp_channel {
        self.channel.as_ptr()
    }

    pub fn notification_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open, and unchanged, until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.channel()).fd) }
    }

    /// Makes the CQ's events carry `qpn`.
    pub fn label(&self, qpn: Qpn) {
        self.context.label(&self.cq, qpn);
    }
}

/// Memory that the adapter may use. The fields are in the order of their destruction.
pub struct Registration {
    mr: Owned<sys::ibv_mr>,
    memory: Arc<Region>,
    domain: Arc<Domain>,
}

impl Registration {
    pub fn new(domain: &Arc<Domain>, memory: Arc<Region>) -> Result<Self> {
        let mr =
            register(domain, &memory).map_err(failed_to_pin("register memory", memory.size()))?;
        Ok(Self { mr, memory, domain: Arc::clone(domain) })
    }

    pub fn domain(&self) -> &Arc<Domain> {
        &self.domain
    }

    /// Arrays in which one thread builds its work requests.
    pub fn new_chains(&self, max_inline: u32) -> Chains {
        // SAFETY: the registration is alive, and nothing writes to it.
        Chains::new(Arc::clone(&self.memory), unsafe { &*self.mr.as_ptr() }, max_inline)
    }
}

fn register(domain: &Domain, memory: &Region) -> io::Result<Owned<sys::ibv_mr>> {
    let base = memory.pointer(0..memory.size()).ok_or(ErrorKind::InvalidInput)?.as_ptr();
    let access = sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0.cast_signed();
    // SAFETY: the domain is alive, and the range is the region's mapping.
    unsafe {
        let mr = sys::ibv_reg_mr(domain.pd(), base.cast(), memory.size(), access);
        domain.context.own(mr, sys::ibv_dereg_mr)
    }
}

fn create_cq(
    context: &Arc<Context>,
    channel: &Owned<sys::ibv_comp_channel>,
    sizes: QueueSizes,
    cpu: Option<usize>,
) -> io::Result<Owned<sys::ibv_cq>> {
    // An SRQ may come later, and a CQ that is in use cannot be resized on every adapter.
    let entries = sizes.send.saturating_add(sizes.receive.saturating_mul(2));
    let entries = c_int::try_from(entries).unwrap_or(c_int::MAX);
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
