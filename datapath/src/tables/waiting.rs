//! Frames that cannot be sent yet, kept as the TAP gave them so that they can be tried again.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use foldhash::HashMap;
use wire::{Mac, Mgid};

use crate::{Counters, DropReason, limits};

const PATIENCE: Duration = Duration::from_secs(3);

/// What a frame waits for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Awaited {
    /// A forgotten peer's answer to our search.
    Peer(Mac),
    /// The SA's path to a peer.
    Path(Mac),
    /// The SA's answer to a join.
    Group(Mgid),
}

impl Awaited {
    fn drop_reason(self) -> DropReason {
        match self {
            Self::Peer(_) => DropReason::TxUnknownPeer,
            Self::Path(_) => DropReason::TxNoPath,
            Self::Group(_) => DropReason::TxNoGroup,
        }
    }
}

#[derive(Debug)]
struct Queue {
    since: Instant,
    frames: Vec<Vec<u8>>,
}

#[derive(Debug, Default)]
pub struct Waiting {
    queues: HashMap<Awaited, Queue>,
    ready: VecDeque<Vec<u8>>,
    /// Totals of `queues` and `ready`.
    frames: usize,
    bytes: usize,
}

impl Waiting {
    pub fn len(&self) -> usize {
        self.frames
    }

    /// Keeps a copy of `frame` until [`Waiting::release`].
    pub fn hold(&mut self, now: Instant, awaited: Awaited, frame: &[u8]) -> Result<(), DropReason> {
        let queued = self.queues.get(&awaited).map_or(0, |queue| queue.frames.len());
        if queued >= limits::WAITING_PER_DESTINATION {
            return Err(DropReason::TxBacklogFull);
        }
        self.make_room(frame.len())?;
        let queue = self.queues.entry(awaited).or_insert(Queue { since: now, frames: Vec::new() });
        queue.frames.push(frame.to_vec());
        Ok(())
    }

    /// Queues `frame` to be sent ahead of what the TAP has.
    pub fn send(&mut self, frame: Vec<u8>) -> Result<(), DropReason> {
        self.make_room(frame.len())?;
        self.ready.push_back(frame);
        Ok(())
    }

    fn make_room(&mut self, bytes: usize) -> Result<(), DropReason> {
        if self.frames >= limits::WAITING_FRAMES || self.bytes + bytes > limits::WAITING_BYTES {
            return Err(DropReason::TxBacklogFull);
        }
        self.frames += 1;
        self.bytes += bytes;
        Ok(())
    }

    /// Has the frames tried again, whether the news was good or bad.
    pub fn release(&mut self, awaited: Awaited) {
        if let Some(queue) = self.queues.remove(&awaited) {
            self.ready.extend(queue.frames);
        }
    }

    pub fn release_all(&mut self) {
        self.ready.extend(self.queues.drain().flat_map(|(_, queue)| queue.frames));
    }

    #[inline]
    pub fn next_ready(&mut self) -> Option<Vec<u8>> {
        let frame = self.ready.pop_front()?;
        self.frames -= 1;
        self.bytes -= frame.len();
        Some(frame)
    }

    pub fn expire(&mut self, now: Instant, counters: &mut Counters) {
        for (awaited, queue) in self.queues.extract_if(|_, queue| now - queue.since >= PATIENCE) {
            counters[awaited.drop_reason()] += queue.frames.len() as u64;
            self.frames -= queue.frames.len();
            self.bytes -= queue.frames.iter().map(Vec::len).sum::<usize>();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn path(peer: u8) -> Awaited {
        Awaited::Path(Mac([2, 0, 0, 0, 0, peer]))
    }

    #[test]
    fn frames_leave_in_order_and_the_newest_are_dropped() {
        let (mut waiting, now) = (Waiting::default(), Instant::now());
        let held = (0..100).filter(|&number| waiting.hold(now, path(1), &[number]).is_ok());
        assert_eq!(held.count(), limits::WAITING_PER_DESTINATION);
        assert_eq!(waiting.next_ready(), None);
        waiting.release(path(1));
        assert!(std::iter::from_fn(|| waiting.next_ready()).flatten().eq(0..64));
    }

    #[test]
    fn bytes_are_bounded_and_come_back_when_frames_expire() {
        let (mut waiting, now) = (Waiting::default(), Instant::now());
        let held = (0..=255).filter(|&peer| waiting.hold(now, path(peer), &[0; 65_536]).is_ok());
        assert_eq!(held.count(), 64);
        let mut counters = Counters::default();
        waiting.expire(now + PATIENCE, &mut counters);
        assert_eq!((counters[DropReason::TxNoPath], waiting.frames, waiting.bytes), (64, 0, 0));
    }
}
