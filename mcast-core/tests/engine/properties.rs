//! Random histories. [`Sim`] checks events and overlap on the way, and this the state at rest.
//!
//! `IPOIBD_CHAOS_SEED` chooses them: a number, or `new` for one that is drawn and printed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use mcast_core::{AttachState, Config, Handle, JoinRequest, PortEvent, QpId, Role};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use wire::sa::{JoinState, Status};
use wire::{Mgid, PKey};

use crate::other_fabrics::{mlx4_proxy, no_member_tables};
use crate::sa::{self, LINK, SM_LID, link_record};
use crate::sim::{FULL, Fate, Sim, any_mgid, listener, ms, with_qkey};

const ATTACH_LIMIT: usize = 3;

#[derive(Clone, Debug)]
enum Action {
    Join(JoinRequest),
    Release(Index),
    Attach(Index, QpId),
    Detach(Index, QpId),
    Essential(Index, bool),
    ReplaceQp(QpId),
    SlowAdapter(bool),
    Resolve(u64),
    Run(Duration),
    Fates(Vec<Fate>),
    Raise(PortEvent),
    RestartSm(u16),
    PortActive(bool),
    MovePKeys,
    Expel(Index),
    RejoinPartition,
    Adopt,
}

fn request() -> impl Strategy<Value = JoinRequest> {
    let private = JoinRequest::listener("ff12:1234::1".parse().unwrap(), &link_record(LINK));
    let groups = vec![
        JoinRequest::broadcast(LINK),
        listener(1),
        listener(2),
        with_qkey(7, listener(2)),
        private,
        with_qkey(7, private),
        any_mgid(),
    ];
    let states = select(vec![1, 1, 1, 2, 4, 8, 3]).prop_map(|bits| Role::State(JoinState(bits)));
    let role = prop_oneof![3 => states, 1 => Just(Role::Sender)];
    (select(groups), role).prop_map(|(request, role)| JoinRequest { role, ..request })
}

fn fate() -> impl Strategy<Value = Fate> {
    prop_oneof![
        Just(Fate::Answered),
        Just(Fate::RequestLost),
        Just(Fate::ReplyLost),
        (1..2000_u64).prop_map(|delay| Fate::ReplyLate(ms(delay))),
        (0..2000_u64).prop_map(|delay| Fate::ReplyRepeated(ms(delay))),
        select(vec![Status::BUSY, Status::BAD_ATTRIBUTE]).prop_map(Fate::Bounced),
    ]
}

fn action() -> impl Strategy<Value = Action> {
    use PortEvent::{LidChange, PortError, Reregister, SmChange};
    let qp = || (1..=2_u32).prop_map(QpId);
    prop_oneof![
        10 => request().prop_map(Action::Join),
        6 => any::<Index>().prop_map(Action::Release),
        5 => (any::<Index>(), qp()).prop_map(|(handle, qp)| Action::Attach(handle, qp)),
        1 => (any::<Index>(), qp()).prop_map(|(handle, qp)| Action::Detach(handle, qp)),
        2 => any::<(Index, bool)>().prop_map(|(handle, is)| Action::Essential(handle, is)),
        1 => qp().prop_map(Action::ReplaceQp),
        1 => any::<bool>().prop_map(Action::SlowAdapter),
        1 => (0..3_u64).prop_map(Action::Resolve),
        10 => select(vec![1, 2, 5, 200, 400, 3000, 50_000]).prop_map(|t| Action::Run(ms(t))),
        5 => prop::collection::vec(fate(), 1..5).prop_map(Action::Fates),
        1 => select(vec![PortError, LidChange, SmChange, Reregister]).prop_map(Action::Raise),
        1 => (0xc000..0xc003_u16).prop_map(Action::RestartSm),
        1 => prop::bool::weighted(0.7).prop_map(Action::PortActive),
        1 => Just(Action::MovePKeys),
        1 => any::<Index>().prop_map(Action::Expel),
        1 => Just(Action::RejoinPartition),
        1 => Just(Action::Adopt),
    ]
}

struct History {
    sim: Sim,
    held: Vec<(Handle, JoinRequest)>,
    attachments: BTreeSet<(Handle, QpId)>,
    queries: usize,
}

impl History {
    fn new(seed: u64, max_in_flight: usize) -> Self {
        let mut sim = Sim::with(seed, Config { max_in_flight, ..Config::default() });
        sim.attach_limit = ATTACH_LIMIT;
        Self { sim, held: Vec::new(), attachments: BTreeSet::new(), queries: 0 }
    }

