//! The CPU time of each stage between the two TAPs, and what follows for many workers.
//!
//! One thread takes super-packets through the rings of four workers. The software fabric holds
//! each chain until it has been posted, so that its copy, which an adapter would make, is timed
//! apart from the posting.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use datapath::RING_SIZES;
use etherparse::PacketBuilder;
use fabric::raw::QpHints;
use fabric::{Address, Fabric, Keys, QueueOptions, QueuePair, SendSpace};
use fabric_soft::{Adapter, AdapterConfig, Subnet};
use offload::{Coalescer, Segmenter, VnetHeader};
use wire::{AddressVector, Grh, PKey, QKey, ipoib};

use crate::report::quantile;

const WORKERS: usize = 4;
const SUPER_PACKETS: u16 = 8000;
const TCP_IPV4_HEADERS: usize = 40;
const LARGEST_PAYLOAD: usize = 65_535 - TCP_IPV4_HEADERS;
const PACKET_START: usize = Grh::LEN + ipoib::HEADER_LEN;

/// Seconds for each gigabyte of payload.
pub struct Stages {
    pub segment: f64,
    pub post: f64,
    pub copy: f64,
    pub poll: f64,
    pub coalesce: f64,
}

impl Stages {
    pub fn measure(mtu: usize) -> Result<Self> {
        let subnet = Subnet::default();
        let adapters = [(); 2].map(|()| subnet.add_adapter(AdapterConfig::default()));
        let mut sender = open(&adapters[0])?;
        let receiver = open(&adapters[1])?;
        let vector = AddressVector { dlid: adapters[1].info().lid, ..AddressVector::default() };
        let address = sender.control.create_address(&vector, receiver.control.qpn())?;
        let mut senders = sender.rings;
        let mut receivers = receiver.rings;

        let segment_size = mtu - TCP_IPV4_HEADERS;
        let payload = vec![7; LARGEST_PAYLOAD / segment_size * segment_size];
        let offloads = VnetHeader {
            gso_type: VnetHeader::GSO_TCPV4,
            gso_size: segment_size.try_into()?,
            ..VnetHeader::default()
        };
        let mut coalescer = Coalescer::new(RING_SIZES.poll_batch, false);
        let mut rounds = Vec::new();
        for port in 0..SUPER_PACKETS {
            let [mut segment, mut post, mut copy, mut poll, mut coalesce] = [Duration::ZERO; 5];
            let (sends, completions) = &mut senders[usize::from(port) % WORKERS];
            let mut space = sends.space().context("the send ring is full")?;
            let builder = PacketBuilder::ipv4([10, 0, 0, 1], [10, 0, 0, 2], 64).tcp(port, 1, 0, 1);
            builder.write(&mut space.bytes(), &payload)?;
            let len = TCP_IPV4_HEADERS + payload.len();
            timed(&mut segment, || stage_segments(&mut space, &offloads, len, &address))?;
            adapters[0].hold_sends();
            timed(&mut post, || sends.flush());
            timed(&mut copy, || adapters[0].release_sends());
            timed(&mut post, || completions.poll(flow_hash))?;

            // The first worker sorts the datagrams, and the one whose flow it is takes them.
            let mut woken = timed(&mut poll, || receivers[0].1.poll(flow_hash))?.wake;
            let worker = woken.next().unwrap_or(0);
            let ring = &mut receivers[worker].1;
            if worker != 0 {
                timed(&mut poll, || ring.poll(flow_hash))?;
            }
            let batch = ring.received().context("the software fabric delivered nothing")?;
            timed(&mut coalesce, || {
                coalescer.clear();
                for index in 0..batch.completions().len() {
                    coalescer.push(index, 0, &batch.bytes(index)[PACKET_START..], false);
                }
            });
            timed(&mut poll, || ring.release());
            rounds.push([segment, post, copy, poll, coalesce]);
        }
        // The median leaves out the rounds in which the thread lost its core.
        let [segment, post, copy, poll, coalesce] = std::array::from_fn(|stage| {
            let seconds: Vec<_> = rounds.iter().map(|round| round[stage].as_secs_f64()).collect();
            quantile(&seconds, 0.5) / (payload.len() as f64 / 1e9)
        });
        Ok(Self { segment, post, copy, poll, coalesce })
    }

    /// The part of `total`, both ends' seconds for a gigabyte, that workers must do in turn.
    pub fn serial_share(&self, total: f64) -> f64 {
        (self.post + self.poll) / (total - self.copy)
    }

    /// Amdahl's law for one host, which does half of the work, in Gbit/s.
    pub fn projection(&self, total: f64, cores: u32) -> f64 {
        let one_core = 16.0 / (total - self.copy);
        let serial = self.serial_share(total);
        one_core / (serial + (1.0 - serial) / f64::from(cores))
    }
}

fn open(adapter: &Adapter) -> Result<QueuePair> {
    let options = QueueOptions { rings: RING_SIZES, workers: WORKERS, hints: QpHints::default() };
    let port = adapter.host().open(&adapter.name().device, 1)?;
    let mut queue_pair = QueuePair::new(&*port, &options)?;
    queue_pair.control.set_keys(Keys { pkey: PKey::DEFAULT, pkey_index: 0, qkey: QKey(1) })?;
    Ok(queue_pair)
}

fn flow_hash(buffer: &[u8]) -> usize {
    offload::flow_hash(&buffer[PACKET_START..])
}

fn timed<T>(total: &mut Duration, stage: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let outcome = stage();
    *total += start.elapsed();
    outcome
}

/// Stages the segments of the super-packet in the first `len` bytes of `space`.
fn stage_segments(
    space: &mut SendSpace<'_>,
    offloads: &VnetHeader,
    len: usize,
    to: &Address,
) -> Result<()> {
    const STRIDE: usize = ipoib::HEADER_LEN + TCP_IPV4_HEADERS;
    let (packet, headers) = space.bytes().split_at_mut(len);
    let segments = Segmenter::new(offloads, packet)?;
    let headers = headers.chunks_exact_mut(STRIDE).enumerate();
    let payloads: Vec<_> = headers
        .map_while(|(index, out)| segments.write_header(index, &mut out[ipoib::HEADER_LEN..]))
        .collect();
    for (header, payload) in (len..).step_by(STRIDE).zip(payloads) {
        space.send(to, [header..header + STRIDE, payload], false);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::Stages;

    #[test]
    fn a_projection_leaves_out_the_copy_and_is_bound_by_the_serial_share() {
        let stages = Stages { segment: 0.0, post: 0.125, copy: 0.5, poll: 0.125, coalesce: 0.0 };
        assert_eq!(stages.serial_share(1.5), 0.25);
        assert_eq!([1, 3].map(|cores| stages.projection(1.5, cores)), [16.0, 32.0]);
    }
}
