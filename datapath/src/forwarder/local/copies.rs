//! Gives a multicast packet to some stations and not to others, as one unicast frame for each.
//!
//! The copies are written by the forwarder's timers, which get only a part of a worker's time.

use std::collections::VecDeque;
use std::time::Instant;

use offload::VnetHeader;
use translate::{ethernet, ip};
use wire::Mac;

use crate::packets::{PACKET_START, frame_head};
use crate::{Counter, limits};

/// The frame in which a broadcast or multicast `packet` can go to one station's own MAC.
pub fn frame(offloads: VnetHeader, header: ethernet::Header, packet: &[u8]) -> Vec<u8> {
    let mut frame = [&frame_head(offloads, header), packet].concat();
    if header.ether_type == ethernet::IPV4 {
        ip::confine_broadcast(&mut frame[PACKET_START..]);
    }
    frame
}

#[derive(Debug)]
struct Pending {
    since: Instant,
    frame: Vec<u8>,
    receivers: Vec<Mac>,
}

#[derive(Debug, Default)]
pub struct Copies {
    pending: VecDeque<Pending>,
    count: usize,
    bytes: usize,
}

impl Copies {
    /// Queues `frame`, whose destination is replaced by each of `receivers` in turn.
    pub fn push(
        &mut self,
        now: Instant,
        frame: Vec<u8>,
        receivers: Vec<Mac>,
    ) -> Result<(), Counter> {
        if self.count + receivers.len() > limits::WAITING_COPIES
            || self.bytes + frame.len() > limits::WAITING_BYTES
        {
            return Err(Counter::RxCopiesFull);
        }
        if !receivers.is_empty() {
            self.count += receivers.len();
            self.bytes += frame.len();
            self.pending.push_back(Pending { since: now, frame, receivers });
        }
        Ok(())
    }

    #[inline]
    pub fn next_deadline(&self) -> Option<Instant> {
        self.pending.front().map(|pending| pending.since)
    }

    pub fn pop(&mut self) -> Option<Vec<u8>> {
        let Pending { frame, receivers, .. } = self.pending.front_mut()?;
        let Mac(receiver) = receivers.pop()?;
        let mut copy = frame.clone();
        copy[VnetHeader::LEN..][..receiver.len()].copy_from_slice(&receiver);
        self.count -= 1;
        if receivers.is_empty() {
            self.bytes -= copy.len();
            self.pending.pop_front();
        }
        Some(copy)
    }
}
