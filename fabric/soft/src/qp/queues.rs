//! A QP's state machine, work queues and CQ, with no lock, descriptor or memory access.

use std::collections::VecDeque;
use std::mem;

use fabric::Result;
use fabric::raw::{
    Completion, CompletionStatus, QpState, QueueSizes, ReceiveRequest, SendRequest, Transition,
};
use wire::QKey;

use crate::support::invalid;

pub(crate) const PKEY_TABLE_LEN: usize = 64;

/// The queue entries that polling a completion frees.
#[derive(Clone, Copy)]
enum Frees {
    Sends(u32),
    Receive,
}

/// Every queue has its full capacity from the start, so that nothing here allocates later.
pub(crate) struct Queues {
    pub state: QpState,
    pub qkey: QKey,
    pub pkey_index: u16,
    sizes: QueueSizes,
    /// Entries taken, from posting until a completion is polled.
    pub used: QueueSizes,
    pub sends: VecDeque<SendRequest>,
    pub buffers: VecDeque<ReceiveRequest>,
    cq: VecDeque<(Completion, Frees)>,
    /// Sends that have ended since the last one that made a completion.
    unreported_sends: u32,
    /// Set while the oldest requests are being copied. Later ones must not be flushed before them.
    pub sending: bool,
    pub receiving: bool,
    pub cq_failed: bool,
    pub armed: bool,
    notification_due: bool,
}

impl Queues {
    pub fn new(sizes: QueueSizes) -> Self {
        let send = sizes.send as usize;
        let receive = sizes.receive as usize;
        Self {
            state: QpState::Reset,
            qkey: QKey::default(),
            pkey_index: 0,
            sizes,
            used: QueueSizes { send: 0, receive: 0 },
            sends: VecDeque::with_capacity(send),
            buffers: VecDeque::with_capacity(receive),
            cq: VecDeque::with_capacity(send + receive),
            unreported_sends: 0,
            sending: false,
            receiving: false,
            cq_failed: false,
            armed: false,
            notification_due: false,
        }
    }

    pub fn modify(&mut self, transition: Transition) -> Result<()> {
        use QpState::{Error, Init, Reset, Rtr, Rts, SendError};
        self.state = match (self.state, transition) {
            (_, Transition::Reset) => {
                self.discard();
                Reset
            }
            (Reset | Init, Transition::Init { pkey_index, qkey })
                if usize::from(pkey_index) < PKEY_TABLE_LEN =>
            {
                self.pkey_index = pkey_index;
                self.qkey = qkey;
                Init
            }
            (Init, Transition::Rtr) => Rtr,
            (Rtr, Transition::Rts) => Rts,
            (Rts | SendError, Transition::Resume { qkey }) => {
                self.qkey = qkey;
                Rts
            }
            (Init | Rtr | Rts | SendError | Error, Transition::Error) => Error,
            _ => return Err(invalid("change the QP's state")),
        };
        self.flush();
        Ok(())
    }

    fn discard(&mut self) {
        self.sends.clear();
        self.buffers.clear();
        self.cq.clear();
        self.used = QueueSizes { send: 0, receive: 0 };
        self.unreported_sends = 0;
    }

    pub fn can_receive(&self) -> bool {
        matches!(self.state, QpState::Rtr | QpState::Rts | QpState::SendError)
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
        if failed && self.state == QpState::Rts {
            self.state = QpState::SendError;
        }
    }

    /// Ends the oldest receive, and fills in its identifier.
    pub fn end_receive(&mut self, completion: Completion) {
        let Some(request) = self.buffers.pop_front() else { return };
        self.complete(Completion { id: request.id, ..completion }, Frees::Receive);
        if completion.status != CompletionStatus::Success {
            self.state = QpState::Error;
        }
    }

    /// Empties whichever queues the state has stopped.
    pub fn flush(&mut self) {
        let status = CompletionStatus::Flushed;
        if matches!(self.state, QpState::SendError | QpState::Error) && !self.sending {
            (0..self.sends.len()).for_each(|_| self.end_send(status));
        }
        if self.state == QpState::Error && !self.receiving {
            let flushed = Completion { status, ..Completion::default() };
            (0..self.buffers.len()).for_each(|_| self.end_receive(flushed));
        }
    }

    fn complete(&mut self, completion: Completion, frees: Frees) {
        if !self.cq_failed {
            self.cq.push_back((completion, frees));
            self.notification_due |= mem::take(&mut self.armed);
        }
    }

    pub fn take_notification(&mut self) -> bool {
        mem::take(&mut self.notification_due)
    }

    pub fn poll(&mut self, completions: &mut [Completion]) -> usize {
        let count = completions.len().min(self.cq.len());
        for (slot, (completion, frees)) in completions.iter_mut().zip(self.cq.drain(..count)) {
            *slot = completion;
            match frees {
                Frees::Sends(sends) => self.used.send -= sends,
                Frees::Receive => self.used.receive -= 1,
            }
        }
        count
    }
}

/// Adds as many of `wanted` to `used` as `size` leaves room for, and returns how many.
fn take_entries(used: &mut u32, size: u32, wanted: usize) -> usize {
    let count = u32::try_from(wanted).unwrap_or(u32::MAX).min(size - *used);
    *used += count;
    count as usize
}
