//! Queue pairs: the part that the fabric shares with the program, and its two copying engines.

mod handle;
mod queues;
mod receive;
mod send;

use std::sync::{Arc, Mutex};

use fabric::memory::Region;
use fabric::raw::{QpState, QueueSizes, Span, Transition};
use fabric::{Event, Result};
use wire::Qpn;

pub(crate) use self::handle::QpHandle;
use self::queues::Queues;
use self::send::Egress;
use crate::signal::{Mailbox, Signal, Wakeups};
use crate::{QpStatus, lock};

pub(crate) struct Qp {
    pub qpn: Qpn,
    pub notification: Arc<Signal>,
    events: Arc<Mailbox<Event>>,
    memory: Arc<Region>,
    /// Held while the memory is read.
    egress: Mutex<Egress>,
    /// Held while the memory is written, around the buffers being filled.
    ingress: Mutex<Vec<Span>>,
    queues: Mutex<Queues>,
}

impl Qp {
    fn new(
        qpn: Qpn,
        memory: Arc<Region>,
        sizes: QueueSizes,
        events: Arc<Mailbox<Event>>,
    ) -> Result<Self> {
        Ok(Self {
            qpn,
            notification: Arc::new(Signal::new()?),
            events,
            memory,
            egress: Mutex::new(Egress::new(sizes.send as usize)),
            ingress: Mutex::new(Vec::with_capacity(sizes.receive as usize)),
            queues: Mutex::new(Queues::new(sizes)),
        })
    }

    /// Runs a step that may make completions.
    fn update<T>(&self, wakeups: &mut Wakeups, step: impl FnOnce(&mut Queues) -> T) -> T {
        let mut queues = lock(&self.queues);
        let outcome = step(&mut queues);
        if queues.take_notification() {
            wakeups.add(&self.notification);
        }
        outcome
    }

    /// Waits for copies in progress, so that after a reset the memory is the program's again.
    fn modify(&self, transition: Transition) -> Result<()> {
        let mut wakeups = Wakeups::default();
        let _engines = (lock(&self.egress), lock(&self.ingress));
        self.update(&mut wakeups, |queues| queues.modify(transition))
    }

    pub fn fail(&self, wakeups: &mut Wakeups) {
        self.update(wakeups, |queues| {
            if !matches!(queues.state, QpState::Reset | QpState::Error) {
                queues.state = QpState::Error;
                queues.flush();
                self.events.push(Event::QpFatal(self.qpn));
            }
        });
    }

    pub fn fail_cq(&self, wakeups: &mut Wakeups) {
        lock(&self.queues).cq_failed = true;
        self.events.push(Event::CqError(self.qpn));
        self.fail(wakeups);
    }

    pub fn status(&self) -> QpStatus {
        let queues = lock(&self.queues);
        QpStatus {
            qpn: self.qpn,
            state: queues.state,
            qkey: queues.qkey,
            pkey_index: queues.pkey_index,
            used: queues.used,
            empty_buffers: queues.buffers.len(),
            unpolled: queues.unpolled(),
        }
    }
}
