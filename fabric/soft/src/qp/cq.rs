//! A completion queue.

use std::collections::VecDeque;
use std::mem;

use fabric::raw::Completion;
use wire::Qpn;

use crate::Provider;

/// The queue entries that polling a completion frees.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Frees {
    Nothing,
    Sends(u32),
    Receive,
    SrqEntry,
}

pub(crate) struct Cq {
    entries: VecDeque<(Completion, Frees)>,
    size: usize,
    provider: Provider,
    pub has_failed: bool,
    pub is_armed: bool,
    is_notification_due: bool,
}

impl Cq {
    pub fn new(size: usize, provider: Provider) -> Self {
        let entries = VecDeque::with_capacity(size);
        Self {
            entries,
            size,
            provider,
            has_failed: false,
            is_armed: false,
            is_notification_due: false,
        }
    }

    /// A completion that finds no room fails the CQ.
    pub fn push(&mut self, completion: Completion, frees: Frees) {
        self.has_failed |= self.entries.len() == self.size;
        if !self.has_failed {
            self.entries.push_back((completion, frees));
            self.is_notification_due |= mem::take(&mut self.is_armed);
        }
    }

    pub fn take(&mut self, most: usize) -> impl Iterator<Item = (Completion, Frees)> {
        self.entries.drain(..most.min(self.entries.len()))
    }

    /// Does what the provider does when a QP is reset or destroyed. Returns how many entries of the
    /// SRQ that frees.
    pub fn clean(&mut self, qpn: Qpn) -> u32 {
        let mut freed = 0;
        self.entries.retain_mut(|(completion, frees)| {
            if completion.qpn != qpn {
                return true;
            }
            freed += u32::from(mem::replace(frees, Frees::Nothing) == Frees::SrqEntry);
            self.provider == Provider::Rdmavt
        });
        freed
    }

    pub fn take_notification(&mut self) -> bool {
        mem::take(&mut self.is_notification_due)
    }
}
