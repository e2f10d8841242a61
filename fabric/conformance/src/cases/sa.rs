//! What OpenSM answers, quirks included.

use std::collections::BTreeSet;

use wire::sa::{
    JoinState, McMemberRecord, Method, PathRecord, Selected, Selector, Status, member_mask as mask,
    path_mask,
};
use wire::{Gid, Guid, Mgid, Mtu, PKey, QKey, Rate, ipoib};

use super::group;
use crate::Side::{A, B};
use crate::rig::counted;
use crate::sa_client::link_group;
use crate::{B_LIMITED, BOTH_LIMITED, Fault, JUMBO, JUMBO_QKEY, ONLY_A, Rig, SaClient};

const FULL: JoinState = JoinState::FULL;
const NON_MEMBER: JoinState = JoinState::NON_MEMBER;
const SEND_ONLY_FULL: JoinState = JoinState::SEND_ONLY_FULL;

fn clients(rig: &dyn Rig) -> (SaClient, SaClient) {
    (SaClient::open(rig, A), SaClient::open(rig, B))
}

/// Records that each differ from `link` in one attribute that all groups of a link share.
fn mismatching_records(link: McMemberRecord) -> [McMemberRecord; 6] {
    [
        McMemberRecord { qkey: QKey(1), ..link },
        McMemberRecord { pkey: JUMBO, ..link },
        McMemberRecord { tclass: 1, ..link },
        McMemberRecord { sl: 1, ..link },
        McMemberRecord { flow_label: 1, ..link },
        McMemberRecord { hop_limit: 1, ..link },
    ]
}

#[track_caller]
fn assert_invalid_join(sa: &mut SaClient, record: McMemberRecord) {
    let reply = sa.member(Method::SET, mask::LINK_ATTRIBUTES, record);
    assert_eq!(reply, Err(Status::INVALID_REQUEST), "for {record:?}");
}

pub fn class_port_info_offers_send_only_full(rig: &dyn Rig) {
    assert!(SaClient::open(rig, A).class_port_info().offers_send_only_full());
}

pub fn broadcast_groups_follow_the_partitions(rig: &dyn Rig) {
    let (mut a, mut b) = clients(rig);
    let reply = a.join_broadcast(PKey::DEFAULT).unwrap();
    let expected = McMemberRecord {
        port_gid: a.gid(),
        mlid: reply.mlid,
        lifetime: Selected::exactly(18),
        scope: 2,
        ..link_group(ipoib::Partition::new(PKey::DEFAULT).broadcast())
    };
    assert_eq!(reply, expected);
    a.join(reply.mgid, NON_MEMBER).unwrap();
    assert_eq!(a.leave(reply.mgid, FULL), Ok(JoinState::NONE), "as the only full member");
    assert_eq!(a.find(reply.mgid, mask::MGID).unwrap().mlid, reply.mlid, "it needs no members");

    let jumbo = a.join_broadcast(JUMBO).unwrap();
    assert_eq!((jumbo.pkey, jumbo.qkey, jumbo.mtu.value), (JUMBO, JUMBO_QKEY, Mtu::B4096));
    assert_eq!(b.join_broadcast(JUMBO), Err(Status::INVALID_REQUEST), "B's MTU is too small");
    assert_eq!(b.join_broadcast(ONLY_A), Err(Status::INVALID_REQUEST));
    assert_eq!(a.join_broadcast(B_LIMITED), Err(Status::INSUFFICIENT_COMPONENTS), "no such group");
}

pub fn errors_echo_the_request(rig: &dyn Rig) {
    let mut a = SaClient::open(rig, A);
    for method in [Method::SET, Method::DELETE] {
        for missing in [mask::MGID, mask::PORT_GID, mask::JOIN_STATE] {
            let request = a.member_mad(method, mask::CREATE & !missing, link_group(group(10)));
            let reply = a.exchange(request);
            assert_eq!(reply[4..6], Status::INSUFFICIENT_COMPONENTS.0.to_be_bytes());
            assert_eq!(reply[48..], request[48..]);
        }
    }
}

