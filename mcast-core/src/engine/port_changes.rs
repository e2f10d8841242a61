//! What the port's state and events do to the memberships.

use std::mem;
use std::time::{Duration, Instant};

use wire::PKey;

use super::state::Engine;
use crate::group::Group;
use crate::jitter::jitter;
use crate::scheduler::Job;
use crate::{Loss, Port, PortEvent};

/// A new SM reaches every port of the subnet at once. Their first requests spread over this.
const REJOIN_SPREAD: Duration = Duration::from_millis(300);

impl Engine {
    /// Takes the port's attributes, or `None` while it is not active. Call it at the start,
    /// after every event and on [`crate::Output::ReadPort`]; if nothing differs it does nothing.
    ///
    /// Going down, another GID or another SM loses every group. A change in the P_Key table
    /// loses those whose key moved, changed or went.
    pub fn set_port(&mut self, now: Instant, port: Option<Port>) {
        self.advance(now);
        let old = mem::replace(&mut self.port, port);
        match (&old, &self.port) {
            (None, None) => {}
            (None, Some(_)) | (Some(_), None) => self.lose_all(Loss::Port(PortEvent::PortError)),
            (Some(old), Some(new)) if old.sm_lid != new.sm_lid => {
                self.lose_all(Loss::Port(PortEvent::SmChange));
            }
            (Some(old), Some(new)) if old.gid != new.gid => self.lose_all(Loss::GidChange),
            (Some(old), Some(new)) if old.pkeys != new.pkeys => self.pkeys_changed(old),
            (Some(_), Some(_)) => {}
        }
    }

    /// Takes an event of the port. Every joined handle hears that it is lost, and all that is
    /// still wanted is joined again: broadcast groups first, then essential ones.
    pub fn handle_event(&mut self, now: Instant, event: PortEvent) {
        self.advance(now);
        self.lose_all(Loss::Port(event));
    }

    fn lose_all(&mut self, loss: Loss) {
        let subnet_wide = matches!(loss, Loss::Port(PortEvent::Reregister | PortEvent::SmChange));
        let pause = subnet_wide.then(|| jitter(&mut self.rng, REJOIN_SPREAD, 0.0..1.0));
        self.scheduler.restart(pause.map(|pause| self.now + pause));
        // This comes before any update, since updating one group can update the others of its link.
        self.groups.values_mut().for_each(Group::unanswered);
        self.sender_state_is_old = true;
        if matches!(loss, Loss::Port(PortEvent::PortError | PortEvent::SmChange)) {
            self.sender_state = None;
        }
        for key in self.keys_by_priority(|_, _| true) {
            self.update(key, |group, context| group.lose(loss, context));
        }
        self.restart_paths();
        self.restart_queries();
        self.restart_audits();
        if self.port.is_some() {
            self.scheduler.probe_if_lost(self.now, &mut self.rng);
        }
    }

    fn pkeys_changed(&mut self, old: &Port) {
        let Some(new) = &self.port else { return };
        let moved = |pkey: PKey| pkey.find_in(&old.pkeys) != pkey.find_in(&new.pkeys);
        let touched = self.keys_where(|key, group| group.pkey(key).is_some_and(moved));
        for key in touched {
            self.scheduler.cancel(Job::Group(key));
            self.update(key, |group, context| group.lose(Loss::PKeyChange, context));
        }
        // A joiner may name another partition than its group's.
        for key in self.keys_where(|_, group| group.members.iter().any(|m| !m.is_joined())) {
            self.reconcile(key);
        }
    }
}
