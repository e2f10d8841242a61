//! What a datagram must get right to arrive, and how it then looks.

use fabric::raw::CompletionStatus::{LengthError, Success};
use fabric::raw::{QpState, SendRequest, Transition};
use wire::{AddressVector, GlobalRoute, Grh, Lid, PKey, QKey, Qpn};

use super::{assert_reaches, pair};
use crate::Side::{A, B};
use crate::rig::counted;
use crate::{B_LIMITED, BOTH_LIMITED, Endpoint, JUMBO, Rig};

pub fn parts_arrive_joined_and_without_grh(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    b.listen(3);
    for (head, tail) in [("head, ", "tail"), ("", "tail only"), ("", "")] {
        let (vector, qpn) = b.address();
        let to = (a.qp.create_address(&vector).unwrap(), qpn, Endpoint::QKEY);
        let request = a.gather(to, [head, tail].map(str::as_bytes)).unwrap();
        assert_eq!(a.complete(request), Success);

        let (completion, buffer) = b.receive();
        assert_eq!(buffer[Grh::LEN..], *[head, tail].concat().as_bytes());
        assert_eq!((completion.source_lid, completion.source_qpn), (a.info().lid, a.qp.qpn()));
        assert!(!completion.has_grh);
        assert_eq!(buffer[..Grh::LEN], [0xff; Grh::LEN]);
    }
}

pub fn grh_arrives_as_sent(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    let (vector, qpn) = b.address();
    let route = GlobalRoute { dgid: b.info().gid, flow_label: 0xabcde, hop_limit: 7, tclass: 0x5a };
    b.listen(1);
    a.send((AddressVector { global: Some(route), ..vector }, qpn), b"hello");

    let (completion, buffer) = b.receive();
    assert!(completion.has_grh);
    // The BTH, the DETH, five bytes padded to eight, and the invariant CRC.
    let expected = Grh { sgid: a.info().gid, route, payload_len: 12 + 8 + 8 + 4 };
    assert_eq!(buffer, [&expected.to_bytes()[..], b"hello"].concat());
}

pub fn wrong_addresses_are_dropped(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    let (vector, qpn) = b.address();
    let elsewhere = GlobalRoute { dgid: a.info().gid, ..GlobalRoute::default() };
    b.listen(1);
    for (side, counter, to) in [
        (A, "tx_no_route", (AddressVector { dlid: Lid(0x3f), ..vector }, qpn)),
        (B, "rx_wrong_gid", (AddressVector { global: Some(elsewhere), ..vector }, qpn)),
        (B, "rx_no_qp", (vector, Qpn(qpn.0 ^ 0x1000))),
    ] {
        counted(rig, side, counter, || a.send(to, counter.as_bytes()));
    }
    assert_reaches(&mut a, &mut b);

    drop(b);
    counted(rig, B, "rx_no_qp", || a.send((vector, qpn), b"to a QP that is gone"));
}

pub fn qkeys_must_agree(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    let qkey = QKey(0x77);
    let request = a.request(b.address(), b"keyed");
    let own_key = SendRequest { qkey: QKey(0x8000_0000 | qkey.0), ..request };
    b.listen(2);
    b.qp.modify(Transition::Resume { qkey }).unwrap();
    for refused in [request, own_key] {
        counted(rig, B, "rx_bad_qkey", || assert_eq!(a.complete(refused), Success));
    }
    assert!(b.poll().is_none());

    assert_eq!(a.complete(SendRequest { qkey, ..request }), Success);
    a.qp.modify(Transition::Resume { qkey }).unwrap();
    assert_eq!(a.complete(own_key), Success);
    assert_eq!(b.statuses(), [Success; 2]);
}

pub fn pkeys_must_agree_with_one_full_member(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    for (sender, receiver) in [(JUMBO, PKey::DEFAULT), (BOTH_LIMITED, BOTH_LIMITED)] {
        a.start(sender);
        b.start(receiver);
        b.listen(1);
        counted(rig, B, "rx_bad_pkey", || a.send(b.address(), b"refused"));
        assert!(b.poll().is_none());
    }
    a.start(B_LIMITED);
    b.start(B_LIMITED);
    assert_reaches(&mut a, &mut b);
    assert_reaches(&mut b, &mut a);
}

pub fn both_ports_limit_the_size(rig: &dyn Rig) {
    let (mut a, mut b) = pair(rig);
    let bytes: Vec<u8> = (0..=250).cycle().take(4097).collect();
    let chain = [2048, 2049, 4096, 1].map(|len| a.request(b.address(), &bytes[..len]));
    let chain = chain.map(|request| SendRequest { address: chain[0].address, ..request });
    b.listen(4);
    counted(rig, B, "rx_over_mtu", || a.post(&chain).unwrap());
    assert_eq!(a.statuses(), [Success; 4]);
    assert_eq!([b.payload(), b.payload()], [&bytes[..2048], &bytes[..1]]);

    let oversize = a.request(b.address(), &bytes);
    counted(rig, A, "tx_over_mtu", || assert_eq!(a.complete(oversize), LengthError));
    assert_eq!(a.qp.state().unwrap(), QpState::SendError);
}
