//! A QP's work queues, with its CQ and its SRQ, and with no lock, descriptor or memory access.

use std::collections::VecDeque;
use std::mem;

use fabric::Result;
use fabric::raw::{
    Completion, CompletionStatus, QpState, QueueSizes, ReceiveRequest, SendRequest, Transition,
};
use wire::Qpn;

use super::context::QpContext;
use super::cq::{Cq, Frees};
use super::srq::Srq;
use crate::Provider;

/// Every queue has its full capacity from the start, so that nothing here allocates later.
pub(crate) struct Queues {
    qpn: Qpn,
    pub context: QpContext,
    sizes: QueueSizes,
    /// Entries taken, from posting until a completion is polled.
    pub used: QueueSizes,
    pub sends: VecDeque<SendRequest>,
    pub buffers: VecDeque<ReceiveRequest>,
    pub cq: Cq,
    pub srq: Option<Srq>,
    /// Sends that have ended since the last one that made a completion.
    unreported_sends: u32,
    /// Set while the oldest requests are being copied. Later ones must not be flushed before them.
    pub sending: bool,
    pub receiving: bool,
}

impl Queues {
    pub fn new(qpn: Qpn, sizes: QueueSizes, provider: Provider) -> Self {
        let send = sizes.send as usize;
        let receive = sizes.receive as usize;
        Self {
            qpn,
            context: QpContext::RESET,
            sizes,
            used: QueueSizes { send: 0, receive: 0 },
            sends: VecDeque::with_capacity(send),
            buffers: VecDeque::with_capacity(receive),
            cq: Cq::new(send + 2 * receive, provider),
            srq: None,
            unreported_sends: 0,
            sending: false,
            receiving: false,
        }
    }

    pub fn modify(&mut self, transition: Transition) -> Result<()> {
        self.context.modify(transition)?;
        if transition == Transition::Reset {
            self.discard();
        }
        self.flush();
        Ok(())
    }

    fn discard(&mut self) {
        self.sends.clear();
        self.buffers.clear();
        self.cq.clean(self.qpn);
        self.used = QueueSizes { send: 0, receive: 0 };
        self.unreported_sends = 0;
    }

    /// Returns how many there was room for.
    pub fn post_sends(&mut self, requests: &[SendRequest]) -> usize {
        let count = take_entries(&mut self.used.send, self.sizes.send, requests.len());
        self.sends.extend(&requests[..count]);
        self.flush();
        count
    }

    /// Returns how many there was room for.
    pub fn post_buffers(&mut self, requests: &[ReceiveRequest]) -> usize {
        let count = take_entries(&mut self.used.receive, self.sizes.receive, requests.len());
        self.buffers.extend(&requests[..count]);
        self.flush();
        count
    }

    /// Ends the oldest send.
    pub fn end_send(&mut self, status: CompletionStatus) {
        let Some(send) = self.sends.pop_front() else { return };
        let failed = status != CompletionStatus::Success;
        self.unreported_sends += 1;
        if send.signalled || failed {
            let frees = Frees::Sends(mem::take(&mut self.unreported_sends));
            self.complete(Completion { id: send.id, status, ..Completion::default() }, frees);
        }
        if failed && self.context.state == QpState::Rts {
            self.context.state = QpState::SendError;
        }
    }

    /// Ends the oldest receive, and fills in its identifier.
    pub fn end_receive(&mut self, completion: Completion) {
        let Some(request) = self.buffers.pop_front() else { return };
        self.complete(Completion { id: request.id, ..completion }, Frees::Receive);
        if completion.status != CompletionStatus::Success {
            self.context.state = QpState::Error;
        }
    }

    /// Empties whichever queues the state has stopped.
    pub fn flush(&mut self) {
        let status = CompletionStatus::Flushed;
        if matches!(self.context.state, QpState::SendError | QpState::Error) && !self.sending {
            (0..self.sends.len()).for_each(|_| self.end_send(status));
        }
        if self.context.state == QpState::Error && !self.receiving {
            let flushed = Completion { status, ..Completion::default() };
            (0..self.buffers.len()).for_each(|_| self.end_receive(flushed));
        }
    }

    fn complete(&mut self, completion: Completion, frees: Frees) {
        self.cq.push(Completion { qpn: self.qpn, ..completion }, frees);
    }

    pub fn poll(&mut self, completions: &mut [Completion]) -> usize {
        let mut count = 0;
        for (completion, frees) in self.cq.take(completions.len()) {
            completions[count] = completion;
            count += 1;
            match frees {
                Frees::Nothing => {}
                Frees::Sends(sends) => self.used.send -= sends,
                Frees::Receive => self.used.receive -= 1,
                Frees::SrqEntry => self.srq.iter_mut().for_each(|srq| srq.free_entries(1)),
            }
        }
        count
    }
}

/// Adds as many of `wanted` to `used` as `size` leaves room for, and returns how many.
pub(super) fn take_entries(used: &mut u32, size: u32, wanted: usize) -> usize {
    let count = u32::try_from(wanted).unwrap_or(u32::MAX).min(size - *used);
    *used += count;
    count as usize
}
