//! Subnet managers, adapters and kernels that are less friendly than OpenSM on a plain port.

use std::time::Duration;

use mcast_core::{AuditMethod, Config, Handle, JoinRequest};
use wire::sa::{Attribute, Header, Method, Status};
use wire::{Mtu, Rate};

use crate::sa::{LINK, gid, group};
use crate::sim::{Fate, Filter, Sim, listener, ms, opensm};

const MINUTE: Duration = Duration::from_secs(60);
/// Offsets in a MAD.
const METHOD: usize = 3;
const STATUS: usize = 4;
const PATH_MTU: usize = 56 + 54;
const PATH_RATE: usize = 56 + 55;
const GROUP_RATE: usize = 56 + 42;

/// NVIDIA's subnet manager with `sa_enhanced_trust_model`.
pub fn no_member_tables(request: &Header, reply: Vec<u8>) -> Option<Vec<u8>> {
    (request.method != Method::GET_TABLE).then_some(reply)
}

/// A virtual function of a ConnectX-3.
pub fn mlx4_proxy(request: &Header, mut reply: Vec<u8>) -> Option<Vec<u8>> {
    match request.method {
        _ if request.attribute != Attribute::MC_MEMBER_RECORD => {}
        Method::GET => return None,
        Method::GET_TABLE if request.mask == wire::sa::member_mask::PORT_GID => {
            let header = Header { method: request.method.response(), ..*request };
            return Some(header.with_table::<52>(std::iter::empty()));
        }
        Method::DELETE if reply[STATUS..][..2] != [0, 0] => return None,
        Method::DELETE => reply[METHOD] = Method::GET.response().0,
        _ => {}
    }
    Some(reply)
}

fn refuses_tables(request: &Header, reply: Vec<u8>) -> Option<Vec<u8>> {
    let refusal =
        Header { method: request.method.response(), status: Status::BAD_ATTRIBUTE, ..*request };
    Some(if request.method == Method::GET_TABLE { refusal.with_record(&[]).into() } else { reply })
}

const USELESS_TABLES: [Filter; 3] = [no_member_tables, mlx4_proxy, refuses_tables];

/// A port that has started as the daemon starts one, and holds the link and 20 groups.
fn started(seed: u64, filter: Filter) -> (Sim, Vec<Handle>) {
    let mut sim = Sim::with(seed, Config::default());
    sim.filter = filter;
    let requests = [JoinRequest::broadcast(LINK)].into_iter().chain((0..20).map(listener));
    let handles = requests.map(|request| sim.listen(request)).collect();
    sim.engine.adopt(sim.now, LINK.pkey());
    sim.run(ms(10_000));
    (sim, handles)
}

/// The most requests in any 60 s of the next `minutes`.
fn busiest_minute(sim: &mut Sim, minutes: u32) -> usize {
    sim.sent.clear();
    sim.run(MINUTE * minutes);
    let minute_from = |first: usize| {
        sim.sent[first..].iter().take_while(|sent| sent.at < sim.sent[first].at + MINUTE).count()
    };
    (0..sim.sent.len()).map(minute_from).max().unwrap_or(0)
}

#[test]
fn a_useless_table_costs_few_requests_and_disturbs_no_handle() {
    for (seed, filter) in (0..20).flat_map(|seed| USELESS_TABLES.map(|filter| (seed, filter))) {
        let (mut sim, handles) = started(seed, filter);
        // Half of the eight that are allowed is left for senders' joins and leaves.
        assert!(busiest_minute(&mut sim, 60) <= 4, "seed {seed}: {:?}", sim.engine.stats());
        assert_eq!(sim.engine.audit_method(), AuditMethod::Rejoin);
        assert_eq!(sim.engine.sa_reachable(), Some(true));
        assert!(handles.iter().all(|handle| sim.story(*handle) == "joined"));
    }
}

