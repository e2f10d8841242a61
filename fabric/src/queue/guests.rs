//! The QPs that only receive, one for each guest, and the SRQ that they share.
//!
//! A QP that is simply reset or destroyed can take buffers of the SRQ with it. So both a repair
//! and a removal take two steps. The first puts the QP in the error state. The second waits for
//! the adapter to report the QP's last completion, empties the CQ, and only then resets or
//! destroys the QP. Other QPs' steps go on in between.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::Arc;
use std::time::{Duration, Instant};

use wire::Qpn;

use super::buffers::Slots;
use super::control::Keys;
use super::receive_queue::{ReceiveQueue, Srq};
use super::sync::{Mutex, lock};
use crate::memory::Region;
use crate::raw::{QpState, RawQp, RawQpControl, RawSrqControl, Transition};
use crate::{Error, Event, Result};

/// How long a QP waits for [`Event::LastWqeReached`], which a fatal error may withhold, or after a
/// step that has failed. An adapter finishes with a datagram in microseconds.
const TIMEOUT: Duration = Duration::from_millis(250);
/// The SRQ is halved no further than this, which holds two super-packets.
const FEWEST_BUFFERS: u32 = 64;
/// Each SRQ's requests have identifiers of their own, since a worker may hold an earlier one's.
const IDS_PER_SRQ: u64 = 1 << 20;

/// The guests' QPs. Only [`GuestQps::step`] and dropping call the adapter.
pub struct GuestQps {
    qps: BTreeMap<Qpn, Guest>,
    /// It exists only while there is a QP.
    srq: Option<Box<dyn RawSrqControl>>,
    receives: Arc<Mutex<ReceiveQueue>>,
    /// What an SRQ is made with: the size of a buffer, how many are wanted, and the last first `id`.
    slot_bytes: usize,
    wanted_buffers: u32,
    first_id: u64,
    keys: Keys,
    /// The QPs that are due for a step. The two kinds take turns.
    repairs: VecDeque<Qpn>,
    removals: VecDeque<Qpn>,
    is_turn_of_removals: bool,
    /// The QPs that wait, by their deadlines. An entry stays although its QP has moved on.
    deadlines: VecDeque<(Instant, Qpn)>,
}

struct Guest {
    raw: Box<dyn RawQp>,
    phase: Phase,
    has_old_keys: bool,
    is_removed: bool,
    /// Whether the CQ has, or has had, a completion for every buffer that the QP took.
    is_drained: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    Receiving,
    /// It is in `repairs` or in `removals`.
    Due,
    WaitingUntil(Instant),
}

impl GuestQps {
    /// The SRQ will have buffers like those of `own`.
    pub(super) fn new(receives: Arc<Mutex<ReceiveQueue>>, own: &Slots) -> Self {
        Self {
            qps: BTreeMap::new(),
            srq: None,
            receives,
            slot_bytes: own.slot_bytes,
            wanted_buffers: own.count,
            first_id: 0,
            keys: Keys::default(),
            repairs: VecDeque::new(),
            removals: VecDeque::new(),
            is_turn_of_removals: false,
            deadlines: VecDeque::new(),
        }
    }

    pub(super) fn add(&mut self, host: &dyn RawQpControl) -> Result<Qpn> {
        let srq = match self.srq.take() {
            Some(srq) => srq,
            None => self.create_srq(host)?,
        };
        let made = self.srq.insert(srq).create_qp();
        let started = made.and_then(|mut raw| start(&mut *raw, self.keys).map(|()| raw));
        let raw = started.inspect_err(|_| self.destroy_unused_srq())?;
        let qpn = raw.qpn();
        let phase = Phase::Receiving;
        let guest = Guest { raw, phase, has_old_keys: false, is_removed: false, is_drained: false };
        self.qps.insert(qpn, guest);
        Ok(qpn)
    }

    /// Takes fewer buffers while the adapter or the limit on locked memory refuses them.
    fn create_srq(&mut self, host: &dyn RawQpControl) -> Result<Box<dyn RawSrqControl>> {
        let mut count = self.wanted_buffers;
        let (raw, memory) = loop {
            let memory = Arc::new(Region::new(count as usize * self.slot_bytes)?);
            count = match host.create_srq(Arc::clone(&memory), count) {
                Ok(raw) => break (raw, memory),
                Err(Error::QueueTooLong { most }) if (1..count).contains(&most) => most,
                Err(Error::LockedMemory { .. }) if count > FEWEST_BUFFERS => {
                    FEWEST_BUFFERS.max(count / 2)
                }
                Err(error) => return Err(error),
            };
        };
        self.first_id += IDS_PER_SRQ;
        let (slot_bytes, first_id) = (self.slot_bytes, self.first_id);
        let srq = Srq::new(raw.receives, Slots { memory, start: 0, slot_bytes, first_id, count })?;
        let _none = lock(&self.receives).replace_srq(Some(srq));
        Ok(raw.control)
    }

    fn destroy_unused_srq(&mut self) {
        if self.qps.is_empty() {
            self.srq = None;
            self.deadlines.clear();
            // It is destroyed after the queue is unlocked, so that no worker waits for that.
            let srq = lock(&self.receives).replace_srq(None);
            drop(srq);
        }
    }

    /// How many buffers the SRQ has, which is 0 while there is no QP.
    pub fn buffers(&self) -> u32 {
        lock(&self.receives).guest_slots().map_or(0, |slots| slots.count)
    }

    /// Has the QP destroyed by later steps. Until then it may still deliver datagrams.
    pub fn remove(&mut self, qpn: Qpn) {
        if let Some(guest) = self.qps.get_mut(&qpn) {
            guest.is_removed = true;
            self.check(qpn);
        }
    }

