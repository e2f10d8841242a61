//! Makes a queue pair, and the parts that its threads own.

use std::io::ErrorKind;
use std::sync::Arc;

use super::buffers::Slots;
use super::control::QpControl;
use super::guests::GuestQps;
use super::options::{QueueOptions, slot_bytes};
use super::receive_queue::ReceiveQueue;
use super::receive_ring::ReceiveRing;
use super::send_queue::SendQueue;
use super::send_ring::SendRing;
use super::status::Status;
use super::sync::Mutex;
use crate::memory::Region;
use crate::raw::{QueueSizes, RawQueuePair};
use crate::{Error, Port, Result};

const LARGEST_MTU: usize = 4096;

/// One worker's share of a queue pair.
pub type Rings = (SendRing, ReceiveRing);

/// The parts of one UD QP and its CQ. Dropping the last of them destroys the QP, which may sleep.
pub struct QueuePair {
    /// The part for the thread that may sleep.
    pub control: QpControl,
    /// The parts for the workers, by their numbers.
    pub rings: Vec<Rings>,
    /// How many sends each worker may have posted, and how many receive buffers they share.
    pub sizes: QueueSizes,
}

impl QueuePair {
    /// Makes a QP that is ready to send and receive with default keys. The port may be down.
    pub fn new(port: &dyn Port, options: &QueueOptions) -> Result<Self> {
        let info = port.info()?;
        // A datagram that outgrows its buffer stops the QP, so buffers fit the port's largest MTU.
        let mtu = info.max_mtu.bytes().unwrap_or(LARGEST_MTU);
        let create = |memory, sizes| port.create_qp(memory, sizes, options.hints);
        Self::around(create, options, mtu, info.grh_required)
    }

    /// Puts rings around the QP that `create` makes, with buffers for datagrams of `mtu` bytes.
    pub(super) fn around(
        create: impl FnOnce(Arc<Region>, QueueSizes) -> Result<RawQueuePair>,
        options: &QueueOptions,
        mtu: usize,
        grh_required: bool,
    ) -> Result<Self> {
        let sizes = work_queue_sizes(options, mtu)
            .ok_or_else(|| Error::system("make rings so large", ErrorKind::InvalidInput))?;
        let memory = Arc::new(Region::new(options.registered_bytes(mtu))?);
        let raw = create(Arc::clone(&memory), sizes)?;
        let notification = raw.receives.notification_fd().try_clone_to_owned();
        let notification = Arc::new(
            notification.map_err(|cause| Error::system("share the completion channel", cause))?,
        );

        let status = Arc::new(Status::default());
        let slots = Slots {
            memory: Arc::clone(&memory),
            start: options.receive_start(),
            slot_bytes: slot_bytes(mtu),
            first_id: 0,
            count: sizes.receive,
        };
        let sends = Arc::new(SendQueue::new(raw.sends));
        let receives =
            ReceiveQueue::new(raw.receives, sends.clone(), status.clone(), slots.clone(), options);
        let receives = Arc::new(Mutex::new(receives));
        let rings_of = |worker| {
            let send_ring =
                SendRing::new(sends.clone(), status.clone(), memory.clone(), options.rings, worker);
            let receive_ring = ReceiveRing::new(
                receives.clone(),
                status.clone(),
                notification.clone(),
                slots.clone(),
                worker,
                options.rings.poll_batch,
            );
            (send_ring, receive_ring)
        };
        let rings = (0..options.workers).map(rings_of).collect();
        let guests = GuestQps::new(receives.clone(), &slots);
        let control = QpControl::start(raw.control, guests, sends, receives, status, grh_required)?;
        Ok(Self { control, rings, sizes: options.rings.queues })
    }
}

/// The sizes of the work queues, unless they or the memory are beyond what verbs can express.
fn work_queue_sizes(options: &QueueOptions, mtu: usize) -> Option<QueueSizes> {
    let QueueSizes { send, receive } = options.rings.queues;
    (1..=QueueOptions::MAX_WORKERS).contains(&options.workers).then_some(())?;
    u32::try_from(options.registered_bytes(mtu)).ok()?;
    Some(QueueSizes { send: send.checked_mul(options.workers.try_into().ok()?)?, receive })
}