#[test]
fn a_useless_table_is_asked_for_ever_more_rarely_and_used_again_once_it_works() {
    let (mut sim, _) = started(1, no_member_tables);
    let mut tables_in_a_day = || {
        sim.sent.clear();
        sim.run(MINUTE * 24 * 60);
        sim.sent.iter().filter(|sent| sent.header.method == Method::GET_TABLE).count()
    };
    let (first, second) = (tables_in_a_day(), tables_in_a_day());
    assert!(first <= 24 && second <= 6, "{first}, then {second}");
    sim.filter = opensm;
    sim.raise(mcast_core::PortEvent::Reregister);
    sim.run(MINUTE);
    assert_eq!(sim.engine.audit_method(), AuditMethod::Table);
}

#[test]
fn without_tables_a_silent_eviction_is_repaired_within_two_minutes() {
    for filter in USELESS_TABLES {
        let (mut sim, handles) = started(1, filter);
        sim.engine.set_essential(sim.now, handles[20], true);
        sim.run(2 * MINUTE);
        let all = sim.memberships();
        all.iter().for_each(|(mgid, _)| sim.sa.expel(sim.port.gid, *mgid));
        sim.run(2 * MINUTE);
        // The new MLID of a group that the SA had deleted gives the rest away.
        assert_eq!(sim.memberships(), all);
        assert!(
            sim.attached
                .iter()
                .all(|((_, mgid), mlid)| { sim.sa.groups[mgid].record.mlid == *mlid })
        );
    }
}

#[test]
fn without_tables_an_eviction_from_groups_that_live_on_is_repaired_in_turn() {
    let (mut sim, _) = started(1, no_member_tables);
    sim.sa.groups.values_mut().for_each(|group| group.sustainers += 1);
    let all = sim.memberships();
    all.iter().for_each(|(mgid, _)| sim.sa.expel(sim.port.gid, *mgid));
    sim.run(27 * MINUTE);
    assert_eq!(sim.memberships(), all);
}

#[test]
fn an_empty_table_that_is_true_repairs_everything_at_once() {
    let (mut sim, _) = started(1, opensm);
    let all = sim.memberships();
    all.iter().for_each(|(mgid, _)| sim.sa.expel(sim.port.gid, *mgid));
    sim.run(MINUTE);
    assert_eq!((sim.memberships(), sim.engine.audit_method()), (all, AuditMethod::Table));
}

#[test]
fn leaves_through_the_mlx4_proxy_end_whether_or_not_it_answers() {
    let (mut sim, handles) = started(1, mlx4_proxy);
    // The proxy ignores the leave of these.
    (0..5).for_each(|index| sim.sa.expel(sim.port.gid, group(index)));
    handles[1..].iter().for_each(|handle| sim.release(*handle));
    sim.run(ms(20_000));
    assert_eq!((sim.memberships().len(), sim.engine.groups().count()), (1, 1));
    assert!(sim.engine.is_idle());
    assert!(busiest_minute(&mut sim, 10) <= 8);
    assert_eq!((sim.story(handles[0]).as_str(), sim.engine.sa_reachable()), ("joined", Some(true)));
}

#[test]
fn a_leave_that_is_never_answered_or_answered_oddly_is_given_up() {
    let silent: Filter = |request, reply| (request.method != Method::DELETE).then_some(reply);
    let garbled: Filter = |request, mut reply| {
        reply[56 + 15] ^= u8::from(request.method == Method::DELETE);
        Some(reply)
    };
    for filter in [silent, garbled] {
        let (mut sim, handles) = started(1, filter);
        sim.sent.clear();
        sim.release(handles[1]);
        sim.run(60 * MINUTE);
        let leaves = sim.sent.iter().filter(|sent| sent.header.method == Method::DELETE).count();
        assert!((3..=6).contains(&leaves), "{leaves} leaves");
        assert_eq!(sim.engine.groups().count(), 20);
    }
}

#[test]
fn a_join_that_alone_is_ignored_backs_off_and_the_sa_is_not_called_lost() {
    let (mut sim, _) = started(1, |_, reply| (reply.get(56 + 15) != Some(&99)).then_some(reply));
    let ignored = sim.join(listener(99));
    for _ in 0..3000 {
        sim.run(ms(100));
        assert_eq!(sim.engine.sa_reachable(), Some(true));
    }
    assert!(busiest_minute(&mut sim, 10) <= 8);
    assert_eq!(sim.story(ignored), "NoAnswer");
}

