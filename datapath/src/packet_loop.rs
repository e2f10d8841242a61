//! When the packet thread reads, posts, polls and sleeps. What becomes of a packet is the
//! [`Node`]'s business.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fabric::QueuePair;
use offload::Coalescer;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use crate::limits::{FRAME_BYTES, RING_SIZES};
use crate::linger::{Linger, Work};
use crate::node::{Node, Reporter};
use crate::thread::Mailbox;
use crate::{Command, Counter, DropReason, Offloads, Report, Tap};

/// Datagrams are posted once so many, or so many bytes, are staged, or the TAP is empty. Long
/// chains let the peer coalesce more and acknowledge less, and two of them fit in the send ring.
const POST_DATAGRAMS: usize = 192;
const POST_BYTES: usize = 384 * 1024;
/// Frames read in one turn, so that the other direction is never starved.
const READ_BATCH: usize = 64;
/// The kernel's timer slack makes this about 50 microseconds.
const NAP: Duration = Duration::from_micros(1);
/// A send queue that stays full for longer than this is taken for dead, not for congested.
const LONGEST_STALL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq, Eq)]
enum TapState {
    Open,
    /// The send queue is full, so frames are left in the kernel's queue.
    Stalled {
        since: Instant,
    },
    /// Someone has deleted the interface.
    Gone,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Notification {
    Unarmed,
    Armed,
    /// It has fired. Consuming it costs a system call, which waits until the work is done.
    Fired,
}

pub struct PacketLoop {
    node: Node,
    queue_pair: Option<Box<QueuePair>>,
    tap: Arc<Tap>,
    tap_state: TapState,
    notification: Notification,
    coalescer: Coalescer,
    mailbox: Mailbox,
    linger: Linger,
}

impl PacketLoop {
    pub fn new(tap: Arc<Tap>, report: Reporter, mailbox: Mailbox, busy_poll: Duration) -> Self {
        Self {
            node: Node::new(Arc::clone(&tap), report),
            queue_pair: None,
            coalescer: Coalescer::new(RING_SIZES.poll_batch, tap.offloads() == Offloads::TcpAndUdp),
            tap,
            tap_state: TapState::Open,
            notification: Notification::Unarmed,
            mailbox,
            linger: Linger::new(busy_poll),
        }
    }

    pub fn run(mut self) {
        let mut was_idle = false;
        loop {
            self.mailbox.beat();
            let now = Instant::now();
            self.node.now = now;
            if self.mailbox.take_notice() {
                if self.mailbox.is_stopping() {
                    return;
                }
                while let Some(command) = self.mailbox.next() {
                    self.obey(command);
                }
            }
            if now >= self.node.next_upkeep() {
                self.node.keep_up(self.queue_pair.as_deref_mut());
            }
            let outcome = self.turn(now, was_idle).and_then(|is_idle| {
                was_idle = is_idle;
                if is_idle && self.linger.naps(now) {
                    was_idle = false;
                    std::thread::sleep(NAP);
                } else if is_idle && self.linger.stays_awake(now) {
                    std::thread::yield_now();
                } else if is_idle {
                    self.rest(now)?;
                }
                Ok(())
            });
            if let Err(cause) = outcome {
                self.give_up(cause);
            }
        }
    }

    /// Forwards one batch in each direction. Returns whether that has left nothing to do.
    fn turn(&mut self, now: Instant, was_idle: bool) -> fabric::Result<bool> {
        let Some(queue_pair) = &mut self.queue_pair else { return Ok(true) };
        let completions = queue_pair.poll(|batch| {
            self.node.deliver(batch, &mut self.coalescer);
            self.linger.worked(now, Work::Received, batch.completions().len());
        })?;
        if completions > 0 && self.notification == Notification::Armed {
            self.notification = Notification::Fired;
        }
        let is_drained = completions < RING_SIZES.poll_batch;
        if queue_pair.is_damaged() {
            // Flushed requests are drained first, so that each is counted.
            if is_drained {
                self.node.counters()[Counter::QpRepairs] += u64::from(queue_pair.repair()?);
            }
            return Ok(false);
        }
        // The first frame after a pause is usually alone; it does not wait for a second read.
        let frames = self.transmit(if was_idle && completions == 0 { 1 } else { READ_BATCH });
        Ok(is_drained && frames == 0)
    }