    fn apply(&mut self, action: Action) {
        let sim = &mut self.sim;
        match action {
            Action::Join(request) => self.held.push((sim.join(request), request)),
            Action::Release(_)
            | Action::Attach(..)
            | Action::Detach(..)
            | Action::Essential(..)
                if self.held.is_empty() => {}
            Action::Release(index) => {
                let (handle, _) = self.held.remove(index.index(self.held.len()));
                self.attachments.retain(|(attached, _)| *attached != handle);
                sim.release(handle);
            }
            Action::Attach(index, qp) => {
                self.attachments.insert((index.get(&self.held).0, qp));
                sim.engine.attach(index.get(&self.held).0, qp);
            }
            Action::Detach(index, qp) => {
                self.attachments.remove(&(index.get(&self.held).0, qp));
                sim.engine.detach(index.get(&self.held).0, qp);
            }
            Action::Essential(index, is_essential) => {
                sim.engine.set_essential(sim.now, index.get(&self.held).0, is_essential);
            }
            Action::ReplaceQp(qp) => sim.replace_qp(qp),
            Action::SlowAdapter(slow) => sim.slow_adapter = slow,
            Action::Resolve(index) => {
                sim.resolve(sa::gid(index));
                self.queries += 1;
            }
            Action::Run(duration) => sim.run(duration),
            Action::Fates(fates) => sim.fates.extend(fates),
            Action::Raise(event) => sim.raise(event),
            Action::RestartSm(mlid) => sim.restart_sm(&[link_record(LINK)], mlid),
            Action::PortActive(active) => sim.show_port(active),
            Action::MovePKeys => {
                sim.port.pkeys.reverse();
                sim.show_port(true);
            }
            Action::Expel(index) => {
                let mgids = [LINK.broadcast(), sa::group(1), sa::group(2)];
                sim.sa.expel(sim.port.gid, *index.get(&mgids));
            }
            Action::RejoinPartition => sim.engine.rejoin_partition(sim.now, PKey::DEFAULT),
            Action::Adopt => sim.engine.adopt(sim.now, PKey::DEFAULT),
        }
        sim.drain();
    }

    fn come_to_rest(&mut self) {
        self.sim.fates.clear();
        self.sim.slow_adapter = false;
        self.sim.show_port(true);
        self.sim.run(ms(120_000));
        // A handle that is refused for good keeps asking, so stop between two of its requests.
        for _ in 0..20_000 {
            if self.sim.engine.is_idle() {
                break;
            }
            self.sim.run(ms(1));
        }
        assert!(self.sim.engine.is_idle());
        assert_eq!(self.sim.paths.len(), self.queries);
    }

    /// Returns the memberships that the SA has, and those that are wanted.
    fn check_handles(&self) -> [BTreeMap<Mgid, JoinState>; 2] {
        let sim = &self.sim;
        let mut wanted = BTreeMap::<Mgid, JoinState>::new();
        for (handle, request) in &self.held {
            let state = match request.role {
                Role::State(state) => state,
                Role::Sender => JoinState::SEND_ONLY_FULL,
            };
            if let Some(record) = sim.record(*handle) {
                let actual = sim.sa.groups.get(&record.mgid).expect("the group exists").record;
                assert_eq!((record.mlid, request.mismatch(&actual)), (actual.mlid, None));
                let states = wanted.entry(record.mgid).or_default();
                *states = *states | state;
            } else if let Some(group) = sim.sa.groups.get(&request.record.mgid) {
                assert!(request.mismatch(&group.record).is_some(), "{handle:?} could join");
            } else {
                let off_link = request.record.mgid == sa::group(2) && request.record.qkey.0 == 7;
                assert!(off_link || !state.sustains_group(), "{handle:?} could create");
            }
        }
        let mut actual = sim.sa.states_of(sim.port.gid);
        for (mgid, wanted) in &wanted {
            // The one exception: other states stay as long as a send-only full one without full.
            if *wanted & JoinState(9) == JoinState::SEND_ONLY_FULL {
                actual.entry(*mgid).and_modify(|held| *held = *held & *wanted);
            }
        }
        [actual, wanted]
    }

