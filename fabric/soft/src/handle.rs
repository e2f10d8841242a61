//! A program's handle to a queue pair.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use fabric::memory::Region;
use fabric::raw::{
    AddressId, Completion, PostError, PostResult, QpState, QueueSizes, RawQp, RawQpControl,
    RawQueuePair, RawReceiveQueue, RawSendQueue, RawSrq, ReceiveRequest, SendRequest, Transition,
};
use fabric::{Error, Event, Result};
use wire::{AddressVector, Lid, Mgid, Qpn};

use crate::device::Device;
use crate::qp::Qp;
use crate::signal::{Mailbox, Wakeups};
use crate::support::{invalid, lock};
use crate::{Counter, srq_handle, transmit};

/// How many requests a work queue may hold.
const LONGEST_QUEUE: u32 = 16_384;

#[derive(Clone)]
pub(crate) struct QpHandle {
    device: Device,
    qp: Arc<Qp>,
    _destructor: Arc<Destructor>,
}

impl QpHandle {
    pub fn create(
        device: Device,
        memory: Arc<Region>,
        sizes: QueueSizes,
        events: Arc<Mailbox<Event>>,
    ) -> Result<RawQueuePair> {
        let qp = device.change(|hca| {
            if sizes.send.max(sizes.receive) > LONGEST_QUEUE {
                return Err(Error::QueueTooLong { most: LONGEST_QUEUE });
            }
            let qp = Arc::new(Qp::new(hca.next_qpn(), memory, sizes, hca.config.provider, events)?);
            hca.qps.insert(qp.qpn, qp.clone());
            Ok(qp)
        })?;
        device.registers.live_qps.fetch_add(1, SeqCst);
        let _destructor = Arc::new(Destructor { device: device.clone(), qp: qp.clone() });
        let handle = Box::new(Self { device, qp, _destructor });
        Ok(RawQueuePair { sends: handle.clone(), receives: handle.clone(), control: handle })
    }

    fn enqueue_sends(&self, requests: &[SendRequest], wakeups: &mut Wakeups) -> PostResult {
        self.device.presence.check().map_err(refused)?;
        let egress = lock(&self.qp.egress);
        let addressed = requests.iter().take_while(|send| egress.address(send.address).is_some());
        let valid = &requests[..addressed.count()];
        let posted = self.qp.update(wakeups, |queues| match queues.context.state {
            QpState::Reset | QpState::Init | QpState::Rtr => Err(refused(invalid("post a send"))),
            _ => Ok(queues.post_sends(valid)),
        })?;
        check_room(&self.device, posted, valid.len(), Counter::SqFull)?;
        if posted < requests.len() {
            return Err(PostError { posted, cause: invalid("post a send") });
        }
        Ok(())
    }
}

pub(crate) fn check_room(
    device: &Device,
    posted: usize,
    wanted: usize,
    full: Counter,
) -> PostResult {
    if posted == wanted {
        return Ok(());
    }
    device.registers.counters.add(full, 1);
    Err(PostError { posted, cause: Error::QueueFull })
}

pub(crate) fn refused(cause: Error) -> PostError {
    PostError { posted: 0, cause }
}

impl RawQp for QpHandle {
    fn qpn(&self) -> Qpn {
        self.qp.qpn
    }

    fn state(&self) -> Result<QpState> {
        self.device.presence.check()?;
        Ok(lock(&self.qp.queues).context.state)
    }

    fn modify(&mut self, transition: Transition) -> Result<()> {
        self.device.presence.check()?;
        self.qp.modify(transition)
    }
}

// The traits' unsafe methods need this. They hold no unsafe code: `dma` relies on their contracts.
#[allow(unsafe_code)]
impl RawQpControl for QpHandle {
    fn create_address(&mut self, vector: &AddressVector) -> Result<AddressId> {
        let grh_required = self.device.read()?.switch.hcas[self.device.index].info.grh_required;
        if grh_required && vector.global.is_none() {
            return Err(invalid("create an address handle"));
        }
        self.device.registers.live_addresses.fetch_add(1, SeqCst);
        let index = lock(&self.qp.egress).addresses.insert(*vector);
        Ok(AddressId(u32::try_from(index).expect("memory runs out sooner")))
    }

    unsafe fn destroy_address(&mut self, address: AddressId) {
        if lock(&self.qp.egress).addresses.try_remove(address.0 as usize).is_some() {
            self.device.registers.live_addresses.fetch_sub(1, SeqCst);
        }
    }

    fn attach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()> {
        self.device.command(|hca| hca.attach(&self.qp, (mgid, mlid)))
    }

    fn detach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()> {
        let detached = self.device.command(|hca| Ok(hca.detach(self.qp.qpn, (mgid, mlid))))?;
        if detached { Ok(()) } else { Err(invalid("detach from a group")) }
    }

    /// The simulated adapter does not claim checksum offload.
    fn create_checksum_qp(&self, _: Arc<Region>, _: QueueSizes) -> Option<RawQueuePair> {
        None
    }

    fn create_srq(&self, memory: Arc<Region>, size: u32) -> Result<RawSrq> {
        srq_handle::create(&self.device, &self.qp, memory, size)
    }
}

#[allow(unsafe_code)]
impl RawSendQueue for QpHandle {
    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> PostResult {
        let mut wakeups = Wakeups::default();
        let outcome = self.enqueue_sends(requests, &mut wakeups);
        if !self.device.registers.hold_sends.load(SeqCst) {
            transmit::send_waiting(&self.qp, &self.device, &mut wakeups);
        }
        outcome
    }
}

#[allow(unsafe_code)]
impl RawReceiveQueue for QpHandle {
    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> PostResult {
        self.device.presence.check().map_err(refused)?;
        let posted =
            self.qp.update(&mut Wakeups::default(), |queues| match queues.context.state {
                QpState::Reset => Err(refused(invalid("post a receive buffer"))),
                _ => Ok(queues.post_buffers(requests)),
            })?;
        check_room(&self.device, posted, requests.len(), Counter::RqFull)
    }

    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize> {
        self.device.presence.check()?;
        Ok(lock(&self.qp.queues).poll(completions))
    }

    fn arm(&mut self) -> Result<()> {
        self.device.presence.check()?;
        lock(&self.qp.queues).cq.is_armed = true;
        Ok(())
    }

    fn notification_fd(&self) -> BorrowedFd<'_> {
        self.qp.notification.fd()
    }

    fn acknowledge(&mut self) -> Result<()> {
        self.device.presence.check()?;
        self.qp.notification.lower();
        Ok(())
    }
}

/// Destroys a QP when its last handle is dropped.
struct Destructor {
    device: Device,
    qp: Arc<Qp>,
}

impl Drop for Destructor {
    fn drop(&mut self) {
        // A removed adapter has forgotten the QP already.
        for group in self.device.change(|hca| Ok(hca.groups_of(self.qp.qpn))).unwrap_or_default() {
            let _ = self.device.command(|hca| Ok(hca.detach(self.qp.qpn, group)));
        }
        let _ = self.qp.modify(Transition::Reset);
        let _ = self.device.change(|hca| Ok(hca.qps.remove(&self.qp.qpn)));
        let registers = &self.device.registers;
        registers.live_addresses.fetch_sub(lock(&self.qp.egress).addresses.len(), SeqCst);
        registers.live_qps.fetch_sub(1, SeqCst);
    }
}
