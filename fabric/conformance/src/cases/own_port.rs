//! The cases of [`Loopback`], which `ipoibd selftest` runs on hardware.

use std::time::Duration;

use wire::sa::JoinState;
use wire::{PKey, QKey};

use super::group;
use crate::Side::A;
use crate::rig::{counted, open};
use crate::{BOTH_LIMITED, Failure, Fault, Loopback, Outcome, Rig, SaClient, Scope};

fn loopback(rig: &dyn Rig, pkey: PKey, patience: Duration) -> Loopback {
    let mut sa = SaClient::open(rig, A);
    let (port, group) = (sa.info(), sa.join(group(50), JoinState::FULL).unwrap());
    let (pkey_index, _) = port.find_pkey(pkey).unwrap();
    let scope = Scope { port, pkey_index, qkey: QKey(0x77), group, patience };
    Loopback::new(open(rig, A), scope).unwrap()
}

fn run_all(rig: &dyn Rig, pkey: PKey) -> Outcome {
    let mut loopback = loopback(rig, pkey, Duration::from_secs(30));
    loopback.port_reaches_itself()?;
    loopback.inline_sends_arrive()?;
    loopback.chains_keep_their_order()?;
    assert_eq!(loopback.full_mtu_arrives()?, 2048);
    loopback.arming_notifies()?;
    loopback.srq_serves_its_qp()?;
    assert!(loopback.last_wqe_is_reported()?);
    loopback.failed_qp_is_repaired()?;
    loopback.multicast_loops_back().map(drop)
}

pub fn full_member_passes_every_case(rig: &dyn Rig) {
    counted(rig, A, "rx_packets", || run_all(rig, PKey::DEFAULT).unwrap());
}

pub fn limited_member_passes_and_violates_no_key(rig: &dyn Rig) {
    let violations = rig.counter(A, "rx_bad_pkey");
    run_all(rig, BOTH_LIMITED).unwrap();
    assert_eq!(rig.counter(A, "rx_bad_pkey"), violations);
}

pub fn held_send_is_a_failure_and_no_panic(rig: &dyn Rig) {
    let mut loopback = loopback(rig, PKey::DEFAULT, Duration::from_millis(50));
    rig.apply(Fault::HoldSends(A));
    let outcome = loopback.port_reaches_itself();
    rig.apply(Fault::ReleaseSends(A));
    assert!(matches!(outcome, Err(Failure::NeverCompleted)), "{outcome:?}");
}