    /// Reads up to `limit` frames straight into registered memory, and posts their datagrams.
    fn transmit(&mut self, limit: usize) -> usize {
        let Some(queue_pair) = &mut self.queue_pair else { return 0 };
        let (mut frames, mut bytes) = (0, 0);
        while self.tap_state != TapState::Gone
            && frames < limit
            && queue_pair.staged() < POST_DATAGRAMS
            && bytes < POST_BYTES
        {
            let Some(mut space) = queue_pair.send_space() else {
                match self.tap_state {
                    TapState::Stalled { since } if self.node.now - since < LONGEST_STALL => {}
                    TapState::Stalled { .. } => queue_pair.abandon_sends(),
                    _ => {
                        self.node.counters()[Counter::TxStalls] += 1;
                        self.tap_state = TapState::Stalled { since: self.node.now };
                    }
                }
                break;
            };
            self.tap_state = TapState::Open;
            if !self.node.transmit_waiting(&mut space) {
                match self.tap.read(&mut space.bytes()[..FRAME_BYTES]) {
                    Ok(len) => {
                        self.node.transmit(&mut space, len);
                        bytes += len;
                    }
                    Err(Errno::BADFD) => self.tap_state = TapState::Gone,
                    Err(_) => break,
                }
            }
            frames += 1;
        }
        if frames > 0 {
            self.linger.worked(self.node.now, Work::Sent, queue_pair.staged());
        }
        queue_pair.flush();
        frames
    }

    /// Takes the next step towards sleep.
    fn rest(&mut self, now: Instant) -> fabric::Result<()> {
        if let Some(queue_pair) = &mut self.queue_pair
            && self.notification != Notification::Armed
        {
            if self.notification == Notification::Fired {
                queue_pair.acknowledge()?;
            }
            self.notification = Notification::Armed;
            // Arming covers only later completions, so there must be another turn first.
            return queue_pair.arm();
        }
        self.sleep(self.node.next_upkeep().saturating_duration_since(now))
    }

    fn sleep(&mut self, at_most: Duration) -> fabric::Result<()> {
        let doorbell = self.mailbox.doorbell();
        let completions = self.queue_pair.as_ref().map(|queue_pair| queue_pair.notification_fd());
        let mut sources = [doorbell, completions.unwrap_or(doorbell), self.tap.as_fd()]
            .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let watched = match (completions, self.tap_state) {
            (None, _) => 1,
            (Some(_), TapState::Stalled { .. } | TapState::Gone) => 2,
            (Some(_), TapState::Open) => 3,
        };
        // An interrupted sleep is only a short one.
        let _ = poll(&mut sources[..watched], Timespec::try_from(at_most).ok().as_ref());
        let [rang, completed, _] = sources.map(|source| source.revents());
        if !rang.is_empty() {
            self.mailbox.silence_doorbell();
        }
        if completed.intersects(PollFlags::ERR | PollFlags::HUP) {
            return Err(fabric::Error::DeviceGone);
        }
        if !completed.is_empty() {
            self.notification = Notification::Fired;
        }
        Ok(())
    }

    fn count_losses(&mut self) {
        if let Some(queue_pair) = &mut self.queue_pair {
            let losses = queue_pair.take_losses();
            self.node.counters()[DropReason::TxAdapterError] += losses.sends;
            self.node.counters()[DropReason::RxAdapterError] += losses.receives;
        }
    }

    fn give_up(&mut self, cause: fabric::Error) {
        if let Some(qpn) = self.queue_pair.as_ref().map(|queue_pair| queue_pair.qpn()) {
            self.replace_queue_pair(None);
            self.node.report(Report::QueuePairFailed(qpn, cause));
        }
    }

    fn replace_queue_pair(&mut self, queue_pair: Option<Box<QueuePair>>) {
        self.count_losses();
        self.node.lose_queue_pair();
        self.queue_pair = queue_pair;
        self.notification = Notification::Unarmed;
    }

    fn obey(&mut self, command: Command) {
        let (node, queue_pair) = (&mut self.node, self.queue_pair.as_deref_mut());
        match command {
            Command::SetQueuePair(queue_pair) => self.replace_queue_pair(queue_pair),
            Command::SetLink(Some(link)) => node.start_link(link, queue_pair),
            Command::SetLink(None) => node.end_link(),
            Command::SetHost(host) => node.set_host(host),
            Command::Attach(mgid, mlid) => node.attach(mgid, mlid, queue_pair),
            Command::Detach(mgid, mlid) => node.detach(mgid, mlid, queue_pair),
            Command::GroupRoute(mgid, vector) => node.route_group(mgid, vector, queue_pair),
            Command::ForgetGroup(mgid) => node.forget_group(mgid),
            Command::Path(peer, outcome) => node.route_peer(peer, outcome, queue_pair),
            Command::RefreshPaths => node.refresh_paths(),
            Command::ExpectGuests(guests) => node.expect_guests(guests),
            Command::CheckQueuePair => queue_pair.into_iter().for_each(QueuePair::note_error),
            Command::Observe(observer) => node.observe(observer),
            Command::Neighbours(reply) => reply(node.neighbours()),
            Command::Stats(reply) => {
                self.count_losses();
                reply(self.node.stats());
            }
        }
    }
}
