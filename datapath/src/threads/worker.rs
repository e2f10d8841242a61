//! When a worker reads, posts, polls and sleeps. What becomes of a packet is the forwarder's
//! business.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::dispatcher::Dispatcher;
use super::flood::Flood;
use super::linger::{Linger, Work};
use super::mailbox::{Epoch, Job, Maintenance, Rings};
use super::nap::{Moved, Naps};
use super::options::PacketOptions;
use super::receive::{Receiver, flow_of};
use super::scheduling::Priority;
use super::shared::{Shared, State};
use super::sleep::Source;
use super::transmit::Transmitter;
use crate::counters::Incident;
use crate::limits::FRAME_BYTES;
use crate::{Counter, Counters, DropReason};

/// Datagrams are posted once so many, or so many bytes, are staged, or the TAP is empty. Long
/// chains let the peer coalesce more and acknowledge less, and two of them fit in the send ring.
const POST_DATAGRAMS: usize = 192;
const POST_BYTES: usize = 384 * 1024;
/// Frames read in one turn, so that the other direction is never starved.
const READ_BATCH: usize = 64;
/// A send queue that stays full for longer than this is taken for dead, not for congested.
const LONGEST_STALL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Notification {
    Unarmed,
    Armed,
    /// It has fired. Consuming it costs a system call, which waits until the work is done.
    Fired,
}

/// What a turn has left.
#[derive(Clone, Copy, Default)]
struct Turn {
    /// It may have given the forwarder something to follow up.
    has_worked: bool,
    /// There may be more to do at once.
    has_more: bool,
}

pub struct Worker {
    number: usize,
    shared: Arc<Shared>,
    /// Only the first worker has one.
    dispatcher: Option<Dispatcher>,
    rings: Option<Rings>,
    /// Which queue pair the rings belong to.
    epoch: Epoch,
    notification: Notification,
    transmitter: Transmitter,
    receiver: Receiver,
    linger: Linger,
    /// `None` if the settings rule them out.
    naps: Option<Naps>,
    /// `None` for one of several workers, which may never see the answers to its traffic.
    flood: Option<Flood>,
    /// What this turn has counted.
    counters: Counters,
    /// The forwarder's next deadline, as this worker last saw it.
    deadline: Option<Instant>,
    /// Whether the forwarder may have frames that go ahead of the TAP's.
    has_waiting: bool,
    /// False once someone has deleted the interface, or if the TAP has too few queues.
    has_tap_queue: bool,
    watches_tap: bool,
    /// Since when the send queue has been full. Frames stay in the kernel's queue meanwhile.
    stalled_since: Option<Instant>,
}

impl Worker {
    pub fn new(
        number: usize,
        shared: Arc<Shared>,
        dispatcher: Option<Dispatcher>,
        options: &PacketOptions,
    ) -> Self {
        Self {
            number,
            dispatcher,
            rings: None,
            epoch: 0,
            notification: Notification::Unarmed,
            transmitter: Transmitter::new(number),
            receiver: Receiver::new(&shared.tap, options.drops_superseded_acks),
            linger: Linger::new(options.busy_poll),
            naps: (options.naps && !options.busy_poll.is_zero()).then(Naps::default),
            flood: (shared.seats.len() == 1).then(Flood::default),
            counters: Counters::default(),
            deadline: None,
            has_waiting: false,
            has_tap_queue: number < shared.tap.queues(),
            watches_tap: false,
            stalled_since: None,
            shared,
        }
    }

    pub fn run(mut self, mut priority: Priority) {
        let shared = Arc::clone(&self.shared);
        let seat = &shared.seats[self.number];
        let mut was_idle = false;
        loop {
            seat.pulse.beat();
            let now = Instant::now();
            if seat.doorbell.answer() {
                if shared.is_stopping.load(SeqCst) {
                    return self.hand_in_rings();
                }
                self.attend(now, &mut shared.lock());
            }
            let outcome = self.turn(now, was_idle).and_then(|turn| {
                if turn.has_worked || self.deadline.is_some_and(|due| due <= now) {
                    self.settle(now, &mut shared.lock());
                }
                let is_flood = self.flood_remaining(now).is_some();
                priority.make_way(is_flood);
                was_idle = !(turn.has_more || self.has_waiting && self.can_send());
                if was_idle
                    && let Some(nap) = self.naps.as_mut().and_then(|naps| naps.take(is_flood))
                {
                    was_idle = false;
                    std::thread::sleep(nap);
                } else if was_idle && self.linger.stays_awake(now) {
                    std::thread::yield_now();
                } else if was_idle {
                    self.rest(now)?;
                }
                Ok(())
            });
            if let Err(cause) = outcome {
                self.give_up(cause, &mut shared.lock());
            }
        }
    }

