//! The one place that every datagram passes, to be counted and shown to observers.

use std::ops::Range;

use fabric::SendSpace;
use wire::LinkAddr;

use super::router::Target;
use crate::{Counter, Counters, Datagram, Observer};

#[derive(Default)]
pub struct Ledger {
    pub counters: Counters,
    pub observers: Vec<Observer>,
}

impl Ledger {
    #[inline]
    pub fn send(
        &mut self,
        space: &mut SendSpace<'_>,
        from: LinkAddr,
        to: &Target<'_>,
        parts: [Range<usize>; 2],
    ) {
        self.counters[Counter::TxPackets] += 1;
        self.counters[Counter::TxBytes] += (parts[0].len() + parts[1].len()) as u64;
        if !self.observers.is_empty() {
            let bytes = &*space.bytes();
            let parts = parts.clone().map(|part| &bytes[part]);
            self.show(&Datagram { outbound: true, source: from, destination: to.remote, parts });
        }
        space.send(to.address, parts);
    }

    /// `ends` gives the source and the destination, and is called only for an observer.
    #[inline]
    pub fn receive(&mut self, datagram: &[u8], ends: impl FnOnce() -> (LinkAddr, LinkAddr)) {
        self.counters[Counter::RxPackets] += 1;
        self.counters[Counter::RxBytes] += datagram.len() as u64;
        if !self.observers.is_empty() {
            let (source, destination) = ends();
            self.show(&Datagram { outbound: false, source, destination, parts: [datagram, &[]] });
        }
    }

    #[cold]
    fn show(&mut self, datagram: &Datagram<'_>) {
        self.observers.retain_mut(|observer| observer(Some(datagram)));
    }

    pub fn dismiss_finished_observers(&mut self) {
        self.observers.retain_mut(|observer| observer(None));
    }
}
