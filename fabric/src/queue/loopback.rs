//! Sends a few datagrams from a spare QP to itself, to see what the adapter does to their checksums.
//!
//! On a QP of their own they cannot mix with traffic, and a refusal or an error harms nothing.

use std::io::ErrorKind;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use wire::{AddressVector, Grh, QKey};

use super::options::narrow;
use crate::memory::Region;
use crate::raw::{
    Completion, CompletionStatus, QueueSizes, RawQueuePair, ReceiveRequest, SendRequest, Span,
    Transition,
};
use crate::{Error, Result};

/// No link has this key, so a datagram that strays to another port reaches no interface there.
const QKEY: QKey = QKey(0x6373_756d);
/// The room for one datagram, to send or to receive.
const SLOT: usize = 512;
/// A datagram to the adapter's own port takes microseconds.
const TIMEOUT: Duration = Duration::from_millis(100);
const PAUSE: Duration = Duration::from_micros(200);

/// A QP that is used once. Its memory holds the receive buffers, and then the sends.
pub(super) struct LoopbackQp {
    raw: RawQueuePair,
    memory: Arc<Region>,
    count: usize,
}

impl LoopbackQp {
    /// Makes room for `count` datagrams, unless `create` gives no QP.
    pub fn new(
        count: usize,
        create: impl FnOnce(Arc<Region>, QueueSizes) -> Option<RawQueuePair>,
    ) -> Option<Self> {
        let memory = Arc::new(Region::new(2 * count * SLOT).ok()?);
        let sizes = QueueSizes { send: narrow(count), receive: narrow(count) };
        Some(Self { raw: create(Arc::clone(&memory), sizes)?, memory, count })
    }

    /// Returns those of `datagrams` that came back in time, as they arrived.
    pub fn run(
        mut self,
        own_port: &AddressVector,
        pkey_index: u16,
        datagrams: &[[&[u8]; 2]],
    ) -> Result<Vec<Vec<u8>>> {
        let address = self.raw.control.create_address(own_port)?;
        let qpn = self.raw.control.qpn();
        let mut buffers = Vec::new();
        let mut sends = Vec::new();
        for (id, &parts) in (0..).zip(datagrams) {
            let buffer = Span { offset: narrow(buffers.len() * SLOT), len: narrow(SLOT) };
            let parts = self.store(self.count + sends.len(), parts)?;
            buffers.push(ReceiveRequest { id, buffer });
            let id = u64::MAX;
            let qkey = QKEY;
            let signalled = false;
            let needs_checksum = true;
            sends.push(SendRequest { id, parts, address, qpn, qkey, signalled, needs_checksum });
        }
        self.raw.control.modify(Transition::Init { pkey_index, qkey: QKEY })?;
        // SAFETY: a buffer is read only after its completion, and is not posted again.
        unsafe { self.raw.receives.post_receive(&buffers) }.map_err(|error| error.cause)?;
        self.raw.control.modify(Transition::Rtr)?;
        self.raw.control.modify(Transition::Rts)?;
        // SAFETY: nothing writes to the memory from here on, but the adapter to the buffers.
        unsafe { self.raw.sends.post_send(&sends) }.map_err(|error| error.cause)?;
        self.collect(own_port, &buffers)
    }

    fn store(&mut self, slot: usize, parts: [&[u8]; 2]) -> Result<[Span; 2]> {
        let bytes = parts.concat();
        let start = slot * SLOT;
        let to =
            self.memory.pointer(start..start + SLOT).filter(|_| Grh::LEN + bytes.len() <= SLOT);
        let to = to.ok_or_else(|| Error::system("store a datagram", ErrorKind::InvalidInput))?;
        // SAFETY: the slot lies in the region and is long enough, and nothing is posted yet.
        unsafe { to.as_ptr().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        let [first, second] = parts.map(|part| narrow(part.len()));
        let offset = narrow(start);
        Ok([Span { offset, len: first }, Span { offset: offset + first, len: second }])
    }

    fn collect(
        &mut self,
        own_port: &AddressVector,
        buffers: &[ReceiveRequest],
    ) -> Result<Vec<Vec<u8>>> {
        let deadline = Instant::now() + TIMEOUT;
        let mut arrived = Vec::new();
        let mut completion = [Completion::default()];
        while arrived.len() < buffers.len() {
            // The clock is read first, so that a thread that was held up still looks once more.
            let is_late = Instant::now() >= deadline;
            match self.raw.receives.poll(&mut completion)? {
                0 if is_late => break,
                0 => thread::sleep(PAUSE),
                _ => match self.read(own_port, buffers, &completion[0]) {
                    Some(datagram) => arrived.push(datagram),
                    None => break,
                },
            }
        }
        Ok(arrived)
    }

    /// The datagram of a completion, unless that is an error or comes from someone else.
    fn read(
        &self,
        own_port: &AddressVector,
        buffers: &[ReceiveRequest],
        completion: &Completion,
    ) -> Option<Vec<u8>> {
        let is_ours = completion.status == CompletionStatus::Success
            && (completion.source_lid, completion.source_qpn)
                == (own_port.dlid, self.raw.control.qpn());
        let buffer = buffers.iter().find(|request| is_ours && request.id == completion.id)?.buffer;
        let used = Span { len: completion.len.min(buffer.len), ..buffer }.range();
        let start = self.memory.pointer(used.clone())?;
        // SAFETY: the range lies in a buffer that the adapter has given back.
        let bytes = unsafe { std::slice::from_raw_parts(start.as_ptr(), used.len()) };
        Some(bytes.get(Grh::LEN..)?.to_vec())
    }
}
