//! From the cable to the receive queue.

use std::sync::Arc;

use fabric::memory::Region;
use fabric::raw::{Completion, CompletionStatus, SendRequest, Span};
use wire::{Grh, PKey, Qpn};

use super::burst::{Burst, datagram_len, pkeys_match};
use super::context::QpContext;
use super::queues::Queues;
use super::shared::Qp;
use crate::counters::Counters;
use crate::signal::Wakeups;
use crate::support::lock;
use crate::{Counter, dma};

/// The BTH, DETH and invariant CRC, which a GRH's payload length includes.
const TRANSPORT_OVERHEAD: usize = 12 + 8 + 4;

impl Qp {
    /// Copies a burst into the oldest buffers of `qpn`, which is this QP or one of its SRQ. The
    /// program may poll and post meanwhile.
    pub fn deliver(
        &self,
        qpn: Qpn,
        pkeys: &[PKey],
        counters: &Counters,
        burst: Burst,
        wakeups: &mut Wakeups,
    ) {
        let mut buffers = lock(&self.ingress);
        let srq_memory = {
            let queues = &mut *lock(&self.queues);
            let srq = queues.srq.as_ref().filter(|_| qpn != self.qpn);
            let (context, posted) = match srq {
                Some(srq) => (srq.qps.get(&qpn).unwrap_or(&QpContext::RESET), &srq.buffers),
                None => (&queues.context, &queues.buffers),
            };
            if let Some(reason) = refusal(context, pkeys, &burst) {
                return counters.add(reason, burst.sends.len());
            }
            buffers.clear();
            buffers.extend(posted.iter().take(burst.sends.len()).map(|next| next.buffer));
            queues.receiving = true;
            srq.map(|srq| Arc::clone(&srq.memory))
        };

        let memory = srq_memory.as_ref().unwrap_or(&self.memory);
        let mut filled = 0;
        let outcome = burst.sends.iter().zip(&*buffers).try_for_each(|(send, &buffer)| {
            fill(memory, buffer, &burst, send).map(|()| filled += 1)
        });
        counters.add(Counter::RxPackets, filled);
        let left = burst.sends.len() - filled;
        match outcome {
            Ok(()) => counters.add(Counter::RxNoBuffer, left),
            Err((reason, _)) => {
                counters.add(reason, 1);
                counters.add(Counter::RxQpNotReady, left - 1);
            }
        }

        let end_receive = |queues: &mut Queues, completion| match &mut queues.srq {
            Some(srq) if qpn != self.qpn => {
                srq.end_receive(Completion { qpn, ..completion }, &mut queues.cq)
            }
            _ => queues.end_receive(completion),
        };
        self.update(wakeups, |queues| {
            for send in &burst.sends[..filled] {
                end_receive(queues, arrival(&burst, send));
            }
            if let Err((_, status)) = outcome {
                end_receive(queues, Completion { status, ..Completion::default() });
            }
            queues.receiving = false;
            queues.flush();
        });
    }
}

fn fill(
    memory: &Region,
    buffer: Span,
    burst: &Burst,
    send: &SendRequest,
) -> Result<(), (Counter, CompletionStatus)> {
    let len = datagram_len(send);
    if (buffer.len as usize) < Grh::LEN + len {
        return Err((Counter::RxShortBuffer, CompletionStatus::LengthError));
    }
    if !dma::covers(memory, buffer) {
        return Err((Counter::RxBadLkey, CompletionStatus::ProtectionError));
    }
    // Without a GRH these bytes are undefined. Junk exposes a program that reads them.
    let header = burst.route.map_or([0xff; Grh::LEN], |route| {
        let payload_len =
            u16::try_from(TRANSPORT_OVERHEAD + len.next_multiple_of(4)).unwrap_or(u16::MAX);
        Grh { sgid: burst.sgid, route, payload_len }.to_bytes()
    });
    dma::write(memory, buffer.offset as usize, &header);
    let mut offset = buffer.offset as usize + Grh::LEN;
    for part in send.parts {
        dma::copy(burst.memory, part, memory, offset);
        offset += part.len as usize;
    }
    Ok(())
}

fn refusal(qp: &QpContext, pkeys: &[PKey], burst: &Burst) -> Option<Counter> {
    let pkey = pkeys.get(usize::from(qp.pkey_index)).copied().unwrap_or_default();
    if !qp.can_receive() {
        Some(Counter::RxQpNotReady)
    } else if !pkeys_match(pkey, burst.pkey) {
        Some(Counter::RxBadPkey)
    } else if burst.qkey != qp.qkey {
        Some(Counter::RxBadQkey)
    } else {
        None
    }
}

fn arrival(burst: &Burst, send: &SendRequest) -> Completion {
    Completion {
        len: u32::try_from(Grh::LEN + datagram_len(send)).unwrap_or(u32::MAX),
        source_qpn: burst.source_qpn,
        source_lid: burst.slid,
        has_grh: burst.route.is_some(),
        ..Completion::default()
    }
}
