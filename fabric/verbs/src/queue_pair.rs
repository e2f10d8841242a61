//! One UD QP, and all the verbs objects that serve it.

#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::{mem, ptr};

use fabric::memory::Region;
use fabric::raw::{
    AddressId, Completion, PostResult, QpState, QueueSizes, RawQueuePair, ReceiveRequest,
    SendRequest, Transition,
};
use fabric::{Error, Result};
use rdma_sys::{self as sys, ibv_qp_attr_mask as Mask, ibv_qp_state};
use slab::Slab;
use wire::{AddressVector, Lid, Mgid, QKey, Qpn};

use crate::attributes;
use crate::chain::{Chains, zeroed};
use crate::context::{Context, Owned, set_nonblocking};
use crate::errors::{check, failed, failed_to_pin};

/// Enough for ARP, a ping or a TCP acknowledgement, which then need no DMA read.
const WANTED_INLINE: u32 = 128;
const POLL_BATCH: usize = 64;

/// The fields are in the order of their destruction.
pub struct QueuePair {
    qp: Owned<sys::ibv_qp>,
    addresses: Slab<Owned<sys::ibv_ah>>,
    cq: Owned<sys::ibv_cq>,
    channel: Owned<sys::ibv_comp_channel>,
    _registration: Owned<sys::ibv_mr>,
    /// Holds the memory.
    chains: Chains,
    domain: Owned<sys::ibv_pd>,
    context: Arc<Context>,
    attached: BTreeSet<(Mgid, Lid)>,
    polled: Box<[sys::ibv_wc]>,
    port: u8,
}

impl QueuePair {
    pub fn new(
        context: &Arc<Context>,
        port: u8,
        memory: Arc<Region>,
        sizes: QueueSizes,
    ) -> Result<Self> {
        let (device, size) = (context.as_ptr(), memory.size());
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
        let cq = create_cq(context, &channel, sizes).map_err(failed_to_pin("create a CQ", size))?;
        // No attribute gives the limit on inline data: ask, and do without if refused.
        let (qp, max_inline) = create_qp(context, &domain, &cq, sizes, WANTED_INLINE)
            .or_else(|_| create_qp(context, &domain, &cq, sizes, 0))
            .map_err(failed_to_pin("create a UD QP", size))?;

        let pair = Self {
            // SAFETY: the registration is alive, and nothing writes to it.
            chains: Chains::new(memory, unsafe { &*registration.as_ptr() }, max_inline),
            // SAFETY: a completion holds only integers.
            polled: unsafe { zeroed(POLL_BATCH) },
            qp,
            addresses: Slab::new(),
            cq,
            channel,
            _registration: registration,
            domain,
            context: Arc::clone(context),
            attached: BTreeSet::new(),
            port,
        };
        context.label(&pair.cq, pair.qpn());
        set_nonblocking(pair.notification_fd())?;
        Ok(pair)
    }

    /// Takes at most `limit` completions into `self.polled`.
    fn poll_batch(&mut self, limit: usize) -> Result<&[sys::ibv_wc]> {
        let limit = limit.min(self.polled.len()) as c_int;
        // SAFETY: the CQ is alive, and the array has room for `limit` entries.
        let count = unsafe { sys::ibv_poll_cq(self.cq.as_ptr(), limit, self.polled.as_mut_ptr()) };
        check(count.min(0)).map_err(failed("poll the CQ"))?;
        Ok(&self.polled[..count as usize])
    }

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

impl RawQueuePair for QueuePair {
    fn qpn(&self) -> Qpn {
        // SAFETY: the QP is alive, and its number never changes.
        Qpn(unsafe { (*self.qp.as_ptr()).qp_num })
    }

    fn state(&self) -> Result<QpState> {
        // SAFETY: both structures hold only integers and raw pointers.
        let (mut now, mut initial): (sys::ibv_qp_attr, _) = unsafe { mem::zeroed() };
        let mask = Mask::IBV_QP_STATE.0 as c_int;
        // SAFETY: the QP is alive, and both structures are writable.
        check(unsafe { sys::ibv_query_qp(self.qp.as_ptr(), &raw mut now, mask, &raw mut initial) })
            .map_err(failed("query the QP"))?;
        Ok(attributes::qp_state(now.qp_state))
    }

    fn modify(&mut self, transition: Transition) -> Result<()> {
        if matches!(transition, Transition::Resume { .. }) {
            // Drivers modify from the state that they last saw, and the adapter enters SQE alone.
            self.state()?;
        }
        let (mut attributes, mask) = self.describe(transition);
        let qkey = QKey(attributes.qkey);
        // SAFETY: the QP is alive, and the attributes are initialised.
        check(unsafe {
            sys::ibv_modify_qp(self.qp.as_ptr(), &raw mut attributes, mask.0 as c_int)
        })
        .map_err(|cause| match cause.raw_os_error() {
            Some(libc::EPERM) if qkey.is_controlled() => Error::ControlledQKey(qkey),
            _ => failed("change the QP's state")(cause),
        })?;
        if transition == Transition::Reset {
            // Only some providers empty the CQ themselves.
            while self.poll_batch(POLL_BATCH).is_ok_and(|stale| !stale.is_empty()) {}
        }
        Ok(())
    }

    fn create_address(&mut self, vector: &AddressVector) -> Result<AddressId> {
        let mut attributes = attributes::address(vector, self.port);
        // SAFETY: the domain is alive, and outlives the handles.
        let handle = unsafe {
            let handle = sys::ibv_create_ah(self.domain.as_ptr(), &raw mut attributes);
            self.context.own(handle, sys::ibv_destroy_ah)
        }
        .map_err(failed("create an address handle"))?;
        Ok(AddressId(self.addresses.insert(handle) as u32))
    }

