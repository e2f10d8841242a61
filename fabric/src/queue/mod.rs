//! A UD queue pair whose types keep the rules of verbs.
//!
//! The program sees a buffer only while the adapter cannot, and an address handle dies only
//! after the sends that use it. Once the queue pair is made, nothing here allocates or locks,
//! except to make and destroy address handles.

#![allow(unsafe_code)]

mod address;
mod receive;
mod send;

use std::os::fd::BorrowedFd;
use std::sync::Arc;

use wire::{AddressVector, Grh, Lid, Mgid, PKey, QKey, Qpn};

pub use address::Address;
pub use receive::Received;
pub use send::SendSpace;

use crate::memory::Region;
use crate::raw::{Completion, CompletionStatus, QpState, QueueSizes, RawQueuePair, Transition};
use crate::{Port, Result};
use address::Addresses;
use receive::ReceiveRing;
use send::SendRing;

const CACHE_LINE: usize = 64;
const LARGEST_MTU: usize = 4096;

/// The sizes of a queue pair's rings.
#[derive(Clone, Copy, Debug)]
pub struct RingSizes {
    /// Entries in the two work queues.
    pub queues: QueueSizes,
    /// The most completions that one poll takes.
    pub poll_batch: usize,
    /// Bytes of send memory; several times `space_bytes`.
    pub send_bytes: usize,
    /// The size of each [`SendSpace`].
    pub space_bytes: usize,
    /// The most datagrams that one [`SendSpace`] sends; well below the send queue's size.
    pub space_datagrams: usize,
}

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

/// Work requests that came to nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Losses {
    /// Sends that failed, were flushed or could not be posted.
    pub sends: u64,
    /// Datagrams that could not be received.
    pub receives: u64,
}

/// One UD QP and its CQ, with a send ring and a receive ring in registered memory.
pub struct QueuePair {
    raw: Box<dyn RawQueuePair>,
    send: SendRing,
    receive: ReceiveRing,
    addresses: Addresses,
    completions: Box<[Completion]>,
    keys: Keys,
    damage: Damage,
    losses: Losses,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Damage {
    None,
    /// The adapter reported an error; the QP's state tells how bad.
    Reported,
    /// The rings may disagree with the adapter.
    NeedsRestart,
}

impl QueuePair {
    /// Makes the queue pair, ready to send and receive with default keys. The port may be down.
    pub fn new(port: &dyn Port, sizes: RingSizes) -> Result<Self> {
        // A datagram that outgrows its buffer stops the QP, so size for the port, not the link.
        let mtu = port.info()?.max_mtu.bytes().unwrap_or(LARGEST_MTU);
        let slot_bytes = (Grh::LEN + mtu).next_multiple_of(CACHE_LINE);
        let receive_bytes = slot_bytes * sizes.queues.receive as usize;
        let memory = Arc::new(Region::new(sizes.send_bytes + receive_bytes)?);
        let mut queue_pair = Self {
            raw: port.create_qp(Arc::clone(&memory), sizes.queues)?,
            send: SendRing::new(Arc::clone(&memory), &sizes),
            receive: ReceiveRing::new(memory, sizes.send_bytes, slot_bytes, &sizes),
            addresses: Addresses::default(),
            completions: vec![Completion::default(); sizes.poll_batch].into(),
            keys: Keys::default(),
            damage: Damage::None,
            losses: Losses::default(),
        };
        queue_pair.restart(Keys::default())?;
        Ok(queue_pair)
    }

    /// The QP's number, which never changes.
    pub fn qpn(&self) -> Qpn {
        self.raw.qpn()
    }

    /// Changes the keys. A new partition discards all that is queued for the old one.
    pub fn set_keys(&mut self, keys: Keys) -> Result<()> {
        self.repair()?;
        if (keys.pkey, keys.pkey_index) != (self.keys.pkey, self.keys.pkey_index) {
            return self.restart(keys);
        }
        if keys.qkey != self.keys.qkey {
            self.raw.modify(Transition::Resume { qkey: keys.qkey })?;
            self.keys = keys;
        }
        Ok(())
    }

    /// Whether an error calls for [`QueuePair::repair`].
    pub fn is_damaged(&self) -> bool {
        self.damage != Damage::None
    }

    /// Takes note of an error that the adapter has raised as an event.
    pub fn note_error(&mut self) {
        self.damage = self.damage.max(Damage::Reported);
    }

    /// Gives up on sends that never complete: the next repair resets the QP.
    pub fn abandon_sends(&mut self) {
        self.damage = Damage::NeedsRestart;
    }