    /// Finds out why the doorbell rang.
    fn attend(&mut self, now: Instant, state: &mut State) {
        if let Some(dispatcher) = &mut self.dispatcher
            && dispatcher.run(now, &self.shared, state)
        {
            self.shared.seats[self.number].doorbell.ring();
        }
        if self.epoch != state.epoch
            && let Err(cause) = self.take_new_rings(state)
        {
            self.give_up(fabric::Error::system("watch the completion channel", cause), state);
        }
        self.settle(now, state);
    }

    #[inline]
    fn settle(&mut self, now: Instant, state: &mut State) {
        state.counters += &mem::take(&mut self.counters);
        self.deadline = self.shared.settle(now, state, self.number);
        self.has_waiting = state.forwarder.has_waiting(self.number);
    }

    fn take_new_rings(&mut self, state: &mut State) -> std::io::Result<()> {
        self.hand_in_rings();
        self.rings = state.new_rings.get_mut(self.number).and_then(Option::take);
        (self.epoch, self.stalled_since) = (state.epoch, None);
        self.notification = Notification::Unarmed;
        match &self.rings {
            Some((_, receives)) if self.number == 0 => {
                self.shared.seats[0].poller.watch(Source::Completions, receives.notification_fd())
            }
            _ => Ok(()),
        }
    }

    fn hand_in_rings(&mut self) {
        if let Some(rings) = self.rings.take() {
            self.shared.seats[self.number].poller.ignore(rings.1.notification_fd());
            self.shared.hand_in(rings);
        }
    }

    fn give_up(&self, cause: fabric::Error, state: &mut State) {
        // Another worker may have been the first to notice.
        if self.epoch == state.epoch {
            self.shared.replace_queue_pair(state, None, Some(cause));
        }
    }

    /// Forwards one batch in each direction.
    fn turn(&mut self, now: Instant, was_idle: bool) -> fabric::Result<Turn> {
        let received = self.receive(now)?;
        // The first frame after a pause is usually alone; it does not wait for a second read.
        let limit = if was_idle && !received.has_worked { 1 } else { READ_BATCH };
        let sent = self.transmit(now, limit);
        let moved =
            [(Counter::TxPackets, Counter::TxBytes), (Counter::RxPackets, Counter::RxBytes)].map(
                |(datagrams, bytes)| Moved {
                    datagrams: self.counters[datagrams],
                    bytes: self.counters[bytes],
                },
            );
        if let Some(naps) = &mut self.naps
            && moved.iter().any(|moved| moved.datagrams > 0)
        {
            naps.worked(now, Instant::now(), moved);
            if let Some(flood) = &mut self.flood {
                flood.worked(now, moved.map(|moved| moved.datagrams), naps.are_due());
            }
        }
        Ok(Turn {
            has_worked: received.has_worked || sent.has_worked,
            has_more: received.has_more || sent.has_more,
        })
    }

    fn receive(&mut self, now: Instant) -> fabric::Result<Turn> {
        let Some((_, receives)) = &mut self.rings else { return Ok(Turn::default()) };
        let polled = receives.poll(flow_of)?;
        polled.wake.filter_map(|n| self.shared.seats.get(n)).for_each(|seat| seat.doorbell.ring());
        let mut has_worked = polled.completions > 0;
        if has_worked && self.notification == Notification::Armed {
            self.notification = Notification::Fired;
        }
        self.counters[DropReason::TxAdapterError] += polled.losses.sends;
        self.counters[DropReason::RxAdapterError] += polled.losses.receives;
        self.counters[Incident::RxRingEmpty] += polled.times_empty;
        if let Some(mut batch) = receives.received() {
            self.receiver.deliver(now, &mut batch, &self.shared, &mut self.counters);
            self.linger.worked(now, Work::Received);
            receives.release();
            has_worked = true;
        }
        // Flushed requests are drained before a repair, so that each is counted.
        let repair = receives.is_damaged() && polled.is_drained;
        if repair || receives.has_unused_addresses() {
            let state = &mut *self.shared.lock();
            if self.epoch == state.epoch && state.maintenance.is_none() {
                let need = if repair { Maintenance::Repair } else { Maintenance::DestroyAddresses };
                state.maintenance = Some(need);
                state.start(Job::Maintain(need));
            }
        }
        Ok(Turn { has_worked, has_more: !polled.is_drained })
    }

