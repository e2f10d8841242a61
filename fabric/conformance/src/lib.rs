//! One test suite for every fabric back end.
//!
//! A back end supplies a [`Rig`], and runs each of the [`cases`] on it, which [`with_cases`] lists.
//! A case panics if it fails, and otherwise leaves the rig fit for the next one. Where the software
//! fabric and the lab disagree, the lab is right.
//!
//! The cases of [`Loopback`] need no rig and never panic, so that `ipoibd selftest` can run them too.

pub mod cases;
mod endpoint;
mod failure;
mod loopback;
mod rig;
mod sa_client;
mod scratch_qp;

pub use endpoint::Endpoint;
pub use failure::{Failure, Outcome, becomes_ready, is_ready, require, wait};
pub use loopback::{Loopback, Multicast, Scope};
pub use rig::{B_LIMITED, BOTH_LIMITED, Fault, JUMBO, JUMBO_QKEY, ONLY_A, Rig, Side};
pub use sa_client::SaClient;
pub use scratch_qp::ScratchQp;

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
            srq::srq_serves_its_qps_and_each_completion_names_one,
            srq::srq_and_receive_queue_lend_each_other_nothing,
            srq::srq_holds_at_least_its_size,
            srq::srq_qps_have_their_own_keys,
            srq::srq_keeps_its_buffers_when_a_qp_fails,
            srq::srq_qp_fails_alone_on_a_bad_buffer,
            srq::srq_completions_go_with_their_qp_or_stay,
            srq::srq_outlives_the_qp_that_it_was_made_from,
            unicast::parts_arrive_joined_and_without_grh,
            unicast::grh_arrives_as_sent,
            unicast::wrong_addresses_are_dropped,
            unicast::qkeys_must_agree,
            unicast::pkeys_must_agree_with_one_full_member,
            unicast::both_ports_limit_the_size,
            multicast::multicast_reaches_members_and_loops_back,
            multicast::attachment_is_uncounted_and_needs_the_mlid,
            multicast::attachment_outlives_a_reset,
            multicast::malformed_multicast_is_dropped,
            own_port::full_member_passes_every_case,
            own_port::limited_member_passes_and_violates_no_key,
            own_port::held_send_is_a_failure_and_no_panic,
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
