//! What a back end gives the cases, and how they wait for it.

use std::time::Duration;

use fabric::{Fabric, Port};
use wire::{PKey, QKey};

use crate::wait;

/// An IPoIB partition of full members, with an MTU of 4096 and [`JUMBO_QKEY`].
pub const JUMBO: PKey = PKey(0x8001);
/// The Q_Key of [`JUMBO`]'s broadcast group.
pub const JUMBO_QKEY: QKey = QKey(0x1234);
/// A partition without IPoIB, of which both sides are limited members.
pub const BOTH_LIMITED: PKey = PKey(0x8002);
/// A partition without IPoIB, in which A is a full member and B a limited one.
pub const B_LIMITED: PKey = PKey(0x8003);
/// An IPoIB partition that has only A.
pub const ONLY_A: PKey = PKey(0x8004);

/// One of the two adapters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// Its MTU is 4096.
    A,
    /// Its MTU is 2048.
    B,
}

/// Something done to the fabric. Its effects may come later.
#[derive(Clone, Copy, Debug)]
pub enum Fault {
    /// Takes a link down.
    PullCable(Side),
    /// Brings it up.
    PlugCable(Side),
    /// Removes an adapter.
    Unplug(Side),
    /// Returns it.
    Plug(Side),
    /// Leaves an adapter's sends in their queues.
    HoldSends(Side),
    /// Lets them go.
    ReleaseSends(Side),
    /// Puts an adapter's QPs in the error state.
    FailQps(Side),
    /// Loses the next SA reply to an adapter.
    DropSaReply(Side),
    /// Sets whether the two sides are in [`JUMBO`], and has the running manager act on it.
    JumboHasMembers(bool),
    /// Stops the subnet manager.
    StopSm,
    /// Starts it again.
    StartSm,
}

/// Two single-port adapters on a subnet whose manager runs on a third.
///
/// Besides the default partition as OpenSM makes it, there are [`JUMBO`], [`BOTH_LIMITED`],
/// [`B_LIMITED`] and [`ONLY_A`].
pub trait Rig {
    /// A host that has both adapters.
    fn fabric(&self) -> &dyn Fabric;

    /// An adapter's name.
    fn device(&self, side: Side) -> String;

    /// Causes a fault, or ends one.
    fn apply(&self, fault: Fault);

    /// An adapter's counter, by its name in the lab.
    fn counter(&self, side: Side, name: &str) -> u64;

    /// Whether a QP's completions stay in the CQ when it is reset or destroyed, as on hfi1.
    fn keeps_completions(&self, side: Side) -> bool;

    /// Whether the CQ and the receive queue are only shared memory, as on hfi1, so that the
    /// driver sees neither a poll nor the posting of a receive.
    fn maps_queues(&self) -> bool {
        false
    }
}

pub(crate) fn open(rig: &dyn Rig, side: Side) -> Box<dyn Port> {
    rig.fabric().open(&rig.device(side), 1).expect("the rig's port opens")
}

#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    match wait(Duration::from_secs(30), || Ok(probe())) {
        Ok(Some(found)) => found,
        _ => panic!("gave up waiting for {what}"),
    }
}

/// Runs `action`, and waits until it has moved the counter.
#[track_caller]
pub(crate) fn counted(rig: &dyn Rig, side: Side, counter: &str, action: impl FnOnce()) {
    let before = rig.counter(side, counter);
    action();
    wait_for(counter, || (rig.counter(side, counter) > before).then_some(()));
}
