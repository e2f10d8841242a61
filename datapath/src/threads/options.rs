//! What can be chosen about an interface's threads and rings.

use std::ops::RangeInclusive;
use std::time::Duration;

use fabric::raw::{QpHints, QueueSizes};
use fabric::{Port, QueueOptions, QueuePair, RingSizes};

use crate::limits::RING_SIZES;

/// The threads that move an interface's packets, and the rings that they share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PacketOptions {
    /// How many threads move packets.
    pub workers: usize,
    /// The processor of each worker. A shorter list is used again from its start.
    pub cpus: Vec<usize>,
    /// The workers' nice value, where the process may take it.
    pub nice: Option<i8>,
    /// The longest that a worker stays awake for a packet that it expects. `None` goes by how
    /// fast the processor is.
    pub busy_poll: Option<Duration>,
    /// Whether a worker lets batches build up under load, unless `busy_poll` is zero.
    pub naps: bool,
    /// Whether a TCP acknowledgement is left out when the next one says more.
    pub drops_superseded_acks: bool,
    /// The receive buffers, which all workers share. `None` fits the locked memory.
    pub rx_buffers: Option<u32>,
    /// The datagrams that each worker may have in the send queue. `None` fits the locked memory.
    pub tx_buffers: Option<u32>,
}

impl Default for PacketOptions {
    fn default() -> Self {
        Self {
            workers: 1,
            cpus: Vec::new(),
            nice: None,
            busy_poll: None,
            naps: true,
            drops_superseded_acks: true,
            rx_buffers: None,
            tx_buffers: None,
        }
    }
}

impl PacketOptions {
    /// The values that `workers` may have.
    pub const WORKERS: RangeInclusive<usize> = 1..=32;
    /// The values that `rx_buffers` may have. The least holds two super-packets.
    pub const RX_BUFFERS: RangeInclusive<u32> = 64..=16_384;
    /// The values that `tx_buffers` may have. The least holds two of the most finely cut ones.
    pub const TX_BUFFERS: RangeInclusive<u32> = 256..=16_384;

    /// Makes a queue pair for these workers, with rings no longer than the adapter has. While the
    /// limit on locked memory refuses it, the rings whose size was left open are halved.
    pub fn create_queue_pair(&self, port: &dyn Port) -> fabric::Result<QueuePair> {
        let mut halvings = 0;
        let mut longest = u32::MAX;
        loop {
            let options = self.queue_options(halvings, longest);
            let error = match QueuePair::new(port, &options) {
                Ok(queue_pair) => return Ok(queue_pair),
                Err(error) => error,
            };
            match error {
                fabric::Error::LockedMemory { .. } => halvings += 1,
                fabric::Error::QueueTooLong { most } => longest = longest.min(most),
                _ => {}
            }
            if self.queue_options(halvings, longest).rings.queues == options.rings.queues {
                return Err(error);
            }
        }
    }

    pub(super) fn cpu_of(&self, worker: usize) -> Option<usize> {
        self.cpus.iter().copied().cycle().nth(worker)
    }

    /// The workers share one send queue, which holds at most `longest` requests.
    fn queue_options(&self, halvings: u32, longest: u32) -> QueueOptions {
        let size = |chosen: Option<u32>, usual: u32, most: u32, allowed: RangeInclusive<u32>| {
            chosen.unwrap_or(usual >> halvings).min(most).clamp(*allowed.start(), *allowed.end())
        };
        let usual = RING_SIZES.queues;
        let workers = u32::try_from(self.workers).unwrap_or(u32::MAX);
        let send = size(self.tx_buffers, usual.send, longest / workers.max(1), Self::TX_BUFFERS);
        let receive = size(self.rx_buffers, usual.receive, longest, Self::RX_BUFFERS);
        let send_bytes = RING_SIZES.send_bytes / usual.send as usize * send as usize;
        let queues = QueueSizes { send, receive };
        QueueOptions {
            rings: RingSizes { queues, send_bytes, ..RING_SIZES },
            workers: self.workers,
            // The first worker is the one that the CQ's interrupt wakes.
            hints: QpHints { cpu: self.cpu_of(0), block_own_multicast: true },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_rings_of_no_chosen_size_shrink_and_only_so_far() {
        let sizes = |options: &PacketOptions, halvings| {
            let QueueSizes { send, receive } =
                options.queue_options(halvings, u32::MAX).rings.queues;
            (send, receive)
        };
        let open = PacketOptions::default();
        assert_eq!([0, 1, 9].map(|n| sizes(&open, n)), [(512, 1024), (256, 512), (256, 64)]);
        assert_eq!(sizes(&PacketOptions { rx_buffers: Some(4096), ..open }, 3), (256, 4096));
    }

    #[test]
    fn the_workers_share_what_a_connectx_3_can_queue() {
        let (rx_buffers, tx_buffers) = (Some(16_384), Some(16_384));
        let sizes = [1, 32].map(|workers| {
            let options = PacketOptions { workers, rx_buffers, tx_buffers, ..Default::default() };
            let QueueSizes { send, receive } = options.queue_options(0, 16_351).rings.queues;
            (send, receive)
        });
        assert_eq!(sizes, [(16_351, 16_351), (510, 16_351)]);
    }

    #[test]
    fn workers_take_the_processors_in_turn_and_the_interrupt_follows_the_first() {
        let options = PacketOptions { cpus: vec![5, 7], ..PacketOptions::default() };
        assert_eq!([0, 1, 2].map(|worker| options.cpu_of(worker)), [5, 7, 5].map(Some));
        assert_eq!(options.queue_options(0, u32::MAX).hints.cpu, Some(5));
    }
}
