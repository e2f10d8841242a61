//! A UD queue pair as verbs shows it. Back ends implement these traits. Programs use the parts of a
//! [`crate::QueuePair`], which keep the rules that the traits leave to their caller.

#![allow(unsafe_code)]

use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use wire::{AddressVector, Lid, Mgid, QKey, Qpn};

use crate::memory::Region;
use crate::{Error, Result};

/// One UD QP with its CQ, completion channel, registered memory and address handles.
///
/// Other threads can use the two work queues while a call on `control` sleeps. Dropping the last
/// of the three parts detaches and destroys everything, and ends the adapter's use of the memory.
pub struct RawQueuePair {
    /// The calls that may sleep.
    pub control: Box<dyn RawQpControl>,
    /// The send queue.
    pub sends: Box<dyn RawSendQueue>,
    /// The receive queue and the CQ.
    pub receives: Box<dyn RawReceiveQueue>,
}

/// A QP's number and state. Any of these calls may sleep, and so may dropping it.
pub trait RawQp: Send {
    /// The QP's number, which no transition changes.
    fn qpn(&self) -> Qpn;

    /// Asks the adapter for the QP's state.
    fn state(&self) -> Result<QpState>;

    /// Changes the QP's state or keys. Attachments and address handles outlive every change.
    ///
    /// The caller must not post to the QP's own queues during a [`Transition::Reset`].
    fn modify(&mut self, transition: Transition) -> Result<()>;
}

/// The address handles and attachments of a QP that sends. Any of these calls may sleep.
pub trait RawQpControl: RawQp {
    /// Makes an address handle.
    fn create_address(&mut self, vector: &AddressVector) -> Result<AddressId>;

    /// Destroys an address handle, whose identifier may then be reused.
    ///
    /// # Safety
    /// Every send that was posted with it must have completed, or the QP been reset since.
    unsafe fn destroy_address(&mut self, address: AddressId);

    /// Lets the QP receive a group. Not counted: one detach undoes any number of attaches.
    fn attach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()>;

    /// Undoes [`RawQpControl::attach`] with the same MGID and MLID.
    fn detach(&mut self, mgid: Mgid, mlid: Lid) -> Result<()>;

    /// The longest datagram that is copied into its work request, and so needs no DMA read.
    fn max_inline(&self) -> u32 {
        0
    }

    /// Another QP on the same port, in RESET, if the adapter claims to honour
    /// [`SendRequest::needs_checksum`] and one can be made. The claim may be false.
    fn create_checksum_qp(&self, memory: Arc<Region>, sizes: QueueSizes) -> Option<RawQueuePair>;

    /// Makes a shared receive queue (SRQ) for at least `size` buffers, and registers `memory` for
    /// them. The CQ has room for one SRQ, with as many buffers as the QP's own receive queue.
    fn create_srq(&self, memory: Arc<Region>, size: u32) -> Result<RawSrq>;
}

/// A shared receive queue. Dropping the last of its parts and its QPs destroys it, and ends the
/// adapter's use of its memory. Until then it keeps the CQ, but not the QP that it was made from.
pub struct RawSrq {
    /// The call that may sleep.
    pub control: Box<dyn RawSrqControl>,
    /// The queue.
    pub receives: Box<dyn RawSrqReceives>,
}

/// Makes the QPs of an SRQ.
pub trait RawSrqControl: Send {
    /// Makes a UD QP, in RESET, that receives into the SRQ's buffers and never sends. It may sleep.
    ///
    /// A reset or a drop can lose the buffers that the QP has taken: mlx4 and mlx5 delete its
    /// completions from the CQ, and rdmavt forgets a buffer that it has not filled. So put it in
    /// the error state first, wait for [`crate::Event::LastWqeReached`], and empty the CQ.
    fn create_qp(&self) -> Result<Box<dyn RawQp>>;
}

/// The buffers of an SRQ. Posting neither sleeps nor allocates.
pub trait RawSrqReceives: Send {
    /// Posts buffers of the SRQ's own memory in order, as one chain.
    ///
    /// # Safety
    /// Nothing may read or write a buffer until its completion has been polled, or the SRQ has
    /// been destroyed.
    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> PostResult;
}

/// A QP's send queue. Posting neither sleeps nor allocates.
pub trait RawSendQueue: Send {
    /// Posts sends in order, as one chain.
    ///
    /// # Safety
    /// Nothing may write to a request's bytes until it or a later send has completed, or the
    /// QP has been reset or dropped.
    unsafe fn post_send(&mut self, requests: &[SendRequest]) -> PostResult;
}

/// A QP's receive queue, and the CQ of all its queues. None of these calls sleeps or allocates.
pub trait RawReceiveQueue: Send {
    /// Posts receive buffers in order, as one chain.
    ///
    /// # Safety
    /// Nothing may read or write a buffer until its completion has been polled, or the QP has
    /// been reset or dropped.
    unsafe fn post_receive(&mut self, requests: &[ReceiveRequest]) -> PostResult;