pub fn creation_has_rules(rig: &dyn Rig) {
    let (mut a, mut b) = clients(rig);
    let link = link_group(group(11));
    for missing in [mask::QKEY, mask::PKEY, mask::TCLASS, mask::SL, mask::FLOW_LABEL] {
        let reply = a.member(Method::SET, mask::CREATE & !missing, link);
        assert_eq!(reply, Err(Status::INSUFFICIENT_COMPONENTS), "without {missing:#x}");
    }
    for join_state in [JoinState::NONE, NON_MEMBER, JoinState::SEND_ONLY_NON_MEMBER] {
        assert_invalid_join(&mut a, McMemberRecord { join_state, ..link });
    }
    mismatching_records(link).into_iter().for_each(|record| assert_invalid_join(&mut a, record));
    assert_invalid_join(&mut b, McMemberRecord { mtu: Selected::exactly(Mtu::B4096), ..link });
    let mgid = ipoib::Partition::new(B_LIMITED).group([224, 0, 0, 1].into());
    assert_invalid_join(&mut a, McMemberRecord { mgid, pkey: B_LIMITED, ..link });

    // Left to itself, the SA takes the creator's MTU, and so locks B out.
    let created = a.member(Method::SET, mask::CREATE, link).unwrap();
    assert_eq!((created.mtu, created.scope), (Selected::exactly(Mtu::B4096), 0));
    assert_eq!(created.rate.value.mbps(), Some(a.info().mbps));
    assert_eq!(b.member(Method::SET, mask::CREATE, link), Err(Status::INVALID_REQUEST));
}

pub fn joining_has_rules(rig: &dyn Rig) {
    let (mut a, mut b) = clients(rig);
    let link = link_group(group(12));
    let created = a.join(link.mgid, FULL).unwrap();
    let lifetime = Selected::exactly(0);
    assert_eq!(created, McMemberRecord { port_gid: a.gid(), mlid: created.mlid, lifetime, ..link });

    mismatching_records(link).into_iter().for_each(|record| assert_invalid_join(&mut b, record));
    assert_invalid_join(&mut b, McMemberRecord { mtu: Selected::exactly(Mtu(3)), ..link });
    assert_invalid_join(&mut b, McMemberRecord { rate: Selected::exactly(Rate(2)), ..link });
    // Code 5 is 5 Gb/s, and so less than code 3.
    let rate = Selected { selector: Selector::Greater, value: Rate(5) };
    let joined = b.member(Method::SET, mask::LINK_ATTRIBUTES, McMemberRecord { rate, ..link });
    assert_eq!(joined, Ok(McMemberRecord { port_gid: b.gid(), ..created }));
}

pub fn joins_merge_and_leaves_subtract(rig: &dyn Rig) {
    let (mut a, mgid) = (SaClient::open(rig, A), group(13));
    assert_eq!(a.join(mgid, SEND_ONLY_FULL).unwrap().join_state, SEND_ONLY_FULL);
    for _ in 0..2 {
        assert_eq!(a.join(mgid, FULL).unwrap().join_state, FULL | SEND_ONLY_FULL);
    }
    assert_eq!(a.leave(mgid, FULL | NON_MEMBER), Err(Status::INVALID_REQUEST));
    assert_eq!(a.leave(mgid, SEND_ONLY_FULL), Ok(FULL));
    assert_eq!(a.leave(mgid, FULL), Ok(JoinState::NONE));
    assert_eq!(a.leave(mgid, FULL), Err(Status::INVALID_REQUEST));
    assert_eq!(a.find(mgid, mask::MGID), Err(Status::NO_RECORDS));
}

pub fn last_full_member_takes_the_group_along(rig: &dyn Rig) {
    let (mut a, mut b) = clients(rig);
    let created = a.join(group(14), FULL).unwrap();
    b.join(group(14), NON_MEMBER).unwrap();
    a.leave(group(14), FULL).unwrap();
    assert_eq!(b.membership(group(14)), Err(Status::NO_RECORDS));
    assert_eq!(b.join(group(15), FULL).unwrap().mlid, created.mlid, "reused at once");
}

pub fn dropping_the_only_full_state_drops_all(rig: &dyn Rig) {
    let (mut a, mut b) = clients(rig);
    let both = FULL | SEND_ONLY_FULL;
    a.join(group(16), both).unwrap();
    b.join(group(16), both).unwrap();
    assert_eq!(b.leave(group(16), FULL), Ok(SEND_ONLY_FULL), "while there is another");

    let created = a.join(group(17), both).unwrap();
    assert_eq!(a.leave(group(17), FULL), Ok(JoinState::NONE));
    assert_eq!(a.membership(group(17)), Err(Status::NO_RECORDS));
    assert_eq!(a.find(group(17), mask::MGID).unwrap().mlid, created.mlid, "the group leaks");
}