    unsafe fn destroy_address(&mut self, address: AddressId) {
        self.addresses.try_remove(address.0 as usize);
    }

    fn attach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()> {
        let gid = sys::ibv_gid { raw: mgid.0 };
        // SAFETY: the QP is alive.
        check(unsafe { sys::ibv_attach_mcast(self.qp.as_ptr(), &raw const gid, mlid.0) }).map_err(
            |cause| match cause.raw_os_error() {
                Some(libc::ENOMEM | libc::ENOSPC | libc::EAGAIN) => Error::AttachmentsExhausted,
                _ => failed("attach the QP to a group")(cause),
            },
        )?;
        self.attached.insert((mgid, mlid));
        Ok(())
    }

    fn detach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()> {
        let gid = sys::ibv_gid { raw: mgid.0 };
        // SAFETY: the QP is alive.
        check(unsafe { sys::ibv_detach_mcast(self.qp.as_ptr(), &raw const gid, mlid.0) })
            .map_err(failed("detach the QP from a group"))?;
        self.attached.remove(&(mgid, mlid));
        Ok(())
    }

    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> PostResult {
        let handle = |address: AddressId| self.addresses.get(address.0 as usize).map(Owned::as_ptr);
        // SAFETY: the QP and its handles are alive, and the caller vouches for the bytes.
        unsafe { self.chains.post_send(self.qp.as_ptr(), requests, handle) }
    }

    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> PostResult {
        // SAFETY: the QP is alive, and the caller vouches for the buffers.
        unsafe { self.chains.post_receive(self.qp.as_ptr(), requests) }
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize> {
        let mut count = 0;
        for batch in completions.chunks_mut(POLL_BATCH) {
            let polled = match self.poll_batch(batch.len()) {
                Ok(polled) => polled,
                // What was taken must not be lost; the next call meets the failure again.
                Err(_) if count > 0 => break,
                Err(error) => return Err(error),
            };
            for (completion, entry) in batch.iter_mut().zip(polled) {
                *completion = attributes::completion(entry);
            }
            count += polled.len();
            if polled.len() < batch.len() {
                break;
            }
        }
        Ok(count)
    }

    fn arm(&mut self) -> Result<()> {
        // SAFETY: the CQ is alive.
        check(unsafe { sys::ibv_req_notify_cq(self.cq.as_ptr(), 0) }).map_err(failed("arm the CQ"))
    }

    fn notification_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open, and unchanged, until the channel is destroyed.
        unsafe { BorrowedFd::borrow_raw((*self.channel.as_ptr()).fd) }
    }

    fn acknowledge(&mut self) -> Result<()> {
        let (mut cq, mut label) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is alive, and both pointers are writable.
        let code =
            unsafe { sys::ibv_get_cq_event(self.channel.as_ptr(), &raw mut cq, &raw mut label) };
        match check(code) {
            // At once, because destroying a CQ waits for every event that was read.
            // SAFETY: the channel serves only our CQ, which is alive.
            Ok(()) => unsafe { sys::ibv_ack_cq_events(cq, 1) },
            Err(cause) if cause.kind() == ErrorKind::WouldBlock => {}
            Err(cause) => return Err(failed("read the completion channel")(cause)),
        }
        Ok(())
    }
}

impl Drop for QueuePair {
    fn drop(&mut self) {
        // The kernel will not destroy a QP that has attachments.
        for (mgid, mlid) in mem::take(&mut self.attached) {
            let _ = self.detach(mgid, mlid);
        }
    }
}

fn register(
    context: &Arc<Context>,
    domain: &Owned<sys::ibv_pd>,
    memory: &Region,
) -> io::Result<Owned<sys::ibv_mr>> {
    let base = memory.pointer(0..memory.size()).ok_or(ErrorKind::InvalidInput)?.as_ptr();
    let access = sys::ibv_access_flags::IBV_ACCESS_LOCAL_WRITE.0 as c_int;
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
) -> io::Result<Owned<sys::ibv_cq>> {
    let entries = c_int::try_from(sizes.send.saturating_add(sizes.receive)).unwrap_or(c_int::MAX);
    // SAFETY: the context and the channel are alive.
    unsafe {
        let cq =
            sys::ibv_create_cq(context.as_ptr(), entries, ptr::null_mut(), channel.as_ptr(), 0);
        context.own(cq, sys::ibv_destroy_cq)
    }
}

/// Returns the QP, and how many bytes it sends inline.
fn create_qp(
    context: &Arc<Context>,
    domain: &Owned<sys::ibv_pd>,
    cq: &Owned<sys::ibv_cq>,
    sizes: QueueSizes,
    max_inline_data: u32,
) -> io::Result<(Owned<sys::ibv_qp>, u32)> {
    let mut attributes = sys::ibv_qp_init_attr {
        qp_context: ptr::null_mut(),
        send_cq: cq.as_ptr(),
        recv_cq: cq.as_ptr(),
        srq: ptr::null_mut(),
        cap: sys::ibv_qp_cap {
            max_send_wr: sizes.send,
            max_recv_wr: sizes.receive,
            max_send_sge: 2,
            max_recv_sge: 1,
            max_inline_data,
        },
        qp_type: sys::ibv_qp_type::IBV_QPT_UD,
        sq_sig_all: 0,
    };
    // SAFETY: the domain and the CQ are alive.
    let qp = unsafe {
        context.own(sys::ibv_create_qp(domain.as_ptr(), &raw mut attributes), sys::ibv_destroy_qp)
    }?;
    Ok((qp, attributes.cap.max_inline_data))
}
