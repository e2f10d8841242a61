//! All the parts of a queue pair in one hand.

use std::os::fd::{AsFd, BorrowedFd};

use wire::{AddressVector, Lid, Mgid, Qpn};

use super::address::Address;
use super::control::{Keys, QpControl};
use super::options::{QueueOptions, RingSizes};
use super::receive_queue::Depth;
use super::receive_ring::{ReceiveRing, Received};
use super::send_ring::{SendRing, SendSpace};
use super::status::Losses;
use crate::{Port, Result};

/// One UD QP and its CQ, with a send ring and a receive ring in registered memory.
///
/// One thread can use it as it is. [`QueuePair::split`] gives the parts to several.
pub struct QueuePair {
    control: QpControl,
    /// There is at least one pair, and the methods here use the first.
    rings: Vec<(SendRing, ReceiveRing)>,
    losses: Losses,
}

impl QueuePair {
    /// Makes the queue pair, ready to send and receive with default keys. The port may be down.
    pub fn new(port: &dyn Port, sizes: RingSizes) -> Result<Self> {
        Self::with_options(port, &QueueOptions::new(sizes))
    }

    /// Like [`QueuePair::new`], with every choice. One that has several workers must be split.
    pub fn with_options(port: &dyn Port, options: &QueueOptions) -> Result<Self> {
        let (control, rings) = QpControl::new(port, options)?;
        Ok(Self { control, rings, losses: Losses::default() })
    }

    /// Its control, and each worker's rings.
    pub fn split(self) -> (QpControl, Vec<(SendRing, ReceiveRing)>) {
        (self.control, self.rings)
    }

    /// The sizes that it was made with.
    pub fn ring_sizes(&self) -> RingSizes {
        self.rings[0].0.sizes()
    }

    /// The QP's number, which never changes.
    pub fn qpn(&self) -> Qpn {
        self.control.qpn()
    }

    /// Changes the keys. A new partition discards all that is queued for the old one.
    pub fn set_keys(&mut self, keys: Keys) -> Result<()> {
        let outcome = self.control.set_keys(keys);
        self.rings[0].0.discard_outdated();
        outcome
    }

    /// Whether an error calls for [`QueuePair::repair`].
    pub fn is_damaged(&self) -> bool {
        self.rings[0].1.is_damaged()
    }

    /// Takes note of an error that the adapter has raised as an event.
    pub fn note_error(&mut self) {
        self.control.note_error();
    }

    /// Gives up on sends that never complete: the next repair resets the QP.
    pub fn abandon_sends(&mut self) {
        self.rings[0].0.abandon_sends();
    }

    /// Brings the QP back from an error state, and returns whether it was in one. Its number and
    /// attachments stay.
    pub fn repair(&mut self) -> Result<bool> {
        let outcome = self.control.repair();
        self.rings[0].0.discard_outdated();
        outcome
    }

    /// Lets the QP receive a group. Not counted.
    pub fn attach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()> {
        self.control.attach(mgid, mlid)
    }

    /// Undoes [`QueuePair::attach`].
    pub fn detach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()> {
        self.control.detach(mgid, mlid)
    }

    /// Makes an address handle for the queue pair `qpn` behind `vector`.
    pub fn create_address(&mut self, vector: &AddressVector, qpn: Qpn) -> Result<Address> {
        self.rings[0].0.reclaim();
        self.control.create_address(vector, qpn)
    }

    /// Destroys the handles of dropped [`Address`]es whose sends are over. Call it now and then.
    pub fn destroy_dropped_addresses(&mut self) {
        self.rings[0].0.reclaim();
        self.control.destroy_unused_addresses();
    }

    /// Room to build datagrams in, or `None` until more sends have completed.
    #[inline]
    pub fn send_space(&mut self) -> Option<SendSpace<'_>> {
        self.rings[0].0.space()
    }

    /// How many datagrams wait for [`QueuePair::flush`].
    pub fn staged(&self) -> usize {
        self.rings[0].0.staged()
    }

    /// Posts the staged datagrams as one chain.
    pub fn flush(&mut self) {
        self.rings[0].0.flush();
    }

    /// Takes a batch of completions, and returns how many. Those of receives go to `deliver`,
    /// and their buffers back to the adapter when it returns.
    pub fn poll(&mut self, deliver: impl FnOnce(&mut Received<'_>)) -> Result<usize> {
        let ring = &mut self.rings[0].1;
        let polled = ring.poll_to(Depth::OneBatch, |_| 0)?;
        self.losses.sends += polled.losses.sends;
        self.losses.receives += polled.losses.receives;
        if let Some(mut received) = ring.received() {
            deliver(&mut received);
        }
        ring.release();
        Ok(polled.completions)
    }

    /// What has been lost since the last call.
    pub fn take_losses(&mut self) -> Losses {
        self.losses.sends += self.rings[0].0.take_lost();
        std::mem::take(&mut self.losses)
    }

    /// Asks for a notification at the next completion. Poll once more before sleeping.
    pub fn arm(&mut self) -> Result<()> {
        self.rings[0].1.arm()
    }

    /// Readable from a notification until [`QueuePair::acknowledge`].
    pub fn notification_fd(&self) -> BorrowedFd<'_> {
        self.rings[0].1.notification_fd().as_fd()
    }

    /// Consumes a notification.
    pub fn acknowledge(&mut self) -> Result<()> {
        self.rings[0].1.acknowledge()
    }
}
