//! Sends a few datagrams from a spare QP to itself, to see what the adapter does to their checksums.
//!
//! On a QP of their own they cannot mix with traffic, and a refusal or an error harms nothing.

use std::io::ErrorKind;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use wire::{AddressVector, Grh, Lid, QKey, Qpn};

use super::{Keys, QueueOptions, QueuePair, ReceiveRing, RingSizes};
use crate::Error;
use crate::memory::Region;
use crate::raw::{QpHints, QueueSizes, RawQueuePair};

/// No link has this key, so a datagram that strays to another port reaches no interface there.
const QKEY: QKey = QKey(0x6373_756d);
const LONGEST_DATAGRAM: usize = 512;
/// About the smallest rings that there can be. They hold 16 datagrams at once.
const RINGS: RingSizes = RingSizes {
    queues: QueueSizes { send: 64, receive: 16 },
    poll_batch: 16,
    send_bytes: 20 * 1024,
    space_bytes: LONGEST_DATAGRAM,
    space_datagrams: 1,
};
/// A datagram to the adapter's own port takes microseconds.
const TIMEOUT: Duration = Duration::from_millis(100);
const PAUSE: Duration = Duration::from_micros(200);

/// Returns those of `datagrams` that came back in time, as they arrived. Gives `None` if `create`
/// makes no QP, or they cannot all be sent.
pub(super) fn send_to_self(
    create: impl FnOnce(Arc<Region>, QueueSizes) -> Option<RawQueuePair>,
    own_port: &AddressVector,
    keys: Keys,
    datagrams: &[[&[u8]; 2]],
) -> Option<Vec<Vec<u8>>> {
    let unsupported = || Error::system("make a spare QP", ErrorKind::Unsupported);
    let create = |memory, sizes| create(memory, sizes).ok_or_else(unsupported);
    let options = QueueOptions { rings: RINGS, workers: 1, hints: QpHints::default() };
    let mut spare = QueuePair::around(create, &options, LONGEST_DATAGRAM, false).ok()?;
    spare.control.set_keys(Keys { qkey: QKEY, ..keys }).ok()?;
    let qpn = spare.control.qpn();
    let address = spare.control.create_address(own_port, qpn).ok()?;

    let (sends, receives) = &mut spare.rings[0];
    for parts in datagrams {
        let bytes = parts.concat();
        let mut space = sends.space()?;
        space.bytes().get_mut(..bytes.len())?.copy_from_slice(&bytes);
        space.send(&address, [0..parts[0].len(), parts[0].len()..bytes.len()], true);
    }
    sends.flush();
    if sends.take_lost() > 0 {
        return None;
    }
    collect(receives, (own_port.dlid, qpn), datagrams.len())
}

/// Waits for `count` datagrams from `sender`, until the time is up or the QP fails.
fn collect(receives: &mut ReceiveRing, sender: (Lid, Qpn), count: usize) -> Option<Vec<Vec<u8>>> {
    let deadline = Instant::now() + TIMEOUT;
    let mut arrived = Vec::new();
    loop {
        // The clock is read first, so that a thread that was held up still looks once more.
        let is_late = Instant::now() >= deadline;
        receives.poll(|_| 0).ok()?;
        if let Some(batch) = receives.received() {
            for (index, completion) in batch.completions().iter().enumerate() {
                if (completion.source_lid, completion.source_qpn) == sender {
                    arrived.push(batch.bytes(index).get(Grh::LEN..)?.to_vec());
                }
            }
        }
        if arrived.len() >= count || is_late || receives.is_damaged() {
            return Some(arrived);
        }
        thread::sleep(PAUSE);
    }
}