    pub(super) fn set_keys(&mut self, keys: Keys) {
        if mem::replace(&mut self.keys, keys) == keys {
            return;
        }
        let all: Vec<_> = self.qps.keys().copied().collect();
        let muted = all.iter().copied().collect();
        lock(&self.receives).mute(muted);
        self.qps.values_mut().for_each(|guest| guest.has_old_keys = true);
        all.into_iter().for_each(|qpn| self.check(qpn));
    }

    pub(super) fn note_event(&mut self, event: Event) {
        match event {
            Event::QpFatal(qpn) => self.check(qpn),
            Event::LastWqeReached(qpn) => self.note_drained(qpn),
            _ => {}
        }
    }

    /// Has later steps repair the QPs on which a worker has seen a receive fail.
    pub fn note_receive_errors(&mut self) {
        let failed = lock(&self.receives).take_failed_guests();
        failed.into_iter().for_each(|qpn| self.check(qpn));
    }

    /// Makes a QP due for a step, unless it has one coming.
    fn check(&mut self, qpn: Qpn) {
        if let Some(guest) = self.qps.get_mut(&qpn)
            && guest.phase == Phase::Receiving
        {
            guest.phase = Phase::Due;
            if guest.is_removed { &mut self.removals } else { &mut self.repairs }.push_back(qpn);
        }
    }

    /// A second step goes ahead of all first ones, so that few QPs are ever between the two.
    fn note_drained(&mut self, qpn: Qpn) {
        let Some(guest) = self.qps.get_mut(&qpn) else { return };
        guest.is_drained = true;
        if mem::replace(&mut guest.phase, Phase::Due) != Phase::Due {
            if guest.is_removed { &mut self.removals } else { &mut self.repairs }.push_front(qpn);
        }
    }

    /// When there may be a step that no event has asked for.
    pub fn deadline(&self) -> Option<Instant> {
        self.deadlines.front().map(|&(deadline, _)| deadline)
    }

    /// Takes one step on one QP, which may sleep. Gives `None` if none is due, and else whether
    /// the QP has now been brought back from an error.
    pub fn step(&mut self, now: Instant) -> Option<bool> {
        while let Some(&(deadline, qpn)) = self.deadlines.front()
            && deadline <= now
        {
            self.deadlines.pop_front();
            if self.qps.get(&qpn).is_some_and(|guest| guest.phase == Phase::WaitingUntil(deadline))
            {
                self.note_drained(qpn);
            }
        }
        self.is_turn_of_removals ^= true;
        let mut queues = [&mut self.repairs, &mut self.removals];
        queues.rotate_left(self.is_turn_of_removals.into());
        let qpn = queues.into_iter().find_map(VecDeque::pop_front)?;
        let mut guest = self.qps.remove(&qpn)?;

        let outcome = self.advance(&mut guest);
        // The kernel destroys a QP in any state, so a removal is not tried for ever. If the adapter
        // refuses the steps, the CQ is emptied all the same.
        if guest.is_removed && !matches!(outcome, Ok(Progress::Draining)) {
            if outcome.is_err() {
                let _ = lock(&self.receives).drain();
            }
            drop(guest);
            lock(&self.receives).unmute(qpn);
            self.destroy_unused_srq();
            return Some(false);
        }
        let was_repaired = matches!(outcome, Ok(Progress::Reset)) && !guest.has_old_keys;
        match outcome {
            Ok(Progress::Unharmed | Progress::Reset) => {
                guest = Guest {
                    phase: Phase::Receiving,
                    has_old_keys: false,
                    is_drained: false,
                    ..guest
                };
            }
            Ok(Progress::Draining) | Err(_) => {
                guest.phase = Phase::WaitingUntil(now + TIMEOUT);
                self.deadlines.push_back((now + TIMEOUT, qpn));
            }
        }
        self.qps.insert(qpn, guest);
        Some(was_repaired)
    }

    /// Goes by the state that the adapter reports, since an event may be an old one.
    fn advance(&self, guest: &mut Guest) -> Result<Progress> {
        if guest.raw.state()? == QpState::Rtr {
            guest.is_drained = false;
            if !guest.is_removed && !guest.has_old_keys {
                return Ok(Progress::Unharmed);
            }
            guest.raw.modify(Transition::Error)?;
        }
        if !guest.is_drained {
            return Ok(Progress::Draining);
        }
        {
            let mut receives = lock(&self.receives);
            receives.drain()?;
            receives.unmute(guest.raw.qpn());
            receives.refill_srq();
        }
        if !guest.is_removed {
            guest.raw.modify(Transition::Reset)?;
            start(&mut *guest.raw, self.keys)?;
        }
        Ok(Progress::Reset)
    }

    /// Gives up the QPs of a queue pair that is being destroyed, and so needs no buffer back. The
    /// caller can then destroy it first, and them one at a time.
    pub fn take_all(&mut self) -> impl Iterator<Item = Box<dyn RawQp>> + use<> {
        self.repairs.clear();
        self.removals.clear();
        mem::take(&mut self.qps).into_values().map(|guest| guest.raw)
    }
}

/// How far a step has brought a QP.
enum Progress {
    /// It needed nothing.
    Unharmed,
    /// It is in the error state, and may still have buffers.
    Draining,
    /// It has given all its buffers back, and receives again unless it is removed.
    Reset,
}

/// Takes a QP from RESET to RTR, which is as far as it must go to receive.
fn start(raw: &mut dyn RawQp, keys: Keys) -> Result<()> {
    raw.modify(Transition::Init { pkey_index: keys.pkey_index, qkey: keys.qkey })?;
    raw.modify(Transition::Rtr)
}
