//! Frames that cannot be sent yet, kept as the TAP gave them so that they can be tried again.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use wire::{Mac, Mgid};

use crate::Counter;
use crate::forwarder::deadlines::Deadlines;
use crate::limits::{self, Pool, Priority};

const LONGEST_WAIT: Duration = Duration::from_secs(3);

/// What a frame waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Awaited {
    /// A forgotten peer's answer to our search.
    Peer(Mac),
    /// The SA's path to a peer, and the address handle for it.
    Path(Mac),
    /// The SA's answer to a join, and the address handle for the group.
    Group(Mgid),
    /// The QP of a guest that the frame names.
    QueuePair(Mac),
}

impl Awaited {
    fn drop_reason(self) -> Counter {
        match self {
            Self::Peer(_) => Counter::TxUnknownPeer,
            Self::Path(_) => Counter::TxNoPath,
            Self::Group(_) => Counter::TxNoGroup,
            Self::QueuePair(_) => Counter::TxNoGuestQp,
        }
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct Frame {
    /// The TAP queue that it came from. It leaves by the same one, so that its flow keeps its order.
    pub queue: usize,
    pub pool: Pool,
    pub bytes: Vec<u8>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Usage {
    frames: usize,
    bytes: usize,
}

#[derive(Debug, Default)]
pub struct Waiting {
    held: HashMap<Awaited, Vec<Frame>>,
    expiries: Deadlines<Awaited>,
    /// The frames that can be tried again, by their TAP queue.
    ready: Vec<VecDeque<Frame>>,
    /// The totals of `held` and `ready` for each pool.
    usage: [Usage; Pool::COUNT],
}

impl Waiting {
    pub fn len(&self) -> usize {
        self.usage.iter().map(|usage| usage.frames).sum()
    }

    /// Keeps a copy of `bytes` until [`Waiting::release`].
    pub fn hold(
        &mut self,
        now: Instant,
        awaited: Awaited,
        queue: usize,
        pool: Pool,
        bytes: &[u8],
    ) -> Result<(), Counter> {
        let most = match pool.priority {
            Priority::Multicast => limits::WAITING_PER_GROUP,
            Priority::Ordinary => limits::WAITING_PER_DESTINATION,
            Priority::Essential => limits::WAITING_ESSENTIALS_PER_DESTINATION,
        };
        if self.held.get(&awaited).is_some_and(|frames| frames.len() >= most) {
            return Err(Counter::TxBacklogFull);
        }
        self.reserve(pool, bytes.len())?;
        let frames = self.held.entry(awaited).or_default();
        if frames.is_empty() {
            self.expiries.set(awaited, now + LONGEST_WAIT);
        }
        frames.push(Frame { queue, pool, bytes: bytes.to_vec() });
        Ok(())
    }

    /// Queues an ARP or neighbour discovery frame, to be sent ahead of what the TAP has.
    pub fn send(&mut self, bytes: Vec<u8>) -> Result<(), Counter> {
        let pool = Pool { priority: Priority::Essential, is_for_guests: false };
        self.push_back(Frame { queue: 0, pool, bytes })
    }

    /// Puts a frame behind those that are ready, so that it does not overtake them.
    pub fn push_back(&mut self, frame: Frame) -> Result<(), Counter> {
        self.reserve(frame.pool, frame.bytes.len())?;
        self.make_ready(frame);
        Ok(())
    }

    /// Puts a frame ahead of those that are ready, as a fragment needs in order to keep its
    /// packet's place.
    pub fn push_front(&mut self, frame: Frame) -> Result<(), Counter> {
        self.reserve(frame.pool, frame.bytes.len())?;
        self.ready_queue(frame.queue).push_front(frame);
        Ok(())
    }

    fn make_ready(&mut self, frame: Frame) {
        self.ready_queue(frame.queue).push_back(frame);
    }

    fn ready_queue(&mut self, queue: usize) -> &mut VecDeque<Frame> {
        self.ready.resize_with(self.ready.len().max(queue + 1), VecDeque::new);
        &mut self.ready[queue]
    }

    fn reserve(&mut self, pool: Pool, bytes: usize) -> Result<(), Counter> {
        let usage = &mut self.usage[pool.index()];
        if usage.frames >= limits::WAITING_FRAMES || usage.bytes + bytes > limits::WAITING_BYTES {
            return Err(Counter::TxBacklogFull);
        }
        usage.frames += 1;
        usage.bytes += bytes;
        Ok(())
    }

    fn free(&mut self, frame: &Frame) {
        let usage = &mut self.usage[frame.pool.index()];
        usage.frames -= 1;
        usage.bytes -= frame.bytes.len();
    }

    /// Makes the frames ready to be tried again, whether or not there is a route now. They go
    /// first, because they are older than the ready frames of their flow.
    pub fn release(&mut self, awaited: Awaited) {
        self.expiries.remove(awaited);
        for frame in self.held.remove(&awaited).into_iter().flatten().rev() {
            self.ready_queue(frame.queue).push_front(frame);
        }
    }

    pub fn release_all(&mut self) {
        self.expiries = Deadlines::default();
        std::mem::take(&mut self.held)
            .into_values()
            .flatten()
            .for_each(|frame| self.make_ready(frame));
    }

    #[inline]
    pub fn has_ready(&self, queue: usize) -> bool {
        self.ready.get(queue).is_some_and(|frames| !frames.is_empty())
    }

    #[inline]
    pub fn next_ready(&mut self, queue: usize) -> Option<Frame> {
        self.ready.get_mut(queue)?.pop_front().inspect(|frame| self.free(frame))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.expiries.next()
    }

    /// Drops the frames of a destination that took too long, and says why and how many.
    pub fn poll(&mut self, now: Instant) -> Option<(Counter, u64)> {
        let awaited = self.expiries.pop_due(now)?;
        let frames = self.held.remove(&awaited)?;
        frames.iter().for_each(|frame| self.free(frame));
        Some((awaited.drop_reason(), frames.len() as u64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::{self, at};
    use crate::limits::Priority::{Essential, Ordinary};

    fn hold(waiting: &mut Waiting, peer: u8, priority: Priority, bytes: &[u8]) -> bool {
        let pool = Pool { priority, is_for_guests: false };
        waiting.hold(at(0), Awaited::Path(Mac([peer; 6])), 0, pool, bytes).is_ok()
    }

    #[test]
    fn frames_leave_in_order_and_the_newest_are_dropped() {
        let mut waiting = Waiting::default();
        assert_eq!((0..100).filter(|&n| hold(&mut waiting, 1, Ordinary, &[n])).count(), 64);
        assert_eq!(waiting.next_ready(0), None);
        waiting.release(Awaited::Path(Mac([1; 6])));
        assert!(std::iter::from_fn(|| waiting.next_ready(0)).flat_map(|f| f.bytes).eq(0..64));
        assert_eq!((waiting.len(), waiting.next_deadline()), (0, None));
    }

    #[test]
    fn bytes_are_bounded_and_come_back_when_frames_expire() {
        let (mut waiting, frame) = (Waiting::default(), vec![0; 65_536]);
        assert_eq!(
            (0..=255).filter(|&peer| hold(&mut waiting, peer, Ordinary, &frame)).count(),
            64
        );
        let drops = clock::run(&mut waiting, 10_000, Waiting::next_deadline, Waiting::poll);
        assert_eq!(drops, [(3000, (Counter::TxNoPath, 1)); 64]);
        assert_eq!((waiting.len(), waiting.usage.map(|usage| usage.bytes)), (0, [0; Pool::COUNT]));
    }

    #[test]
    fn an_essential_frame_finds_room_however_much_else_waits() {
        let mut waiting = Waiting::default();
        for peer in 0..=255 {
            while hold(&mut waiting, peer, Ordinary, &[0]) {}
        }
        assert_eq!(waiting.len(), limits::WAITING_FRAMES);
        assert!(hold(&mut waiting, 0, Essential, &[0]) && waiting.send(vec![0]).is_ok());
    }
}
