//! A QP that moves batches as a packet thread does, for tests and benchmarks.

#![allow(unsafe_code)]

use std::sync::Arc;

use fabric::Fabric;
use fabric::memory::Region;
use fabric::raw::{
    Completion, QpHints, QueueSizes, RawQueuePair, ReceiveRequest, SendRequest, Span, Transition,
};
use ib_fabric_soft::Adapter;
use wire::{AddressVector, Lid, QKey, Qpn};

pub const BATCH: usize = 32;
pub const DEPTH: usize = 256;
pub const PAYLOAD: u32 = 2048;
const SLOT: u32 = 2112;
const SEND_ID: u64 = u64::MAX;
const QKEY: QKey = QKey(1);

/// Receives into the first `DEPTH` slots, and sends from those after them, which nothing writes.
pub struct Node {
    pub qp: RawQueuePair,
    #[allow(dead_code, reason = "benchmarks do not look at the bytes")]
    pub memory: Arc<Region>,
    lid: Lid,
    next_slot: u64,
}

impl Node {
    pub fn new(adapter: &Adapter) -> Self {
        let port = adapter.host().open(&adapter.name().device, 1).unwrap();
        let memory = Arc::new(Region::new((DEPTH + BATCH) * SLOT as usize).unwrap());
        let whole = memory.pointer(0..memory.size()).unwrap();
        // SAFETY: this is the whole mapping, which nothing else has yet.
        unsafe { whole.write_bytes(0x5a, memory.size()) };
        let sizes =
            QueueSizes { send: BATCH.try_into().unwrap(), receive: DEPTH.try_into().unwrap() };
        let qp = port.create_qp(memory.clone(), sizes, QpHints::default()).unwrap();
        let mut node = Self { qp, memory, lid: adapter.info().lid, next_slot: 0 };
        node.restart();
        node
    }

    pub fn restart(&mut self) {
        let init = Transition::Init { pkey_index: 0, qkey: QKEY };
        for transition in [Transition::Reset, init, Transition::Rtr, Transition::Rts] {
            self.qp.control.modify(transition).unwrap();
        }
        self.next_slot = 0;
        (0..DEPTH as u64).for_each(|slot| self.repost(&[buffer(slot)]));
    }

    pub fn address(&self) -> (Lid, Qpn) {
        (self.lid, self.qp.control.qpn())
    }

    /// Two-part sends, of which the last is signalled.
    pub fn batch_to(&mut self, (dlid, qpn): (Lid, Qpn)) -> [SendRequest; BATCH] {
        let address =
            self.qp.control.create_address(&AddressVector { dlid, ..Default::default() }).unwrap();
        std::array::from_fn(|index| {
            let offset = u32::try_from(DEPTH + index).unwrap() * SLOT;
            let parts = [Span { offset, len: 56 }, Span { offset: offset + 64, len: PAYLOAD - 56 }];
            SendRequest {
                id: SEND_ID,
                parts,
                address,
                qpn,
                qkey: QKEY,
                signalled: index == BATCH - 1,
                needs_checksum: false,
            }
        })
    }

    pub fn send(&mut self, batch: &[SendRequest]) {
        // SAFETY: the send slots are never written after `new`.
        unsafe { self.qp.sends.post_send(batch) }.unwrap();
    }

    /// Empties the CQ, reposts its buffers, and returns how many datagrams had arrived.
    pub fn drain(&mut self) -> usize {
        let mut completions = [Completion::default(); 2 * BATCH];
        let mut buffers = [buffer(0); 2 * BATCH];
        let mut total = 0;
        loop {
            let polled = self.qp.receives.poll(&mut completions).unwrap();
            let mut arrived = 0;
            for completion in completions[..polled].iter().filter(|done| done.id != SEND_ID) {
                assert_eq!((completion.id, completion.len), (self.next_slot, 40 + PAYLOAD));
                self.next_slot = (self.next_slot + 1) % DEPTH as u64;
                buffers[arrived] = buffer(completion.id);
                arrived += 1;
            }
            self.repost(&buffers[..arrived]);
            total += arrived;
            if polled < completions.len() {
                return total;
            }
        }
    }

    fn repost(&mut self, buffers: &[ReceiveRequest]) {
        // SAFETY: these slots have completed or been reset, and are touched only after a reset.
        unsafe { self.qp.receives.post_receive(buffers) }.unwrap();
    }
}

fn buffer(slot: u64) -> ReceiveRequest {
    ReceiveRequest {
        id: slot,
        buffer: Span { offset: u32::try_from(slot).unwrap() * SLOT, len: SLOT },
    }
}
