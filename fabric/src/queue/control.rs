//! The calls on a QP that may sleep: on many adapters each is a command to the firmware.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;

use wire::{AddressVector, Gid, GlobalRoute, Lid, Mgid, PKey, QKey, Qpn};

use super::address::{Address, UnusedAddresses};
use super::options::{QueueOptions, slot_bytes};
use super::receive_queue::{ReceiveQueue, Slots};
use super::receive_ring::ReceiveRing;
use super::send_queue::SendQueue;
use super::send_ring::SendRing;
use super::serialized::{Serialized, SharedQueuePair};
use super::status::Status;
use super::sync::{Mutex, lock};
use super::trial::Trial;
use crate::memory::Region;
use crate::raw::{QpState, QueueSizes, Transition};
use crate::{Error, Port, Result};

const LARGEST_MTU: usize = 4096;

/// What admits a packet to a queue pair.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Keys {
    /// The partition.
    pub pkey: PKey,
    /// Where the port's table has it.
    pub pkey_index: u16,
    /// The key of all traffic, in both directions.
    pub qkey: QKey,
}

/// A QP's state, attachments and address handles. The workers go on while it sleeps.
///
/// The QP is destroyed, which may sleep too, with the last of this and its rings.
pub struct QpControl {
    raw: SharedQueuePair,
    qpn: Qpn,
    sends: Arc<SendQueue>,
    receives: Arc<Mutex<ReceiveQueue>>,
    status: Arc<Status>,
    unused_addresses: Arc<UnusedAddresses>,
    attachments: BTreeSet<(Mgid, Lid)>,
    keys: Keys,
    grh_required: bool,
}

impl QpControl {
    /// Makes a QP that is ready to send and receive with default keys, and each worker's rings.
    pub(super) fn new(
        port: &dyn Port,
        options: &QueueOptions,
    ) -> Result<(Self, Vec<(SendRing, ReceiveRing)>)> {
        let info = port.info()?;
        // A datagram that outgrows its buffer stops the QP, so size for the port, not the link.
        let mtu = info.max_mtu.bytes().unwrap_or(LARGEST_MTU);
        let sizes = queue_sizes(options, mtu)
            .ok_or_else(|| Error::system("make rings so large", io::ErrorKind::InvalidInput))?;
        let memory = Arc::new(Region::new(options.registered_bytes(mtu))?);
        let mut raw = port.create_qp_with(Arc::clone(&memory), sizes, options.hints)?;
        let notification = raw.notification_fd().try_clone_to_owned();
        let notification = Arc::new(
            notification.map_err(|cause| Error::system("share the completion channel", cause))?,
        );
        let (qpn, queues) = (raw.qpn(), raw.work_queues());
        let raw = Arc::new(Mutex::new(raw));
        let serialized = || Box::new(Serialized(Arc::clone(&raw)));
        let (raw_sends, raw_receives) = queues.unwrap_or_else(|| (serialized(), serialized()));

        let status = Arc::new(Status::default());
        let (start, slot_bytes) = (options.receive_start(), slot_bytes(mtu));
        let slots = Slots { memory: Arc::clone(&memory), start, slot_bytes };
        let sends = Arc::new(SendQueue::new(raw_sends));
        let receives =
            ReceiveQueue::new(raw_receives, sends.clone(), status.clone(), slots.clone(), options);
        let receives = Arc::new(Mutex::new(receives));
        let rings = (0..options.workers).map(|worker| {
            let (sizes, queue, fd) = (options.rings, receives.clone(), notification.clone());
            (
                SendRing::new(sends.clone(), status.clone(), memory.clone(), sizes, worker),
                ReceiveRing::new(
                    queue,
                    status.clone(),
                    fd,
                    slots.clone(),
                    worker,
                    sizes.poll_batch,
                ),
            )
        });
        let rings = rings.collect();
        let mut control = Self {
            raw,
            qpn,
            sends,
            receives,
            unused_addresses: Arc::new(UnusedAddresses::new(Arc::clone(&status))),
            status,
            attachments: BTreeSet::new(),
            keys: Keys::default(),
            grh_required: info.grh_required,
        };
        control.restart(Keys::default())?;
        Ok((control, rings))
    }

    /// The QP's number, which never changes.
    pub fn qpn(&self) -> Qpn {
        self.qpn
    }

    /// Changes the keys. A new partition discards all that is queued for the old one. Workers that
    /// wait for room must be woken afterwards.
    pub fn set_keys(&mut self, keys: Keys) -> Result<()> {
        self.repair()?;
        if (keys.pkey, keys.pkey_index) != (self.keys.pkey, self.keys.pkey_index) {
            return self.restart(keys);
        }
        if keys.qkey != self.keys.qkey {
            self.modify(Transition::Resume { qkey: keys.qkey })?;
            self.keys = keys;
            self.sends.resume(keys.qkey);
        }
        Ok(())
    }

