//! One test suite for every fabric back end.
//!
//! A back end supplies a [`Rig`], and runs each of the [`cases`] on it, which [`with_cases`] lists.
//! A case panics if it fails, and otherwise leaves the rig fit for the next one. Where the software
//! fabric and the lab disagree, the lab is right.

pub mod cases;
mod endpoint;
mod sa_client;

use std::os::fd::BorrowedFd;
use std::thread;
use std::time::{Duration, Instant};

use fabric::{Fabric, Port};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use wire::{PKey, QKey};

pub use endpoint::Endpoint;
pub use sa_client::SaClient;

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
}

/// Calls the macro `$callback` with every case, as `module::function,` under [`cases`].
#[macro_export]
macro_rules! with_cases {
    ($callback:ident) => {
        $callback! {
            ports::ports_are_listed_and_configured,
            ports::unknown_devices_and_ports_are_named,
            states::only_legal_transitions_are_taken,
            states::each_state_takes_only_its_requests,
            states::error_flushes_and_reset_discards,
            states::failed_send_stops_only_sending,
            states::bad_receive_buffer_fails_the_qp,
            states::fatal_error_is_survived_through_reset,
            queues::queues_have_exactly_their_size,
            queues::later_completion_frees_unsignalled_sends,
            queues::arming_is_for_one_later_completion,
            queues::held_sends_wait_and_keep_their_order,
            unicast::parts_arrive_joined_and_without_grh,
            unicast::grh_arrives_as_sent,
            unicast::port_reaches_itself,
            unicast::wrong_addresses_are_dropped,
            unicast::qkeys_must_agree,
            unicast::pkeys_must_agree_with_one_full_member,
            unicast::both_ports_limit_the_size,
            multicast::multicast_reaches_members_and_loops_back,
            multicast::attachment_is_uncounted_and_needs_the_mlid,
            multicast::attachment_outlives_a_reset,
            multicast::malformed_multicast_is_dropped,
            sa::class_port_info_offers_send_only_full,
            sa::broadcast_groups_follow_the_partitions,
            sa::errors_echo_the_request,
            sa::creation_has_rules,
            sa::joining_has_rules,
            sa::joins_merge_and_leaves_subtract,
            sa::last_full_member_takes_the_group_along,
            sa::dropping_the_only_full_state_drops_all,
            sa::zero_mgid_is_invented,
            sa::table_lists_the_groups_of_a_port,
            sa::paths_need_a_port_and_a_partition,
            sa::lost_reply_hides_a_join,
            ports::cable_takes_the_link_and_memberships,
            ports::pkey_is_withdrawn_and_returned,
            ports::restarted_sm_asks_to_reregister,
            ports::removal_ends_all_that_is_open,
        }
    };
}

fn open(rig: &dyn Rig, side: Side) -> Box<dyn Port> {
    rig.fabric().open(&rig.device(side), 1).expect("the rig's port opens")
}

#[track_caller]
fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// Runs `action`, and waits until it has moved the counter.
#[track_caller]
fn counted(rig: &dyn Rig, side: Side, counter: &str, action: impl FnOnce()) {
    let before = rig.counter(side, counter);
    action();
    wait_for(counter, || (rig.counter(side, counter) > before).then_some(()));
}

/// Whether an event loop would wake for `fd` within `timeout`.
fn becomes_ready(fd: BorrowedFd, timeout: Duration) -> bool {
    let timeout = Timespec::try_from(timeout).expect("a short time");
    poll(&mut [PollFd::new(&fd, PollFlags::IN)], Some(&timeout)).expect("poll") > 0
}

/// Whether an event loop would wake for `fd` now.
pub fn is_ready(fd: BorrowedFd) -> bool {
    becomes_ready(fd, Duration::ZERO)
}
