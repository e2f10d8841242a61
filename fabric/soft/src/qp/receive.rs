//! From the cable to the receive queue.

use fabric::raw::{Completion, CompletionStatus, SendRequest, Span};
use wire::{Grh, PKey};

use super::burst::{Burst, datagram_len, pkeys_match};
use super::queues::Queues;
use super::shared::Qp;
use crate::counters::Counters;
use crate::signal::Wakeups;
use crate::support::lock;
use crate::{Counter, dma};

/// The BTH, DETH and invariant CRC, which a GRH's payload length includes.
const TRANSPORT_OVERHEAD: usize = 12 + 8 + 4;

impl Qp {
    /// Copies a burst into the oldest buffers. The program may poll and post meanwhile.
    pub fn deliver(
        &self,
        pkeys: &[PKey],
        counters: &Counters,
        burst: Burst,
        wakeups: &mut Wakeups,
    ) {
        let mut buffers = lock(&self.ingress);
        {
            let mut queues = lock(&self.queues);
            if let Some(reason) = refusal(&queues, pkeys, &burst) {
                return counters.add(reason, burst.sends.len());
            }
            buffers.clear();
            buffers.extend(queues.buffers.iter().take(burst.sends.len()).map(|next| next.buffer));
            queues.receiving = true;
        }

        let mut filled = 0;
        let outcome =
            burst.sends.iter().zip(&*buffers).try_for_each(|(send, &buffer)| {
                self.fill(buffer, &burst, send).map(|()| filled += 1)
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

        self.update(wakeups, |queues| {
            for send in &burst.sends[..filled] {
                queues.end_receive(arrival(&burst, send));
            }
            if let Err((_, status)) = outcome {
                queues.end_receive(Completion { status, ..Completion::default() });
            }
            queues.receiving = false;
            queues.flush();
        });
    }

    fn fill(
        &self,
        buffer: Span,
        burst: &Burst,
        send: &SendRequest,
    ) -> Result<(), (Counter, CompletionStatus)> {
        let len = datagram_len(send);
        if (buffer.len as usize) < Grh::LEN + len {
            return Err((Counter::RxShortBuffer, CompletionStatus::LengthError));
        }
        if !dma::covers(&self.memory, buffer) {
            return Err((Counter::RxBadLkey, CompletionStatus::ProtectionError));
        }
        // Without a GRH these bytes are undefined. Junk exposes a program that reads them.
        let header = burst.route.map_or([0xff; Grh::LEN], |route| {
            let payload_len =
                u16::try_from(TRANSPORT_OVERHEAD + len.next_multiple_of(4)).unwrap_or(u16::MAX);
            Grh { sgid: burst.sgid, route, payload_len }.to_bytes()
        });
        dma::write(&self.memory, buffer.offset as usize, &header);
        let mut offset = buffer.offset as usize + Grh::LEN;
        for part in send.parts {
            dma::copy(burst.memory, part, &self.memory, offset);
            offset += part.len as usize;
        }
        Ok(())
    }
}

fn refusal(queues: &Queues, pkeys: &[PKey], burst: &Burst) -> Option<Counter> {
    let pkey = pkeys.get(usize::from(queues.pkey_index)).copied().unwrap_or_default();
    if !queues.can_receive() {
        Some(Counter::RxQpNotReady)
    } else if !pkeys_match(pkey, burst.pkey) {
        Some(Counter::RxBadPkey)
    } else if burst.qkey != queues.qkey {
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