    /// Reads up to `limit` frames straight into registered memory, and posts their datagrams.
    fn transmit(&mut self, now: Instant, limit: usize) -> Turn {
        let Some((sends, receives)) = &mut self.rings else { return Turn::default() };
        if receives.is_damaged() {
            self.stalled_since = None;
            return Turn::default();
        }
        let (shared, counters) = (&*self.shared, &mut self.counters);
        let (mut frames, mut bytes, mut is_full) = (0, 0, false);
        while frames < limit && sends.staged() < POST_DATAGRAMS && bytes < POST_BYTES {
            let Some(mut space) = sends.space() else {
                is_full = true;
                break;
            };
            self.stalled_since = None;
            if self.has_waiting {
                self.has_waiting =
                    self.transmitter.send_waiting(now, self.epoch, &mut space, shared, counters);
            } else if self.has_tap_queue {
                let len = match shared.tap.read(self.number, &mut space.bytes()[..FRAME_BYTES]) {
                    Ok(len) => len,
                    Err(cause) => {
                        self.has_tap_queue = cause != Errno::BADFD;
                        break;
                    }
                };
                self.has_waiting =
                    self.transmitter.send(now, self.epoch, &mut space, len, shared, counters);
                bytes += len;
            } else {
                break;
            }
            frames += 1;
        }
        if frames > 0 {
            self.linger.worked(now, Work::Sent);
        }
        sends.flush();
        counters[DropReason::TxAdapterError] += sends.take_lost();
        let has_counted = is_full && self.note_stall(now);
        Turn { has_worked: frames > 0 || has_counted, has_more: frames > 0 || has_counted }
    }

    /// Returns whether it has counted something.
    #[cold]
    fn note_stall(&mut self, now: Instant) -> bool {
        match (self.stalled_since, &self.rings) {
            (None, _) => {
                self.stalled_since = Some(now);
                self.counters[Counter::TxStalls] += 1;
            }
            (Some(since), Some((sends, _))) if now - since >= LONGEST_STALL => {
                sends.abandon_sends();
                self.counters[Incident::TxQueueResets] += 1;
            }
            _ => return false,
        }
        true
    }

    #[inline]
    fn flood_remaining(&self, now: Instant) -> Option<Duration> {
        self.flood.as_ref()?.remaining(now)
    }

    fn can_send(&self) -> bool {
        self.stalled_since.is_none()
            && self.rings.as_ref().is_some_and(|rings| !rings.1.is_damaged())
    }

    /// Takes the next step towards sleep.
    fn rest(&mut self, now: Instant) -> fabric::Result<()> {
        if let Some((_, receives)) = &mut self.rings
            && self.number == 0
            && self.notification != Notification::Armed
        {
            // mlx4 and mlx5 ignore a new request until the last event has been read.
            if self.notification == Notification::Fired {
                receives.acknowledge()?;
            }
            self.notification = Notification::Armed;
            // Arming covers only later completions, so there must be another turn first.
            return receives.arm();
        }
        self.watch_tap(self.has_tap_queue && self.can_send())?;
        let stall = self.stalled_since.map(|since| LONGEST_STALL.saturating_sub(now - since));
        // The first packet after a flood must find the worker with its priority back.
        let patience = stall.into_iter().chain(self.flood_remaining(now)).min();
        let seat = &self.shared.seats[self.number];
        let ready = seat.doorbell.unless_rung(|| seat.poller.sleep(patience)).unwrap_or_default();
        if ready.timer {
            seat.doorbell.ring();
        }
        if ready.completions {
            self.notification = Notification::Fired;
        }
        if ready.device_gone { Err(fabric::Error::DeviceGone) } else { Ok(()) }
    }

    fn watch_tap(&mut self, is_wanted: bool) -> fabric::Result<()> {
        if self.watches_tap != is_wanted {
            let poller = &self.shared.seats[self.number].poller;
            let queue = self.shared.tap.queue(self.number);
            if is_wanted {
                let watched = poller.watch(Source::Tap, queue);
                watched.map_err(|cause| fabric::Error::system("watch the TAP", cause))?;
            } else {
                poller.ignore(queue);
            }
            self.watches_tap = is_wanted;
        }
        Ok(())
    }
}
