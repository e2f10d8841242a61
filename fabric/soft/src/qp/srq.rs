//! A shared receive queue and its QPs, with no lock, descriptor or memory access.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use fabric::memory::Region;
use fabric::raw::{Completion, CompletionStatus, QpState, ReceiveRequest, Transition};
use fabric::{Event, Result};
use wire::{QKey, Qpn};

use super::context::QpContext;
use super::cq::{Cq, Frees};
use super::queues::take_entries;
use crate::Provider;
use crate::signal::Mailbox;
use crate::support::invalid;

/// An SRQ at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SrqStatus {
    /// Buffers that wait for a packet.
    pub empty_buffers: usize,
    /// Its QPs, oldest first.
    pub qps: Vec<GuestQpStatus>,
}

/// A QP of an SRQ at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GuestQpStatus {
    /// Its number.
    pub qpn: Qpn,
    /// Its state.
    pub state: QpState,
    /// The key that packets must carry.
    pub qkey: QKey,
    /// Its index in the port's P_Key table.
    pub pkey_index: u16,
}

pub(crate) struct Srq {
    pub memory: Arc<Region>,
    events: Arc<Mailbox<Event>>,
    provider: Provider,
    size: u32,
    used: u32,
    pub buffers: VecDeque<ReceiveRequest>,
    pub qps: BTreeMap<Qpn, QpContext>,
    /// While this is `Some`, a QP that enters the error state has yet to finish with one buffer.
    held: Option<BTreeMap<Qpn, Option<ReceiveRequest>>>,
    has_failed: bool,
}

impl Srq {
    pub fn new(
        memory: Arc<Region>,
        size: u32,
        provider: Provider,
        events: Arc<Mailbox<Event>>,
    ) -> Self {
        let size = match provider {
            Provider::Mellanox => (size + 1).next_power_of_two() - 1,
            Provider::Rdmavt => size,
        };
        let buffers = VecDeque::with_capacity(size as usize);
        let qps = BTreeMap::new();
        Self {
            memory,
            events,
            provider,
            size,
            used: 0,
            buffers,
            qps,
            held: None,
            has_failed: false,
        }
    }

    /// Returns how many there was room for.
    pub fn post(&mut self, requests: &[ReceiveRequest]) -> usize {
        let count = take_entries(&mut self.used, self.size, requests.len());
        self.buffers.extend(&requests[..count]);
        count
    }

    pub fn free_entries(&mut self, count: u32) {
        self.used -= count;
    }

    pub fn modify(&mut self, qpn: Qpn, transition: Transition, cq: &mut Cq) -> Result<()> {
        let is_allowed =
            !self.has_failed || matches!(transition, Transition::Reset | Transition::Error);
        let qp = self.qps.get_mut(&qpn).filter(|_| is_allowed);
        let qp = qp.ok_or_else(|| invalid("change the QP's state"))?;
        let could_fail = qp.can_fail();
        qp.modify(transition)?;
        match transition {
            Transition::Reset => {
                // The program never learns which buffer an unfinished QP had.
                let unfinished = self.held.as_mut().and_then(|held| held.remove(&qpn)).flatten();
                self.free_entries(cq.clean(qpn) + u32::from(unfinished.is_some()));
            }
            Transition::Error if could_fail => self.stop(qpn),
            _ => {}
        }
        Ok(())
    }

    /// Ends the oldest receive, and fills in its identifier.
    pub fn end_receive(&mut self, completion: Completion, cq: &mut Cq) {
        let Some(request) = self.buffers.pop_front() else { return };
        self.complete(Completion { id: request.id, ..completion }, cq);
        if completion.status != CompletionStatus::Success {
            self.stop(completion.qpn);
        }
    }

    fn complete(&mut self, completion: Completion, cq: &mut Cq) {
        match self.provider {
            Provider::Mellanox => cq.push(completion, Frees::SrqEntry),
            Provider::Rdmavt => {
                self.free_entries(1);
                cq.push(completion, Frees::Nothing);
            }
        }
    }

    /// Puts a QP in the error state, which flushes nothing that the SRQ still holds.
    fn stop(&mut self, qpn: Qpn) {
        self.qps.entry(qpn).and_modify(|qp| qp.state = QpState::Error);
        match &mut self.held {
            Some(held) => drop(held.insert(qpn, self.buffers.pop_front())),
            None => self.events.push(Event::LastWqeReached(qpn)),
        }
    }

    /// Fails those of its QPs that `is_chosen` accepts.
    pub fn fail_qps(&mut self, is_chosen: impl Fn(Qpn) -> bool) {
        let in_use = self.qps.iter().filter(|(_, qp)| qp.can_fail()).map(|(&qpn, _)| qpn);
        for qpn in in_use.filter(|&qpn| is_chosen(qpn)).collect::<Vec<_>>() {
            self.events.push(Event::QpFatal(qpn));
            self.stop(qpn);
        }
    }

    pub fn fail(&mut self, label: Qpn) {
        self.has_failed = true;
        self.events.push(Event::SrqError(label));
        self.fail_qps(|_| true);
    }

    pub fn hold_last_wqes(&mut self) {
        self.held.get_or_insert_default();
    }

    pub fn release_last_wqes(&mut self, cq: &mut Cq) {
        for (qpn, request) in self.held.take().unwrap_or_default() {
            if let Some(ReceiveRequest { id, .. }) = request {
                let status = CompletionStatus::Flushed;
                self.complete(Completion { id, status, qpn, ..Completion::default() }, cq);
            }
            self.events.push(Event::LastWqeReached(qpn));
        }
    }

    pub fn status(&self) -> SrqStatus {
        let status = |(&qpn, &QpContext { state, qkey, pkey_index })| GuestQpStatus {
            qpn,
            state,
            qkey,
            pkey_index,
        };
        SrqStatus { empty_buffers: self.buffers.len(), qps: self.qps.iter().map(status).collect() }
    }
}
