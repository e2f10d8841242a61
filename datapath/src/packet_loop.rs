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
use crate::node::{Node, Reporter};
use crate::thread::Mailbox;
use crate::{Command, Counter, DropReason, Offloads, Report, Tap};

/// Datagrams are posted once this many are staged, or the TAP is empty.
const POST_BATCH: usize = 32;
/// Frames read in one turn, so that the other direction is never starved.
const READ_BATCH: usize = 64;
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
    busy_poll: Duration,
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
            busy_poll,
        }
    }

    pub fn run(mut self) {
        let mut last_work = Instant::now();
        let mut just_woke = false;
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
            let outcome = self.turn(std::mem::take(&mut just_woke)).and_then(|worked| {
                if worked {
                    last_work = now;
                } else if now - last_work >= self.busy_poll {
                    just_woke = self.rest(now)?;
                }
                Ok(())
            });
            if let Err(cause) = outcome {
                self.give_up(cause);
            }
        }
    }

    /// Forwards one batch in each direction. Returns whether there was anything to do.
    fn turn(&mut self, just_woke: bool) -> fabric::Result<bool> {
        let Some(queue_pair) = &mut self.queue_pair else { return Ok(false) };
        let completions = queue_pair.poll(|batch| self.node.deliver(batch, &mut self.coalescer))?;
        if queue_pair.is_damaged() {
            // Flushed requests are drained first, so that each is counted.
            if completions < RING_SIZES.poll_batch {
                self.node.counters()[Counter::QpRepairs] += u64::from(queue_pair.repair()?);
            }
            return Ok(true);
        }
        // The first frame after a sleep is usually alone; it does not wait for a second read.
        let frames = self.transmit(if just_woke { 1 } else { READ_BATCH });
        Ok(completions + frames > 0)
    }

    /// Reads up to `limit` frames straight into registered memory, and posts their datagrams.
    fn transmit(&mut self, limit: usize) -> usize {
        let Some(queue_pair) = &mut self.queue_pair else { return 0 };
        let mut frames = 0;
        while self.tap_state != TapState::Gone && frames < limit && queue_pair.staged() < POST_BATCH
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
                    Ok(len) => self.node.transmit(&mut space, len),
                    Err(Errno::BADFD) => self.tap_state = TapState::Gone,
                    Err(_) => break,
                }
            }
            frames += 1;
        }
        queue_pair.flush();
        frames
    }

    /// Takes the next step towards sleep. Returns whether it slept.
    fn rest(&mut self, now: Instant) -> fabric::Result<bool> {
        if let Some(queue_pair) = &mut self.queue_pair
            && self.notification != Notification::Armed
        {
            if self.notification == Notification::Fired {
                queue_pair.acknowledge()?;
            }
            queue_pair.arm()?;
            self.notification = Notification::Armed;
            // Arming covers only later completions, so there must be another turn first.
            return Ok(false);
        }
        self.sleep(self.node.next_upkeep().saturating_duration_since(now))?;
        Ok(true)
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