/// As NVIDIA's subnet manager does beyond its limit of groups for one port.
#[test]
fn many_ignored_joins_back_off_too() {
    let ignores_some: Filter =
        |request, reply| (request.method != Method::SET || reply[56 + 14] != 1).then_some(reply);
    let (mut sim, _) = started(1, ignores_some);
    for index in 256..356 {
        sim.join(listener(index));
    }
    let wanted = sim.join(listener(50));
    for _ in 0..3600 {
        sim.run(ms(1000));
        assert_eq!(sim.engine.sa_reachable(), Some(true));
    }
    assert!(sim.record(wanted).is_some());
    let requests = busiest_minute(&mut sim, 10);
    assert!(requests <= 12, "{requests}");
    sim.filter = opensm;
    sim.sa.free_mlids.extend(0xd000..0xd100);
    sim.run(ms(15_000));
    assert_eq!(sim.memberships().len(), 122);
}

#[test]
fn a_dead_sa_is_noticed_at_the_next_audit_and_probed_rarely_until_it_is_back() {
    const FILTERS: [Filter; 2] = [opensm, no_member_tables];
    for (seed, filter) in (0..20).flat_map(|seed| FILTERS.map(|filter| (seed, filter))) {
        let (mut sim, handles) = started(seed, filter);
        sim.usual_fate = Fate::RequestLost;
        let is_slower = sim.engine.audit_method() == AuditMethod::Rejoin;
        sim.run(ms(if is_slower { 85_000 } else { 65_000 }));
        assert_eq!(sim.engine.sa_reachable(), Some(false), "seed {seed}");
        sim.release(handles[1]);
        sim.run(2 * MINUTE);
        assert!(busiest_minute(&mut sim, 10) <= 3, "seed {seed}");
        sim.usual_fate = Fate::Answered;
        sim.run(ms(33_000));
        assert_eq!((sim.engine.sa_reachable(), sim.memberships().len()), (Some(true), 20));
    }
}

#[test]
fn joins_to_a_dead_sa_slow_down() {
    let mut sim = Sim::new();
    sim.usual_fate = Fate::RequestLost;
    let handles: Vec<_> = (0..100).map(|index| sim.join(listener(index))).collect();
    sim.run(5 * MINUTE);
    assert!(busiest_minute(&mut sim, 10) <= 12);
    sim.usual_fate = Fate::Answered;
    sim.run(ms(20_000));
    assert!(handles.iter().all(|handle| sim.story(*handle) == "NoAnswer joined"));
}

#[test]
fn unknown_mtu_and_rate_codes_are_accepted() {
    let mut sim = Sim::new();
    sim.filter = |request, mut reply| {
        if request.attribute == Attribute::PATH_RECORD {
            // Omni-Path's 10,240 bytes, at a rate that has no code yet.
            reply[PATH_MTU] = 0x87;
            reply[PATH_RATE] = 0xbf;
        } else {
            reply[GROUP_RATE] = 0xbf;
        }
        Some(reply)
    };
    let (path, link) = (sim.resolve(gid(2)), sim.listen(JoinRequest::broadcast(LINK)));
    let path = sim.paths[&path].unwrap();
    assert_eq!((path.mtu.value.clamped(), path.rate.value), (Mtu::B4096, Rate(63)));
    let link = sim.record(link).unwrap();
    let derived = sim.listen(JoinRequest::listener(group(1), &link));
    assert_eq!(sim.story(derived), "joined");
}

/// The simulation's kernel holds back all but 16 unanswered requests, as the newest do.
#[test]
fn a_hundred_joins_follow_within_three_seconds_of_a_deaf_sas_return() {
    for (seed, deafness) in (0..50).flat_map(|seed| [4_000, 20_000, 45_000].map(|d| (seed, d))) {
        let (mut sim, _) = started(seed, opensm);
        sim.usual_fate = Fate::RequestLost;
        let handles: Vec<_> = (100..200).map(|index| sim.join(listener(index))).collect();
        sim.run(ms(deafness));
        sim.usual_fate = Fate::Answered;
        sim.run(ms(3000));
        assert!(handles.iter().all(|handle| sim.record(*handle).is_some()), "seed {seed}");
    }
}
