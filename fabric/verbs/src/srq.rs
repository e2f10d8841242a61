//! A shared receive queue, and the QPs that receive into it.

#![allow(unsafe_code)]

use std::io::ErrorKind;
use std::sync::Arc;
use std::{mem, ptr};

use fabric::memory::Region;
use fabric::raw::{
    PostResult, QpState, RawQp, RawSrq, RawSrqControl, RawSrqReceives, ReceiveRequest, Transition,
};
use fabric::{Error, Result};
use rdma_sys as sys;
use wire::Qpn;

use crate::chain::Chains;
use crate::context::Owned;
use crate::domain::{Domain, Registration};
use crate::errors::failed_to_pin;
use crate::qp::Qp;

/// About what a QP pins.
const QP_BYTES: usize = 4096;

/// The fields are in the order of their destruction.
struct Srq {
    raw: Owned<sys::ibv_srq>,
    registration: Registration,
    port: u8,
}

// SAFETY: libibverbs lets several threads use an object at once.
unsafe impl Sync for Srq {}

/// The SRQ's events carry the number of `host`.
pub fn create(domain: &Arc<Domain>, host: &Qp, memory: Arc<Region>, size: u32) -> Result<RawSrq> {
    const ACTION: &str = "create a shared receive queue";
    let context = domain.context();
    match context.max_srq_wr()? {
        0 => return Err(Error::system(ACTION, ErrorKind::Unsupported)),
        most if most < size => return Err(Error::QueueTooLong { most }),
        _ => {}
    }
    let pinned = memory.size();
    let registration = Registration::new(domain, memory)?;
    // Each provider adds the entry that it keeps back.
    let mut attributes = sys::ibv_srq_init_attr {
        srq_context: ptr::without_provenance_mut(host.qpn().0 as usize),
        attr: sys::ibv_srq_attr { max_wr: size, max_sge: 1, srq_limit: 0 },
    };
    // SAFETY: the domain is alive, and the registration keeps it for longer than the SRQ.
    let raw = unsafe {
        context.own(sys::ibv_create_srq(domain.pd(), &raw mut attributes), sys::ibv_destroy_srq)
    }
    .map_err(failed_to_pin(ACTION, pinned))?;
    let chains = registration.new_chains(0);
    let srq = Arc::new(Srq { raw, registration, port: host.port() });
    Ok(RawSrq {
        control: Box::new(Control(Arc::clone(&srq))),
        receives: Box::new(Receives { srq, chains }),
    })
}

struct Control(Arc<Srq>);

impl RawSrqControl for Control {
    fn create_qp(&self) -> Result<Box<dyn RawQp>> {
        let srq = Arc::clone(&self.0);
        let domain = srq.registration.domain();
        // A send queue of one entry is the smallest that every provider takes. It pins one page on
        // mlx4 and mlx5, whose QPs also share their doorbell pages.
        let mut attributes = sys::ibv_qp_init_attr {
            send_cq: domain.cq(),
            recv_cq: domain.cq(),
            srq: srq.raw.as_ptr(),
            cap: sys::ibv_qp_cap {
                max_send_wr: 1,
                max_recv_wr: 0,
                max_send_sge: 1,
                max_recv_sge: 0,
                max_inline_data: 0,
            },
            qp_type: sys::ibv_qp_type::IBV_QPT_UD,
            // SAFETY: the structure holds only integers and raw pointers.
            ..unsafe { mem::zeroed() }
        };
        // SAFETY: the domain, the CQ and the SRQ are alive, and `srq` keeps them for the QP.
        let raw = unsafe {
            let qp = sys::ibv_create_qp(domain.pd(), &raw mut attributes);
            domain.context().own(qp, sys::ibv_destroy_qp)
        }
        .map_err(failed_to_pin("create a guest's QP", QP_BYTES))?;
        Ok(Box::new(GuestQp { qp: Qp::new(raw, srq.port), _srq: srq }))
    }
}

struct Receives {
    srq: Arc<Srq>,
    chains: Chains,
}

impl RawSrqReceives for Receives {
    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> PostResult {
        let srq = self.srq.raw.as_ptr();
        // SAFETY: the SRQ is alive, and the caller vouches for the buffers.
        unsafe {
            self.chains.post_receive(requests, |first, refused| {
                sys::ibv_post_srq_recv(srq, first, refused)
            })
        }
    }
}

/// The fields are in the order of their destruction.
struct GuestQp {
    qp: Qp,
    _srq: Arc<Srq>,
}

impl RawQp for GuestQp {
    fn qpn(&self) -> Qpn {
        self.qp.qpn()
    }

    fn state(&self) -> Result<QpState> {
        self.qp.state()
    }

    fn modify(&mut self, transition: Transition) -> Result<()> {
        self.qp.modify(transition)
    }
}
