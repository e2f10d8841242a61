//! The guests, each with the QP that stands for its MAC on the fabric.
//!
//! Anybody can make MACs up. So a guest is a stranger until it has answered a request of ours, and
//! strangers get only a part of the table, and their QPs last.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use wire::{LinkAddr, Mac, Qpn};

use super::addresses::FORGET_AFTER;
use crate::forwarder::deadlines::{Deadlines, earliest};
use crate::forwarder::outbox::{Outbox, Output};
use crate::{Counter, Report, limits, macs};

/// How long a guest may be silent after a packet for it, and again after a request of ours.
const PATIENCE: Duration = Duration::from_millis(400);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Qp {
    /// One is wanted at the guest's next frame, unless the adapter has just refused.
    Absent {
        retry: Option<Instant>,
    },
    Wanted,
    Requested,
    Ready(LinkAddr),
}

#[derive(Debug)]
struct Guest {
    qp: Qp,
    is_stranger: bool,
    last_heard: Instant,
    is_watched: bool,
}

/// A guest that should be heard soon, because it has been sent something.
#[derive(Debug)]
struct Watch {
    mac: Mac,
    since: Instant,
    was_asked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Silence {
    /// The guest receives and says nothing, so it should be asked whether it is there.
    Ask(Mac),
    /// It has not answered either. Its addresses may have another owner by now.
    Missing(Mac),
}

#[derive(Debug, Default)]
pub struct Guests {
    by_mac: HashMap<Mac, Guest>,
    by_qpn: HashMap<Qpn, Mac>,
    /// By the MAC that other daemons derive from the guest's link address.
    by_peer_mac: HashMap<Mac, Mac>,
    strangers: usize,
    /// The order in which QPs are requested. An entry is void unless its guest still wants one.
    wanted: VecDeque<Mac>,
    requested: usize,
    has_reported_refusal: bool,
    /// Until when strangers get no QP, since one has been freed for a guest.
    reserved_until: Option<Instant>,
    /// When to check how long each guest has been silent. Frames do not move these timers.
    checks: Deadlines<Mac>,
    watches: VecDeque<Watch>,
}

impl Guests {
    #[inline]
    pub fn len(&self) -> usize {
        self.by_mac.len()
    }

    #[inline]
    pub fn contains(&self, mac: Mac) -> bool {
        self.by_mac.contains_key(&mac)
    }

    pub fn has_answered(&self, mac: Mac) -> bool {
        self.by_mac.get(&mac).is_some_and(|guest| !guest.is_stranger)
    }

    pub fn macs(&self) -> impl Iterator<Item = Mac> {
        self.by_mac.keys().copied()
    }

    pub fn last_heard(&self, mac: Mac) -> Option<Instant> {
        self.by_mac.get(&mac).map(|guest| guest.last_heard)
    }

    pub fn qpn(&self, mac: Mac) -> Option<Qpn> {
        match self.by_mac.get(&mac)?.qp {
            Qp::Ready(address) => Some(address.qpn),
            _ => None,
        }
    }

    pub fn awaits_qp(&self, mac: Mac) -> bool {
        self.by_mac.get(&mac).is_some_and(|guest| matches!(guest.qp, Qp::Wanted | Qp::Requested))
    }

    pub fn mac(&self, qpn: Qpn) -> Option<Mac> {
        self.by_qpn.get(&qpn).copied()
    }

    pub fn seen_as(&self, peer_mac: Mac) -> Option<Mac> {
        self.by_peer_mac.get(&peer_mac).copied()
    }

    /// The guest that a datagram is for, from which a frame is then expected.
    #[inline]
    pub fn receiver(&mut self, now: Instant, qpn: Qpn) -> Option<Mac> {
        let mac = self.mac(qpn)?;
        if !std::mem::replace(&mut self.by_mac.get_mut(&mac)?.is_watched, true) {
            self.watches.push_back(Watch { mac, since: now, was_asked: false });
        }
        Some(mac)
    }

    /// Notes a frame from `mac`. Returns whether that is a new guest.
    #[inline]
    pub fn hear(&mut self, now: Instant, mac: Mac, out: &mut Outbox) -> bool {
        let Some(guest) = self.by_mac.get_mut(&mac) else {
            let has_room = self.strangers < limits::STRANGERS && self.reserved_until < Some(now);
            let is_new = has_room && self.insert(now, mac, out);
            out.counters[Counter::GuestsRefused] += u64::from(!is_new);
            return is_new;
        };
        guest.last_heard = now;
        if matches!(guest.qp, Qp::Absent { retry } if retry <= Some(now))
            && (!guest.is_stranger || self.reserved_until < Some(now))
        {
            self.want_qp(mac, out);
        }
        false
    }

    /// Notes that `mac` has answered a request of ours.
    pub fn handle_answer(&mut self, now: Instant, mac: Mac, out: &mut Outbox) {
        if !self.contains(mac) {
            self.insert(now, mac, out);
        }
        if let Some(guest) = self.by_mac.get_mut(&mac)
            && std::mem::take(&mut guest.is_stranger)
        {
            self.strangers -= 1;
            if matches!(guest.qp, Qp::Absent { .. } | Qp::Wanted) {
                self.want_qp(mac, out);
            }
        }
    }

