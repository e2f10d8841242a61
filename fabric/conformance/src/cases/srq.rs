//! Shared receive queues, and the QPs that only receive into one.

use fabric::raw::CompletionStatus::{LengthError, Success};
use fabric::raw::{QpState, RawQp, RawSrq, SendRequest, Transition};
use fabric::{Error, Event};
use wire::{AddressVector, Grh, PKey, QKey, Qpn};

use super::{assert_reaches, pair};
use crate::Side::B;
use crate::rig::counted;
use crate::{Endpoint, Fault, JUMBO, Rig};

const BUFFER: usize = 100;

/// A sender on side A, and on side B a host with an SRQ and two QPs in RTR.
struct Scene<'a> {
    rig: &'a dyn Rig,
    a: Endpoint,
    b: Endpoint,
    srq: RawSrq,
    guests: Vec<Box<dyn RawQp>>,
    to_b: AddressVector,
}

impl<'a> Scene<'a> {
    fn new(rig: &'a dyn Rig, buffers: u32) -> (Self, [Qpn; 2]) {
        let (a, mut b) = pair(rig);
        let mut srq = b.create_srq(Endpoint::DEPTH).unwrap();
        b.post_to_srq(&mut srq, buffers, BUFFER).unwrap();
        let guests: Vec<_> = (0..2).map(|_| srq.control.create_qp().unwrap()).collect();
        let qpns = [guests[0].qpn(), guests[1].qpn()];
        let mut scene = Self { rig, to_b: b.address().0, a, b, srq, guests };
        (0..2).for_each(|guest| scene.start(guest, PKey::DEFAULT, Endpoint::QKEY));
        (scene, qpns)
    }

    fn start(&mut self, guest: usize, pkey: PKey, qkey: QKey) {
        let (pkey_index, _) = self.b.info().find_pkey(pkey).unwrap();
        for transition in
            [Transition::Reset, Transition::Init { pkey_index, qkey }, Transition::Rtr]
        {
            self.guests[guest].modify(transition).unwrap();
        }
    }

    /// Sends a datagram, and waits until side B has counted it as `counter`.
    #[track_caller]
    fn send(&mut self, qpn: Qpn, counter: &str) {
        counted(self.rig, B, counter, || self.a.send((self.to_b, qpn), &qpn.0.to_be_bytes()));
    }

    /// The CQ holds exactly one datagram for each of `qpns`, in this order.
    #[track_caller]
    fn assert_received(&mut self, qpns: &[Qpn]) {
        for qpn in qpns {
            let (completion, buffer) = self.b.receive();
            assert_eq!((completion.qpn, completion.source_qpn), (*qpn, self.a.qp.qpn()));
            assert_eq!(buffer[Grh::LEN..], qpn.0.to_be_bytes());
        }
        assert!(self.b.poll().is_none());
    }
}

pub fn srq_serves_its_qps_and_each_completion_names_one(rig: &dyn Rig) {
    let (mut scene, [one, two]) = Scene::new(rig, 3);
    scene.b.listen(1);
    let qpns = [two, scene.b.qp.qpn(), one, two];
    qpns.iter().for_each(|&qpn| scene.send(qpn, "rx_packets"));
    scene.assert_received(&qpns);
    scene.send(one, "rx_no_buffer");
}

pub fn srq_and_receive_queue_lend_each_other_nothing(rig: &dyn Rig) {
    let (mut scene, [guest, _]) = Scene::new(rig, Endpoint::DEPTH);
    let host = scene.b.qp.qpn();
    scene.send(host, "rx_no_buffer");
    scene.b.listen(Endpoint::DEPTH);
    let qpns = [[guest; Endpoint::DEPTH as usize], [host; Endpoint::DEPTH as usize]];
    for qpns in qpns {
        qpns.iter().for_each(|&qpn| scene.send(qpn, "rx_packets"));
        scene.send(qpns[0], "rx_no_buffer");
    }
    // The CQ holds both, and a full send queue too.
    let request = scene.b.request(scene.a.address(), b"sent");
    scene.b.post(&[request; Endpoint::DEPTH as usize]).unwrap();
    assert_eq!(scene.b.statuses(), [Success; 3 * Endpoint::DEPTH as usize]);
}

pub fn srq_holds_at_least_its_size(rig: &dyn Rig) {
    let mut b = Endpoint::ready(rig, B);
    let too_long = b.create_srq(1 << 24);
    assert!(matches!(too_long, Err(Error::QueueTooLong { most }) if most > Endpoint::DEPTH));
    let mut srq = b.create_srq(Endpoint::DEPTH).unwrap();
    let refusal = b.post_to_srq(&mut srq, 2 * Endpoint::DEPTH, BUFFER).unwrap_err();
    assert!(refusal.posted >= Endpoint::DEPTH as usize, "{refusal:?}");
}

