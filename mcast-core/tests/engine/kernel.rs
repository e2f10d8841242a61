//! A model of the newer kernels' MAD layer, which limits an agent's unanswered SA requests.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use wire::sa::{Mad, Message};

/// Linux's receive queue of 512, over 32.
const PLACES: usize = 16;

#[derive(Default)]
pub struct Kernel {
    /// The transactions on the wire, and when each times out.
    open: Vec<(u64, Instant)>,
    backlog: VecDeque<(Mad, Duration)>,
}

impl Kernel {
    pub fn send(&mut self, mad: Mad, timeout: Duration) {
        self.backlog.push_back((mad, timeout));
    }

    /// The next request that has a place, and its time-out, which starts now.
    pub fn transmit(&mut self, now: Instant) -> Option<(Mad, Duration)> {
        self.open.retain(|(_, end)| *end > now);
        if self.open.len() == PLACES {
            return None;
        }
        let (mad, timeout) = self.backlog.pop_front()?;
        self.open.push((tid(&mad), now + timeout));
        Some((mad, timeout))
    }

    /// Frees a request's place. Returns whether it was still open, so that the reply is passed on.
    pub fn receive(&mut self, now: Instant, reply: &[u8]) -> bool {
        let tid = tid(reply);
        self.open.extract_if(.., |(open, _)| *open == tid).any(|(_, end)| end >= now)
    }

    /// When a time-out will make room for a request that waits.
    pub fn next_place(&self) -> Option<Instant> {
        self.open.iter().map(|(_, end)| *end).min().filter(|_| !self.backlog.is_empty())
    }
}

fn tid(mad: &[u8]) -> u64 {
    Message::parse(mad).expect("a well-formed MAD").header.tid & 0xffff_ffff
}
