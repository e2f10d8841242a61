//! Receiving a group takes both a membership and an attachment.

use wire::sa::{JoinState, McMemberRecord};
use wire::{AddressVector, GlobalRoute, Grh, Lid, Mgid, PKey, Qpn};

use super::{assert_reaches, group, pair};
use crate::Side::{A, B};
use crate::rig::{counted, wait_for};
use crate::{Endpoint, Rig, SaClient};

/// Joins both sides, and waits for the switch, which is programmed after the SA has replied.
fn joined(rig: &dyn Rig, mgid: Mgid) -> (McMemberRecord, (AddressVector, Qpn)) {
    SaClient::open(rig, A).join(mgid, JoinState::SEND_ONLY_FULL).unwrap();
    let record = SaClient::open(rig, B).join(mgid, JoinState::FULL).unwrap();
    let to = (record.address_vector(), Qpn::MULTICAST);
    let mut a = Endpoint::ready(rig, A);
    let before = rig.counter(B, "rx_mcast_not_attached");
    wait_for("the multicast tree", || {
        a.send(to, b"probe");
        (rig.counter(B, "rx_mcast_not_attached") > before).then_some(())
    });
    (record, to)
}

pub fn multicast_reaches_members_and_loops_back(rig: &dyn Rig) {
    let (McMemberRecord { mgid, mlid, .. }, to) = joined(rig, group(1));
    let mut receivers = [A, A, B, B].map(|side| Endpoint::ready(rig, side));
    for receiver in &mut receivers {
        receiver.qp.attach(mgid, mlid).unwrap();
        receiver.listen(2);
    }
    receivers[0].send_quietly(to, b"to all");

    let sender = (receivers[0].info().gid, receivers[0].qp.qpn());
    for receiver in &mut receivers {
        let (completion, buffer) = receiver.receive();
        let grh = Grh::parse(&buffer).unwrap();
        assert!(completion.has_grh);
        assert_eq!((grh.sgid, completion.source_qpn), sender);
        assert_eq!((grh.route.dgid, &buffer[Grh::LEN..]), (mgid.into(), &b"to all"[..]));
        assert!(receiver.poll().is_none(), "a second copy");
    }
}

pub fn attachment_is_uncounted_and_needs_the_mlid(rig: &dyn Rig) {
    let (McMemberRecord { mgid, mlid, .. }, to) = joined(rig, group(2));
    let (mut a, mut b) = pair(rig);
    let other_mlid = Lid(mlid.0 + 1);
    b.listen(2);
    b.qp.attach(mgid, other_mlid).unwrap();
    b.qp.attach(group(99), mlid).unwrap();
    counted(rig, B, "rx_mcast_not_attached", || a.send(to, b"half of the address"));
    assert!(b.qp.detach(mgid, mlid).is_err());
    assert!(b.qp.attach(mgid, Lid(5)).is_err());

    b.qp.attach(mgid, mlid).unwrap();
    b.qp.attach(mgid, mlid).unwrap();
    a.send(to, b"once");
    assert_eq!(b.payload(), b"once");
    b.qp.detach(mgid, mlid).unwrap();
    counted(rig, B, "rx_mcast_not_attached", || a.send(to, b"detached"));
    assert_reaches(&mut a, &mut b);
}

pub fn attachment_outlives_a_reset(rig: &dyn Rig) {
    let (McMemberRecord { mgid, mlid, .. }, to) = joined(rig, group(3));
    let (mut a, mut b) = pair(rig);
    b.qp.attach(mgid, mlid).unwrap();
    b.start(PKey::DEFAULT);
    b.listen(1);
    a.send(to, b"still attached");
    assert_eq!(b.payload(), b"still attached");

    drop(b);
    counted(rig, B, "rx_mcast_not_attached", || a.send(to, b"but not a drop"));
}

pub fn malformed_multicast_is_dropped(rig: &dyn Rig) {
    let (McMemberRecord { mgid, mlid, .. }, (vector, qpn)) = joined(rig, group(4));
    let (mut a, mut b) = pair(rig);
    let unicast = GlobalRoute { dgid: b.info().gid, ..GlobalRoute::default() };
    b.qp.attach(mgid, mlid).unwrap();
    b.listen(1);
    for (counter, to) in [
        ("tx_mcast_malformed", (AddressVector { global: None, ..vector }, qpn)),
        ("tx_mcast_malformed", (AddressVector { global: Some(unicast), ..vector }, qpn)),
        ("tx_mcast_malformed", (vector, b.qp.qpn())),
        ("tx_mcast_no_route", (AddressVector { dlid: Lid(0xc1f0), ..vector }, qpn)),
    ] {
        counted(rig, A, counter, || a.send(to, b"dropped"));
    }
    assert_reaches(&mut a, &mut b);
}
