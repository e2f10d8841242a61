//! The QP's state machine, and the ways back from its errors.

use fabric::Event;
use fabric::raw::CompletionStatus::{Flushed, LengthError, ProtectionError, Success};
use fabric::raw::{QpState, SendRequest, Transition};
use wire::{Grh, PKey};

use super::{assert_reaches, pair};
use crate::Side::{A, B};
use crate::rig::{counted, open};
use crate::scratch_qp::OUTSIDE_MEMORY;
use crate::{Endpoint, Fault, Rig};

const INIT: Transition = Transition::Init { pkey_index: 0, qkey: Endpoint::QKEY };
const RESUME: Transition = Transition::Resume { qkey: Endpoint::QKEY };
/// Each step, and the state that it reaches.
const LADDER: [(Transition, QpState); 5] = [
    (Transition::Reset, QpState::Reset),
    (INIT, QpState::Init),
    (Transition::Rtr, QpState::Rtr),
    (Transition::Rts, QpState::Rts),
    (Transition::Error, QpState::Error),
];

pub fn only_legal_transitions_are_taken(rig: &dyn Rig) {
    let mut a = Endpoint::new(open(rig, A));
    assert_eq!(a.qp.state().unwrap(), QpState::Reset);
    let legal: [&[Transition]; 5] = [
        &[Transition::Reset, INIT],
        &[Transition::Reset, INIT, Transition::Rtr, Transition::Error],
        &[Transition::Reset, Transition::Rts, Transition::Error],
        &[Transition::Reset, RESUME, Transition::Error],
        &[Transition::Reset, Transition::Error],
    ];
    for (rung, (_, from)) in LADDER.into_iter().enumerate() {
        for (transition, to) in LADDER.into_iter().chain([(RESUME, QpState::Rts)]) {
            LADDER[..=rung].iter().for_each(|(step, _)| a.qp.modify(*step).unwrap());
            let allowed = legal[rung].contains(&transition);
            assert_eq!(a.qp.modify(transition).is_ok(), allowed, "{transition:?} from {from:?}");
            assert_eq!(a.qp.state().unwrap(), if allowed { to } else { from });
        }
    }
    a.qp.modify(Transition::Reset).unwrap();
    let pkey_index = a.info().pkeys.len().try_into().unwrap();
    assert!(a.qp.modify(Transition::Init { pkey_index, qkey: Endpoint::QKEY }).is_err());
}

pub fn each_state_takes_only_its_requests(rig: &dyn Rig) {
    let (mut a, mut b) = (Endpoint::ready(rig, A), Endpoint::new(open(rig, B)));
    let request = b.request(a.address(), b"early");
    assert_eq!(b.post_buffers(1, 100).unwrap_err().posted, 0);
    assert_eq!(b.post(&[request]).unwrap_err().posted, 0);

    b.qp.modify(INIT).unwrap();
    b.listen(1);
    assert_eq!(b.post(&[request]).unwrap_err().posted, 0);
    counted(rig, B, "rx_qp_not_ready", || a.send(b.address(), b"in INIT"));

    b.qp.modify(Transition::Rtr).unwrap();
    assert_eq!(b.post(&[request]).unwrap_err().posted, 0);
    a.send(b.address(), b"in RTR");
    assert_eq!(b.payload(), b"in RTR");
}

pub fn error_flushes_and_reset_discards(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    b.listen(2);
    b.qp.modify(Transition::Error).unwrap();
    assert_eq!(b.statuses(), [Flushed; 2]);
    b.listen(1);
    b.send_quietly(a.address(), b"flushed, though unsignalled");
    if rig.maps_queues() {
        assert_eq!(b.statuses(), [Flushed]);
    } else {
        assert_eq!(b.statuses(), [Flushed; 2]);
    }
    assert_eq!(b.port.next_event(), None);

    b.start(PKey::DEFAULT);
    b.listen(2);
    counted(rig, B, "rx_packets", || a.send(b.address(), b"never polled"));
    b.start(PKey::DEFAULT);
    assert!(b.poll().is_none());
    counted(rig, B, "rx_no_buffer", || a.send(b.address(), b"no buffer is left"));
    assert_reaches(&mut a, &mut b);
}

pub fn failed_send_stops_only_sending(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    let good = a.request(b.address(), b"good");
    let bad = SendRequest { parts: [good.parts[0], OUTSIDE_MEMORY], signalled: false, ..good };
    b.listen(1);
    counted(rig, A, "tx_bad_lkey", || a.post(&[good, bad, good]).unwrap());
    assert_eq!(a.statuses(), [Success, ProtectionError, Flushed]);
    assert_eq!(b.payload(), b"good");
    assert_eq!(a.qp.state().unwrap(), QpState::SendError);
    assert_eq!(a.complete(good), Flushed);
    assert_reaches(&mut b, &mut a);

    a.qp.modify(RESUME).unwrap();
    assert_reaches(&mut a, &mut b);
    assert_eq!(a.port.next_event(), None);
}

pub fn bad_receive_buffer_fails_the_qp(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    b.post_buffers(3, Grh::LEN + 4).unwrap();
    a.send(b.address(), b"fits");
    counted(rig, B, "rx_short_buffer", || a.send(b.address(), b"burst"));
    assert_eq!(b.statuses(), [Success, LengthError, Flushed]);
    assert_eq!(b.qp.state().unwrap(), QpState::Error);

    b.start(PKey::DEFAULT);
    b.post_spans(&[OUTSIDE_MEMORY]).unwrap();
    counted(rig, B, "rx_bad_lkey", || a.send(b.address(), b"stray"));
    assert_eq!(b.statuses(), [ProtectionError]);
    assert_eq!(b.qp.state().unwrap(), QpState::Error);
}

pub fn fatal_error_is_survived_through_reset(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    let address = b.address();
    let request = b.request(a.address(), b"by the old address handle");
    b.listen(2);
    rig.apply(Fault::FailQps(B));
    assert_eq!(b.events_until(Event::QpFatal(address.1)).len(), 1);
    assert_eq!(b.statuses(), [Flushed; 2]);
    assert!(b.qp.modify(RESUME).is_err());

    b.start(PKey::DEFAULT);
    assert_eq!(b.address(), address);
    a.listen(1);
    assert_eq!(b.complete(request), Success);
    assert_eq!(a.payload(), b"by the old address handle");
}
