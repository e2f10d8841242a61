//! The lines that wait for the log's thread.

use std::collections::VecDeque;
use std::io::Write;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// This holds about 8,000 lines.
const MOST_BYTES: usize = 1 << 20;

enum Item {
    Line(Vec<u8>),
    /// The number of lines that were dropped at this place.
    Gap(u64),
}

struct State {
    items: VecDeque<Item>,
    bytes: usize,
    is_writing: bool,
    lost: u64,
}

/// A bounded queue of lines, whose lock is never held during a write.
pub struct Queue {
    state: Mutex<State>,
    changed: Condvar,
}

impl Queue {
    pub const fn new() -> Self {
        let state = State { items: VecDeque::new(), bytes: 0, is_writing: false, lost: 0 };
        Self { state: Mutex::new(state), changed: Condvar::new() }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Queues a line or counts it as lost, and never waits for the reader.
    pub fn push(&self, line: &[u8]) {
        let mut state = self.lock();
        if state.bytes + line.len() <= MOST_BYTES {
            state.bytes += line.len();
            state.items.push_back(Item::Line(line.into()));
        } else {
            state.lost += 1;
            match state.items.back_mut() {
                Some(Item::Gap(lines)) => *lines += 1,
                _ => state.items.push_back(Item::Gap(1)),
            }
        }
        self.changed.notify_all();
    }

    /// Waits for the next line and writes it. `notice` gives the line that stands for a gap.
    pub fn write_next(&self, out: &mut impl Write, notice: impl Fn(u64) -> String) {
        let state = self.changed.wait_while(self.lock(), |state| state.items.is_empty());
        let mut state = state.unwrap_or_else(PoisonError::into_inner);
        let item = state.items.pop_front();
        state.is_writing = true;
        drop(state);
        let (bytes, is_lost) = match item {
            Some(Item::Line(line)) => (line.len(), out.write_all(&line).is_err()),
            Some(Item::Gap(lines)) => {
                out.write_all(notice(lines).as_bytes()).ok();
                (0, false)
            }
            None => (0, false),
        };
        let mut state = self.lock();
        state.bytes -= bytes;
        state.lost += u64::from(is_lost);
        state.is_writing = false;
        self.changed.notify_all();
    }

    pub fn await_empty(&self, timeout: Duration) {
        let is_busy = |state: &mut State| state.is_writing || !state.items.is_empty();
        drop(self.changed.wait_timeout_while(self.lock(), timeout, is_busy));
    }

    pub fn lost(&self) -> u64 {
        self.lock().lost
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_beyond_the_bound_are_counted_and_their_place_is_marked() {
        let (queue, mut out) = (Queue::new(), Vec::new());
        let mut write = || queue.write_next(&mut out, |lines| format!("[{lines} lost]"));
        (0..5).for_each(|_| queue.push(&vec![b' '; MOST_BYTES / 2]));
        write();
        queue.push(b"later");
        (0..3).for_each(|_| write());
        assert_eq!(out.trim_ascii_start(), b"[3 lost]later");
        assert_eq!(queue.lost(), 3);

        queue.push(b"refused");
        queue.write_next(&mut &mut [0_u8; 0][..], |_| String::new());
        assert_eq!(queue.lost(), 4);
    }
}