    /// Sends short datagrams to the port's own `lid` and `gid` with a request to fill in their
    /// checksums, and returns those that arrive. This QP sees none of them.
    ///
    /// Nothing is sent if the adapter makes no claim to checksum offload.
    pub fn try_checksums(
        &self,
        lid: Lid,
        gid: Gid,
        keys: Keys,
        datagrams: &[[&[u8]; 2]],
    ) -> Vec<Vec<u8>> {
        // A limited member cannot reach itself, and its port would count a violation for each try.
        if !keys.pkey.is_full() {
            return Vec::new();
        }
        let global = self.grh_required.then(|| GlobalRoute { dgid: gid, ..GlobalRoute::default() });
        let own_port = AddressVector { dlid: lid, global, ..AddressVector::default() };
        let create = |memory, sizes| lock(&self.raw).spare_for_checksums(memory, sizes);
        Trial::new(datagrams.len(), create)
            .and_then(|trial| trial.run(&own_port, keys.pkey_index, datagrams).ok())
            .unwrap_or_default()
    }

    /// Takes note of an error that the adapter has raised as an event.
    pub fn note_error(&self) {
        self.status.raise(Status::QP_ERROR);
    }

    /// Brings the QP back from an error state, and returns whether it was in one. Its number and
    /// attachments stay. Every worker must be woken afterwards.
    pub fn repair(&mut self) -> Result<bool> {
        // The flags go first, so that an error during the repair calls for another.
        let damage = self.status.take(Status::DAMAGE);
        self.repair_from(damage).inspect_err(|_| self.status.raise(damage))
    }

    fn repair_from(&mut self, damage: u8) -> Result<bool> {
        let needs_restart = damage & Status::NEEDS_RESTART != 0;
        let state = if needs_restart { QpState::Error } else { lock(&self.raw).state()? };
        match state {
            QpState::Rts => {}
            // The whole QP may have failed since the query, and then refuses this.
            QpState::SendError
                if self.modify(Transition::Resume { qkey: self.keys.qkey }).is_ok() => {}
            _ => self.restart(self.keys)?,
        }
        Ok(state != QpState::Rts)
    }

    fn restart(&mut self, keys: Keys) -> Result<()> {
        // The flag stays up if a step fails, and meanwhile keeps the workers from staging.
        self.status.raise(Status::NEEDS_RESTART);
        self.sends.suspend();
        lock(&self.receives).set_suspended(true);
        self.modify(Transition::Reset)?;
        self.sends.discard_all();
        lock(&self.receives).reclaim_posted();
        self.modify(Transition::Init { pkey_index: keys.pkey_index, qkey: keys.qkey })?;
        self.keys = keys;
        lock(&self.receives).post_idle()?;
        self.modify(Transition::Rtr)?;
        self.modify(Transition::Rts)?;
        self.status.take(Status::DAMAGE);
        lock(&self.receives).set_suspended(false);
        self.sends.resume(keys.qkey);
        Ok(())
    }

    fn modify(&self, transition: Transition) -> Result<()> {
        lock(&self.raw).modify(transition)
    }

    /// Whether the QP receives a group.
    pub fn is_attached(&self, mgid: Mgid, mlid: Lid) -> bool {
        self.attachments.contains(&(mgid, mlid))
    }

    /// Every group that the QP receives.
    pub fn attachments(&self) -> impl Iterator<Item = (Mgid, Lid)> {
        self.attachments.iter().copied()
    }

    /// Lets the QP receive a group. Attachments are not counted, and a repeated one costs nothing.
    pub fn attach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()> {
        if !self.is_attached(mgid, mlid) {
            lock(&self.raw).attach(mgid, mlid)?;
            self.attachments.insert((mgid, mlid));
        }
        Ok(())
    }

    /// Undoes [`QpControl::attach`].
    pub fn detach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()> {
        lock(&self.raw).detach(mgid, mlid)?;
        self.attachments.remove(&(mgid, mlid));
        Ok(())
    }

    /// Makes an address handle for the queue pair `qpn` behind `vector`.
    pub fn create_address(&mut self, vector: &AddressVector, qpn: Qpn) -> Result<Address> {
        self.destroy_unused_addresses();
        let id = lock(&self.raw).create_address(vector)?;
        Ok(Address::new(id, qpn, &self.unused_addresses))
    }

    /// Destroys the handles of the [`Address`]es that are dropped, and whose sends are over.
    pub fn destroy_unused_addresses(&mut self) {
        for id in self.unused_addresses.take() {
            // SAFETY: a send ring keeps an address until its sends are over, and none has this one.
            unsafe { lock(&self.raw).destroy_address(id) }
        }
    }
}

/// The sizes of the work queues, unless they or the memory are beyond what verbs can express.
fn queue_sizes(options: &QueueOptions, mtu: usize) -> Option<QueueSizes> {
    let QueueSizes { send, receive } = options.rings.queues;
    (1..=QueueOptions::MAX_WORKERS).contains(&options.workers).then_some(())?;
    u32::try_from(options.registered_bytes(mtu)).ok()?;
    Some(QueueSizes { send: send.checked_mul(options.workers.try_into().ok()?)?, receive })
}
