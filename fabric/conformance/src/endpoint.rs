//! A raw queue pair with just enough book-keeping to be safe.

#![allow(unsafe_code)]

use std::sync::Arc;
use std::{ptr, slice};

use fabric::memory::Region;
use fabric::raw::{
    Completion, CompletionStatus, PostResult, QpHints, QueueSizes, RawQpControl, RawReceiveQueue,
    RawSendQueue, RawSrq, ReceiveRequest, SendRequest, Span, Transition,
};
use fabric::{Event, Port, PortInfo};
use wire::{AddressVector, Grh, PKey, QKey, Qpn};

use crate::rig::{open, wait_for};
use crate::{Rig, Side};

const MEMORY: u32 = 1 << 20;
pub(crate) const OUTSIDE_MEMORY: Span = Span { offset: MEMORY - 10, len: 100 };

/// A port and one QP. No byte of its memory is given out twice, so none is ever in use twice.
/// A receive's identifier is its buffer's offset.
pub struct Endpoint {
    /// The port that the QP was made from.
    pub port: Box<dyn Port>,
    /// The QP's state, address handles and attachments.
    pub qp: Box<dyn RawQpControl>,
    sends: Box<dyn RawSendQueue>,
    pub(crate) receives: Box<dyn RawReceiveQueue>,
    memory: Arc<Region>,
    used: u32,
}

impl Endpoint {
    /// The Q_Key of OpenSM's groups, and of these QPs.
    pub const QKEY: QKey = QKey(0x0b1b);
    /// The size of each queue.
    pub const DEPTH: u32 = 8;

    /// A QP in RESET.
    pub fn new(port: Box<dyn Port>) -> Self {
        let memory = Arc::new(Region::new(MEMORY as usize).expect("memory"));
        let sizes = QueueSizes { send: Self::DEPTH, receive: Self::DEPTH };
        let raw = port.create_qp(memory.clone(), sizes, QpHints::default()).expect("a QP");
        Self { port, qp: raw.control, sends: raw.sends, receives: raw.receives, memory, used: 0 }
    }

    /// A QP in RTS on the default partition, with no buffers posted.
    pub fn ready(rig: &dyn Rig, side: Side) -> Self {
        let mut endpoint = Self::new(open(rig, side));
        endpoint.start(PKey::DEFAULT);
        endpoint
    }

    /// Takes the QP from any state to RTS on a partition.
    pub fn start(&mut self, pkey: PKey) {
        let (pkey_index, _) = self.info().find_pkey(pkey).expect("the port is in the partition");
        let init = Transition::Init { pkey_index, qkey: Self::QKEY };
        for transition in [Transition::Reset, init, Transition::Rtr, Transition::Rts] {
            self.qp.modify(transition).expect("a legal transition");
            // Some providers leave a QP's completions in the CQ.
            while transition == Transition::Reset && self.poll().is_some() {}
        }
    }

    /// The port's attributes.
    pub fn info(&self) -> PortInfo {
        self.port.info().expect("the port's attributes")
    }

    /// The way to this QP, without a GRH.
    pub fn address(&self) -> (AddressVector, Qpn) {
        (AddressVector { dlid: self.info().lid, ..AddressVector::default() }, self.qp.qpn())
    }

    fn allocate(&mut self, len: usize) -> Span {
        let span = Span { offset: self.used, len: len.try_into().unwrap() };
        self.used += span.len;
        assert!(self.used <= OUTSIDE_MEMORY.offset, "the case needs too much memory");
        span
    }

    pub(crate) fn stage(&mut self, bytes: &[u8]) -> Span {
        let span = self.allocate(bytes.len());
        let target = self.memory.pointer(span.range()).expect("just allocated");
        // SAFETY: the span is inside the mapping, and has never been posted.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), target.as_ptr(), bytes.len()) };
        span
    }

    /// A signalled send of `payload`, with a new address handle.
    pub fn request(&mut self, (vector, qpn): (AddressVector, Qpn), payload: &[u8]) -> SendRequest {
        let address = self.qp.create_address(&vector).expect("an address handle");
        let parts = [self.stage(payload), Span::default()];
        SendRequest {
            id: u64::MAX,
            parts,
            address,
            qpn,
            qkey: Self::QKEY,
            signalled: true,
            needs_checksum: false,
        }
    }

