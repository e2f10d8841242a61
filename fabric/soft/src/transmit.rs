//! From the send queue to the switch.

use fabric::raw::{CompletionStatus, QpState, SendRequest};
use wire::{AddressVector, QKey};

use crate::device::Device;
use crate::hca::Hca;
use crate::qp::{Burst, Egress, Qp, datagram_len};
use crate::signal::Wakeups;
use crate::support::lock;
use crate::{Counter, dma};

/// `IBV_WC_LOC_QP_OP_ERR`.
const OPERATION_ERROR: CompletionStatus = CompletionStatus::Other(2);

/// Carries out every send that is waiting. Their bytes and addresses are read only now.
pub(crate) fn send_waiting(qp: &Qp, device: &Device, wakeups: &mut Wakeups) {
    let mut egress = lock(&qp.egress);
    let Ok(state) = device.read() else { return };
    let keys = {
        let mut queues = lock(&qp.queues);
        if queues.context.state != QpState::Rts {
            return;
        }
        egress.batch.clear();
        egress.batch.extend(&queues.sends);
        queues.sending = true;
        (queues.context.pkey_index, queues.context.qkey)
    };

    let hca = &state.switch.hcas[device.index];
    let find_fault = |(index, send)| Some((index, fault(qp, hca, &egress, send)?));
    let failure = egress.batch.iter().enumerate().find_map(find_fault);
    let sound = &egress.batch[..failure.map_or(egress.batch.len(), |(index, _)| index)];
    let destination = |send: &SendRequest| (send.address, send.qpn, send.qkey);
    for sends in sound.chunk_by(|one, next| destination(one) == destination(next)) {
        if let Some(vector) = egress.address(sends[0].address) {
            let burst = burst(qp, hca, keys, vector, sends);
            state.switch.transmit(device.index, burst, wakeups);
        }
    }

    qp.update(wakeups, |queues| {
        sound.iter().for_each(|_| queues.end_send(CompletionStatus::Success));
        if let Some((_, status)) = failure {
            queues.end_send(status);
        }
        queues.sending = false;
        queues.flush();
    });
}

fn fault(qp: &Qp, hca: &Hca, egress: &Egress, send: &SendRequest) -> Option<CompletionStatus> {
    let registers = &hca.registers;
    if datagram_len(send) > hca.mtu() {
        registers.counters.add(Counter::TxOverMtu, 1);
        Some(CompletionStatus::LengthError)
    } else if !send.parts.iter().all(|&part| dma::covers(&qp.memory, part)) {
        registers.counters.add(Counter::TxBadLkey, 1);
        Some(CompletionStatus::ProtectionError)
    } else if egress.address(send.address).is_none() || registers.fail_sends.take(1) > 0 {
        Some(OPERATION_ERROR)
    } else {
        None
    }
}

fn burst<'a>(
    qp: &'a Qp,
    hca: &Hca,
    (pkey_index, own_qkey): (u16, QKey),
    vector: &AddressVector,
    sends: &'a [SendRequest],
) -> Burst<'a> {
    let SendRequest { qpn, qkey, .. } = sends[0];
    Burst {
        slid: hca.info.lid,
        sgid: hca.info.gid,
        source_qpn: qp.qpn,
        dlid: vector.dlid,
        route: vector.global,
        qpn,
        pkey: hca.pkey(pkey_index),
        qkey: if qkey.is_controlled() { own_qkey } else { qkey },
        memory: &qp.memory,
        sends,
    }
}