    /// Brings the QP back from an error state, and returns whether it was in one. Its number and
    /// attachments stay.
    pub fn repair(&mut self) -> Result<bool> {
        let state = match self.damage {
            Damage::NeedsRestart => QpState::Error,
            _ => self.raw.state()?,
        };
        match state {
            QpState::Rts => {}
            QpState::SendError => self.raw.modify(Transition::Resume { qkey: self.keys.qkey })?,
            _ => self.restart(self.keys)?,
        }
        self.damage = Damage::None;
        Ok(state != QpState::Rts)
    }

    fn restart(&mut self, keys: Keys) -> Result<()> {
        self.damage = Damage::NeedsRestart;
        self.raw.modify(Transition::Reset)?;
        self.losses.sends += self.send.discard_all();
        self.receive.reclaim_all();
        self.raw.modify(Transition::Init { pkey_index: keys.pkey_index, qkey: keys.qkey })?;
        self.keys = keys;
        self.receive.repost(&mut *self.raw)?;
        self.raw.modify(Transition::Rtr)?;
        self.raw.modify(Transition::Rts)?;
        self.damage = Damage::None;
        Ok(())
    }

    /// Lets the QP receive a group. Not counted.
    pub fn attach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()> {
        self.raw.attach(mgid, mlid)
    }

    /// Undoes [`QueuePair::attach`].
    pub fn detach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()> {
        self.raw.detach(mgid, mlid)
    }

    /// Makes an address handle for the queue pair `qpn` behind `vector`.
    pub fn create_address(&mut self, vector: &AddressVector, qpn: Qpn) -> Result<Address> {
        self.destroy_dropped_addresses();
        Ok(self.addresses.adopt(self.raw.create_address(vector)?, qpn))
    }

    /// Destroys the handles of dropped [`Address`]es whose sends are over. Call it now and then.
    pub fn destroy_dropped_addresses(&mut self) {
        let raw = &mut self.raw;
        let some_wait = self.addresses.reap(self.send.completed(), |address| {
            // SAFETY: `reap` yields only handles whose last send has completed or been discarded.
            unsafe { raw.destroy_address(address) }
        });
        if some_wait {
            self.send.signal_next();
        }
    }

    /// Room to build datagrams in, or `None` until more sends have completed.
    #[inline]
    pub fn send_space(&mut self) -> Option<SendSpace<'_>> {
        self.send.space(&self.addresses, self.keys.qkey)
    }

    /// How many datagrams wait for [`QueuePair::flush`].
    pub fn staged(&self) -> usize {
        self.send.staged()
    }

    /// Posts the staged datagrams as one chain.
    pub fn flush(&mut self) {
        if self.send.post(&mut *self.raw).is_err() {
            self.damage = Damage::NeedsRestart;
        }
    }

    /// Takes a batch of completions, and returns how many. Those of receives go to `deliver`,
    /// and their buffers back to the adapter when it returns.
    pub fn poll(&mut self, deliver: impl FnOnce(&mut Received<'_>)) -> Result<usize> {
        self.receive.forget_batch();
        let count = self.raw.poll(&mut self.completions)?;
        for completion in &self.completions[..count] {
            let failed = completion.status != CompletionStatus::Success;
            if failed {
                self.damage = self.damage.max(Damage::Reported);
            }
            if SendRing::owns(completion) {
                self.losses.sends += u64::from(failed);
                self.send.complete(completion);
            } else {
                let was_empty = completion.status == CompletionStatus::Flushed;
                self.losses.receives += u64::from(failed && !was_empty);
                self.receive.complete(completion);
            }
        }
        if let Some(mut received) = self.receive.received() {
            deliver(&mut received);
        }
        // A QP in the error state would flush each buffer again, and the CQ would never empty.
        if !self.is_damaged() && self.receive.repost(&mut *self.raw).is_err() {
            self.damage = Damage::NeedsRestart;
        }
        Ok(count)
    }

    /// What has been lost since the last call.
    pub fn take_losses(&mut self) -> Losses {
        std::mem::take(&mut self.losses)
    }

    /// Asks for a notification at the next completion. Poll once more before sleeping.
    pub fn arm(&mut self) -> Result<()> {
        self.raw.arm()
    }

    /// Readable from a notification until [`QueuePair::acknowledge`].
    pub fn notification_fd(&self) -> BorrowedFd<'_> {
        self.raw.notification_fd()
    }

    /// Consumes a notification.
    pub fn acknowledge(&mut self) -> Result<()> {
        self.raw.acknowledge()
    }
}
