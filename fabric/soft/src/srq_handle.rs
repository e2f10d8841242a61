//! A program's handles to a shared receive queue, and to its QPs.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use fabric::memory::Region;
use fabric::raw::{
    PostResult, QpState, RawQp, RawSrq, RawSrqControl, RawSrqReceives, ReceiveRequest, Transition,
};
use fabric::{Error, Result};
use rustix::io::Errno;
use wire::Qpn;

use crate::Counter;
use crate::device::Device;
use crate::handle::{check_room, refused};
use crate::qp::{Cq, Qp, QpContext, Srq};
use crate::signal::Wakeups;
use crate::support::{invalid, lock};

pub(crate) fn create(
    device: &Device,
    host: &Arc<Qp>,
    memory: Arc<Region>,
    size: u32,
) -> Result<RawSrq> {
    let config = device.read()?.switch.hcas[device.index].config;
    if size > config.max_srq_wr {
        return Err(Error::QueueTooLong { most: config.max_srq_wr });
    }
    if memory.size() > config.srq_memory_limit {
        return Err(Error::LockedMemory { needed: memory.size() });
    }
    let srq = &mut lock(&host.queues).srq;
    if srq.is_some() {
        return Err(invalid("create a second SRQ for a CQ"));
    }
    *srq = Some(Srq::new(memory, size, config.provider, host.events.clone()));
    let handle = SrqHandle(Arc::new(Owner { device: device.clone(), host: host.clone() }));
    Ok(RawSrq { control: Box::new(handle.clone()), receives: Box::new(handle) })
}

/// Destroys an SRQ when its last handle and its last QP are dropped.
struct Owner {
    device: Device,
    host: Arc<Qp>,
}

impl Owner {
    fn update<T>(&self, step: impl FnOnce(&mut Srq, &mut Cq) -> T) -> T {
        self.host.update_srq(&mut Wakeups::default(), step).expect("only its owner destroys it")
    }

    /// Takes as long as a command to the firmware about a guest's QP.
    fn command(&self) -> Result<()> {
        let delay = *lock(&self.device.registers.guest_delay);
        std::thread::sleep(delay);
        self.device.presence.check()
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        lock(&self.host.queues).srq = None;
    }
}

#[derive(Clone)]
struct SrqHandle(Arc<Owner>);

impl RawSrqControl for SrqHandle {
    fn create_qp(&self) -> Result<Box<dyn RawQp>> {
        let Owner { device, host } = &*self.0;
        self.0.command()?;
        let qpn = device.change(|hca| {
            if hca.guest_qps.len() >= hca.config.guest_qp_limit {
                return Err(Error::system("create a guest's QP", Errno::NOMEM));
            }
            let qpn = hca.next_qpn();
            hca.guest_qps.insert(qpn, host.clone());
            Ok(qpn)
        })?;
        self.0.update(|srq, _| srq.qps.insert(qpn, QpContext::RESET));
        device.registers.live_qps.fetch_add(1, SeqCst);
        Ok(Box::new(GuestQp { qpn, srq: self.0.clone() }))
    }
}

// The trait's unsafe method needs this. It holds no unsafe code: `dma` relies on its contract.
#[allow(unsafe_code)]
impl RawSrqReceives for SrqHandle {
    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> PostResult {
        let Owner { device, host } = &*self.0;
        device.presence.check().map_err(refused)?;
        let posted = lock(&host.queues).srq.as_mut().map_or(0, |srq| srq.post(requests));
        check_room(device, posted, requests.len(), Counter::RqFull)
    }
}

struct GuestQp {
    qpn: Qpn,
    srq: Arc<Owner>,
}

impl RawQp for GuestQp {
    fn qpn(&self) -> Qpn {
        self.qpn
    }

    fn state(&self) -> Result<QpState> {
        self.srq.command()?;
        Ok(self.srq.update(|srq, _| srq.qps[&self.qpn].state))
    }

    fn modify(&mut self, transition: Transition) -> Result<()> {
        self.srq.command()?;
        self.srq.update(|srq, cq| srq.modify(self.qpn, transition, cq))
    }
}

impl Drop for GuestQp {
    fn drop(&mut self) {
        // A removed adapter has forgotten the QP already.
        let _ = self.srq.command();
        let _ = self.srq.device.change(|hca| Ok(hca.guest_qps.remove(&self.qpn)));
        self.srq.update(|srq, cq| {
            let _ = srq.modify(self.qpn, Transition::Reset, cq);
            srq.qps.remove(&self.qpn);
        });
        self.srq.device.registers.live_qps.fetch_sub(1, SeqCst);
    }
}
