//! From the send queue to the switch.

use fabric::raw::{AddressId, CompletionStatus, QpState, SendRequest};
use wire::{AddressVector, QKey};

use super::Qp;
use crate::hca::Hca;
use crate::host::Device;
use crate::signal::Wakeups;
use crate::switch::{Burst, datagram_len};
use crate::{Counter, dma, lock};

/// `IBV_WC_LOC_QP_OP_ERR`.
const OPERATION_ERROR: CompletionStatus = CompletionStatus::Other(2);

/// What only the sending side of a QP needs.
pub(super) struct Egress {
    addresses: Vec<Option<AddressVector>>,
    vacant: Vec<AddressId>,
    /// A copy of the send queue, to work through without holding it.
    batch: Vec<SendRequest>,
}

impl Egress {
    pub fn new(queue_size: usize) -> Self {
        Self { addresses: Vec::new(), vacant: Vec::new(), batch: Vec::with_capacity(queue_size) }
    }

    pub fn address(&self, id: AddressId) -> Option<&AddressVector> {
        self.addresses.get(id.0 as usize)?.as_ref()
    }

    pub fn address_count(&self) -> usize {
        self.addresses.len() - self.vacant.len()
    }

    pub fn add_address(&mut self, vector: AddressVector) -> AddressId {
        let id = self.vacant.pop().unwrap_or_else(|| {
            self.addresses.push(None);
            AddressId(self.addresses.len() as u32 - 1)
        });
        self.addresses[id.0 as usize] = Some(vector);
        id
    }

    /// Returns whether it existed.
    pub fn remove_address(&mut self, id: AddressId) -> bool {
        let removed = self.addresses.get_mut(id.0 as usize).and_then(Option::take);
        removed.inspect(|_| self.vacant.push(id)).is_some()
    }
}

impl Qp {
    /// Carries out every send that is waiting. Their bytes and addresses are read only now.
    pub fn send_waiting(&self, device: &Device, wakeups: &mut Wakeups) {
        let mut egress = lock(&self.egress);
        let Ok(state) = device.read() else { return };
        let keys = {
            let mut queues = lock(&self.queues);
            if queues.state != QpState::Rts {
                return;
            }
            egress.batch.clear();
            egress.batch.extend(&queues.sends);
            queues.sending = true;
            (queues.pkey_index, queues.qkey)
        };

        let hca = &state.switch.hcas[device.index];
        let fault = |(index, send)| Some((index, self.fault(hca, &egress, send)?));
        let failure = egress.batch.iter().enumerate().find_map(fault);
        let sound = &egress.batch[..failure.map_or(egress.batch.len(), |(index, _)| index)];
        let destination = |send: &SendRequest| (send.address, send.qpn, send.qkey);
        for sends in sound.chunk_by(|one, next| destination(one) == destination(next)) {
            if let Some(vector) = egress.address(sends[0].address) {
                let burst = self.burst(hca, keys, vector, sends);
                state.switch.transmit(device.index, burst, wakeups);
            }
        }

        self.update(wakeups, |queues| {
            sound.iter().for_each(|_| queues.end_send(CompletionStatus::Success));
            if let Some((_, status)) = failure {
                queues.end_send(status);
            }
            queues.sending = false;
            queues.flush();
        });
    }

    fn fault(&self, hca: &Hca, egress: &Egress, send: &SendRequest) -> Option<CompletionStatus> {
        let registers = &hca.registers;
        if datagram_len(send) > hca.mtu() {
            registers.counters.add(Counter::TxOverMtu, 1);
            Some(CompletionStatus::LengthError)
        } else if !send.parts.iter().all(|&part| dma::covers(&self.memory, part)) {
            registers.counters.add(Counter::TxBadLkey, 1);
            Some(CompletionStatus::ProtectionError)
        } else if egress.address(send.address).is_none() || registers.fail_sends.take(1) > 0 {
            Some(OPERATION_ERROR)
        } else {
            None
        }
    }

    fn burst<'a>(
        &'a self,
        hca: &Hca,
        (pkey_index, own_qkey): (u16, QKey),
        vector: &AddressVector,
        sends: &'a [SendRequest],
    ) -> Burst<'a> {
        let SendRequest { qpn, qkey, .. } = sends[0];
        Burst {
            slid: hca.info.lid,
            sgid: hca.info.gid,
            source_qpn: self.qpn,
            dlid: vector.dlid,
            route: vector.global,
            qpn,
            pkey: hca.pkey(pkey_index),
            qkey: if qkey.is_controlled() { own_qkey } else { qkey },
            memory: &self.memory,
            sends,
        }
    }
}
