//! The steps on the software fabric, for the faults and the moments that the lab cannot make.

use std::cell::RefCell;
use std::time::{Duration, Instant};

use fabric_soft::{ALL, Adapter, AdapterConfig, Direction, Provider, Subnet, SubnetConfig};

use super::memberships::Membership;
use super::progress::{Message, Progress};
use super::{Target, steps, supervisor};
use crate::report::{Finding, Outcome};

struct Run {
    findings: Vec<Finding>,
    /// What the worker has left to the supervisor.
    held: Vec<Membership>,
}

impl Run {
    /// Takes the steps, and calls `meddle` as the one named `at` begins.
    fn meddling(adapter: &Adapter, at: &str, meddle: impl Fn()) -> Self {
        let run = RefCell::new(Self { findings: Vec::new(), held: Vec::new() });
        let note = |message| match message {
            Message::Begin(step) if step == at => meddle(),
            Message::Finding(finding) => run.borrow_mut().findings.push(finding),
            Message::Joining(membership) => run.borrow_mut().held.push(membership),
            Message::Left(membership) => run.borrow_mut().held.retain(|held| *held != membership),
            _ => {}
        };
        steps::take_all(&adapter.host(), &Target::default(), None, Progress(&note));
        assert_eq!(adapter.live_qps(), 0);
        run.into_inner()
    }

    fn on(subnet: SubnetConfig, adapter: AdapterConfig) -> Self {
        let adapter = Subnet::new(subnet).add_adapter(adapter);
        let run = Self::meddling(&adapter, "", || {});
        assert_eq!((run.held.len(), adapter.memberships().len()), (0, 0));
        run
    }

    fn faults(&self) -> Vec<&str> {
        let faults = self.findings.iter().filter(|finding| finding.outcome == Outcome::Fault);
        let with_cures = faults.inspect(|fault| assert!(fault.cure.is_some(), "{fault:?}"));
        with_cures.map(|fault| &*fault.step).collect()
    }

    #[track_caller]
    fn assert_says(&self, step: &str, outcome: Outcome, words: &str) {
        let says = |finding: &Finding| {
            (&*finding.step, finding.outcome) == (step, outcome)
                && format!("{} {:?}", finding.text, finding.cure).contains(words)
        };
        assert!(self.findings.iter().any(says), "{:#?}", self.findings);
    }
}

#[test]
fn what_the_daemon_copes_with_is_a_note() {
    for provider in Provider::EACH {
        let subnet = SubnetConfig { send_only_full: false, ..SubnetConfig::default() };
        let adapter =
            AdapterConfig { provider, grh_required: true, max_srq_wr: 100, ..Default::default() };
        let run = Run::on(subnet, adapter);
        assert_eq!(run.faults(), [""; 0]);
        run.assert_says("send-only join", Outcome::Note, "as a full member");
        run.assert_says("inline sends", Outcome::Note, "has none");
        run.assert_says("guests", Outcome::Note, "share 100 buffers");
    }
}

#[test]
fn a_want_of_mlids_attachments_or_guests_fails_just_its_own_steps() {
    let run = Run::on(SubnetConfig { mlid_limit: 1, ..Default::default() }, Default::default());
    assert_eq!(run.faults(), ["send-only join", "join"]);
    run.assert_says("join", Outcome::Fault, "no multicast LID left");

    let on = |adapter| Run::on(SubnetConfig::default(), adapter);
    assert_eq!(
        on(AdapterConfig { attachment_limit: 0, ..Default::default() }).faults(),
        ["multicast"]
    );
    let run = on(AdapterConfig { guest_qp_limit: 0, ..Default::default() });
    assert_eq!(run.faults(), ["SRQ", "async events", "guests"]);
}

#[test]
fn a_failed_case_is_one_fault_and_the_next_has_a_new_qp() {
    for step in ["inline sends", "chained sends", "full MTU", "CQ events", "SRQ"] {
        let adapter = Subnet::default().add_adapter(AdapterConfig::default());
        assert_eq!(Run::meddling(&adapter, step, || adapter.fail_sends(1)).faults(), [step]);
    }
}

#[test]
fn a_restart_of_the_sm_is_not_blamed_on_the_adapter() {
    let subnet = Subnet::default();
    let adapter = subnet.add_adapter(AdapterConfig::default());
    let run = Run::meddling(&adapter, "full MTU", || {
        subnet.start_sm();
        adapter.fail_sends(1);
    });
    run.assert_says("full MTU", Outcome::Fault, "changed during the test");
}

#[test]
fn a_join_whose_answers_are_all_lost_is_left_although_the_sa_seems_silent() {
    let subnet = Subnet::default();
    let adapter = subnet.add_adapter(AdapterConfig::default());
    let run = Run::meddling(&adapter, "join", || adapter.drop_sa(Direction::Rx, ALL));
    assert_eq!((run.faults(), adapter.memberships().len()), (vec!["join"], 1));

    let deadline = Instant::now() + Duration::from_millis(200);
    let left = supervisor::leave_all(&adapter.host(), ("soft0", 1), &run.held, deadline);
    assert!(left.unwrap_err().cause.contains("may be left behind"));
    assert_eq!((adapter.memberships().len(), subnet.groups().len()), (0, 1));
}
