//! A worker's loop. The policy decides how it waits between turns, and the forwarder decides what
//! happens to each packet.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use fabric::Rings;
use rustix::io::Errno;

use super::dispatcher::Dispatcher;
use super::jobs::{Epoch, Job, Maintenance};
use super::lanes::{LaneSet, Lanes};
use super::options::PacketOptions;
use super::policy::{Policy, Turn, Wait};
use super::receive::{Receiver, flow_of};
use super::scheduling::Priority;
use super::shared::{Shared, State};
use super::sleep::{Ready, Source};
use super::transmit::{send_frame, send_waiting};
use crate::forwarder::FrameOrigin;
use crate::limits::FRAME_BYTES;
use crate::{Counter, Counters};

/// Datagrams are posted once so many are staged, or the lanes have had their shares. Long chains
/// let the peer coalesce more and acknowledge less, and two of them fit in the send ring.
const POST_DATAGRAMS: usize = 192;
/// A send queue that stays full for longer than this is taken for dead, not for congested.
const LONGEST_STALL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Notification {
    Unarmed,
    Armed,
    /// It has fired. Consuming it costs a system call, which waits until the work is done.
    Fired,
}

/// What a turn did in one direction.
#[derive(Clone, Copy, Default)]
struct Progress {
    datagrams: usize,
    frames: usize,
    /// Whether the forwarder may have outputs or new deadlines.
    has_worked: bool,
    /// Whether there may be more to do at once.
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
    receiver: Receiver,
    policy: Policy,
    lanes: Lanes,
    /// Whether the lanes have been polled since the worker last did anything that takes time.
    lanes_are_current: bool,
    /// What this turn has counted.
    counters: Counters,
    /// The forwarder's next deadline, as this worker last saw it.
    deadline: Option<Instant>,
    /// Whether the forwarder may have frames that go ahead of the TAP's.
    has_waiting: bool,
    /// False once someone has deleted the interface, or if the TAP has too few queues.
    has_tap_queue: bool,
    watched_lanes: LaneSet,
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
            receiver: Receiver::new(&shared.tap, options.drops_superseded_acks),
            policy: Policy::new(options, Instant::now()),
            lanes: Lanes::default(),
            lanes_are_current: false,
            counters: Counters::default(),
            deadline: None,
            has_waiting: false,
            has_tap_queue: number < shared.tap.readers(),
            watched_lanes: 0,
            stalled_since: None,
            shared,
        }
    }

    pub fn run(mut self, mut priority: Priority) {
        let shared = Arc::clone(&self.shared);
        let handle = &shared.workers[self.number];
        loop {
            handle.heartbeat.beat();
            let now = Instant::now();
            if handle.doorbell.take_ring() {
                if shared.is_stopping.load(SeqCst) {
                    return self.return_rings();
                }
                self.handle_doorbell(now, &mut shared.lock());
            }
            let outcome = self.turn(now, &shared).and_then(|turn| {
                let (rank, wait) = self.policy.after(&turn);
                priority.set(rank);
                match wait {
                    Wait::Nothing => {}
                    Wait::Yield => std::thread::yield_now(),
                    Wait::Nap(length) => std::thread::sleep(length),
                    Wait::Sleep(longest) => self.sleep(turn.end, longest)?,
                }
                Ok(())
            });
            if let Err(cause) = outcome {
                self.fail_queue_pair(cause, &mut shared.lock());
            }
        }
    }

    /// Does whatever the doorbell may have rung for: commands, results, new rings and timers.
    fn handle_doorbell(&mut self, now: Instant, state: &mut State) {
        if let Some(dispatcher) = &mut self.dispatcher
            && dispatcher.run(now, &self.shared, state)
        {
            self.shared.workers[self.number].doorbell.ring();
        }
        if self.epoch != state.epoch
            && let Err(cause) = self.take_new_rings(state)
        {
            self.fail_queue_pair(
                fabric::Error::system("watch the completion channel", cause),
                state,
            );
        }
        self.follow_up(now, state);
    }

    #[inline]
    fn follow_up(&mut self, now: Instant, state: &mut State) {
        state.counters += &mem::take(&mut self.counters);
        self.deadline = self.shared.follow_up(now, state, self.number);
        self.has_waiting = state.forwarder.has_waiting(self.number);
    }

    fn take_new_rings(&mut self, state: &mut State) -> std::io::Result<()> {
        self.return_rings();
        self.rings = state.new_rings.get_mut(self.number).and_then(Option::take);
        self.epoch = state.epoch;
        self.stalled_since = None;
        self.notification = Notification::Unarmed;
        match &self.rings {
            Some((_, receives)) if self.number == 0 => {
                self.shared.workers[0].poller.watch(Source::Completions, receives.notification_fd())
            }
            _ => Ok(()),
        }
    }

    fn return_rings(&mut self) {
        if let Some(rings) = self.rings.take() {
            self.shared.workers[self.number].poller.ignore(rings.1.notification_fd());
            self.shared.return_rings(rings);
        }
    }

    fn fail_queue_pair(&self, cause: fabric::Error, state: &mut State) {
        // Another worker may have been the first to notice.
        if self.epoch == state.epoch {
            self.shared.replace_queue_pair(state, None, Some(cause));
        }
    }

    /// Forwards one batch in each direction.
    fn turn(&mut self, now: Instant, shared: &Shared) -> fabric::Result<Turn> {
        let received = self.receive(now)?;
        // The host's stack runs inside a write to the TAP, and has often answered by its end.
        if !mem::take(&mut self.lanes_are_current) || received.datagrams > 0 {
            self.watch_lanes(self.watched_lanes)?;
            self.handle_ready(shared.workers[self.number].poller.sleep(Some(Duration::ZERO)))?;
        }
        let sent = self.transmit(now);
        if received.has_worked || sent.has_worked || self.deadline.is_some_and(|due| due <= now) {
            self.follow_up(now, &mut shared.lock());
        }
        let narrow = |count| u32::try_from(count).unwrap_or(u32::MAX);
        let datagrams = [sent.datagrams, received.datagrams].map(narrow);
        let has_more = received.has_more || sent.has_more || self.has_waiting && self.can_send();
        let end = if datagrams == [0; 2] { now } else { Instant::now() };
        Ok(Turn {
            start: now,
            end,
            datagrams,
            frames: narrow(sent.frames + received.frames),
            has_more,
        })
    }

    fn receive(&mut self, now: Instant) -> fabric::Result<Progress> {
        let Some((_, receives)) = &mut self.rings else { return Ok(Progress::default()) };
        let polled = receives.poll(flow_of)?;
        let mut datagrams = 0;
        let mut frames = 0;
        for handle in polled.wake.filter_map(|n| self.shared.workers.get(n)) {
            handle.doorbell.ring();
            // Sorting for other workers is work too, and gains as much from batches.
            datagrams = polled.completions;
        }
        let mut has_worked = polled.completions > 0;
        if has_worked && self.notification == Notification::Armed {
            self.notification = Notification::Fired;
        }
        self.counters[Counter::TxAdapterError] += polled.failed_sends;
        self.counters[Counter::RxAdapterError] += polled.failed_receives;
        self.counters[Counter::RxRingEmpty] += polled.times_empty;
        if let Some(mut batch) = receives.received() {
            frames = self.receiver.deliver(now, &mut batch, &self.shared, &mut self.counters);
            datagrams = datagrams.max(batch.completions().len());
            receives.release();
            has_worked = true;
        }
        // Flushed requests are drained before a repair, so that each is counted.
        let repair = receives.is_damaged() && polled.is_drained;
        if repair || receives.has_failed_guests() || receives.has_unused_addresses() {
            let state = &mut *self.shared.lock();
            if self.epoch == state.epoch && state.maintenance.is_none() {
                let need = match (repair, receives.has_failed_guests()) {
                    (true, _) => Maintenance::Repair,
                    (false, true) => Maintenance::CheckGuests,
                    (false, false) => Maintenance::DestroyAddresses,
                };
                state.maintenance = Some(need);
                state.start_job(Job::Maintain(need));
            }
        }
        Ok(Progress { datagrams, frames, has_worked, has_more: !polled.is_drained })
    }

    /// Reads frames straight into registered memory, and posts their datagrams.
    fn transmit(&mut self, now: Instant) -> Progress {
        let Some((sends, receives)) = &mut self.rings else { return Progress::default() };
        if receives.is_damaged() {
            self.stalled_since = None;
            return Progress::default();
        }
        let shared = &*self.shared;
        let counters = &mut self.counters;
        let budget = self.policy.budget();
        let expects_batch = self.policy.expects_batch();
        let mut frames = 0;
        let mut is_full = false;
        let was_stalled = self.stalled_since.is_some();
        while sends.staged() < POST_DATAGRAMS {
            let Some(mut space) = sends.space() else {
                is_full = true;
                break;
            };
            self.stalled_since = None;
            if self.has_waiting {
                if frames >= budget.frames {
                    break;
                }
                self.has_waiting =
                    send_waiting(now, self.epoch, self.number, &mut space, shared, counters);
            } else {
                let Some(lane) = self.lanes.next(budget, expects_batch) else { break };
                let lane = &shared.tap.lanes(self.number)[lane];
                let read = shared.tap.read(lane, &mut space.bytes()[..FRAME_BYTES]);
                self.has_tap_queue &= read != Err(Errno::BADFD);
                self.lanes.note_read(read.ok());
                let Ok(len) = read else { continue };
                let from = FrameOrigin { queue: self.number, has_waited: false };
                self.has_waiting =
                    send_frame(now, self.epoch, from, &mut space, len, shared, counters);
            }
            frames += 1;
        }
        // A frame that is dropped, or has to wait, counts as work too.
        let datagrams = sends.staged().max(frames);
        sends.flush();
        counters[Counter::TxAdapterError] += sends.take_lost();
        let has_counted = is_full && self.note_stall(now);
        let has_more = if is_full { has_counted } else { was_stalled || self.lanes.have_more() };
        Progress { datagrams, frames, has_worked: frames > 0 || has_counted, has_more }
    }

    /// Counts a full send queue, and gives it up after [`LONGEST_STALL`]. Returns whether it did
    /// either.
    #[cold]
    fn note_stall(&mut self, now: Instant) -> bool {
        match (self.stalled_since, &self.rings) {
            (None, _) => {
                self.stalled_since = Some(now);
                self.counters[Counter::TxStalls] += 1;
            }
            (Some(since), Some((sends, _))) if now - since >= LONGEST_STALL => {
                sends.abandon_sends();
                self.counters[Counter::TxQueueResets] += 1;
            }
            _ => return false,
        }
        true
    }

    fn can_send(&self) -> bool {
        self.stalled_since.is_none()
            && self.rings.as_ref().is_some_and(|rings| !rings.1.is_damaged())
    }

    fn wants_tap(&self) -> bool {
        self.has_tap_queue && self.can_send()
    }

    /// Sleeps, unless the CQ has to be armed first.
    fn sleep(&mut self, now: Instant, longest: Option<Duration>) -> fabric::Result<()> {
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
            self.lanes_are_current = true;
            return receives.arm();
        }
        // A stall stops the watch only on lanes that would end the sleep, which saves system calls.
        self.watch_lanes(self.watched_lanes & !self.lanes.readable())?;
        let stall = self.stalled_since.map(|since| LONGEST_STALL.saturating_sub(now - since));
        let handle = &self.shared.workers[self.number];
        let Some(ready) = handle
            .doorbell
            .unless_rung(|| handle.poller.sleep(stall.into_iter().chain(longest).min()))
        else {
            return Ok(());
        };
        self.lanes_are_current = true;
        self.handle_ready(ready)
    }

    fn handle_ready(&mut self, ready: Ready) -> fabric::Result<()> {
        self.lanes.start_round(ready.lanes);
        let handle = &self.shared.workers[self.number];
        if ready.timer {
            handle.doorbell.ring();
        }
        if ready.completions {
            self.notification = Notification::Fired;
        }
        if ready.device_gone { Err(fabric::Error::DeviceGone) } else { Ok(()) }
    }

    /// Watches every lane if the worker can send, and else those of `while_stalled`.
    fn watch_lanes(&mut self, while_stalled: LaneSet) -> fabric::Result<()> {
        let wanted = if self.wants_tap() { LaneSet::MAX } else { while_stalled };
        let changed = self.watched_lanes ^ wanted;
        if changed != 0 {
            let poller = &self.shared.workers[self.number].poller;
            let lanes = self.shared.tap.lanes(self.number).iter().enumerate();
            for (number, lane) in lanes.filter(|(number, _)| changed >> number & 1 == 1) {
                if wanted >> number & 1 == 1 {
                    let watched = poller.watch(Source::Lane(number), lane);
                    watched.map_err(|cause| fabric::Error::system("watch the TAP", cause))?;
                } else {
                    poller.ignore(lane);
                }
            }
            self.watched_lanes = wanted;
        }
        Ok(())
    }
}
