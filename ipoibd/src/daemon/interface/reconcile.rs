//! Works through the difference. A step that fails stays in it, is tried again later, and stops
//! no other.

use std::time::Instant;

use mcast_core::AttachState;
use netlink::News;
use tracing::debug;

use super::desired::{PortView, desired, partition};
use super::diff::{Step, steps};
use super::identity::{Identity, on_link};
use super::observed::Attachment;
use super::state::Interface;
use crate::daemon::environment::Environment;
use crate::daemon::port::{KernelUse, Port};
use crate::diagnosis::Diagnosis;

/// The rest wait for the next turn, so that clients and other interfaces get theirs.
const STEPS_PER_TURN: usize = 256;

impl Interface {
    /// Takes steps until none is left that may be tried now.
    pub fn reconcile(
        &mut self,
        now: Instant,
        mut port: Option<&mut Port>,
        environment: &Environment,
    ) {
        self.due = None;
        self.retries.advance(now);
        if let Some(memberships) = &mut self.memberships {
            memberships.handle_timeout(now, &self.thread);
        }
        self.review_tenancy(now, port.as_deref(), environment);
        let (mut taken, mut budget) = (Vec::new(), STEPS_PER_TURN);
        loop {
            let earlier = taken.len();
            for step in self.plan(now, port.as_deref()) {
                if budget == 0 {
                    break;
                }
                budget -= 1;
                let outcome = if taken[..earlier].contains(&step) {
                    Err(anyhow::anyhow!("{step:?} had no effect; something else undoes it"))
                } else {
                    self.apply(now, &step, port.as_deref_mut(), environment)
                };
                debug!(interface = self.name(), ?step, succeeded = outcome.is_ok(), "step");
                match outcome {
                    Ok(()) if step.changes_the_plan() => {
                        taken.push(step);
                        break;
                    }
                    Ok(()) => taken.push(step),
                    Err(error) => self.record_failure(now, step, &error),
                }
            }
            if taken[earlier..].iter().any(Step::changes_the_host) {
                self.read_host(now, &News::default(), environment);
            }
            if taken.len() == earlier || budget == 0 {
                self.due = (budget == 0).then_some(now);
                return;
            }
        }
    }

    fn review_tenancy(&mut self, now: Instant, port: Option<&Port>, environment: &Environment) {
        let (info, entered) = (port.and_then(Port::info), self.partition());
        let wanted = partition(&self.config, info, entered);
        let (tenancy, host) = (&mut self.observed.tenancy, &self.observed.host);
        let was_held = tenancy.held().is_some();
        tenancy.review(wanted, host, &environment.netlink);
        // Guests may come to an interface that has been released from its earlier ones.
        tenancy.home = tenancy.home.or(entered.filter(|_| entered == wanted));
        if let Some(why) = self.why_held().filter(|_| !was_held) {
            self.warn(now, why);
        }
    }

    fn follow_kernel(&mut self, now: Instant, port: &Port) {
        let had_yielded = self.observed.yields_identity();
        let Some(state) = &mut self.observed.partition else { return };
        state.kernel = port.kernel_use(state.partition.pkey());
        let link_local = on_link(Identity::Port(port.guid()).link_local());
        state.has_lost_link_local |= self.observed.host.duplicates.contains(&link_local);
        state.has_lost_link_local &= state.kernel == KernelUse::Elsewhere;
        if let Some(why) = self.identity_warning().filter(|_| !had_yielded) {
            self.warn(now, why);
        }
    }

    /// The steps that may be tried now.
    fn plan(&mut self, now: Instant, port: Option<&Port>) -> Vec<Step> {
        if let Some(port) = port {
            self.follow_kernel(now, port);
        }
        if let Some((state, port)) = self.observed.partition.as_mut().zip(port) {
            state.broadcast_attachment = match port.attachment(self.id, state.partition.broadcast())
            {
                Some(AttachState::Attached(_)) => Attachment::Attached,
                Some(AttachState::Failed(_)) | None => Attachment::Absent,
                Some(_) => Attachment::Changing,
            };
        }
        let port = port.map(|port| PortView { name: port.name(), info: port.info() });
        let desired = desired(&self.config, port, &self.observed);
        self.observed.disown_absent_addresses(&desired.all_addresses());
        let mut steps = steps(&desired, &self.observed);
        // A link that was sent again has not succeeded until the packet thread says so.
        let thread = &self.observed.thread;
        let unconfirmed = Step::SetLink(thread.link.filter(|_| !thread.is_link_confirmed));
        self.retries.retain(|step| *step == unconfirmed || steps.contains(step));
        steps.retain(|step| !self.retries.is_waiting(step));
        steps
    }

    pub(super) fn record_failure(&mut self, now: Instant, step: Step, error: &anyhow::Error) {
        // What keeps the interface down is logged as its reason, and so is its deletion.
        let is_gone = error.downcast_ref().is_some_and(netlink::Error::is_gone);
        let is_logged_elsewhere = step.is_needed_for_carrier() || is_gone;
        let reason = Diagnosis::of(error);
        if self.retries.record_failure(now, step, reason.clone()) && !is_logged_elsewhere {
            self.warn(now, reason);
        }
    }
}