    /// Moves the oldest completions into `completions`, and returns how many. Fewer than fit
    /// means that the CQ was emptied.
    fn poll(&mut self, completions: &mut [Completion]) -> Result<usize>;

    /// Asks for one notification at the next completion. Those already in the CQ raise none.
    fn arm(&mut self) -> Result<()>;

    /// Readable after a notification, until [`RawReceiveQueue::acknowledge`].
    fn notification_fd(&self) -> BorrowedFd<'_>;

    /// Consumes one notification, if there is one. It does not block.
    fn acknowledge(&mut self) -> Result<()>;
}

/// How many work requests each queue holds. The CQ holds them all, and those of an SRQ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueueSizes {
    /// A send's entry is freed by polling its completion or a later one.
    pub send: u32,
    /// Receive buffers.
    pub receive: u32,
}

/// Preferences for a new QP, which an adapter may ignore.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QpHints {
    /// The processor of the thread that waits for completions. It chooses the CQ's interrupt.
    pub cpu: Option<usize>,
    /// Whether to block the loopback of the QP's own multicast.
    pub block_own_multicast: bool,
}

/// The state of a QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QpState {
    /// Empty, and takes no requests.
    Reset,
    /// Takes receive buffers.
    Init,
    /// Ready to receive.
    Rtr,
    /// Ready to send and receive.
    Rts,
    /// A send failed: later sends are flushed, and receiving goes on.
    SendError,
    /// Everything is flushed, but for what an SRQ still holds. The only way on is through RESET.
    Error,
}

/// One call of `ibv_modify_qp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transition {
    /// From any state. Requests still posted to the QP's own queues are discarded. Its unpolled
    /// completions are discarded by mlx4 and mlx5, and stay in the CQ on rdmavt.
    Reset,
    /// From RESET.
    Init {
        /// The index in the port's P_Key table.
        pkey_index: u16,
        /// The key that packets must carry.
        qkey: QKey,
    },
    /// From INIT.
    Rtr,
    /// From RTR.
    Rts,
    /// From RTS or SQE, to RTS with this key.
    Resume {
        /// The key that packets must carry.
        qkey: QKey,
    },
    /// From any state but RESET.
    Error,
}

/// Names an address handle of one QP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AddressId(pub u32);

/// Bytes of the registered memory of a QP, or of an SRQ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Span {
    /// From the start of the region.
    pub offset: u32,
    /// May be 0, in which case no scatter-gather entry is made.
    pub len: u32,
}

impl Span {
    /// The bytes' positions in the region.
    pub fn range(self) -> Range<usize> {
        self.offset as usize..self.offset as usize + self.len as usize
    }
}

/// One datagram to send.
#[derive(Clone, Copy, Debug)]
pub struct SendRequest {
    /// Comes back in its completion.
    pub id: u64,
    /// The datagram is these, end to end.
    pub parts: [Span; 2],
    /// The destination port or group.
    pub address: AddressId,
    /// The destination QP.
    pub qpn: Qpn,
    /// The destination's key. With bit 31 set, the QP's own is sent instead.
    pub qkey: QKey,
    /// Whether success makes a completion. Failure always does.
    pub signalled: bool,
    /// Asks the adapter to fill in the IP packet's checksums. It may refuse the send, or ignore this.
    pub needs_checksum: bool,
}

/// One buffer to receive into. Its first 40 bytes are for the GRH.
#[derive(Clone, Copy, Debug)]
pub struct ReceiveRequest {
    /// Comes back in its completion.
    pub id: u64,
    /// Where the datagram goes.
    pub buffer: Span,
}

/// The outcome of posting a chain.
pub type PostResult = std::result::Result<(), PostError>;

/// A chain that was posted only in part.
#[derive(Debug)]
pub struct PostError {
    /// How many requests were accepted.
    pub posted: usize,
    /// Why the next one was not.
    pub cause: Error,
}

/// The end of one work request. Only `id`, `status` and `qpn` are valid unless it succeeded, and
/// the rest only for a receive.
#[derive(Clone, Copy, Debug, Default)]
pub struct Completion {
    /// The identifier of the request.
    pub id: u64,
    /// How it ended.
    pub status: CompletionStatus,
    /// The QP that received, or sent.
    pub qpn: Qpn,
    /// Bytes received, with the 40 of the GRH whether or not there is one.
    pub len: u32,
    /// The sender's QP.
    pub source_qpn: Qpn,
    /// The sender's LID.
    pub source_lid: Lid,
    /// Whether the first 40 bytes hold a GRH, rather than garbage.
    pub has_grh: bool,
    /// Whether the adapter has found the IP packet's header and TCP or UDP checksums correct.
    pub checksums_hold: bool,
}

/// How a work request ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum CompletionStatus {
    /// It was carried out.
    #[default]
    Success,
    /// It was discarded because of an earlier error.
    Flushed,
    /// The datagram exceeds the port's MTU, or the receive buffer.
    LengthError,
    /// Its bytes are outside the registered memory.
    ProtectionError,
    /// Another `ibv_wc_status`.
    Other(u32),
}
