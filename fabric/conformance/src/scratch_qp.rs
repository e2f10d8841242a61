//! A raw queue pair with just enough book-keeping to be safe.

#![allow(unsafe_code)]

use std::io::ErrorKind;
use std::sync::Arc;
use std::time::Duration;
use std::{ptr, slice};

use fabric::memory::Region;
use fabric::raw::{
    AddressId, Completion, CompletionStatus, PostError, PostResult, QpHints, QueueSizes,
    RawQpControl, RawReceiveQueue, RawSendQueue, RawSrq, ReceiveRequest, SendRequest, Span,
    Transition,
};
use fabric::{Error, Port, Result};
use wire::{QKey, Qpn};

use crate::failure::{Failure, Outcome, wait};

const MEMORY: u32 = 256 * 1024;
pub(crate) const OUTSIDE_MEMORY: Span = Span { offset: MEMORY - 10, len: 100 };
/// No receive has this identifier.
pub(crate) const SEND_ID: u64 = u64::MAX;

/// One QP. No byte of its memory is given out twice, so none is ever in use twice.
/// A receive's identifier is its buffer's offset.
pub struct ScratchQp {
    /// The QP's state, address handles and attachments.
    pub qp: Box<dyn RawQpControl>,
    sends: Box<dyn RawSendQueue>,
    pub(crate) receives: Box<dyn RawReceiveQueue>,
    memory: Arc<Region>,
    used: u32,
}

impl ScratchQp {
    /// A QP in RESET, with `depth` entries in each queue.
    pub(crate) fn new(port: &dyn Port, depth: u32, hints: QpHints) -> Result<Self> {
        let memory = Arc::new(Region::new(MEMORY as usize)?);
        let raw =
            port.create_qp(memory.clone(), QueueSizes { send: depth, receive: depth }, hints)?;
        Ok(Self { qp: raw.control, sends: raw.sends, receives: raw.receives, memory, used: 0 })
    }

    /// Takes the QP from any state to RTS.
    pub(crate) fn restart(&mut self, pkey_index: u16, qkey: QKey) -> Result<()> {
        self.qp.modify(Transition::Reset)?;
        // Some providers leave a QP's completions in the CQ.
        while self.try_poll()?.is_some() {}
        [Transition::Init { pkey_index, qkey }, Transition::Rtr, Transition::Rts]
            .into_iter()
            .try_for_each(|transition| self.qp.modify(transition))
    }

    fn allocate(&mut self, len: usize) -> Result<Span> {
        let len = u32::try_from(len).ok().filter(|&len| len <= OUTSIDE_MEMORY.offset - self.used);
        let len = len.ok_or_else(|| Error::system("find a buffer", ErrorKind::OutOfMemory))?;
        self.used += len;
        Ok(Span { offset: self.used - len, len })
    }

    fn pointer(&self, span: Span) -> Result<*mut u8> {
        let pointer = self.memory.pointer(span.range()).map(|start| start.as_ptr());
        pointer.ok_or_else(|| Error::system("find a buffer", ErrorKind::InvalidData))
    }

    fn stage(&mut self, bytes: &[u8]) -> Result<Span> {
        let span = self.allocate(bytes.len())?;
        // SAFETY: the span is inside the mapping, and has never been posted.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), self.pointer(span)?, bytes.len()) };
        Ok(span)
    }

    /// A signalled send of two parts, of which either may be empty.
    pub(crate) fn gather(
        &mut self,
        (address, qpn, qkey): (AddressId, Qpn, QKey),
        [head, tail]: [&[u8]; 2],
    ) -> Result<SendRequest> {
        // The tail goes first in memory, so that an adapter must really gather the two.
        let (tail, head) = (self.stage(tail)?, self.stage(head)?);
        let (id, parts) = (SEND_ID, [head, tail]);
        Ok(SendRequest { id, parts, address, qpn, qkey, signalled: true, needs_checksum: false })
    }

    /// Posts sends whose bytes this QP has staged.
    pub fn post(&mut self, requests: &[SendRequest]) -> PostResult {
        // SAFETY: staged bytes are never written again.
        unsafe { self.sends.post_send(requests) }
    }

    pub(crate) fn post_spans(&mut self, buffers: &[Span]) -> PostResult {
        // SAFETY: each buffer is fresh or unusable, and is read only after its completion.
        unsafe { self.receives.post_receive(&receive_requests(buffers)) }
    }

    fn allocate_buffers(
        &mut self,
        count: u32,
        len: usize,
    ) -> std::result::Result<Vec<Span>, PostError> {
        let buffers: Result<_> = (0..count).map(|_| self.allocate(len)).collect();
        buffers.map_err(|cause| PostError { posted: 0, cause })
    }

    pub(crate) fn post_buffers(&mut self, count: u32, len: usize) -> PostResult {
        let buffers = self.allocate_buffers(count, len)?;
        self.post_spans(&buffers)
    }

    /// An SRQ whose buffers come from the same memory.
    pub(crate) fn create_srq(&self, size: u32) -> Result<RawSrq> {
        self.qp.create_srq(self.memory.clone(), size)
    }

    pub(crate) fn post_to_srq(&mut self, srq: &mut RawSrq, count: u32, len: usize) -> PostResult {
        let buffers = self.allocate_buffers(count, len)?;
        // SAFETY: each buffer is fresh, and is read only after its completion.
        unsafe { srq.receives.post_receive(&receive_requests(&buffers)) }
    }

    /// The oldest completion, if there is one now.
    pub(crate) fn try_poll(&mut self) -> Result<Option<Completion>> {
        let mut completions = [Completion::default()];
        Ok((self.receives.poll(&mut completions)? == 1).then_some(completions[0]))
    }

    /// The oldest completion, if there is one in time.
    pub(crate) fn poll_within(&mut self, patience: Duration) -> Outcome<Option<Completion>> {
        wait(patience, || Ok(self.try_poll()?))
    }

    /// The buffer of a receive that has been polled, from the GRH on.
    pub(crate) fn buffer(&self, completion: &Completion) -> Outcome<Vec<u8>> {
        if completion.status != CompletionStatus::Success {
            return Err(Failure::Completed(completion.status));
        }
        let offset = u32::try_from(completion.id).unwrap_or(u32::MAX);
        let start = self.pointer(Span { offset, len: completion.len })?;
        // SAFETY: the buffer's completion has been polled, and it is never posted again.
        Ok(unsafe { slice::from_raw_parts(start, completion.len as usize) }.to_vec())
    }
}

fn receive_requests(buffers: &[Span]) -> Vec<ReceiveRequest> {
    buffers.iter().map(|&buffer| ReceiveRequest { id: buffer.offset.into(), buffer }).collect()
}