pub fn zero_mgid_is_invented(rig: &dyn Rig) {
    let mut a = SaClient::open(rig, A);
    let [one, other] = [(); 2].map(|()| a.join(Mgid::ZERO, FULL).unwrap());
    assert_eq!(one.mgid.0[..6], [0xff, 0x12, 0xa0, 0x1b, 0xfe, 0x80]);
    assert!(one.mgid != other.mgid && one.mlid != other.mlid);
    assert_eq!(a.leave(one.mgid, FULL), Ok(JoinState::NONE));
}

pub fn table_lists_the_groups_of_a_port(rig: &dyn Rig) {
    let (mut a, mut b) = clients(rig);
    for record in b.table() {
        // The table does not show which states are held, so some of these fail.
        for state in JoinState::EACH {
            let _ = b.leave(record.mgid, state);
        }
    }
    assert_eq!(b.table(), []);

    a.join(group(19), FULL).unwrap();
    // More than fit in one MAD.
    let joined: Vec<_> = (20..30).map(|number| b.join(group(number), FULL).unwrap()).collect();
    let table = b.table();
    let mgids = |records: &[McMemberRecord]| -> BTreeSet<_> {
        records.iter().map(|record| (record.mgid, record.mlid)).collect()
    };
    assert_eq!((table.len(), mgids(&table)), (joined.len(), mgids(&joined)));

    let hidden =
        McMemberRecord { port_gid: Gid::default(), join_state: JoinState::NONE, ..joined[0] };
    assert!(table.contains(&hidden), "{table:?}");
    assert_eq!(b.membership(hidden.mgid), Ok(hidden));
    assert_eq!(b.membership(group(19)), Err(Status::NO_RECORDS));
}

pub fn paths_need_a_port_and_a_partition(rig: &dyn Rig) {
    let (mut a, b) = clients(rig);
    let (near, far) = (a.info(), b.info());
    let query = PathRecord { dgid: far.gid, pkey: PKey::DEFAULT, ..PathRecord::default() };
    let path = PathRecord {
        sgid: near.gid,
        dlid: far.lid,
        slid: near.lid,
        reversible: true,
        mtu: Selected::exactly(Mtu::B2048),
        rate: Selected::exactly(Rate::from_mbps(near.mbps).unwrap()),
        lifetime: Selected::exactly(18),
        ..query
    };
    assert_eq!(a.path(path_mask::NEIGHBOUR, query), Ok(path));
    assert_eq!(a.path(path_mask::NEIGHBOUR, PathRecord { tclass: 0x20, ..query }), Ok(path));
    let by_lid = path_mask::SGID | path_mask::DLID | path_mask::PATH_COUNT | path_mask::PKEY;
    assert_eq!(
        a.path(by_lid, PathRecord { dlid: far.lid, dgid: Gid::default(), ..query }),
        Ok(path)
    );

    let mut find = |dgid, pkey| a.path(path_mask::NEIGHBOUR, PathRecord { dgid, pkey, ..query });
    assert_eq!(find(far.gid, B_LIMITED), Ok(PathRecord { pkey: B_LIMITED, ..path }));
    assert_eq!(find(far.gid, BOTH_LIMITED), Err(Status::NO_RECORDS));
    assert_eq!(find(far.gid, ONLY_A), Err(Status::NO_RECORDS));
    let unknown = Gid::new(Gid::DEFAULT_PREFIX, Guid(0x99));
    assert_eq!(find(unknown, PKey::DEFAULT), Err(Status::NO_RECORDS));
    let foreign = Gid::new(0xfec0 << 48, far.gid.guid());
    assert_eq!(find(foreign, PKey::DEFAULT), Err(Status::NO_RECORDS));
}

pub fn lost_reply_hides_a_join(rig: &dyn Rig) {
    let mut a = SaClient::open(rig, A);
    let join = a.member_mad(Method::SET, mask::LINK_ATTRIBUTES, link_group(group(30)));
    rig.apply(Fault::DropSaReply(A));
    counted(rig, A, "rx_injected", || a.post(join));
    assert_eq!(a.channel.receive().unwrap(), None);
    assert_eq!(a.membership(group(30)).unwrap().mgid, group(30));
}
