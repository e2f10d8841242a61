//! A port and a QP for the cases that need a [`Rig`], in which any failure is a panic.

use std::ops::{Deref, DerefMut};

use fabric::raw::{Completion, CompletionStatus, QpHints, SendRequest};
use fabric::{Event, Port, PortInfo};
use wire::{AddressVector, Grh, PKey, QKey, Qpn};

use crate::rig::{open, wait_for};
use crate::{Rig, ScratchQp, Side};

/// A port and one QP.
pub struct Endpoint {
    /// The port that the QP was made from.
    pub port: Box<dyn Port>,
    scratch: ScratchQp,
}

impl Deref for Endpoint {
    type Target = ScratchQp;

    fn deref(&self) -> &ScratchQp {
        &self.scratch
    }
}

impl DerefMut for Endpoint {
    fn deref_mut(&mut self) -> &mut ScratchQp {
        &mut self.scratch
    }
}

impl Endpoint {
    /// The Q_Key of OpenSM's groups, and of these QPs.
    pub const QKEY: QKey = QKey(0x0b1b);
    /// The size of each queue.
    pub const DEPTH: u32 = 8;

    /// A QP in RESET.
    pub fn new(port: Box<dyn Port>) -> Self {
        let scratch = ScratchQp::new(&*port, Self::DEPTH, QpHints::default()).expect("a QP");
        Self { port, scratch }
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
        self.restart(pkey_index, Self::QKEY).expect("legal transitions");
    }

    /// The port's attributes.
    pub fn info(&self) -> PortInfo {
        self.port.info().expect("the port's attributes")
    }

    /// The way to this QP, without a GRH.
    pub fn address(&self) -> (AddressVector, Qpn) {
        (AddressVector { dlid: self.info().lid, ..AddressVector::default() }, self.qp.qpn())
    }

    /// A signalled send of `payload`, with a new address handle.
    pub fn request(&mut self, (vector, qpn): (AddressVector, Qpn), payload: &[u8]) -> SendRequest {
        let address = self.qp.create_address(&vector).expect("an address handle");
        self.gather((address, qpn, Self::QKEY), [payload, &[]]).expect("room for the payload")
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
        self.try_poll().expect("a working CQ")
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
        (completion, self.buffer(&completion).expect("a datagram"))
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