    #[cold]
    fn insert(&mut self, now: Instant, mac: Mac, out: &mut Outbox) -> bool {
        let has_room = self.len() < limits::GUESTS;
        if has_room {
            let guest =
                Guest { qp: Qp::Wanted, is_stranger: true, last_heard: now, is_watched: false };
            self.by_mac.insert(mac, guest);
            self.strangers += 1;
            self.checks.set(mac, now + FORGET_AFTER);
            self.want_qp(mac, out);
        }
        has_room
    }

    #[cold]
    fn want_qp(&mut self, mac: Mac, out: &mut Outbox) {
        let Some(guest) = self.by_mac.get_mut(&mac) else { return };
        guest.qp = Qp::Wanted;
        if guest.is_stranger {
            self.wanted.push_back(mac);
        } else {
            self.wanted.push_front(mac);
        }
        self.request_qps(out);
    }

    fn request_qps(&mut self, out: &mut Outbox) {
        while self.requested < limits::GUEST_QP_REQUESTS
            && let Some(mac) = self.wanted.pop_front()
        {
            if let Some(guest) = self.by_mac.get_mut(&mac).filter(|guest| guest.qp == Qp::Wanted) {
                guest.qp = Qp::Requested;
                self.requested += 1;
                out.outputs.push_back(Output::AddGuest(mac));
            }
        }
    }

    /// Takes the answer to [`Output::AddGuest`].
    pub fn handle_qp(
        &mut self,
        now: Instant,
        mac: Mac,
        outcome: fabric::Result<LinkAddr>,
        out: &mut Outbox,
    ) {
        self.requested = self.requested.saturating_sub(1);
        match (self.by_mac.get_mut(&mac).filter(|guest| guest.qp == Qp::Requested), outcome) {
            (Some(guest), Ok(address)) => {
                guest.qp = Qp::Ready(address);
                self.by_qpn.insert(address.qpn, mac);
                self.by_peer_mac.insert(macs::peer(address), mac);
                self.has_reported_refusal = false;
            }
            (Some(guest), Err(cause)) => {
                guest.qp = Qp::Absent { retry: Some(now + RETRY_INTERVAL) };
                if !guest.is_stranger {
                    self.make_way_for(now, mac, out);
                }
                out.counters[Counter::GuestsRefused] += 1;
                if !std::mem::replace(&mut self.has_reported_refusal, true) {
                    out.report(Report::GuestRefused(mac, cause));
                }
            }
            (None, Ok(address)) => out.outputs.push_back(Output::RemoveGuest(address.qpn)),
            (None, Err(_)) => {}
        }
        self.request_qps(out);
    }

    /// The adapter may have run out of QPs, so a stranger gives its own up.
    fn make_way_for(&mut self, now: Instant, mac: Mac, out: &mut Outbox) {
        let is_stranger = |mac: &Mac| self.by_mac.get(mac).is_some_and(|guest| guest.is_stranger);
        let Some(stranger) = self.by_qpn.values().copied().find(is_stranger) else { return };
        self.forget(stranger, out);
        self.checks.set(mac, now + RETRY_INTERVAL);
        self.reserved_until = Some(now + 2 * RETRY_INTERVAL);
    }

    /// Returns whether `mac` was a guest's.
    pub fn forget(&mut self, mac: Mac, out: &mut Outbox) -> bool {
        let Some(guest) = self.by_mac.remove(&mac) else { return false };
        self.strangers -= usize::from(guest.is_stranger);
        self.checks.remove(mac);
        if let Qp::Ready(address) = guest.qp {
            self.by_qpn.remove(&address.qpn);
            self.by_peer_mac.remove(&macs::peer(address));
            out.outputs.push_back(Output::RemoveGuest(address.qpn));
        }
        true
    }

    /// The guests' QPs have gone with the interface's. Each gets a new one when it is heard.
    pub fn lose_qps(&mut self) {
        self.by_mac.values_mut().for_each(|guest| guest.qp = Qp::Absent { retry: None });
        self.by_qpn.clear();
        self.by_peer_mac.clear();
        self.wanted.clear();
        self.requested = 0;
    }

    /// Gives each guest its full time to speak, after a time in which none could.
    pub fn renew_all(&mut self, now: Instant) {
        self.by_mac.values_mut().for_each(|guest| guest.last_heard = now);
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        earliest([self.checks.next(), self.watches.front().map(|watch| watch.since + PATIENCE)])
    }

    /// Handles one timer of each kind, if it is due.
    pub fn poll(&mut self, now: Instant, out: &mut Outbox) -> Option<Silence> {
        if let Some(mac) = self.checks.pop_due(now) {
            self.check(now, mac, out);
        }
        self.watches.front().filter(|watch| watch.since + PATIENCE <= now)?;
        let Watch { mac, since, was_asked } = self.watches.pop_front()?;
        let guest = self.by_mac.get_mut(&mac)?;
        let is_silent = guest.last_heard < since;
        guest.is_watched = is_silent && !was_asked;
        if guest.is_watched {
            self.watches.push_back(Watch { mac, since: now, was_asked: true });
        }
        is_silent.then_some(if was_asked { Silence::Missing(mac) } else { Silence::Ask(mac) })
    }

    fn check(&mut self, now: Instant, mac: Mac, out: &mut Outbox) {
        let Some(&Guest { qp, is_stranger, last_heard, .. }) = self.by_mac.get(&mac) else {
            return;
        };
        if last_heard + FORGET_AFTER <= now {
            self.forget(mac, out);
            return;
        }
        self.checks.set(mac, last_heard + FORGET_AFTER);
        if matches!(qp, Qp::Absent { .. }) && !is_stranger {
            self.want_qp(mac, out);
        }
    }
}