    fn check_attachments(&self) {
        let sim = &self.sim;
        let listed: Vec<_> = sim.engine.groups().collect();
        let group_of = |handle| listed.iter().find(|group| group.handles.contains(handle)).unwrap();
        let mut allowed = BTreeSet::new();
        for (handle, qp) in &self.attachments {
            allowed.insert((*qp, group_of(handle).mgid));
            let Some(record) = sim.record(*handle) else { continue };
            if let Some(AttachState::Failed(_)) = sim.engine.attachment(*qp, record.mgid) {
                assert_eq!(sim.attached.keys().filter(|(of, _)| of == qp).count(), ATTACH_LIMIT);
            } else {
                assert_eq!(sim.attached.get(&(*qp, record.mgid)), Some(&record.mlid));
            }
        }
        assert!(sim.attached.keys().all(|attachment| allowed.contains(attachment)));
    }

    fn check_that_releasing_leaves_nothing(mut self) {
        for (handle, _) in self.held.drain(..) {
            self.sim.release(handle);
        }
        self.come_to_rest();
        assert_eq!((self.sim.memberships(), self.sim.attached.len()), (vec![], 0));
        assert_eq!(self.sim.engine.groups().count(), 0);
        assert_eq!(Vec::from_iter(self.sim.sa.groups.keys()), [&LINK.broadcast()], "MLID leak");
    }
}

fn seed() -> u64 {
    let seed = match std::env::var("IPOIBD_CHAOS_SEED").as_deref() {
        Ok("new" | "random") => fastrand::u32(..).into(),
        Ok(text) => text.parse().expect("IPOIBD_CHAOS_SEED"),
        Err(_) => 4391,
    };
    println!("to repeat this run, set IPOIBD_CHAOS_SEED={seed}");
    seed
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(seed()),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn at_rest_the_sa_and_the_qps_have_what_is_wanted(
        seed: u64,
        max_in_flight in 1..5_usize,
        actions in prop::collection::vec(action(), 0..80),
    ) {
        let mut history = History::new(seed, max_in_flight);
        actions.into_iter().for_each(|action| history.apply(action));
        history.come_to_rest();
        let [actual, wanted] = history.check_handles();
        prop_assert_eq!(actual, wanted);
        history.check_attachments();
        history.check_that_releasing_leaves_nothing();
    }

    /// Without a table, what a lost leave has left at the SA cannot be found.
    #[test]
    fn on_other_fabrics_the_sa_has_at_least_what_is_wanted_and_is_then_left_in_peace(
        seed: u64,
        is_proxied: bool,
        actions in prop::collection::vec(action(), 0..80),
    ) {
        let mut history = History::new(seed, 4);
        history.sim.filter = if is_proxied { mlx4_proxy } else { no_member_tables };
        actions.into_iter().for_each(|action| history.apply(action));
        (0..7).for_each(|_| history.come_to_rest());
        let [actual, wanted] = history.check_handles();
        for (mgid, states) in wanted {
            prop_assert!(actual.get(&mgid).is_some_and(|held| held.contains(states)), "{}", mgid);
        }
        history.check_attachments();
        history.held.iter().for_each(|(handle, _)| history.sim.release(*handle));
        (0..3).for_each(|_| history.come_to_rest());
        history.sim.sent.clear();
        history.sim.run(ms(600_000));
        prop_assert_eq!((history.sim.sent.len(), history.sim.engine.groups().count()), (0, 0));
    }

    #[test]
    fn a_garbled_reply_never_gives_an_unusable_record(
        damage in prop::collection::vec((0..112_usize, any::<u8>()), 1..4),
        length in prop_oneof![Just(256), 0..256_usize],
    ) {
        let mut sim = Sim::new();
        let handle = sim.engine.join(sim.now, listener(1));
        sim.events.insert(handle, Vec::new());
        let Some(mcast_core::Output::SendMad { mad, .. }) = sim.engine.poll_output() else {
            panic!("no request")
        };
        let mut reply = sim.sa.answer(&*mad);
        damage.into_iter().for_each(|(offset, value)| reply[offset] = value);
        sim.engine.handle_mad(sim.now, SM_LID, &reply[..length]);
        sim.run(ms(3000));
        let record = sim.record(handle).expect("a retry succeeds");
        prop_assert!(record.mlid.is_multicast() && listener(1).mismatch(&record).is_none());
        prop_assert_eq!(sim.memberships(), [(sa::group(1), FULL)]);
    }
}
