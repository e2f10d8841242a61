//! The rings are tested under loom, on an adapter that does only what the test tells it to.

mod adapter;
mod guests;
mod loopback;
mod one_thread;
mod workers;

use wire::{AddressVector, PKey, QKey, Qpn};

use self::adapter::Adapter;
use crate::raw::{QpHints, QueueSizes};
use crate::{Address, Keys, QpControl, QueueOptions, QueuePair, RingSizes, SendRing};

const SIZES: RingSizes = RingSizes {
    queues: QueueSizes { send: 40, receive: 4 },
    poll_batch: 4,
    send_bytes: 32 * 1024,
    space_bytes: 4096,
    space_datagrams: 4,
};
const OTHER_PARTITION: Keys = Keys { pkey: PKey(0x8001), pkey_index: 1, qkey: QKey(7) };

/// Runs `test` once for each order of its threads' steps, up to three preemptions.
fn model(test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.max_branches = 1_000_000;
    builder.preemption_bound = Some(3);
    builder.check(test);
}

fn open(adapter: &Adapter, workers: usize) -> QueuePair {
    QueuePair::new(adapter, &QueueOptions { rings: SIZES, workers, hints: QpHints::default() })
        .unwrap()
}

fn address(control: &mut QpControl) -> Address {
    control.create_address(&AddressVector::default(), Qpn(9)).unwrap()
}

/// Stages `len` bytes of `fill`, and returns whether there was room.
fn stage(ring: &mut SendRing, to: &Address, fill: u8, len: usize) -> bool {
    let Some(mut space) = ring.space() else { return false };
    space.bytes().fill(fill);
    space.send(to, [0..len, 0..0], false);
    true
}
