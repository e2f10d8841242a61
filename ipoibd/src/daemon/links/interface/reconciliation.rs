//! One pass from what holds to what should. A step that fails is tried again later, and stops no
//! other.

use std::collections::HashSet;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use datapath::Command;
use netlink::News;
use tracing::debug;

use super::Interface;
use super::desired::{PortView, configured_partition, desired};
use super::diff::{AbsenceStep, Step, TapStep, ThreadStep, steps};
use super::partition::Partition;
use crate::daemon::environment::Environment;
use crate::daemon::links::port::Port;

/// The rest wait for the next turn, so that clients and other interfaces get theirs.
const STEPS_PER_TURN: usize = 256;

pub struct Reconciliation<'a> {
    pub interface: &'a mut Interface,
    pub now: Instant,
    pub port: Option<&'a mut Port>,
    pub environment: &'a Environment,
}

impl Reconciliation<'_> {
    pub fn run(mut self) {
        let Interface { retries, partition, path, .. } = self.interface;
        retries.advance(self.now);
        if let Some(partition) = partition {
            partition.memberships_mut().handle_timeout(self.now, path.thread());
        }
        self.review_tenancy();
        // The record comes first, so that a crash leaves nothing on the TAP that it does not name.
        self.save_record();
        let mut taken = HashSet::new();
        let mut budget = STEPS_PER_TURN;
        while budget > 0 {
            let done = self.take_due_steps(&taken, &mut budget);
            if done.is_empty() {
                break;
            }
            if done.iter().any(Step::changes_the_host) {
                self.interface.read_host(self.now, &News::default(), self.environment);
            }
            taken.extend(done);
        }
        self.interface.due = (budget == 0).then_some(self.now);
        self.save_record();
    }

    /// Returns those that succeeded. A step that is still due after it was `taken` has failed.
    fn take_due_steps(&mut self, taken: &HashSet<Step>, budget: &mut usize) -> Vec<Step> {
        let mut done = Vec::new();
        for step in self.due_steps().into_iter().take(*budget) {
            *budget -= 1;
            let outcome = if taken.contains(&step) {
                Err(anyhow!("{step:?} had no effect; something else undoes it"))
            } else {
                self.apply(&step)
            };
            debug!(interface = self.interface.name(), ?step, succeeded = outcome.is_ok(), "step");
            match outcome {
                Ok(()) => done.push(step),
                Err(error) => self.interface.record_failure(self.now, step, &error),
            }
            if done.last().is_some_and(Step::changes_the_plan) {
                break;
            }
        }
        done
    }

    fn review_tenancy(&mut self) {
        let (own, port) = (&mut *self.interface, self.port.as_deref());
        let (entered, was_held) = (own.partition(), own.tenancy.held().is_some());
        let wanted = configured_partition(own.config(), port.and_then(Port::info), entered);
        own.tenancy.review(wanted, own.host().index, self.environment);
        if own.tenancy.held().is_none() && entered.is_some() && entered == wanted {
            own.tenancy.home = entered;
        }
        if let Some(why) = own.view(port).why_held().filter(|_| !was_held) {
            own.warn(self.now, why);
        }
    }

    /// The steps that may be tried now.
    fn due_steps(&mut self) -> Vec<Step> {
        let (own, port) = (&mut *self.interface, self.port.as_deref());
        let was_beside_kernel = own.observed().kernel_needs_guid();
        if let Some((partition, port)) = own.partition.as_mut().zip(port) {
            partition.observe(port, &own.tap.state().host);
        }
        if let Some(why) = own.view(port).identity_warning().filter(|_| !was_beside_kernel) {
            own.warn(self.now, why);
        }
        let port = port.map(|port| PortView { name: port.name(), info: port.info() });
        let desired = desired(own.config(), port, own.observed());
        own.tap.disown_absent(&desired.all_addresses(), own.assignment.config.mtu);
        let mut steps = steps(&desired, own.observed());
        // A link that was sent again has not succeeded until the packet thread says so.
        let thread = own.path.state();
        let unconfirmed = ThreadStep::SetLink(thread.link.filter(|_| !thread.is_link_confirmed));
        own.retries.keep_only(steps.iter().chain([&unconfirmed.into()]));
        steps.retain(|step| !own.retries.is_waiting(step));
        steps
    }

    fn apply(&mut self, step: &Step) -> Result<()> {
        let (own, now, environment) = (&mut *self.interface, self.now, self.environment);
        let port = self.port.as_deref_mut().ok_or(fabric::Error::DeviceGone);
        match *step {
            Step::LeavePartition => own.leave_partition(now, port?),
            Step::EnterPartition(partition) => {
                // Until the link has been up, any group that the SA lists is an earlier run's.
                let is_stale = own.tap.is_adopted() && own.tap.state().carrier_changes == 0;
                own.partition =
                    Some(Partition::enter(own.id, partition, is_stale, port?, environment)?);
                own.tenancy.home = Some(partition);
            }
            Step::CreateQueuePair => {
                let port = port?;
                own.path.install(port.create_queue_pair(&own.config().packet_options())?);
                port.sa_mut().reset_attachments(own.id);
            }
            Step::Partition(step) => {
                let partition = own.partition.as_mut().context("it is in no partition")?;
                partition.apply(now, step, port?, own.path.thread(), environment)?;
            }
            Step::Absence(step) => {
                own.tap.apply_absence(step, &own.assignment.config, environment)?;
                if step == AbsenceStep::Restore {
                    // The container could not say that it has left its groups.
                    own.send(Command::RecheckListeners);
                }
            }
            Step::Thread(ref step) => own.path.apply(step),
            Step::Tap(ref step) => {
                own.tap.apply(step, &environment.netlink)?;
                self.log(step);
            }
        }
        Ok(())
    }

    fn log(&mut self, step: &TapStep) {
        let (own, now, port) = (&mut *self.interface, self.now, self.port.as_deref());
        if let TapStep::LowerBondMtu { name, from, to } = step {
            own.warn(now, format_args!("lowered the MTU of {name} from {from} to the link's {to}"));
        } else if *step == TapStep::SetMuted(true)
            && let Some(why) = own.view(port).why_spare()
        {
            own.warn(now, why);
        } else if *step == TapStep::SetCarrier(true)
            && let Some((port, link)) = port.zip(own.path.state().link)
        {
            own.log.up(now, &own.tap.state().host, port.name(), link);
        }
    }

    fn save_record(&mut self) {
        let own = &mut *self.interface;
        if let Some(why) =
            own.recorder.save(own.host().index, own.record(), &self.environment.records)
        {
            own.warn(self.now, why);
        }
    }
}