    /// Posts sends that [`Endpoint::request`] made.
    pub fn post(&mut self, requests: &[SendRequest]) -> PostResult {
        // SAFETY: staged bytes are never written again.
        unsafe { self.sends.post_send(requests) }
    }

    pub(crate) fn post_spans(&mut self, buffers: &[Span]) -> PostResult {
        let request = |&buffer: &Span| ReceiveRequest { id: buffer.offset.into(), buffer };
        let requests: Vec<_> = buffers.iter().map(request).collect();
        // SAFETY: each buffer is fresh or unusable, and is read only after its completion.
        unsafe { self.receives.post_receive(&requests) }
    }

    pub(crate) fn post_buffers(&mut self, count: u32, len: usize) -> PostResult {
        let buffers: Vec<_> = (0..count).map(|_| self.allocate(len)).collect();
        self.post_spans(&buffers)
    }

    /// An SRQ whose buffers come from the same memory.
    pub(crate) fn create_srq(&self, size: u32) -> fabric::Result<RawSrq> {
        self.qp.create_srq(self.memory.clone(), size)
    }

    pub(crate) fn post_to_srq(&mut self, srq: &mut RawSrq, count: u32, len: usize) -> PostResult {
        let request = |buffer: Span| ReceiveRequest { id: buffer.offset.into(), buffer };
        let requests: Vec<_> = (0..count).map(|_| request(self.allocate(len))).collect();
        // SAFETY: each buffer is fresh, and is read only after its completion.
        unsafe { srq.receives.post_receive(&requests) }
    }

    /// Posts buffers that fit any packet.
    pub fn listen(&mut self, count: u32) {
        self.post_buffers(count, Grh::LEN + 4096).expect("room for the buffers");
    }

    /// Posts one send without a completion, so that the CQ shows only what arrives.
    pub(crate) fn send_quietly(&mut self, to: (AddressVector, Qpn), payload: &[u8]) {
        let request = SendRequest { signalled: false, ..self.request(to, payload) };
        self.post(&[request]).expect("room for the send");
    }

    /// Posts one send, and waits for the next completion.
    #[track_caller]
    pub fn complete(&mut self, request: SendRequest) -> CompletionStatus {
        self.post(&[request]).expect("room for the send");
        let completion = self.completion();
        assert_eq!(completion.id, request.id);
        completion.status
    }

    /// Sends `payload`, which must leave without an error.
    #[track_caller]
    pub fn send(&mut self, to: (AddressVector, Qpn), payload: &[u8]) {
        let request = self.request(to, payload);
        assert_eq!(self.complete(request), CompletionStatus::Success);
    }

    /// The oldest completion, if there is one now.
    pub fn poll(&mut self) -> Option<Completion> {
        let mut completions = [Completion::default()];
        (self.receives.poll(&mut completions).expect("a working CQ") == 1).then_some(completions[0])
    }

    #[track_caller]
    pub(crate) fn completion(&mut self) -> Completion {
        wait_for("a completion", || self.poll())
    }

    #[track_caller]
    pub(crate) fn statuses<const N: usize>(&mut self) -> [CompletionStatus; N] {
        let statuses = [(); N].map(|()| self.completion().status);
        assert!(self.poll().is_none(), "more than {N} completions");
        statuses
    }

    /// Waits for a datagram, and returns its completion and its buffer from the GRH on.
    #[track_caller]
    pub fn receive(&mut self) -> (Completion, Vec<u8>) {
        let completion = self.completion();
        assert_eq!(completion.status, CompletionStatus::Success);
        let span = Span { offset: completion.id.try_into().unwrap(), len: completion.len };
        let start = self.memory.pointer(span.range()).expect("the completion is a receive's");
        // SAFETY: the buffer's completion has been polled, and it is never posted again.
        (completion, unsafe { slice::from_raw_parts(start.as_ptr(), span.len as usize) }.to_vec())
    }

    /// Waits for a datagram, and returns its payload.
    #[track_caller]
    pub fn payload(&mut self) -> Vec<u8> {
        self.receive().1.split_off(Grh::LEN)
    }

    /// Waits for `last`, and returns the events up to and including it.
    #[track_caller]
    pub(crate) fn events_until(&mut self, last: Event) -> Vec<Event> {
        let mut events = Vec::new();
        while events.last() != Some(&last) {
            wait_for(&format!("{last:?}"), || crate::is_ready(self.port.event_fd()).then_some(()));
            events.extend(self.port.next_event());
        }
        events
    }
}
