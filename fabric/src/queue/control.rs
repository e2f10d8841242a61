//! The calls on a QP that may sleep: on many adapters each is a command to the firmware.

use std::collections::BTreeSet;
use std::sync::Arc;

use wire::{AddressVector, Gid, GlobalRoute, Lid, Mgid, PKey, QKey, Qpn};

use super::address::{Address, UnusedAddresses};
use super::guests::GuestQps;
use super::loopback::send_to_self;
use super::receive_queue::ReceiveQueue;
use super::send_queue::SendQueue;
use super::status::Status;
use super::sync::{Mutex, lock};
use crate::raw::{QpState, RawQpControl, Transition};
use crate::{Event, Result};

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
    raw: Box<dyn RawQpControl>,
    guests: GuestQps,
    sends: Arc<SendQueue>,
    receives: Arc<Mutex<ReceiveQueue>>,
    status: Arc<Status>,
    unused_addresses: Arc<UnusedAddresses>,
    attachments: BTreeSet<(Mgid, Lid)>,
    keys: Keys,
    grh_required: bool,
}

impl QpControl {
    /// Takes a new QP from RESET to RTS, with default keys.
    pub(super) fn start(
        raw: Box<dyn RawQpControl>,
        guests: GuestQps,
        sends: Arc<SendQueue>,
        receives: Arc<Mutex<ReceiveQueue>>,
        status: Arc<Status>,
        grh_required: bool,
    ) -> Result<Self> {
        let mut control = Self {
            raw,
            guests,
            sends,
            receives,
            unused_addresses: Arc::new(UnusedAddresses::new(Arc::clone(&status))),
            status,
            attachments: BTreeSet::new(),
            keys: Keys::default(),
            grh_required,
        };
        control.restart(Keys::default())?;
        Ok(control)
    }

    /// The QP's number, which never changes.
    pub fn qpn(&self) -> Qpn {
        self.raw.qpn()
    }

    /// Changes the keys. A new partition discards all that is queued for the old one. Workers that
    /// wait for room must be woken afterwards. The guests' QPs follow later, and deliver nothing
    /// until they have.
    pub fn set_keys(&mut self, keys: Keys) -> Result<()> {
        self.guests.set_keys(keys);
        self.repair()?;
        if (keys.pkey, keys.pkey_index) != (self.keys.pkey, self.keys.pkey_index) {
            return self.restart(keys);
        }
        if keys.qkey != self.keys.qkey {
            self.raw.modify(Transition::Resume { qkey: keys.qkey })?;
            self.keys = keys;
            self.sends.resume(keys.qkey);
        }
        Ok(())
    }

    /// Makes a QP that only receives, with the present keys, and returns its number. Its datagrams
    /// come through the same rings. A failure leaves every other QP as it was.
    pub fn add_guest(&mut self) -> Result<Qpn> {
        self.guests.add(&*self.raw)
    }

    /// The QPs that [`QpControl::add_guest`] has made.
    pub fn guests(&mut self) -> &mut GuestQps {
        &mut self.guests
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
        let create = |memory, sizes| self.raw.create_checksum_qp(memory, sizes);
        send_to_self(create, &own_port, keys, datagrams).unwrap_or_default()
    }

    /// Takes note of an event, which may be about any QP of the port. Returns whether it calls for
    /// [`QpControl::repair`].
    pub fn note_event(&mut self, event: Event) -> bool {
        self.guests.note_event(event);
        let has_failed = event == Event::QpFatal(self.qpn());
        if has_failed {
            self.status.raise(Status::QP_ERROR);
        }
        has_failed
    }

    /// Brings the QP back from an error state, and returns whether it was in one. Its number and
    /// attachments stay. Every worker must be woken afterwards.
    pub fn repair(&mut self) -> Result<bool> {
        // The flags are cleared first, so that an error during the repair leads to another repair.
        let damage = self.status.take(Status::DAMAGE);
        self.repair_from(damage).inspect_err(|_| self.status.raise(damage))
    }

    fn repair_from(&mut self, damage: u8) -> Result<bool> {
        let needs_restart = damage & Status::NEEDS_RESTART != 0;
        let state = if needs_restart { QpState::Error } else { self.raw.state()? };
        match state {
            QpState::Rts => {}
            // The whole QP may have failed since the query, and then refuses this.
            QpState::SendError
                if self.raw.modify(Transition::Resume { qkey: self.keys.qkey }).is_ok() => {}
            _ => self.restart(self.keys)?,
        }
        Ok(state != QpState::Rts)
    }

    fn restart(&mut self, keys: Keys) -> Result<()> {
        // The flag stays up if a step fails, and meanwhile keeps the workers from staging.
        self.status.raise(Status::NEEDS_RESTART);
        self.sends.suspend();
        lock(&self.receives).set_suspended(true);
        self.raw.modify(Transition::Reset)?;
        self.sends.discard_all();
        lock(&self.receives).reclaim_posted()?;
        self.raw.modify(Transition::Init { pkey_index: keys.pkey_index, qkey: keys.qkey })?;
        self.keys = keys;
        lock(&self.receives).post_idle()?;
        self.raw.modify(Transition::Rtr)?;
        self.raw.modify(Transition::Rts)?;
        self.status.take(Status::DAMAGE);
        lock(&self.receives).set_suspended(false);
        self.sends.resume(keys.qkey);
        Ok(())
    }

    /// Every group that the QP receives.
    pub fn attachments(&self) -> impl Iterator<Item = (Mgid, Lid)> {
        self.attachments.iter().copied()
    }

    /// Lets the QP receive a group. Attachments are not counted, and a repeated one costs nothing.
    pub fn attach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()> {
        if !self.attachments.contains(&(mgid, mlid)) {
            self.raw.attach(mgid, mlid)?;
            self.attachments.insert((mgid, mlid));
        }
        Ok(())
    }

    /// Undoes [`QpControl::attach`].
    pub fn detach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()> {
        self.raw.detach(mgid, mlid)?;
        self.attachments.remove(&(mgid, mlid));
        Ok(())
    }

    /// Makes an address handle for the queue pair `qpn` behind `vector`.
    pub fn create_address(&mut self, vector: &AddressVector, qpn: Qpn) -> Result<Address> {
        self.destroy_unused_addresses();
        let id = self.raw.create_address(vector)?;
        Ok(Address::new(id, qpn, &self.unused_addresses))
    }

    /// Destroys the handles of the [`Address`]es that are dropped, and whose sends are over.
    pub fn destroy_unused_addresses(&mut self) {
        for id in self.unused_addresses.take() {
            // SAFETY: a send ring keeps an address until its sends are over, and none has this one.
            unsafe { self.raw.destroy_address(id) }
        }
    }
}
