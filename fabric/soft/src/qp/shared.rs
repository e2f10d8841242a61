//! A QP's locks, and its faults.

use std::sync::{Arc, Mutex};

use fabric::memory::Region;
use fabric::raw::{QpState, QueueSizes, Span, Transition};
use fabric::{Event, Result};
use wire::{QKey, Qpn};

use super::cq::Cq;
use super::egress::Egress;
use super::queues::Queues;
use super::srq::Srq;
use crate::Provider;
use crate::signal::{Mailbox, Signal, Wakeups};
use crate::support::lock;

/// A QP at one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QpStatus {
    /// Its number.
    pub qpn: Qpn,
    /// Its state.
    pub state: QpState,
    /// The key that packets must carry.
    pub qkey: QKey,
    /// Its index in the port's P_Key table.
    pub pkey_index: u16,
    /// Queue entries that have been posted, and not yet freed by polling.
    pub used: QueueSizes,
    /// Receive buffers that wait for a packet.
    pub empty_buffers: usize,
}

pub(crate) struct Qp {
    pub qpn: Qpn,
    pub notification: Arc<Signal>,
    pub events: Arc<Mailbox<Event>>,
    pub memory: Arc<Region>,
    /// Held while the memory is read.
    pub egress: Mutex<Egress>,
    /// Held while the memory is written, around the buffers being filled.
    pub(super) ingress: Mutex<Vec<Span>>,
    pub queues: Mutex<Queues>,
}

impl Qp {
    pub fn new(
        qpn: Qpn,
        memory: Arc<Region>,
        sizes: QueueSizes,
        provider: Provider,
        events: Arc<Mailbox<Event>>,
    ) -> Result<Self> {
        Ok(Self {
            qpn,
            notification: Arc::new(Signal::new()?),
            events,
            memory,
            egress: Mutex::new(Egress::new(sizes.send as usize)),
            ingress: Mutex::new(Vec::with_capacity(sizes.receive as usize)),
            queues: Mutex::new(Queues::new(qpn, sizes, provider)),
        })
    }

    /// Runs a step that may make completions.
    pub fn update<T>(&self, wakeups: &mut Wakeups, step: impl FnOnce(&mut Queues) -> T) -> T {
        let mut queues = lock(&self.queues);
        let outcome = step(&mut queues);
        if queues.cq.take_notification() {
            wakeups.add(&self.notification);
        }
        outcome
    }

    /// Waits for copies in progress, so that after a reset the memory is the program's again.
    pub fn modify(&self, transition: Transition) -> Result<()> {
        let mut wakeups = Wakeups::default();
        let _engines = (lock(&self.egress), lock(&self.ingress));
        self.update(&mut wakeups, |queues| queues.modify(transition))
    }

    /// Runs a step on the SRQ, if there is one, once no copy into it is in progress.
    pub fn update_srq<T>(
        &self,
        wakeups: &mut Wakeups,
        step: impl FnOnce(&mut Srq, &mut Cq) -> T,
    ) -> Option<T> {
        let _engine = lock(&self.ingress);
        self.update(wakeups, |queues| Some(step(queues.srq.as_mut()?, &mut queues.cq)))
    }

    /// Fails those that `is_chosen` accepts, of this QP and the QPs of its SRQ.
    pub fn fail(&self, is_chosen: impl Fn(Qpn) -> bool, wakeups: &mut Wakeups) {
        self.update_srq(wakeups, |srq, _| srq.fail_qps(&is_chosen));
        self.update(wakeups, |queues| {
            if is_chosen(self.qpn) && queues.context.can_fail() {
                queues.context.state = QpState::Error;
                queues.flush();
                self.events.push(Event::QpFatal(self.qpn));
            }
        });
    }

    pub fn fail_cq(&self, wakeups: &mut Wakeups) {
        lock(&self.queues).cq.has_failed = true;
        self.events.push(Event::CqError(self.qpn));
        self.fail(|_| true, wakeups);
    }

    pub fn status(&self) -> QpStatus {
        let queues = lock(&self.queues);
        QpStatus {
            qpn: self.qpn,
            state: queues.context.state,
            qkey: queues.context.qkey,
            pkey_index: queues.context.pkey_index,
            used: queues.used,
            empty_buffers: queues.buffers.len(),
        }
    }
}