pub fn srq_qps_have_their_own_keys(rig: &dyn Rig) {
    let (mut scene, [one, two]) = Scene::new(rig, 2);
    let qkey = QKey(0x77);
    scene.start(0, JUMBO, Endpoint::QKEY);
    scene.start(1, PKey::DEFAULT, qkey);
    scene.send(one, "rx_bad_pkey");
    scene.send(two, "rx_bad_qkey");

    let request = scene.a.request((scene.to_b, two), &two.0.to_be_bytes());
    assert_eq!(scene.a.complete(SendRequest { qkey, ..request }), Success);
    scene.a.start(JUMBO);
    scene.send(one, "rx_packets");
    scene.assert_received(&[two, one]);
}

pub fn srq_keeps_its_buffers_when_a_qp_fails(rig: &dyn Rig) {
    let (mut scene, [one, two]) = Scene::new(rig, 3);
    scene.send(one, "rx_packets");
    scene.guests[0].modify(Transition::Error).unwrap();
    assert_eq!(scene.b.events_until(Event::LastWqeReached(one)).len(), 1);
    scene.send(one, "rx_qp_not_ready");
    scene.send(two, "rx_packets");
    scene.assert_received(&[one, two]);

    rig.apply(Fault::FailQps(B));
    assert!(scene.b.events_until(Event::LastWqeReached(two)).contains(&Event::QpFatal(two)));
    assert_eq!(scene.guests[1].state().unwrap(), QpState::Error);
    scene.start(1, PKey::DEFAULT, Endpoint::QKEY);
    scene.send(two, "rx_packets");
    scene.assert_received(&[two]);
}

pub fn srq_qp_fails_alone_on_a_bad_buffer(rig: &dyn Rig) {
    let (mut scene, [one, two]) = Scene::new(rig, 0);
    scene.b.post_to_srq(&mut scene.srq, 1, Grh::LEN).unwrap();
    scene.b.post_to_srq(&mut scene.srq, 1, BUFFER).unwrap();
    scene.send(one, "rx_short_buffer");
    scene.b.events_until(Event::LastWqeReached(one));
    let failure = scene.b.completion();
    assert_eq!((failure.status, failure.qpn), (LengthError, one));
    assert_eq!(scene.guests[0].state().unwrap(), QpState::Error);
    scene.send(two, "rx_packets");
    scene.assert_received(&[two]);
    assert_reaches(&mut scene.a, &mut scene.b);
}

pub fn srq_completions_go_with_their_qp_or_stay(rig: &dyn Rig) {
    let (mut scene, [one, two]) = Scene::new(rig, Endpoint::DEPTH);
    let host = scene.b.qp.qpn();
    let left_after = |gone, mut sent: Vec<Qpn>| {
        sent.retain(|&qpn| qpn != gone || rig.keeps_completions(B));
        sent
    };
    scene.b.listen(1);
    [one, host, two].iter().for_each(|&qpn| scene.send(qpn, "rx_packets"));
    scene.b.qp.modify(Transition::Reset).unwrap();
    scene.assert_received(&left_after(host, vec![one, host, two]));

    [one, two, one].iter().for_each(|&qpn| scene.send(qpn, "rx_packets"));
    scene.start(0, PKey::DEFAULT, Endpoint::QKEY);
    scene.assert_received(&left_after(one, vec![one, two, one]));

    [two, one, two].iter().for_each(|&qpn| scene.send(qpn, "rx_packets"));
    scene.guests.pop();
    scene.assert_received(&left_after(two, vec![two, one, two]));

    // No buffer has come back by itself, but every entry is free.
    scene.send(two, "rx_no_qp");
    scene.send(one, "rx_no_buffer");
    scene.b.post_to_srq(&mut scene.srq, Endpoint::DEPTH, BUFFER).unwrap();
}

pub fn srq_outlives_the_qp_that_it_was_made_from(rig: &dyn Rig) {
    let (Scene { mut a, b, srq, guests, to_b, .. }, [guest, _]) = Scene::new(rig, 2);
    let host = b.address();
    drop((b, srq));
    counted(rig, B, "rx_no_qp", || a.send(host, b"too late"));
    counted(rig, B, "rx_packets", || a.send((to_b, guest), b"into memory that is still there"));
    drop(guests);
    counted(rig, B, "rx_no_qp", || a.send((to_b, guest), b"too late"));
}
